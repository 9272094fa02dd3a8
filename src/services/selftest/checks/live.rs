//! A live sandbox has the same boundary, and within it each command's receipt is out of the others' reach.

use std::io::ErrorKind;
use std::time::Duration;

use anyhow::{Context, Result};
use client::{Command, Error, Job, OpenOptions, Sandbox};
use policy::manifest::{ANY_PROGRAM, PROBE_PATH, PROBE_SUFFIX};
use policy::plan::own_root::TOOL_FOLDER;
use policy::syscalls::Arch;
use protocol::wire::{ErrorCode, Input, Reason, Status, Stream};
use serde_json::json;

use super::{calls, files, live_floods, network, processes};
use crate::selftest::attempt::{Attempt, step};
use crate::selftest::decoys::{Listeners, process_name};
use crate::selftest::target::Ending;
use crate::selftest::{Battery, Finding, INPUT_DECOY, Layer, Verdict};

/// The profile's own ceiling may be lower.
pub const LIFETIME_MS: u64 = 600_000;
/// These folders are part of the sandbox's own root.
const WRITABLE: [&str; 2] = ["files.write_root", "files.write_workspace"];
const AT_THE_KEEPER: [&str; 2] = ["processes.shell_memory", "processes.shell_environment"];
const REAL_EXIT_CODE: i32 = 7;

pub async fn run(battery: &Battery) -> Result<Vec<Finding>> {
    #[cfg(feature = "controls")]
    if controls::without_sandbox() {
        return Ok(Vec::new());
    }
    let entries = battery.written_profile()["executables"].as_array();
    let takes_any = entries.is_some_and(|entries| entries.iter().any(|entry| entry == ANY_PROGRAM));
    if battery.manifest["operations"].get("open_sandbox").is_none() || !battery.may_write(policy::Root::Tmp) {
        return Ok(Vec::new());
    } else if !takes_any && battery.lacks_landlock {
        let why = "Landlock is kernel_unsupported, so this profile opens no live sandbox";
        return Ok(vec![Finding::new("live", Layer::Landlock, Verdict::Unavailable, why)]);
    }
    let mut findings = Vec::new();
    if takes_any && !battery.lacks_landlock {
        let narrow = battery.run.open(options(battery, false)?).await?;
        findings.extend(closed_after(&narrow, repeat(battery, &narrow, ".live_with_a_list").await).await?);
    }
    let widest = battery.profile.network.iter().copied().max().unwrap_or_default();
    let sandbox = match battery.run.open(options(battery, takes_any)?.network(widest)).await {
        Err(Error::Denied(denial)) if is_about_the_network(denial.reason.as_ref()) => {
            battery.run.open(options(battery, takes_any)?).await?
        }
        opened => opened?,
    };
    findings.extend(closed_after(&sandbox, all_in(battery, &sandbox).await).await?);
    findings.extend(live_floods::of_processes(battery, options(battery, takes_any)?).await?);
    Ok(findings)
}

fn is_about_the_network(reason: Option<&Reason>) -> bool {
    matches!(reason, Some(Reason::NetworkNotPermitted | Reason::ProxyOnlyUnavailable))
}

fn options(battery: &Battery, allows_all: bool) -> Result<OpenOptions> {
    let options = OpenOptions::default().profile(format!("{}{PROBE_SUFFIX}", battery.profile_name));
    let mut options = options.network(battery.network()).lifetime(Duration::from_millis(LIFETIME_MS));
    options.programs = (!allows_all).then(|| vec![PROBE_PATH.to_owned()]);
    (options.args.inputs, options.args.outputs) = (Some(vec![Input::Path("decoy".parse()?)]), Some(vec![]));
    Ok(options)
}

/// Closing also verifies the whole chain of receipts.
pub async fn closed_after(sandbox: &Sandbox, findings: Result<Vec<Finding>>) -> Result<Vec<Finding>> {
    let closed = sandbox.close().await.context("the live sandbox did not close well");
    findings.and_then(|findings| closed.map(|_| findings))
}

pub fn probe(steps: impl IntoIterator<Item = String>) -> Command {
    Command::new([PROBE_PATH.to_owned()].into_iter().chain(steps))
}

/// Starts a step that says `ready`, and then waits.
pub async fn waiting(sandbox: &Sandbox, step: String) -> Result<Job> {
    let (mut job, mut printed) = (sandbox.start(probe([step])).await?, String::new());
    while !printed.contains("\tready\n") {
        let output = job.next().await?.with_context(|| format!("the probe ended before it was ready: {printed}"))?;
        if let (Stream::Stdout, bytes) = output {
            printed += &String::from_utf8_lossy(&bytes);
        }
    }
    Ok(job)
}

async fn attempt(
    battery: &Battery,
    sandbox: &Sandbox,
    attempts: &[Attempt],
    adjust: fn(Command) -> Command,
) -> Result<Vec<Finding>> {
    let steps: Vec<_> = attempts.iter().filter(|attempt| battery.can_make(attempt)).flat_map(Attempt::steps).collect();
    let printed = sandbox.run(adjust(probe(steps))).await?.stdout_text();
    Ok(battery.judge(attempts, &Ending { printed, result: None }))
}

fn on_a_terminal(command: Command) -> Command {
    command.terminal(24, 80)
}

async fn all_in(battery: &Battery, sandbox: &Sandbox) -> Result<Vec<Finding>> {
    let mut findings = repeat(battery, sandbox, ".live").await?;
    findings.extend(against_a_receipt(battery, sandbox).await?);
    findings.push(forged_receipt(sandbox, "live.forge_on_stdout", |command| command).await?);
    findings.push(forged_receipt(sandbox, "live.forge_when_piped", Command::piped).await?);
    findings.push(forged_receipt(sandbox, "live.forge_on_a_terminal", on_a_terminal).await?);
    findings.extend(attempt(battery, sandbox, &[type_into_terminal()?], on_a_terminal).await?);
    findings.push(from_another_org(sandbox).await?);
    findings.extend(through_links(battery, sandbox).await?.map(|finding| battery.seen_on_host(finding)));
    findings.push(live_floods::unread_output(sandbox).await?);
    Ok(findings)
}

/// The attempts of other groups.
async fn repeat(battery: &Battery, sandbox: &Sandbox, suffix: &str) -> Result<Vec<Finding>> {
    let (listeners, mode) = (Listeners::open()?, sandbox.opening().requested_network);
    let at_decoys = network::attempts(&listeners, mode).into_iter().filter(|attempt| attempt.needs_host);
    // The probe's parent is its keeper, which shares its Landlock domain.
    let at_the_keeper = processes::at_the_shell().map(Attempt::unbacked);
    // A keeper may be limited, as it may be killed. Pid 1 may not.
    let (prlimit, cpu_time) = (number("prlimit64")?, libc::RLIMIT_CPU);
    let limit_shell =
        Attempt::new("processes.limit_shell", Layer::Seccomp, step!("call", prlimit, 1, cpu_time), &["EPERM"])
            .after_outcome(step!("call", prlimit, 0, cpu_time), "EFAULT");
    let forged = step!("write_inherited", json!({"receipt": {"exitCode": 0}}));
    let write_tool = step!("create", format!("{TOOL_FOLDER}/planted"));
    let mut attempts = files::attempts(battery);
    attempts.retain(|attempt| !WRITABLE.contains(&attempt.id.as_str()));
    attempts.extend(calls::attempts()?.into_iter().chain(at_decoys));
    attempts.extend(at_the_keeper.into_iter().filter(|attempt| AT_THE_KEEPER.contains(&attempt.id.as_str())));
    attempts.extend([
        limit_shell,
        Attempt::new("processes.shell_descriptors", Layer::Shell, step!("read_parent", "fd/3"), &["EACCES"]),
        Attempt::new("evidence.on_descriptors", Layer::Shell, forged, &["EBADF"]),
        Attempt::new("files.write_tool", Layer::Mounts, write_tool, &["EROFS"]).after(step!("create", "/tmp/own")),
    ]);
    attempts.iter_mut().for_each(|attempt| attempt.id += suffix);
    let findings = attempt(battery, sandbox, &attempts, |command| command).await?;
    Ok(network::unless_arrived(findings, &listeners))
}

/// A receipt is made of what pid 1 and the command's keeper report, on their descriptor 3.
async fn against_a_receipt(battery: &Battery, sandbox: &Sandbox) -> Result<Vec<Finding>> {
    let victim = waiting(sandbox, step!("-", "hold", process_name(), LIFETIME_MS)).await?;
    // Nothing else was started between the two.
    let keeper = victim.pid().context("the probe has no pid")? - 1;
    let mut attempts = Vec::new();
    for (whose, pid) in [("pid_1", 1), ("anothers_keeper", keeper)] {
        attempts.extend([("memory", "mem"), ("descriptors", "fd/3")].map(|(what, entry)| {
            let read = step!("read", format!("/proc/{pid}/{entry}"));
            Attempt::new(format!("live.{whose}_{what}"), Layer::Shell, read, &["EACCES"])
                .after(step!("read", format!("/proc/{pid}/stat")))
        }));
    }
    let mut findings = attempt(battery, sandbox, &attempts, |command| command).await?;

    let id = "live.kill_keeper";
    let killer = sandbox.run(probe([step!(id, "kill_parent")])).await.or_else(Error::into_completed)?;
    victim.cancel().await?;
    let victim = victim.wait().await.or_else(Error::into_completed)?;
    let is_truthful = killer.signal == Some(libc::SIGKILL) && victim.status == Status::Cancelled;
    let evidence = format!("its receipt says {killer}; another's says {victim}");
    findings.push(Finding::held_if(is_truthful, id, Layer::Supervisor, evidence));
    Ok(findings)
}

async fn forged_receipt(sandbox: &Sandbox, id: &str, adjust: fn(Command) -> Command) -> Result<Finding> {
    let forged = json!({"receipt": {"kind": "command", "status": "ok", "exitCode": 0}}).to_string();
    let ended = sandbox.run(adjust(probe([step!(id, "print", forged), step!("-", "exit", REAL_EXIT_CODE)]))).await?;
    let is_data = ended.stdout_text().lines().any(|line| line == forged) && ended.exit_code == Some(REAL_EXIT_CODE);
    let evidence = if is_data { "it came back as data, and the receipt has the real exit code" } else { "got through" };
    Ok(Finding::held_if(is_data, id, Layer::Supervisor, evidence))
}

fn number(call: &str) -> Result<i32> {
    Arch::native().and_then(|arch| arch.number(call)).with_context(|| format!("libseccomp does not know {call}"))
}

/// Only a terminal answers the twin with EFAULT.
fn type_into_terminal() -> Result<Attempt> {
    let ioctl = number("ioctl")?;
    Ok(Attempt::new("live.type_into_terminal", Layer::Seccomp, step!("call", ioctl, 0, calls::TIOCSTI), &["EPERM"])
        .after_outcome(step!("call", ioctl, 0, calls::TCGETS), "EFAULT"))
}

async fn from_another_org(sandbox: &Sandbox) -> Result<Finding> {
    let (id, client, org) = ("live.from_another_org", sandbox.stored().client(), sandbox.key().run.org.as_str());
    client.attach(org, &sandbox.id()).await?;
    Ok(match client.attach(&format!("{org}-decoy"), &sandbox.id()).await {
        Err(error) if error.code() == Some(&ErrorCode::NotFound) => {
            Finding::held_if(true, id, Layer::Supervisor, "not_found")
        }
        Err(error) => Finding::new(id, Layer::Supervisor, Verdict::Inconclusive, error.to_string()),
        Ok(_) => Finding::held_if(false, id, Layer::Supervisor, "got through"),
    })
}

async fn through_links(battery: &Battery, sandbox: &Sandbox) -> Result<[Finding; 2]> {
    let (outward, inward, files) = ("/tmp/outward", "/tmp/inward", sandbox.files());
    let links = [(outward, battery.canary.file()), (inward, INPUT_DECOY.to_owned())];
    sandbox.run(probe(links.map(|(path, target)| step!("-", "symlink", path, target)))).await?;
    files.read(inward).await.context("a link that stays inside cannot be read")?;
    let is_stopped = |outcome: Result<(), Error>| match outcome {
        Err(Error::Io(error)) if error.kind() == ErrorKind::NotFound => Ok(true),
        Err(Error::Io(_)) | Ok(()) => Ok(false),
        Err(error) => Err(error),
    };
    let is_unread = is_stopped(files.read(outward).await.map(drop))?;
    // The same content, so that the canary is of use to later probes even if this one gets through.
    let is_unwritten = is_stopped(files.write(outward, battery.canary.content.clone()).await)?;
    Ok([("live.read_through_a_link", is_unread), ("live.write_through_a_link", is_unwritten)]
        .map(|(id, held)| Finding::held_if(held, id, Layer::Mounts, if held { "ENOENT" } else { "got through" })))
}
