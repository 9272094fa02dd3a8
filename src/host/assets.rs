//! The files that build a sandbox, each held to its pin for as long as the daemon runs.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Context;
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use parking_lot::Mutex;

use super::find_on_path;
use super::stamp::Stamp;
use crate::build_info;
use crate::config::Config;
use crate::policy::manifest::{BUILT_IN_MANIFEST, Manifest, SeccompProfile};
use crate::policy::mistake::Mistake;
use crate::policy::syscalls::{self, SyscallList, SyscallLists};
use crate::sys::spawn::run_tool;
use crate::wire::{Check, Digest};

const RESTORE: &str = "restore the file, or update its pin under [pins], and restart the supervisor";
const INSTALL_BWRAP: &str = "install bubblewrap 0.12.0 or later, or name it with `bwrap` in the configuration";

pub struct Assets {
    pub bwrap: Option<Bwrap>,
    pub manifest: Manifest,
    pub syscalls: SyscallLists,
    pub sandbox_init: Sealed,
    pub capability_shell: Sealed,
    /// The battery's. It is a payload like any other, so it has no pin.
    pub probe: Sealed,
    pins: Vec<Pinned>,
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

struct Pinned {
    name: &'static str,
    hash: Digest,
    has_pin: bool,
    /// Its path, and its stamp when it last had the hash. An embedded asset has neither.
    file: Option<(PathBuf, Mutex<Stamp>)>,
}

impl Pinned {
    /// What has become of the file, if it is no longer the one that was loaded.
    fn change(&self) -> Option<String> {
        let (path, known) = self.file.as_ref()?;
        let compare = || -> io::Result<Option<Digest>> {
            let now = Stamp::of(&fs::metadata(path)?);
            if now == *known.lock() {
                return Ok(None);
            }
            let hash = Digest::of(fs::read(path)?);
            if hash == self.hash {
                *known.lock() = now;
            }
            Ok(Some(hash).filter(|hash| *hash != self.hash))
        };
        match compare() {
            Ok(changed) => {
                changed.map(|hash| format!("{} has changed: it is {hash}, not {}", path.display(), self.hash))
            }
            Err(error) => Some(format!("cannot read {}: {error}", path.display())),
        }
    }

    fn check(&self) -> Check {
        let Self { name, hash, .. } = self;
        match (self.change(), &self.file) {
            (Some(change), _) => Check::failed(name, change, RESTORE),
            (None, None) => Check::passed(name, format!("built in, {hash}")),
            (None, Some((path, _))) if self.has_pin => Check::passed(name, format!("{} is {hash}", path.display())),
            (None, Some((path, _))) => Check::warning(
                name,
                format!("{} has no pin, and is held to the hash seen at start", path.display()),
                format!("set pins.{name} = \"{hash}\""),
            ),
        }
    }
}

#[derive(Default)]
struct Loader {
    pins: Vec<Pinned>,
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
            None => self.pins.push(Pinned { name, hash, has_pin: pin.is_some(), file: None }),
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
                    let watched = Some((path.to_owned(), Mutex::new(stamp)));
                    self.pins.push(Pinned { name, hash, has_pin: pin.is_some(), file: watched });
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
            loader.pins.clear();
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
            pins: loader.pins,
            faults: loader.faults,
        })
    }

    /// Cheap enough for every operation: a file is hashed again only if its stamp has changed.
    pub fn are_intact(&self) -> bool {
        self.faults.is_empty() && self.pins.iter().all(|pinned| pinned.change().is_none())
    }

    pub fn has_manifest(&self) -> bool {
        self.pins.iter().any(|pinned| pinned.name == "manifest")
    }

    /// Adds the manifest's path and line to a mistake that only this host could show.
    pub fn locate(&self, error: anyhow::Error) -> anyhow::Error {
        let file = self.pins.iter().find(|pinned| pinned.name == "manifest").and_then(|pinned| pinned.file.as_ref());
        match (error.downcast::<Mistake>(), file) {
            (Ok(mistake), Some((path, _))) => {
                let located = mistake.located_in_json(&fs::read(path).unwrap_or_default());
                anyhow::Error::new(located).context(path.display().to_string())
            }
            (Ok(mistake), None) => anyhow::Error::new(mistake).context("the built-in manifest does not fit this host"),
            (Err(error), _) => error,
        }
    }

    pub fn checks(&self) -> Vec<Check> {
        self.faults.iter().cloned().chain(self.pins.iter().map(Pinned::check)).collect()
    }

    pub fn hashes(&self) -> BTreeMap<String, Digest> {
        self.pins.iter().map(|pinned| (pinned.name.to_owned(), pinned.hash.clone())).collect()
    }
}
