//! Stops a live sandbox's processes for a moment, so that its files hold still.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::ensure;

use super::{FrozenWork, KILL_PATIENCE};
use crate::Sandbox;
use crate::usage::Census;

const STOP_LOOK: Duration = Duration::from_millis(1);

/// `work` hears of a failure to stop them. The error here is a failure to let them go on.
pub fn during(sandbox: &Sandbox, work: FrozenWork) -> anyhow::Result<()> {
    work(stop(sandbox).map(|()| sandbox));
    match &sandbox.resources.cgroup {
        Some(cgroup) => Ok(cgroup.thaw()?),
        None => sandbox.gate.signal(-1, libc::SIGCONT),
    }
}

fn stop(sandbox: &Sandbox) -> anyhow::Result<()> {
    if let Some(cgroup) = &sandbox.resources.cgroup {
        ensure!(cgroup.freeze()?, "the sandbox's processes do not stop");
        return Ok(());
    }
    // Development mode has only signals, which a parent can notice.
    sandbox.gate.signal(-1, libc::SIGSTOP)?;
    let began = Instant::now();
    while Census::take(&sandbox.view, 0)?.unstopped > 0 {
        ensure!(began.elapsed() < KILL_PATIENCE, "the sandbox's processes do not stop");
        sleep(STOP_LOOK);
    }
    Ok(())
}
