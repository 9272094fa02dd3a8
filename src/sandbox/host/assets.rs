//! The files that build a sandbox. One with a pin is held to it for as long as the daemon runs.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Once};

use anyhow::Context;
use config::Config;
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use parking_lot::Mutex;
use policy::manifest::{BUILT_IN_MANIFEST, Manifest, SeccompProfile};
use policy::mistake::Mistake;
use policy::syscalls::{self, SyscallList, SyscallLists};
use protocol::wire::{Check, Digest};
use sys::spawn::find_on_path;
use sys::spawn::run_tool;

use super::stamp::Stamp;

const RESTORE: &str = "restore the file, or update its pin under [pins], and reload or restart the supervisor";
const TAKE_UP: &str = "run `sandbox-supervisor reload`, or for bubblewrap restart the supervisor";
const INSTALL_BWRAP: &str = "install bubblewrap 0.12.0 or later, or name it with `bwrap` in the configuration";

pub struct Assets {
    pub bwrap: Option<Bwrap>,
    pub manifest: Manifest,
    pub syscalls: SyscallLists,
    pub sandbox_init: Sealed,
    pub capability_shell: Sealed,
    /// The battery's. It is a payload like any other, so it has no pin.
    pub probe: Sealed,
    loaded: Vec<Asset>,
    /// What was wrong at start. It stays wrong until a restart, since something else was loaded in its place.
    faults: Vec<Check>,
}

pub struct Bwrap {
    pub path: String,
    pub hash: Digest,
    pub version: String,
    /// It is executed by descriptor, so the file that was hashed is the file that runs.
    pub file: Arc<OwnedFd>,
}

impl Bwrap {
    pub fn is_at_least(&self, minor: u32) -> bool {
        let mut numbers = self.version.split('.').map(|part| part.parse::<u32>().unwrap_or(0));
        (numbers.next(), numbers.next()) >= (Some(0), Some(minor))
    }
}

/// Bytes in a memory file that nobody can change.
pub struct Sealed {
    pub file: Arc<OwnedFd>,
    pub hash: Digest,
}

impl Sealed {
    pub fn new(name: &str, bytes: &[u8]) -> io::Result<Self> {
        let flags = MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING;
        // Kernels before 6.3 do not know the flag, and make every memory file executable.
        let file = match memfd_create(name, flags | MFdFlags::from_bits_retain(libc::MFD_EXEC)) {
            Err(Errno::EINVAL | Errno::EACCES) => memfd_create(name, flags),
            made => made,
        };
        let mut file = File::from(file?);
        file.write_all(bytes)?;
        let seals = SealFlag::F_SEAL_WRITE | SealFlag::F_SEAL_GROW | SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_SEAL;
        fcntl(&file, FcntlArg::F_ADD_SEALS(seals))?;
        Ok(Self { file: Arc::new(file.into()), hash: Digest::of(bytes) })
    }

    /// A descriptor with an offset of its own, since bubblewrap reads from wherever that stands.
    pub fn reopen(&self) -> io::Result<Arc<OwnedFd>> {
        File::open(format!("/proc/self/fd/{}", self.file.as_raw_fd())).map(|file| Arc::new(file.into()))
    }
}

/// A file, and its stamp when it last had the hash that it was loaded with.
struct Watched {
    path: PathBuf,
    stamp: Mutex<Stamp>,
}

impl Watched {
    /// What has become of it, if it no longer has the hash `loaded`.
    fn change(&self, loaded: &Digest) -> Option<String> {
        let compare = || -> io::Result<Option<Digest>> {
            let now = Stamp::of(&fs::metadata(&self.path)?);
            if now == *self.stamp.lock() {
                return Ok(None);
            }
            let hash = Digest::of(fs::read(&self.path)?);
            if hash == *loaded {
                *self.stamp.lock() = now;
            }
            Ok(Some(hash).filter(|hash| hash != loaded))
        };
        match compare() {
            Ok(changed) => changed.map(|hash| format!("has changed: it is {hash}, not {loaded}")),
            Err(error) => Some(format!("cannot be read: {error}")),
        }
    }
}

struct Asset {
    name: &'static str,
    hash: Digest,
    has_pin: bool,
    /// An embedded asset has none.
    file: Option<Watched>,
    /// For a program that runs by descriptor. A new file under its name leaves that alone, and a write does not.
    descriptor: Option<Watched>,
    edit_logged: Once,
}

impl Asset {
    fn new(name: &'static str, hash: Digest, has_pin: bool, file: Option<Watched>) -> Self {
        Self { name, hash, has_pin, file, descriptor: None, edit_logged: Once::new() }
    }

    /// A change that forbids work: of a file with a pin, or of the very bytes that would run.
    fn breach(&self) -> Option<String> {
        let file = self.file.as_ref()?;
        let held = if self.has_pin { file } else { self.descriptor.as_ref()? };
        Some(format!("{} {}", file.path.display(), held.change(&self.hash)?))
    }

    /// A change of a file without a pin. The first one is logged.
    fn edit(&self) -> Option<Check> {
        let file = self.file.as_ref().filter(|_| !self.has_pin)?;
        let change = file.change(&self.hash).filter(|_| self.breach().is_none())?;
        let detail = format!("{} {change}; the supervisor goes on with what it read before", file.path.display());
        self.edit_logged.call_once(|| tracing::warn!(check = self.name, fix = TAKE_UP, "{detail}"));
        Some(Check::warning(self.name, detail, TAKE_UP))
    }

    fn check(&self) -> Check {
        let Self { name, hash, .. } = self;
        match (self.breach(), self.file.as_ref().map(|file| file.path.display())) {
            (Some(breach), _) => Check::failed(name, breach, if self.has_pin { RESTORE } else { TAKE_UP }),
            (None, None) => Check::passed(name, format!("built in, {hash}")),
            (None, Some(path)) if self.has_pin => Check::passed(name, format!("{path} is {hash}")),
            (None, Some(path)) => Check::warning(
                name,
                format!("{path} has no pin, so each start takes it as it is"),
                format!("set pins.{name} = \"{hash}\""),
            ),
        }
    }
}

#[derive(Default)]
struct Loader {
    loaded: Vec<Asset>,
    faults: Vec<Check>,
}

impl Loader {
    fn embedded(&mut self, name: &'static str, bytes: &[u8], pin: Option<&Digest>) {
        let hash = Digest::of(bytes);
        match pin.filter(|pin| **pin != hash) {
            Some(pin) => {
                let detail = format!("the built-in {name} is {hash}, but its pin is {pin}");
                self.faults.push(Check::failed(name, detail, "install the pinned build, or update the pin"));
            }
            None => self.loaded.push(Asset::new(name, hash, pin.is_some(), None)),
        }
    }

    /// Reads a file. One that breaks its pin is a fault, and is never parsed or run.
    fn file(
        &mut self,
        name: &'static str,
        path: &Path,
        pin: Option<&Digest>,
    ) -> anyhow::Result<Option<(File, Vec<u8>)>> {
        let read = || -> io::Result<_> {
            let (mut file, mut bytes) = (File::open(path)?, Vec::new());
            let stamp = Stamp::of(&file.metadata()?);
            file.read_to_end(&mut bytes).map(|_| (file, bytes, stamp))
        };
        let detail = match read().with_context(|| format!("cannot read {}", path.display())) {
            Err(error) if pin.is_none() => return Err(error),
            Err(error) => format!("{error:#}"),
            Ok((file, bytes, stamp)) => match (Digest::of(&bytes), pin) {
                (hash, Some(pin)) if hash != *pin => format!("{} is {hash}, but its pin is {pin}", path.display()),
                (hash, _) => {
                    let watched = Watched { path: path.to_owned(), stamp: Mutex::new(stamp) };
                    self.loaded.push(Asset::new(name, hash, pin.is_some(), Some(watched)));
                    return Ok(Some((file, bytes)));
                }
            },
        };
        self.faults.push(Check::failed(name, detail, RESTORE));
        Ok(None)
    }

    /// Parses the file at `path`, or the built-in text if there is none or it broke its pin.
    fn policy<T, E: std::error::Error + Send + Sync + 'static>(
        &mut self,
        (name, pin): (&'static str, &Option<Digest>),
        path: Option<&Path>,
        built_in: &str,
        parse: impl Fn(&[u8]) -> Result<T, E>,
    ) -> anyhow::Result<T> {
        let Some(path) = path else {
            self.embedded(name, built_in.as_bytes(), pin.as_ref());
            return Ok(parse(built_in.as_bytes())?);
        };
        let bytes = self.file(name, path, pin.as_ref())?.map(|(_, bytes)| bytes);
        parse(bytes.as_deref().unwrap_or(built_in.as_bytes())).with_context(|| path.display().to_string())
    }

    fn syscalls(&mut self, config: &Config) -> anyhow::Result<SyscallLists> {
        let mut list = |profile: SeccompProfile, pin| {
            let path = config.seccomp_dir.as_ref().map(|folder| folder.join(syscalls::file_name(profile)));
            let built_in = syscalls::BUILT_IN.iter().find(|(name, _)| *name == profile).map_or("", |(_, text)| text);
            self.policy(pin, path.as_deref(), built_in, SyscallList::parse)
        };
        let pins = &config.pins;
        Ok(SyscallLists {
            base: list(SeccompProfile::Base, ("seccompBase", &pins.seccomp_base))?,
            exec_argv: list(SeccompProfile::ExecArgv, ("seccompExecArgv", &pins.seccomp_exec_argv))?,
            browser_action: list(
                SeccompProfile::BrowserAction,
                ("seccompBrowserAction", &pins.seccomp_browser_action),
            )?,
        })
    }

    fn bwrap(&mut self, config: &Config) -> anyhow::Result<Option<Bwrap>> {
        let recorded = build_info::BWRAP_PATH.map(PathBuf::from);
        let path = config.bwrap.clone().or(recorded.clone()).or_else(|| find_on_path("bwrap"));
        let path = path.context("bwrap is not on PATH")?;
        let recorded_pin = build_info::BWRAP_HASH.filter(|_| recorded.as_ref() == Some(&path));
        let pin = config.pins.bwrap.clone().or_else(|| recorded_pin?.parse().ok());
        let Some((file, bytes)) = self.file("bwrap", &path, pin.as_ref())? else { return Ok(None) };
        if let Some(Asset { file: Some(named), descriptor, .. }) = self.loaded.last_mut() {
            let path = format!("/proc/self/fd/{}", file.as_raw_fd()).into();
            *descriptor = Some(Watched { path, stamp: Mutex::new(*named.stamp.lock()) });
        }
        let output =
            run_tool(&path, &[OsStr::new("--version")]).with_context(|| format!("cannot run {}", path.display()))?;
        let printed = String::from_utf8_lossy(&output.stdout);
        let version = printed.trim().strip_prefix("bubblewrap ");
        let version = version.with_context(|| format!("{} is not bubblewrap", path.display()))?.to_owned();
        Ok(Some(Bwrap {
            path: path.display().to_string(),
            hash: Digest::of(bytes),
            version,
            file: Arc::new(file.into()),
        }))
    }
}

impl Assets {
    /// A mistake in a file is an error. A missing or altered asset is a failed check.
    pub fn load(config: &Config) -> anyhow::Result<Self> {
        let (mut loader, pins) = (Loader::default(), &config.pins);
        let bwrap = loader.bwrap(config).unwrap_or_else(|error| {
            loader.loaded.clear();
            loader.faults.push(Check::failed("bwrap", format!("{error:#}"), INSTALL_BWRAP));
            None
        });
        loader.embedded("sandboxInit", build_info::SANDBOX_INIT, pins.sandbox_init.as_ref());
        loader.embedded("capabilityShell", build_info::CAPABILITY_SHELL, pins.capability_shell.as_ref());
        let manifest_pin = ("manifest", &pins.manifest);
        Ok(Self {
            bwrap,
            manifest: loader.policy(manifest_pin, config.manifest.as_deref(), BUILT_IN_MANIFEST, Manifest::parse)?,
            syscalls: loader.syscalls(config)?,
            sandbox_init: Sealed::new("sandbox-init", build_info::SANDBOX_INIT)?,
            capability_shell: Sealed::new("capability-shell", build_info::CAPABILITY_SHELL)?,
            probe: Sealed::new("probe", build_info::PROBE)?,
            loaded: loader.loaded,
            faults: loader.faults,
        })
    }

    /// Cheap enough for every operation: a file is hashed again only if its stamp has changed.
    pub fn are_intact(&self) -> bool {
        for asset in self.loaded.iter().filter(|asset| !asset.edit_logged.is_completed()) {
            asset.edit();
        }
        self.faults.is_empty() && self.loaded.iter().all(|asset| asset.breach().is_none())
    }

    /// Puts a warning in the place of the check of each file that a reload would take up.
    pub fn note_edits(&self, checks: &mut [Check]) {
        for edit in self.loaded.iter().filter_map(Asset::edit) {
            if let Some(check) = checks.iter_mut().find(|check| check.ok && check.name == edit.name) {
                *check = edit;
            }
        }
    }

    pub fn has_manifest(&self) -> bool {
        self.loaded.iter().any(|asset| asset.name == "manifest")
    }

    /// Adds the manifest's path and line to a mistake that only this host could show.
    pub fn locate(&self, error: anyhow::Error) -> anyhow::Error {
        let file = self.loaded.iter().find(|asset| asset.name == "manifest").and_then(|asset| asset.file.as_ref());
        match (error.downcast::<Mistake>(), file) {
            (Ok(mistake), Some(Watched { path, .. })) => {
                let located = mistake.located_in_json(&fs::read(path).unwrap_or_default());
                anyhow::Error::new(located).context(path.display().to_string())
            }
            (Ok(mistake), None) => anyhow::Error::new(mistake).context("the built-in manifest does not fit this host"),
            (Err(error), _) => error,
        }
    }

    pub fn checks(&self) -> Vec<Check> {
        self.faults.iter().cloned().chain(self.loaded.iter().map(Asset::check)).collect()
    }

    pub fn hashes(&self) -> BTreeMap<String, Digest> {
        self.loaded.iter().map(|asset| (asset.name.to_owned(), asset.hash.clone())).collect()
    }
}
