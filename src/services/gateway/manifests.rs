//! The gateway's manifest file as it changes, and the earlier manifests that hosts and sandboxes may still have.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::Context;
use config::files::Watched;
use parking_lot::Mutex;
use policy::limits::ProfileLimits;
use policy::manifest::Manifest;
use protocol::verify::{TrustedKeys, Verifier};
use protocol::wire::{ApiError, Digest};

use crate::ledger::{Ledger, manifests};

/// For this long after the last gateway has left a manifest, a host that still has it takes new operations.
pub const RELOAD_GRACE: Duration = Duration::from_secs(86_400);
/// The grace, and then the longest life of what began within it.
pub const KEPT: Duration = Duration::from_secs(9 * 86_400);
/// How often the ledger is told that a manifest is still in force.
const NOTE_PAUSE: Duration = Duration::from_secs(600);

pub struct Policy {
    pub manifest: Manifest,
    /// It has no keys yet.
    pub rules: Verifier,
}

impl Policy {
    fn new(manifest: Manifest) -> anyhow::Result<Arc<Self>> {
        Ok(Self { rules: Verifier::new(TrustedKeys::default()).manifest(&manifest.written)?, manifest }.into())
    }

    /// A file that is no manifest gives `None`, so that it is reported once and not read again until it changes.
    fn load(path: &Path) -> anyhow::Result<Option<Arc<Self>>> {
        let bytes = std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
        let policy = Manifest::parse(&bytes).map_err(anyhow::Error::from).and_then(Self::new);
        Ok(policy
            .inspect_err(|error| tracing::error!("{}: {error:#}; the manifest stays as it was", path.display()))
            .ok())
    }
}

struct Known {
    policy: Arc<Policy>,
    in_force: SystemTime,
    /// What the ledger has for `in_force`.
    noted: SystemTime,
}

struct State {
    /// The last good content of the file.
    wanted: Arc<Policy>,
    /// The same, unless that has no cutover record yet.
    serving: Arc<Policy>,
    known: HashMap<Digest, Known>,
}

pub struct Manifests {
    file: Option<Watched<Option<Arc<Policy>>>>,
    state: Mutex<State>,
}

impl Manifests {
    pub fn new(file: Option<PathBuf>, first: Manifest) -> anyhow::Result<Self> {
        let first = Policy::new(first)?;
        let state = State { wanted: first.clone(), serving: first, known: HashMap::new() };
        // A pipe can be read only once.
        let file = file.filter(|path| path.is_file()).map(|path| Watched::new(path, Policy::load)).transpose()?;
        Ok(Self { file, state: state.into() })
    }

    fn now(&self) -> parking_lot::MutexGuard<'_, State> {
        let mut state = self.state.lock();
        if let Some(read) = self.file.as_ref().and_then(|file| Option::clone(&file.get()))
            && read.manifest.hash != state.wanted.manifest.hash
        {
            tracing::info!(hash = %read.manifest.hash, "the manifest has changed");
            state.wanted = read;
        }
        let in_force = SystemTime::now();
        for policy in [state.wanted.clone(), state.serving.clone()] {
            let (hash, noted) = (policy.manifest.hash.clone(), SystemTime::UNIX_EPOCH);
            state.known.entry(hash).or_insert(Known { policy, in_force, noted }).in_force = in_force;
        }
        state
    }

    /// The manifest that admits new operations, and the file's hash if that is another, which waits for its record.
    pub fn serving(&self, has_record: impl Fn(&Digest) -> bool) -> (Arc<Policy>, Option<Digest>) {
        let mut state = self.now();
        if has_record(&state.wanted.manifest.hash) || !has_record(&state.serving.manifest.hash) {
            state.serving = state.wanted.clone();
        }
        let wanted = &state.wanted.manifest.hash;
        (state.serving.clone(), (*wanted != state.serving.manifest.hash).then(|| wanted.clone()))
    }

    /// The manifest of this hash, if some gateway has had it in force since `time`.
    pub fn find(&self, hash: &Digest, time: SystemTime) -> Option<Arc<Policy>> {
        self.now().known.get(hash).filter(|known| known.in_force >= time).map(|known| known.policy.clone())
    }

    /// The highest value of a limit, in this profile or in any.
    pub fn most(&self, profile: Option<&str>, limit: fn(&ProfileLimits) -> u64) -> u64 {
        let of_manifest = |manifest: &Manifest| match profile {
            Some(name) => manifest.profile(name).map(|profile| limit(&profile.limits)),
            None => manifest.profiles.values().map(|profile| limit(&profile.limits)).max(),
        };
        self.now().known.values().filter_map(|known| of_manifest(&known.policy.manifest)).max().unwrap_or(0)
    }

    /// Tells the ledger of its own manifests, and learns those of other gateways and of earlier starts.
    pub async fn share(&self, ledger: &Ledger) -> Result<(), ApiError> {
        let is_due = |known: &&Known| known.in_force > known.noted + NOTE_PAUSE;
        let due: Vec<_> =
            self.now().known.values().filter(is_due).map(|one| (one.policy.clone(), one.in_force)).collect();
        for (Policy { manifest, .. }, at) in due.iter().map(|(policy, at)| (&**policy, *at)) {
            let (hash, body) = (manifest.hash.clone(), manifest.written.to_string());
            ledger.write_shared(move |ledger| manifests::note(ledger, &hash, &body, at)).await?;
        }
        let oldest = SystemTime::now() - KEPT;
        for (hash, noted) in ledger.read(move |ledger| manifests::since(ledger, oldest)).await? {
            if let Some(known) = self.state.lock().known.get_mut(&hash) {
                (known.in_force, known.noted) = (known.in_force.max(noted), noted);
                continue;
            }
            let body = ledger.read(move |ledger| manifests::body(ledger, &hash)).await?;
            // A later build may have written one that this build cannot read.
            if let Some(policy) = Manifest::parse(body.as_bytes()).ok().and_then(|read| Policy::new(read).ok()) {
                let hash = policy.manifest.hash.clone();
                self.state.lock().known.entry(hash).or_insert(Known { policy, in_force: noted, noted });
            }
        }
        self.state.lock().known.retain(|_, known| known.in_force >= oldest);
        Ok(())
    }
}
