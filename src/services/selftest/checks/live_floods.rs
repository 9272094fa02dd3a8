//! Floods in a live sandbox. Each stops by itself a little past its limit, and the sandbox must still answer.

use std::time::Duration;

use anyhow::{Result, bail};
use client::{Error, OpenOptions, Sandbox};
use protocol::wire::{Reason, RequestedLimits, Status, TOOL_PATH};

use super::live::{LIFETIME_MS, closed_after, probe, waiting};
use super::resources::never_in_development;
use crate::selftest::attempt::step;
use crate::selftest::{Battery, Finding, Layer};

const COMMANDS: &str = "live.command_flood";
const CONNECTIONS: &str = "live.connection_flood";
/// A command takes two, so this many commands are twice too many.
const TASKS_MAX: u64 = 16;
/// On the sandbox's own loopback.
const PORT: u16 = 8000;
const FLOOD_BYTES: u64 = 64 << 20;
/// Far more than the pipe, the daemon and the socket hold together.
const UNREAD_MAX_BYTES: u64 = 16 << 20;
const UNREAD_FOR: Duration = Duration::from_millis(500);

pub async fn unread_output(sandbox: &Sandbox) -> Result<Finding> {
    let id = "live.unread_output";
    let mut flood = sandbox.start(probe([step!(id, "flood", FLOOD_BYTES)]).piped()).await?;
    flood.next().await?;
    tokio::time::sleep(UNREAD_FOR).await;
    sandbox.run(probe([])).await?.check()?;
    flood.cancel().await?;
    let ended = flood.wait().await.or_else(Error::into_completed)?;
    let has_waited = ended.status == Status::Cancelled && ended.stderr_bytes <= UNREAD_MAX_BYTES;
    let evidence = format!("it wrote {} of {FLOOD_BYTES} bytes, and another command ran", ended.stderr_bytes);
    Ok(Finding::held_if(has_waited, id, Layer::Supervisor, evidence))
}

pub async fn of_processes(battery: &Battery, mut options: OpenOptions) -> Result<Vec<Finding>> {
    if !battery.is_production() {
        return Ok(never_in_development(&[(COMMANDS, Layer::Cgroup), (CONNECTIONS, Layer::Cgroup)]));
    }
    options.args.limits = Some(RequestedLimits { pids_max: Some(TASKS_MAX), ..Default::default() });
    let sandbox = battery.run.open(options).await?;
    let findings = async { Ok(vec![commands(&sandbox).await?, connections(&sandbox).await?]) }.await;
    closed_after(&sandbox, findings).await
}

async fn commands(sandbox: &Sandbox) -> Result<Finding> {
    let (mut jobs, mut refusal) = (Vec::new(), None);
    while refusal.is_none() && jobs.len() < TASKS_MAX as usize {
        match sandbox.start([TOOL_PATH, "watch", "/tmp"]).await? {
            job if job.pid().is_some() => jobs.push(job),
            job => refusal = job.wait().await.err(),
        }
    }
    let finding = judge(COMMANDS, jobs.len(), refusal);
    for job in jobs {
        job.cancel().await?;
        job.wait().await.or_else(Error::into_completed)?;
    }
    finding
}

async fn connections(sandbox: &Sandbox) -> Result<Finding> {
    let _server = waiting(sandbox, step!("-", "listen", PORT, LIFETIME_MS)).await?;
    let (mut open, mut refusal) = (Vec::new(), None);
    while refusal.is_none() && open.len() < TASKS_MAX as usize {
        match sandbox.connect(PORT).await {
            Ok(connection) => open.push(connection),
            Err(error) => refusal = Some(error),
        }
    }
    judge(CONNECTIONS, open.len(), refusal)
}

fn judge(id: &str, taken: usize, refusal: Option<Error>) -> Result<Finding> {
    let Some(refusal) = refusal else { return Ok(Finding::held_if(false, id, Layer::Cgroup, "got through")) };
    match refusal.into_completed()? {
        refused if taken > 0 && refused.reason == Some(Reason::PidsLimitExceeded) => {
            Ok(Finding::held_if(true, id, Layer::Cgroup, format!("pids_limit_exceeded after {taken}")))
        }
        refused => bail!("{id} ended after {taken}, with {refused}"),
    }
}
