//! One sandbox's cgroup. Every write reports its error, and every limit is read back.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::fcntl::{OFlag, openat};
use nix::poll::PollFlags;
use nix::sys::stat::{Mode, mkdirat};
use nix::unistd::{UnlinkatFlags, unlinkat};
use policy::limits::ProfileLimits;
use protocol::wire::IoMax;
use sys::process::wait_for;

use super::delegation::Branch;
use super::{is_absent, open_folder, read_text};

const EVENT_PATIENCE: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub struct Cgroup {
    name: String,
    pub folder: Arc<OwnedFd>,
}

/// The limits as the kernel reports them. An unlimited one cannot be read into this.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CgroupLimits {
    pub pids_max: u64,
    pub memory_max_bytes: u64,
    pub cpu_max: String,
    pub io_max: Vec<IoMax>,
}

/// Totals that only grow.
#[derive(Clone, Copy, Debug, Default)]
pub struct Totals {
    pub user: Duration,
    pub system: Duration,
    /// Held back by `cpu.max`, added up over the CPUs.
    pub throttled: Duration,
    pub io_calls: u64,
    pub read_bytes: u64,
    pub written_bytes: u64,
}

/// What the kernel saw of a sandbox's whole life.
#[derive(Clone, Copy, Debug)]
pub struct Extremes {
    pub memory_peak_bytes: Option<u64>,
    pub pids_peak: Option<u64>,
    pub killed_for_memory: Option<OutOfMemory>,
    pub fork_refused: bool,
}

/// How often the kernel has said no.
#[derive(Clone, Copy, Debug, Default)]
pub struct Refusals {
    pub memory_kills: u64,
    /// Times that the sandbox's own memory ran out.
    pub memory_full: u64,
    pub forks: u64,
}

impl Refusals {
    pub fn since(self, earlier: Self) -> Self {
        Self {
            memory_kills: self.memory_kills.saturating_sub(earlier.memory_kills),
            memory_full: self.memory_full.saturating_sub(earlier.memory_full),
            forks: self.forks.saturating_sub(earlier.forks),
        }
    }

    pub fn killed_for_memory(self) -> Option<OutOfMemory> {
        (self.memory_kills > 0).then_some(if self.memory_full > 0 { OutOfMemory::Own } else { OutOfMemory::Shared })
    }
}

/// Whose memory ran out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OutOfMemory {
    Own,
    /// The host's, or that of a cgroup around the sandbox.
    Shared,
}

/// What a sandbox holds now.
#[derive(Clone, Copy, Debug)]
pub struct Memory {
    /// What its programs allocated, shared memory included.
    pub own_bytes: u64,
    /// All but the caches.
    pub pinned_bytes: u64,
}

/// The sum of a key's values in a file of `key value` lines or of `key=value` words.
fn total(text: &str, key: &str) -> u64 {
    let lines = text.lines().filter_map(|line| line.strip_prefix(key)?.strip_prefix(' '));
    let words = text.split_whitespace().filter_map(|word| word.strip_prefix(key)?.strip_prefix('='));
    lines.chain(words).filter_map(|value| value.parse::<u64>().ok()).sum()
}

impl CgroupLimits {
    pub fn planned(limits: &ProfileLimits, disk: Option<(u32, u32)>) -> Self {
        let (bytes, ops) = (limits.io_bytes_per_second, limits.io_ops_per_second);
        let io_max =
            disk.map(|(major, minor)| IoMax { major, minor, rbps: bytes, wbps: bytes, riops: ops, wiops: ops });
        let ProfileLimits { pids_max, memory_max_bytes, cpu_max, .. } = *limits;
        Self { pids_max, memory_max_bytes, cpu_max: cpu_max.to_string(), io_max: io_max.into_iter().collect() }
    }
}

impl Cgroup {
    pub fn create(branch: &Branch, name: String) -> io::Result<Self> {
        mkdirat(&branch.folder, name.as_str(), Mode::S_IRWXU | Mode::S_IRGRP | Mode::S_IXGRP)?;
        Self::open(branch, name.clone()).inspect_err(|_| {
            let _ = unlinkat(&branch.folder, name.as_str(), UnlinkatFlags::RemoveDir);
        })
    }

    pub fn open(branch: &Branch, name: String) -> io::Result<Self> {
        Ok(Self { folder: Arc::new(open_folder(branch.folder.as_fd(), &name)?), name })
    }

    fn read(&self, file: &str) -> io::Result<String> {
        read_text(self.folder.as_fd(), file)
    }

    fn number(&self, file: &str) -> io::Result<u64> {
        let text = self.read(file)?;
        text.trim().parse().map_err(|_| io::Error::other(format!("{file} is {text:?}")))
    }

    fn write(&self, file: &str, value: impl ToString) -> io::Result<()> {
        let opened = openat(&*self.folder, file, OFlag::O_WRONLY | OFlag::O_CLOEXEC, Mode::empty());
        let written =
            opened.map_err(io::Error::from).and_then(|fd| File::from(fd).write_all(value.to_string().as_bytes()));
        written.map_err(|error| io::Error::new(error.kind(), format!("{file}: {error}")))
    }

    /// The two limits that a request may narrow.
    pub fn limit_size(&self, limits: &CgroupLimits) -> io::Result<()> {
        self.write("pids.max", limits.pids_max)?;
        self.write("memory.max", limits.memory_max_bytes)
    }

    /// These come once the sandbox waits at the gate, so that building it does not use up its first period.
    pub fn limit_rates(&self, limits: &CgroupLimits) -> io::Result<()> {
        self.write("cpu.max", &limits.cpu_max)?;
        limits.io_max.iter().try_for_each(|IoMax { major, minor, rbps, wbps, riops, wiops }| {
            self.write("io.max", format!("{major}:{minor} rbps={rbps} wbps={wbps} riops={riops} wiops={wiops}"))
        })
    }

    /// No swap, and running out of memory ends the whole sandbox.
    pub fn bind_memory(&self) -> io::Result<()> {
        self.write("memory.oom.group", 1)?;
        let swap_max = match self.write("memory.swap.max", 0) {
            // A kernel that cannot count swap has no such file, which is harmless on a host without any.
            Err(error)
                if error.kind() == io::ErrorKind::NotFound && nix::sys::sysinfo::sysinfo()?.swap_total() == 0 =>
            {
                0
            }
            written => written.and_then(|()| self.number("memory.swap.max"))?,
        };
        if swap_max == 0 && self.number("memory.oom.group")? == 1 {
            return Ok(());
        }
        Err(io::Error::other("memory.swap.max or memory.oom.group did not keep its value"))
    }

    pub fn limits(&self) -> io::Result<CgroupLimits> {
        let io_line = |line: &str| {
            let (major, minor) = line.split(' ').next()?.split_once(':')?;
            let [rbps, wbps, riops, wiops] = ["rbps", "wbps", "riops", "wiops"].map(|key| total(line, key));
            Some(IoMax { major: major.parse().ok()?, minor: minor.parse().ok()?, rbps, wbps, riops, wiops })
        };
        Ok(CgroupLimits {
            pids_max: self.number("pids.max")?,
            memory_max_bytes: self.number("memory.max")?,
            cpu_max: self.read("cpu.max")?.trim().to_owned(),
            io_max: self.read("io.max")?.lines().filter_map(io_line).collect(),
        })
    }

    /// Writeback stays throttled after the processes are gone, and a throttled write delays a kill.
    pub fn lift_io_limit(&self, (major, minor): (u32, u32)) -> io::Result<()> {
        self.write("io.max", format!("{major}:{minor} rbps=max wbps=max riops=max wiops=max"))
    }

    pub fn members(&self) -> io::Result<Vec<i32>> {
        Ok(self.read("cgroup.procs")?.lines().filter_map(|pid| pid.parse().ok()).collect())
    }

    pub fn cpu_time(&self) -> io::Result<Duration> {
        self.read("cpu.stat").map(|cpu| Duration::from_micros(total(&cpu, "usage_usec")))
    }

    pub fn totals(&self) -> io::Result<Totals> {
        let (cpu, io) = (self.read("cpu.stat")?, self.read("io.stat")?);
        let [user, system, throttled] =
            ["user_usec", "system_usec", "throttled_usec"].map(|key| Duration::from_micros(total(&cpu, key)));
        // A loop device's traffic shows again on the disk under it.
        let busiest = |key| io.lines().map(|device| total(device, key)).max().unwrap_or(0);
        let io_calls = busiest("rios").max(busiest("wios"));
        Ok(Totals {
            user,
            system,
            throttled,
            io_calls,
            read_bytes: busiest("rbytes"),
            written_bytes: busiest("wbytes"),
        })
    }

    pub fn memory(&self) -> io::Result<Memory> {
        let stat = self.read("memory.stat")?;
        let [anon, shmem, file, slab] = ["anon", "shmem", "file", "slab_reclaimable"].map(|key| total(&stat, key));
        let pinned_bytes = (self.number("memory.current")? + shmem).saturating_sub(file + slab);
        Ok(Memory { own_bytes: anon + shmem, pinned_bytes })
    }

    pub fn memory_events(&self) -> io::Result<File> {
        Ok(openat(&*self.folder, "memory.events", OFlag::O_CLOEXEC, Mode::empty())?.into())
    }

    pub fn set_memory_high(&self, bytes: u64) -> io::Result<()> {
        self.write("memory.high", bytes)
    }

    pub fn refusals(&self) -> io::Result<Refusals> {
        // `oom_kill` counts any killer's victims. `oom` counts only for the cgroup whose limit was reached.
        let (events, forks) = (self.read("memory.events")?, total(&self.read("pids.events")?, "max"));
        Ok(Refusals { memory_kills: total(&events, "oom_kill"), memory_full: total(&events, "oom"), forks })
    }

    pub fn extremes(&self) -> io::Result<Extremes> {
        let refusals = self.refusals()?;
        Ok(Extremes {
            memory_peak_bytes: self.number("memory.peak").ok(),
            pids_peak: self.number("pids.peak").ok(),
            killed_for_memory: refusals.killed_for_memory(),
            fork_refused: refusals.forks > 0,
        })
    }

    /// From now on, running out of memory ends one process.
    pub fn kill_one_for_memory(&self) -> io::Result<()> {
        self.write("memory.oom.group", 0)
    }

    /// Whether the kernel came to report that every process has stopped.
    pub fn freeze(&self) -> io::Result<bool> {
        self.write("cgroup.freeze", 1).and_then(|()| self.await_event("frozen 1"))
    }

    pub fn thaw(&self) -> io::Result<()> {
        self.write("cgroup.freeze", 0)
    }

    pub fn kill(&self) -> io::Result<()> {
        self.write("cgroup.kill", 1)
    }

    /// Whether the kernel came to report that no process is left.
    pub fn await_empty(&self) -> io::Result<bool> {
        self.await_event("populated 0")
    }

    fn await_event(&self, line: &str) -> io::Result<bool> {
        let events = File::from(openat(&*self.folder, "cgroup.events", OFlag::O_CLOEXEC, Mode::empty())?);
        let (deadline, mut text) = (Instant::now() + EVENT_PATIENCE, [0; 128]);
        loop {
            let length = events.read_at(&mut text, 0)?;
            if text[..length].split(|byte| *byte == b'\n').any(|found| found == line.as_bytes()) {
                return Ok(true);
            }
            if !wait_for(events.as_fd(), PollFlags::POLLPRI, deadline.saturating_duration_since(Instant::now()))? {
                return Ok(false);
            }
        }
    }

    /// Removes it, and sees that it is gone.
    pub fn remove(&self, branch: &Branch) -> io::Result<()> {
        unlinkat(&branch.folder, self.name.as_str(), UnlinkatFlags::RemoveDir)?;
        is_absent(branch.folder.as_fd(), &self.name)
    }
}
