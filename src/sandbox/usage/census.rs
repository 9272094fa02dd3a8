//! Counts a running sandbox's processes through its own `/proc`.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use nix::dir::Dir;
use nix::fcntl::OFlag;
use nix::sys::stat::Mode;
use sys::process::Account;

use crate::host::read_text;
use crate::observe::{View, field};

/// The unit of `/proc/PID/stat` on both architectures.
const TICK: Duration = Duration::from_millis(10);
const SHELL_PID: u32 = 1;

#[derive(Clone, Copy, Debug, Default)]
pub struct Census {
    /// A process that dies with pid 1 is in nobody's account afterwards.
    pub account: Account,
    /// The payload's, without those that have ended.
    pub processes: u64,
    /// The threads that run, or wait for a CPU.
    pub runnable: u64,
    /// The payload's processes that have neither stopped nor ended.
    pub unstopped: u64,
    /// Resident memory that no file backs.
    pub anonymous_bytes: u64,
}

fn ids_in(folder: BorrowedFd<'_>, path: &str) -> Vec<u32> {
    let Ok(mut listing) = Dir::openat(folder, path, OFlag::O_DIRECTORY | OFlag::O_CLOEXEC, Mode::empty()) else {
        return Vec::new();
    };
    listing.iter().flatten().filter_map(|entry| entry.file_name().to_str().ok()?.parse().ok()).collect()
}

/// The fields from the state on. The name before the last parenthesis is the payload's to choose.
fn fields(stat: &str) -> impl Iterator<Item = &str> {
    stat.rsplit(')').next().unwrap_or_default().split_whitespace()
}

impl Census {
    /// Stops looking for runnable threads once it has found `enough`.
    pub fn take(view: &View, enough: u64) -> nix::Result<Self> {
        let folder = view.find("/proc", OFlag::O_DIRECTORY)?;
        let read = |path: String| read_text(folder.as_fd(), &path).unwrap_or_default();
        let mut census = Self::default();
        for pid in ids_in(folder.as_fd(), ".") {
            let (stat, status) = (read(format!("{pid}/stat")), read(format!("{pid}/status")));
            if let [user, system, children_user, children_system] =
                fields(&stat).skip(11).take(4).flat_map(str::parse).collect::<Vec<u32>>()[..]
            {
                census.account.user += TICK * user.saturating_add(children_user);
                census.account.system += TICK * system.saturating_add(children_system);
            }
            let bytes = |name| field(&status, name).trim_end_matches(" kB").parse::<u64>().unwrap_or(0) * 1024;
            census.account.max_rss_bytes = census.account.max_rss_bytes.max(bytes("VmHWM"));
            census.anonymous_bytes += bytes("RssAnon");
            let (state, is_threaded) = (fields(&stat).next(), !matches!(field(&status, "Threads"), "" | "0" | "1"));
            census.processes +=
                u64::from(pid != SHELL_PID && (is_threaded || !matches!(state, None | Some("Z" | "X"))));
            census.unstopped += u64::from(pid != SHELL_PID && matches!(state, Some("R" | "S")));
            if !is_threaded {
                census.runnable += u64::from(state == Some("R"));
            } else if census.runnable < enough {
                let threads = ids_in(folder.as_fd(), &format!("{pid}/task")).into_iter();
                let runnable = threads.filter(|id| fields(&read(format!("{pid}/task/{id}/stat"))).next() == Some("R"));
                census.runnable += runnable.take((enough - census.runnable) as usize).count() as u64;
            }
        }
        Ok(census)
    }
}
