//! What a sandbox has used since GO: from its cgroup, or in development mode from its processes.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use nix::dir::Dir;
use nix::fcntl::OFlag;

use super::observe::{View, field};
use super::resources::Resources;
use crate::host::cgroup::{Cgroup, Extremes, Totals};
use crate::host::read_text;
use crate::sys::process::Account;
use crate::wire::Usage;

/// The unit of `/proc/PID/stat` on both architectures.
const TICK: Duration = Duration::from_millis(10);

/// What building the sandbox used. A shell at the gate is asleep, so it still holds at GO.
#[derive(Clone, Copy, Debug)]
pub struct Baseline(Totals);

impl Baseline {
    pub fn read(resources: &Resources) -> anyhow::Result<Self> {
        Ok(Self(match (&resources.cgroup, &resources.shell) {
            (Some(cgroup), _) => cgroup.totals()?,
            (None, Some(shell)) => Totals { system: shell.cpu_time()?, ..Totals::default() },
            (None, None) => Totals::default(),
        }))
    }

    pub fn meter(&self, resources: &Resources, view: &Arc<View>) -> Meter {
        Meter { before: self.0.user + self.0.system, cgroup: resources.cgroup.clone(), view: Arc::clone(view) }
    }

    /// The usage of a sandbox whose processes are gone.
    pub fn usage(&self, resources: &Resources, account: Option<Account>) -> anyhow::Result<(Usage, Option<Extremes>)> {
        let cgroup = resources.cgroup.as_ref();
        let (totals, extremes) =
            (cgroup.map(|cgroup| cgroup.totals()).transpose()?, cgroup.map(|cgroup| cgroup.extremes()).transpose()?);
        let reaped = account.unwrap_or_default();
        let (user, system) = totals.map_or((reaped.user, reaped.system), |totals| (totals.user, totals.system));
        // The kernel knows the sum exactly, and splits it by sampling.
        let spent = (user + system).saturating_sub(self.0.user + self.0.system);
        let user = user.saturating_sub(self.0.user).min(spent);
        let usage = Usage {
            cpu_user_us: user.as_micros() as u64,
            cpu_system_us: (spent - user).as_micros() as u64,
            memory_peak_bytes: extremes.and_then(|extremes| extremes.memory_peak_bytes),
            max_rss_bytes: account.map(|account| account.max_rss_bytes),
            pids_peak: extremes.and_then(|extremes| extremes.pids_peak),
            io_read_bytes: totals.map(|totals| totals.read_bytes.saturating_sub(self.0.read_bytes)),
            io_write_bytes: totals.map(|totals| totals.written_bytes.saturating_sub(self.0.written_bytes)),
            ..Usage::default()
        };
        Ok((usage, extremes))
    }
}

/// Reads the CPU time of a running sandbox.
#[derive(Clone)]
pub struct Meter {
    before: Duration,
    cgroup: Option<Cgroup>,
    view: Arc<View>,
}

impl Meter {
    pub fn cpu_time(&self) -> anyhow::Result<Duration> {
        let total = match &self.cgroup {
            Some(cgroup) => cgroup.cpu_time()?,
            None => sample(&self.view).map(|account| account.user + account.system)?,
        };
        Ok(total.saturating_sub(self.before))
    }
}

/// Adds up the processes of a running sandbox. One that dies with pid 1 is in nobody's account afterwards.
pub fn sample(view: &View) -> anyhow::Result<Account> {
    let processes = view.find("/proc", OFlag::O_DIRECTORY)?;
    let mut account = Account::default();
    for entry in Dir::from_fd(processes.try_clone()?)?.iter().flatten() {
        let Some(pid) = entry.file_name().to_str().ok().and_then(|name| name.parse::<u32>().ok()) else { continue };
        let read = |name| read_text(processes.as_fd(), &format!("{pid}/{name}")).unwrap_or_default();
        // The name before the last parenthesis is the payload's to choose.
        let stat = read("stat");
        let fields = stat.rsplit(')').next().unwrap_or_default().split(' ').skip(12);
        if let [user, system, children_user, children_system] =
            fields.take(4).flat_map(str::parse).collect::<Vec<u32>>()[..]
        {
            account.user += TICK * user.saturating_add(children_user);
            account.system += TICK * system.saturating_add(children_system);
        }
        let peak_kib = field(&read("status"), "VmHWM").trim_end_matches(" kB").parse::<u64>().unwrap_or(0);
        account.max_rss_bytes = account.max_rss_bytes.max(peak_kib * 1024);
    }
    Ok(account)
}

/// The larger of two accounts of one sandbox, each of which may have missed something.
pub fn fuller(reaped: Option<Account>, sampled: Option<Account>) -> Option<Account> {
    let max_rss_bytes = reaped.iter().chain(&sampled).map(|account| account.max_rss_bytes).max()?;
    let busier = reaped.into_iter().chain(sampled).max_by_key(|account| account.user + account.system)?;
    Some(Account { max_rss_bytes, ..busier })
}
