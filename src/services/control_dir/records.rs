//! What is known of each build's requirements, and the record that opens a gateway once all of them hold.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Context;
use config::files;
use protocol::wire::{Digest, Hasher, OperationResult};
use serde::{Deserialize, Serialize};

const RECORD_VERSION: u32 = 1;
/// The key, among a check's assets, of the manifest that it ran under.
pub const MANIFEST_HASH: &str = "operationManifestHash";
/// The assets outside the binary, which the build id does not cover.
pub const REQUIRED_PINS: [&str; 2] = ["bwrap", "manifest"];

pub type Assets = BTreeMap<String, Digest>;

/// The assets whose hashes a result carries, by the names of their pins.
pub fn assets_of(result: &OperationResult) -> [(&'static str, Option<&Digest>); 4] {
    [
        ("bwrap", result.bwrap_hash.as_ref()),
        ("sandboxInit", Some(&result.sandbox_init_hash)),
        ("capabilityShell", Some(&result.capability_shell_hash)),
        (MANIFEST_HASH, Some(&result.operation_manifest_hash)),
    ]
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Requirement {
    Approval,
    Ci,
    Pins,
    Smoke,
    Selftest,
    Audit,
}

impl Requirement {
    pub const ALL: [Self; 6] = [Self::Approval, Self::Ci, Self::Pins, Self::Smoke, Self::Selftest, Self::Audit];

    pub fn name(self) -> &'static str {
        match self {
            Self::Approval => "approval",
            Self::Ci => "ci",
            Self::Pins => "pins",
            Self::Smoke => "smoke",
            Self::Selftest => "selftest",
            Self::Audit => "audit",
        }
    }
}

/// One requirement's outcome for one build.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Attestation {
    pub schema_version: u32,
    #[serde(rename = "gate")]
    pub requirement: Requirement,
    pub build_id: Digest,
    pub passed: bool,
    pub recorded_at: String,
    /// Who approved, which CI run, or the hash of a report.
    pub detail: String,
    /// The hashes that were pinned, or that a check ran with.
    pub assets: Assets,
}

impl Attestation {
    pub fn new(requirement: Requirement, build_id: Digest, passed: bool, detail: String, assets: Assets) -> Self {
        Self {
            schema_version: RECORD_VERSION,
            requirement,
            build_id,
            passed,
            recorded_at: files::now(),
            detail,
            assets,
        }
    }

    /// Forgets a check's outcome, if there is one.
    pub fn withdraw(control_dir: &Path, build_id: &Digest, requirement: Requirement) -> anyhow::Result<()> {
        let path = build_folder(control_dir, build_id).join(requirement.name()).with_extension("json");
        if files::is_absent(&path) {
            return Ok(());
        }
        std::fs::remove_file(&path).with_context(|| format!("cannot remove {}", path.display()))
    }

    pub fn save(&self, control_dir: &Path) -> anyhow::Result<()> {
        let name = match self.requirement {
            Requirement::Approval => format!("approval-{}.json", short(&Digest::of(&self.detail))),
            requirement => format!("{}.json", requirement.name()),
        };
        files::replace_json(&build_folder(control_dir, &self.build_id).join(name), self)
    }
}

fn hex(digest: &Digest) -> &str {
    digest.as_str().trim_start_matches("sha256:")
}

/// Enough of a hash to tell things apart where nobody chose them to clash.
fn short(digest: &Digest) -> &str {
    &hex(digest)[..16]
}

/// Names a build with all its assets, which is what one record covers.
pub fn fingerprint(build_id: &Digest, assets: &Assets) -> String {
    let mut hasher = Hasher::default();
    for part in assets.iter().flat_map(|(name, hash)| [name.as_str(), hash.as_str()]).chain([build_id.as_str()]) {
        hasher.update(part.as_bytes());
    }
    short(&hasher.finish()).to_owned()
}

pub fn build_folder(control_dir: &Path, build_id: &Digest) -> PathBuf {
    control_dir.join("builds").join(hex(build_id))
}

pub fn records_folder(control_dir: &Path) -> PathBuf {
    control_dir.join("records")
}

fn json_files(folder: &Path) -> anyhow::Result<Vec<PathBuf>> {
    if files::is_absent(folder) {
        return Ok(Vec::new());
    }
    let paths = std::fs::read_dir(folder).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut paths: Vec<PathBuf> = paths.with_context(|| format!("cannot list {}", folder.display()))?;
    paths.retain(|path| path.extension().is_some_and(|extension| extension == "json"));
    paths.sort();
    Ok(paths)
}

/// A build's requirements. Once it is saved it is the cutover record, and stands by itself.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Record {
    pub schema_version: u32,
    pub build_id: Digest,
    pub recorded_at: String,
    #[serde(rename = "gates")]
    pub requirements: Vec<Attestation>,
}

impl Record {
    /// All that has been recorded for a build so far.
    pub fn gather(control_dir: &Path, build_id: &Digest) -> anyhow::Result<Self> {
        let paths = json_files(&build_folder(control_dir, build_id))?;
        let requirements = paths.iter().map(|path| files::read_json(path, RECORD_VERSION)).collect::<Result<_, _>>()?;
        Ok(Self { schema_version: RECORD_VERSION, build_id: build_id.clone(), recorded_at: files::now(), requirements })
    }

    /// The saved records, newest first. A damaged one is logged and opens nothing.
    pub fn load_all(folder: &Path) -> anyhow::Result<Vec<Self>> {
        let mut records: Vec<Self> = json_files(folder)?
            .iter()
            .filter_map(|path| {
                files::read_json(path, RECORD_VERSION).inspect_err(|error| tracing::error!("{error:#}")).ok()
            })
            .collect();
        records.sort_by(|one, other| other.recorded_at.cmp(&one.recorded_at));
        Ok(records)
    }

    /// A build has one record for each set of assets, so a new manifest or bwrap leaves the earlier one standing.
    pub fn save(&self, control_dir: &Path) -> anyhow::Result<PathBuf> {
        let name = format!("{}-{}.json", hex(&self.build_id), self.fingerprint());
        let path = records_folder(control_dir).join(name);
        files::replace_json(&path, self).map(|()| path)
    }

    /// Removes a build's records and approvals, and returns how many records there were.
    pub fn revoke(control_dir: &Path, build_id: &Digest) -> anyhow::Result<usize> {
        let remove = |folder: PathBuf, prefix: &str| {
            let mut paths = json_files(&folder)?;
            paths.retain(|path| path.file_name().is_some_and(|name| name.to_string_lossy().starts_with(prefix)));
            for path in &paths {
                std::fs::remove_file(path).with_context(|| format!("cannot remove {}", path.display()))?;
            }
            anyhow::Ok(paths.len())
        };
        remove(build_folder(control_dir, build_id), "approval-")?;
        remove(records_folder(control_dir), hex(build_id))
    }

    pub fn of(&self, requirement: Requirement) -> impl Iterator<Item = &Attestation> {
        let counts = move |one: &&Attestation| {
            (one.requirement, &one.build_id, one.schema_version) == (requirement, &self.build_id, RECORD_VERSION)
        };
        self.requirements.iter().filter(counts)
    }

    /// The assets that smoke ran with, which are the ones that the record allows.
    pub fn assets(&self) -> Option<&Assets> {
        self.of(Requirement::Smoke).next().map(|smoke| &smoke.assets)
    }

    pub fn fingerprint(&self) -> String {
        fingerprint(&self.build_id, self.assets().unwrap_or(&Assets::new()))
    }

    /// Why a requirement does not hold for this manifest, if it does not.
    pub fn fault(&self, requirement: Requirement, approvers: &[String], manifest: &Digest) -> Option<String> {
        let has_approved = |name: &&String| self.of(requirement).any(|one| one.passed && one.detail == **name);
        if requirement == Requirement::Approval && !approvers.is_empty() {
            let absent: Vec<&str> = approvers.iter().filter(|name| !has_approved(name)).map(String::as_str).collect();
            return (!absent.is_empty()).then(|| format!("none by {}", absent.join(", ")));
        }
        let Some(found) = self.of(requirement).next() else { return Some("not recorded".to_owned()) };
        match requirement {
            _ if !found.passed => Some("failed".to_owned()),
            Requirement::Pins => {
                let unpinned = REQUIRED_PINS.iter().find(|name| !found.assets.contains_key(**name));
                let seen = self.assets().into_iter().flatten();
                let mut other = seen.filter(|(name, hash)| found.assets.get(*name).is_some_and(|pin| pin != *hash));
                let unpinned = unpinned.map(|name| format!("{name} is not pinned"));
                unpinned.or_else(|| other.next().map(|(name, _)| format!("smoke ran with another {name}")))
            }
            Requirement::Smoke | Requirement::Selftest if found.assets.get(MANIFEST_HASH) != Some(manifest) => {
                Some("ran under another manifest".to_owned())
            }
            _ => None,
        }
    }

    /// Each requirement that does not hold, as `name (why)`.
    pub fn missing(&self, approvers: &[String], manifest: &Digest) -> Vec<String> {
        let described = |requirement: Requirement| {
            Some(format!("{} ({})", requirement.name(), self.fault(requirement, approvers, manifest)?))
        };
        Requirement::ALL.into_iter().filter_map(described).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn complete() -> Record {
        let assets: Assets = ["bwrap", "manifest", MANIFEST_HASH].map(|name| (name.into(), Digest::of(name))).into();
        let passed =
            |requirement| Attestation::new(requirement, Digest::of("build"), true, "first".into(), assets.clone());
        let requirements = Requirement::ALL.map(passed).into();
        Record { schema_version: 1, build_id: Digest::of("build"), recorded_at: files::now(), requirements }
    }

    fn missing(record: &Record) -> Vec<String> {
        record.missing(&[], &Digest::of(MANIFEST_HASH))
    }

    #[test]
    fn each_gate_must_be_there_passed_and_for_this_build() {
        assert!(missing(&complete()).is_empty());
        for (index, requirement) in Requirement::ALL.into_iter().enumerate() {
            let [mut absent, mut failed, mut foreign] = [(); 3].map(|()| complete());
            absent.requirements.remove(index);
            failed.requirements[index].passed = false;
            foreign.requirements[index].build_id = Digest::of("another");
            for (record, why) in [(absent, "not recorded"), (failed, "failed"), (foreign, "not recorded")] {
                assert_eq!(missing(&record), [format!("{} ({why})", requirement.name())]);
            }
        }
    }

    #[test]
    fn the_checks_must_have_run_with_the_pinned_assets_and_this_manifest() {
        let mut record = complete();
        let under_another = ["smoke (ran under another manifest)", "selftest (ran under another manifest)"];
        assert_eq!(record.missing(&[], &Digest::of("edited")), under_another);
        record.requirements[2].assets.insert("bwrap".into(), Digest::of("newer"));
        assert_eq!(missing(&record), ["pins (smoke ran with another bwrap)"]);
        record.requirements[2].assets.remove("bwrap");
        assert_eq!(missing(&record), ["pins (bwrap is not pinned)"]);
    }

    #[test]
    fn every_named_approver_is_needed() {
        let approvers = ["first".to_owned(), "second".to_owned()];
        assert_eq!(complete().missing(&approvers, &Digest::of(MANIFEST_HASH)), ["approval (none by second)"]);
    }
}
