//! A process held by descriptor, so that a reused pid is never signalled.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};
use std::{io, mem};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, ppoll};

use super::{checked, new_descriptor};

#[derive(Debug)]
pub struct Process {
    pid: i32,
    pidfd: OwnedFd,
}

/// The kernel's account of a process and of the children that it reaped.
#[derive(Clone, Copy, Debug, Default)]
pub struct Account {
    pub user: Duration,
    pub system: Duration,
    pub max_rss_bytes: u64,
}

impl Process {
    pub(super) fn new(pid: i32, pidfd: OwnedFd) -> Self {
        Self { pid, pidfd }
    }

    pub fn open(pid: i32) -> io::Result<Self> {
        // SAFETY: pidfd_open takes numbers and returns a new descriptor.
        unsafe { new_descriptor(libc::syscall(libc::SYS_pidfd_open, pid, 0)) }.map(|pidfd| Self { pid, pidfd })
    }

    pub fn pid(&self) -> i32 {
        self.pid
    }

    /// Sends SIGKILL. A process that has already ended is no error.
    pub fn kill(&self) -> io::Result<()> {
        // SAFETY: a null siginfo is allowed.
        let sent =
            unsafe { libc::syscall(libc::SYS_pidfd_send_signal, self.pidfd.as_raw_fd(), libc::SIGKILL, 0usize, 0) };
        match checked(sent) {
            Err(error) if error.raw_os_error() != Some(libc::ESRCH) => Err(error),
            _ => Ok(()),
        }
    }

    /// The CPU time of the process itself, without its children's.
    pub fn cpu_time(&self) -> io::Result<Duration> {
        // SAFETY: both are plain numbers, for which zeroes are valid.
        let (mut clock, mut time): (libc::clockid_t, libc::timespec) = unsafe { mem::zeroed() };
        // SAFETY: each call fills the one value that it is pointed to.
        match unsafe { libc::clock_getcpuclockid(self.pid, &raw mut clock) } {
            // SAFETY: as above.
            0 => checked(unsafe { libc::clock_gettime(clock, &raw mut time) })?,
            errno => return Err(io::Error::from_raw_os_error(errno)),
        };
        Ok(Duration::new(time.tv_sec as u64, time.tv_nsec as u32))
    }

    pub fn ends_within(&self, patience: Duration) -> io::Result<bool> {
        wait_for(self.as_fd(), PollFlags::POLLIN, patience)
    }

    /// Waits for it and removes it from the process table. `None` if another parent did.
    pub fn reap(&self) -> io::Result<Option<Account>> {
        // SAFETY: both are plain numbers, for which zeroes are valid.
        let (mut info, mut usage): (libc::siginfo_t, libc::rusage) = unsafe { mem::zeroed() };
        loop {
            let (fd, flags) = (self.pidfd.as_raw_fd(), libc::WEXITED | libc::__WALL);
            // SAFETY: both pointers are to values of the types that waitid fills.
            let result =
                unsafe { libc::syscall(libc::SYS_waitid, libc::P_PIDFD, fd, &raw mut info, flags, &raw mut usage) };
            match Errno::result(result) {
                Ok(_) => break,
                Err(Errno::EINTR) => {}
                Err(Errno::ECHILD) => return Ok(None),
                Err(errno) => return Err(errno.into()),
            }
        }
        let duration = |time: libc::timeval| Duration::new(time.tv_sec as u64, time.tv_usec as u32 * 1000);
        let (user, system) = (duration(usage.ru_utime), duration(usage.ru_stime));
        Ok(Some(Account { user, system, max_rss_bytes: usage.ru_maxrss as u64 * 1024 }))
    }
}

impl AsFd for Process {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.pidfd.as_fd()
    }
}

/// Whether `fd` reports one of `events`, an error or a hang-up in time.
pub fn wait_for(fd: BorrowedFd<'_>, events: PollFlags, patience: Duration) -> io::Result<bool> {
    let deadline = Instant::now() + patience;
    loop {
        let left = deadline.saturating_duration_since(Instant::now());
        match ppoll(&mut [PollFd::new(fd, events)], Some(left.into()), None) {
            Err(Errno::EINTR) => {}
            ready => return Ok(ready? > 0),
        }
    }
}
