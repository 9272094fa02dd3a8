//! Reads a waiting sandbox back from the kernel, and compares it with its plan.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::LazyLock;

use anyhow::{Context, ensure};
use nix::dir::Dir;
use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, AtFlags, OFlag, OpenHow, ResolveFlag, openat, openat2, readlinkat};
use nix::sys::stat::{Mode, fstat, fstatat};
use policy::plan::mounts::{self, Layout, Mount};
use protocol::wire::Observed;
use sys::process::Process;

use crate::host::assets::Sealed;
use crate::host::read_text;
use crate::host::readiness::NAMESPACES;
use crate::resources::Resources;

/// A rename or mount anywhere on the host can make one confined look-up fail.
const LOOKUP_ATTEMPTS: usize = 1000;
const SECCOMP_FILTER_MODE: u32 = 2;

static OWN_NAMESPACES: LazyLock<Vec<Option<u64>>> = LazyLock::new(|| {
    NAMESPACES.iter().map(|(kind, _)| namespace_id(AT_FDCWD, &format!("/proc/self/ns/{kind}")).ok()).collect()
});
/// A unit's hardening may have loaded filters that every child inherits.
static OWN_FILTERS: LazyLock<u32> = LazyLock::new(|| {
    let status = read_text(AT_FDCWD, "/proc/self/status").unwrap_or_default();
    field(&status, "Seccomp_filters").parse().unwrap_or(0)
});

/// The shell's folder in `/proc`, and the sandbox's root.
pub struct View {
    process: OwnedFd,
    root: OwnedFd,
}

/// The value of a `Name:` line of `/proc/PID/status`.
pub fn field<'a>(status: &'a str, name: &str) -> &'a str {
    status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':')).unwrap_or_default().trim()
}

fn namespace_id(folder: BorrowedFd<'_>, path: &str) -> anyhow::Result<u64> {
    let link = readlinkat(folder, path)?;
    let id = link.to_str().and_then(|link| link.split(['[', ']']).nth(1)?.parse().ok());
    id.with_context(|| format!("{path} is {link:?}"))
}

/// The path of an open file, as the sandbox that holds it sees it.
pub fn real_path(file: BorrowedFd<'_>) -> io::Result<OsString> {
    Ok(readlinkat(AT_FDCWD, format!("/proc/self/fd/{}", file.as_raw_fd()).as_str())?)
}

impl View {
    pub fn open(shell: &Process) -> anyhow::Result<Self> {
        let flags = OFlag::O_PATH | OFlag::O_DIRECTORY | OFlag::O_CLOEXEC;
        let process = openat(AT_FDCWD, format!("/proc/{}", shell.pid()).as_str(), flags, Mode::empty())?;
        let root = openat(&process, "root", flags, Mode::empty()).context("cannot look into the sandbox")?;
        Ok(Self { process, root })
    }

    pub fn namespace(&self, kind: &str) -> nix::Result<OwnedFd> {
        openat(&self.process, format!("ns/{kind}").as_str(), OFlag::O_CLOEXEC, Mode::empty())
    }

    /// Opens a path as the sandbox would resolve it. No link leads out to the host.
    pub fn find(&self, path: &str, flags: OFlag) -> nix::Result<OwnedFd> {
        let resolve = ResolveFlag::RESOLVE_IN_ROOT | ResolveFlag::RESOLVE_NO_MAGICLINKS;
        let how = OpenHow::new().flags(flags | OFlag::O_CLOEXEC).resolve(resolve);
        let mut attempts = (0..LOOKUP_ATTEMPTS).map(|_| openat2(&self.root, path, how));
        attempts.find(|opened| !matches!(opened, Err(Errno::EAGAIN))).unwrap_or(Err(Errno::EAGAIN))
    }

    fn read(&self, name: &str) -> anyhow::Result<String> {
        read_text(self.process.as_fd(), name).with_context(|| format!("cannot read the shell's {name}"))
    }

    /// The soft and the hard value of a line of `/proc/PID/limits`.
    pub fn limit(&self, name: &str) -> anyhow::Result<[u64; 2]> {
        let limits = self.read("limits")?;
        let values = limits.lines().find_map(|line| line.strip_prefix(name)).unwrap_or_default().split_whitespace();
        let mut values = values.map(|value| value.parse().unwrap_or(u64::MAX));
        values.next().zip(values.next()).map(Into::into).with_context(|| format!("the kernel reports no {name}"))
    }

    pub fn verify_mounts(&self, planned: &[Mount]) -> anyhow::Result<()> {
        if controls::any_layer_is_away() {
            return Ok(());
        }
        mounts::verify(planned, &self.read("mountinfo")?).map_err(anyhow::Error::msg)
    }

    pub fn verify(&self, resources: &Resources, shell: &Sealed, layout: &Layout) -> anyhow::Result<Observed> {
        let status = self.read("status")?;
        let held = ["CapInh", "CapPrm", "CapEff", "CapAmb"].map(|set| (set, field(&status, set)));
        let held = held.into_iter().filter(|(_, mask)| u64::from_str_radix(mask, 16) != Ok(0));
        let observed = Observed {
            host_uid: self.verify_identity(&status, resources.uid, layout.root.ids())?,
            no_new_privs: field(&status, "NoNewPrivs") == "1",
            capabilities: held.map(|(set, mask)| format!("{set}={mask}")).collect(),
            seccomp_mode: field(&status, "Seccomp").parse().context("the kernel reports no seccomp mode")?,
            namespaces: self.verify_namespaces()?,
        };
        if controls::any_layer_is_away() {
            return Ok(observed);
        }
        ensure!(observed.no_new_privs, "it may gain privileges");
        ensure!(observed.capabilities.is_empty(), "it has capabilities: {:?}", observed.capabilities);
        let has_own_filter = field(&status, "Seccomp_filters").parse().is_ok_and(|count: u32| count > *OWN_FILTERS);
        ensure!(observed.seccomp_mode == SECCOMP_FILTER_MODE && has_own_filter, "it has no seccomp filter of its own");
        ensure!(field(&status, "NSpid").ends_with("\t1"), "the shell is not pid 1");
        ensure!(self.limit("Max core file size")?.iter().all(|limit| *limit <= 1), "it may dump core");
        self.verify_mounts(&layout.mounts)?;
        self.verify_process(resources, shell)?;
        Ok(observed)
    }

    /// Returns its uid on the host.
    fn verify_identity(&self, status: &str, planned: Option<u32>, inside: [u32; 2]) -> anyhow::Result<u32> {
        let uid = planned.unwrap_or_else(|| nix::unistd::getuid().as_raw());
        let gid = planned.unwrap_or_else(|| nix::unistd::getgid().as_raw());
        for (name, map, inner, id) in [("Uid", "uid_map", inside[0], uid), ("Gid", "gid_map", inside[1], gid)] {
            let numbers =
                |text: &str| text.split_whitespace().map(|number| number.parse().ok()).collect::<Option<Vec<u32>>>();
            let (ids, map) = (field(status, name), self.read(map)?);
            ensure!(numbers(ids) == Some(vec![id; 4]), "its {name} is {ids:?}, not {id}");
            let is_mapped = numbers(&map) == Some(vec![inner, id, 1]) || controls::any_layer_is_away();
            ensure!(is_mapped, "its {name} map is {map:?}");
        }
        ensure!(planned.is_none() || field(status, "Groups").is_empty(), "it has supplementary groups");
        Ok(field(status, "Uid").split('\t').next().unwrap_or_default().parse()?)
    }

    fn verify_namespaces(&self) -> anyhow::Result<BTreeMap<String, u64>> {
        let read = |((kind, _), own): (&(&str, _), &Option<u64>)| {
            let id = namespace_id(self.process.as_fd(), &format!("ns/{kind}"))?;
            let is_apart = own.is_some_and(|own| own != id) || controls::any_layer_is_away();
            ensure!(is_apart, "it shares the daemon's {kind} namespace");
            Ok(((*kind).to_owned(), id))
        };
        NAMESPACES.iter().zip(OWN_NAMESPACES.iter()).map(read).collect()
    }

    /// That it is our shell, holds its streams and the gate alone, and is in its cgroup.
    fn verify_process(&self, resources: &Resources, shell: &Sealed) -> anyhow::Result<()> {
        let (image, shell) = (fstatat(&self.process, "exe", AtFlags::empty())?, fstat(&*shell.file)?);
        ensure!((image.st_dev, image.st_ino) == (shell.st_dev, shell.st_ino), "pid 1 is not the capability shell");
        let mut listing = Dir::openat(&self.process, "fd", OFlag::O_DIRECTORY | OFlag::O_CLOEXEC, Mode::empty())?;
        let names = listing
            .iter()
            .map(|entry| entry.map(|entry| entry.file_name().to_str().ok().and_then(|name| name.parse().ok())));
        let open: Vec<u32> = names.collect::<Result<Vec<_>, _>>()?.into_iter().flatten().collect();
        ensure!(open == [0, 1, 2, 3], "it holds the descriptors {open:?}");
        if let Some(cgroup) = &resources.cgroup {
            let (members, ours) = (cgroup.members()?, [&resources.bwrap, &resources.shell]);
            let holds_ours = ours.into_iter().flatten().all(|process| members.contains(&process.pid()));
            ensure!(holds_ours && members.len() == ours.len(), "its cgroup holds the processes {members:?}");
        }
        Ok(())
    }
}
