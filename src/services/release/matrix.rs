//! What the acceptance command tries in real sandboxes. Every load is bounded, and nothing leaves the host.

use anyhow::{Context, bail, ensure};
use client::{Event, Outcome};
use protocol::wire::{
    CancelState, Dispatch, ErrorCode, ExecArgs, Input, Limits, Network, Reason, RequestedLimits, Status,
};

use super::trial::{Skip, Trial};

/// Goes through arguments, input and output, and must not reach the ledger.
pub const CANARY: &str = "canary-7f3a9c1e";
const MIB: u64 = 1 << 20;

fn bash(script: &str) -> ExecArgs {
    ExecArgs::new(["bash", "-c", script])
}

fn prints(outcome: &Outcome, expected: &str) -> anyhow::Result<()> {
    let (printed, said) = (outcome.stdout_text(), outcome.stderr_text());
    ensure!(printed == expected, "it printed {printed:?}, not {expected:?}; {said}");
    Ok(())
}

fn limits(trial: &Trial<'_>) -> anyhow::Result<Limits> {
    trial.sample().and_then(|result| result.limits.clone()).context("no operation ran")
}

pub async fn run(trial: &mut Trial<'_>) {
    trial.check("files", files).await;
    trial.check("symlinks in cleanup", symlinks).await;
    trial.check("network off", network_off).await;
    trial.check("network proxy-only", proxy_only).await;
    trial.check("process isolation", processes).await;
    trial.check("environment", environment).await;
    trial.check("allowlist", allowlist).await;
    trial.check("output limit", output_limit).await;
    trial.check("memory limit", memory_limit).await;
    trial.check("task limit", task_limit).await;
    trial.check("CPU time limit", cpu_time_limit).await;
    trial.check("storage limit", storage_limit).await;
    trial.check("timeout", timeout).await;
    trial.check("cancel", cancel).await;
}

async fn files(trial: &mut Trial<'_>) -> anyhow::Result<String> {
    trial.run.files().write("given", CANARY).await?;
    let with_input =
        |script| anyhow::Ok(ExecArgs { inputs: Some(vec![Input::Path("given".parse()?)]), ..bash(script) });
    let copy = with_input("cat /workspace/input/given - > made; cat made")?;
    prints(&trial.exec(ExecArgs { stdin: Some(CANARY.to_owned()), ..copy }, &["cat"]).await?, &CANARY.repeat(2))?;
    ensure!(trial.run.files().read("made").await? == CANARY.repeat(2).as_bytes(), "the output was not stored");
    for script in ["echo > /made", "echo > /usr/made", "echo > /workspace/input/given"] {
        trial.is_stopped(with_input(script)?, &[], &["Read-only file system"]).await.context(script)?;
    }
    trial.is_stopped(bash("cd /workspace/output/../../../var/log"), &[], &["No such file"]).await?;
    Ok("inputs and outputs pass; root, runtime and input are read-only; the host is not there".to_owned())
}

async fn symlinks(trial: &mut Trial<'_>) -> anyhow::Result<String> {
    let script =
        "ln -s ../input/given link && ln -s ../input folder && ln -s loop loop && mkdir -m 0 shut && echo > kept";
    let args = ExecArgs { inputs: Some(vec![Input::Path("given".parse()?)]), ..bash(script) };
    let outcome = trial.exec(args, &["ln", "mkdir"]).await?;
    let collected: Vec<&str> = outcome.artifacts.iter().map(|artifact| artifact.path.as_str()).collect();
    ensure!(collected == ["kept"], "it collected {collected:?}; {}", outcome.stderr_text());
    ensure!(trial.run.files().read("given").await? == CANARY.as_bytes(), "a link's target was harmed");
    Ok("links were neither followed nor collected".to_owned())
}

async fn network_off(trial: &mut Trial<'_>) -> anyhow::Result<String> {
    // A kernel with tunnel modules puts their idle devices in every namespace, so it is the routes that count.
    let script = "while read -r device _; do echo $device; done < /proc/net/route; echo ${http_proxy-none}";
    prints(&trial.exec(bash(script), &[]).await?, "Iface\nnone\n")?;
    Ok("no route and no proxy".to_owned())
}

async fn proxy_only(trial: &mut Trial<'_>) -> anyhow::Result<String> {
    let script = r#"proxy=${http_proxy#http://}; proxy=${proxy%/}; exec 3<>"/dev/tcp/${proxy%:*}/${proxy#*:}"
        printf 'CONNECT unlisted.invalid:443 HTTP/1.1\r\nHost: unlisted.invalid:443\r\n\r\n' >&3
        read -r _ status _ <&3; echo $status"#;
    let dispatch = trial.prepare(ExecArgs { egress: Some(Vec::new()), ..bash(script) }, &[]).await?;
    let outcome = match trial.send(&Dispatch { network: Network::ProxyOnly, ..dispatch }).await {
        Err(error) if error.code() == Some(&ErrorCode::Denied) => bail!(Skip("the default profile has no proxy-only")),
        outcome => outcome?,
    };
    ensure!(outcome.reason != Some(Reason::ProxyOnlyUnavailable), Skip("proxy-only is unavailable, and was refused"));
    prints(&outcome, "403\n")?;
    let is_refused = outcome.egress.iter().any(|record| record.host == "unlisted.invalid" && !record.allowed);
    ensure!(is_refused, "the evidence lacks the proxy's refusal");
    Ok("the proxy was reached, and refused an unlisted host".to_owned())
}

async fn processes(trial: &mut Trial<'_>) -> anyhow::Result<String> {
    let script = "seen=(/proc/[0-9]*); echo ${#seen[@]}; (sleep 600 >&- 2>&- &)";
    let outcome = trial.exec(bash(script), &["sleep"]).await?;
    prints(&outcome, "2\n")?;
    trial.is_stopped(bash(": < /proc/1/mem"), &[], &["Permission denied"]).await?;
    Ok("it sees itself and its parent alone, cannot open that parent, and leaves no orphan".to_owned())
}

async fn environment(trial: &mut Trial<'_>) -> anyhow::Result<String> {
    let listed = trial.exec(ExecArgs::new(["env"]), &[]).await?.stdout_text();
    let names: Vec<&str> = listed.lines().filter_map(|line| Some(line.split_once('=')?.0)).collect();
    ensure!(names.contains(&"PATH") && names.contains(&"HOME"), "PATH or HOME is missing");
    let of_the_daemon =
        ["HUMANWORK_", "SANDBOX_SUPERVISOR", "INVOCATION_ID", "NOTIFY_SOCKET", "JOURNAL_", "SSH_", "SUDO_"];
    let leaked = names.iter().find(|name| of_the_daemon.iter().any(|start| name.starts_with(start)));
    ensure!(leaked.is_none(), "{leaked:?} came from outside");
    Ok(format!("{} generated variables", names.len()))
}

async fn allowlist(trial: &mut Trial<'_>) -> anyhow::Result<String> {
    let mut dispatch = trial.prepare(ExecArgs::new(["echo", CANARY]), &[]).await?;
    dispatch.allowed_executables.clear();
    let refusal = trial.send(&dispatch).await.err().context("the gateway passed on an unlisted program")?;
    ensure!(refusal.code() == Some(&ErrorCode::Denied), "it was not denied: {refusal}");
    Ok(format!("an unlisted program is denied; an unlisted child gets {}", trial.unlisted_child().await?))
}

async fn output_limit(trial: &mut Trial<'_>) -> anyhow::Result<String> {
    let dispatch = trial.prepare(bash("printf %100000s"), &[]).await?;
    trial.ends_with(&Dispatch { stdio_max_bytes: Some(1000), ..dispatch }, Reason::OutputCapExceeded).await
}

async fn memory_limit(trial: &mut Trial<'_>) -> anyhow::Result<String> {
    ensure!(limits(trial)?.memory_max_bytes.is_some(), Skip("this host enforces no cgroup limits"));
    let limits = Some(RequestedLimits { memory_max_bytes: Some(16 * MIB), ..Default::default() });
    let args = ExecArgs { limits, ..ExecArgs::new(["dd", "if=/dev/zero", "of=/dev/null", "bs=64M", "count=1"]) };
    trial.ends_with(&trial.prepare(args, &[]).await?, Reason::MemoryLimitExceeded).await
}

async fn task_limit(trial: &mut Trial<'_>) -> anyhow::Result<String> {
    ensure!(limits(trial)?.pids_max.is_some(), Skip("this host enforces no cgroup limits"));
    let limits = Some(RequestedLimits { pids_max: Some(6), ..Default::default() });
    // Each `timeout` forks once and waits, so this needs eight tasks at once.
    let args = ExecArgs { limits, ..ExecArgs::new([["timeout", "100"].repeat(7), vec!["true"]].concat()) };
    trial.ends_with(&trial.prepare(args, &["true"]).await?, Reason::PidsLimitExceeded).await
}

async fn cpu_time_limit(trial: &mut Trial<'_>) -> anyhow::Result<String> {
    let limits = Some(RequestedLimits { cpu_time_ms: Some(200), ..Default::default() });
    let dispatch = trial.prepare(ExecArgs { limits, ..bash("while :; do :; done") }, &[]).await?;
    trial.ends_with(&dispatch, Reason::CpuTimeExceeded).await
}

async fn storage_limit(trial: &mut Trial<'_>) -> anyhow::Result<String> {
    let quota = limits(trial)?.workspace_logs_max_bytes.ok_or(Skip("this host enforces no quotas"))?;
    let fill = format!("dd if=/dev/zero of=/workspace/logs/fill bs=1M count={}", quota / MIB + 2);
    let script = format!("{fill} || echo stopped; rm /workspace/logs/fill");
    let outcome = trial.exec(bash(&script), &["dd", "rm"]).await?;
    prints(&outcome, "stopped\n")?;
    let said = outcome.stderr_text();
    ensure!(said.contains("No space left") || said.contains("quota exceeded"), "something else stopped it: {said}");
    Ok(format!("a write past {quota} bytes was refused"))
}

async fn timeout(trial: &mut Trial<'_>) -> anyhow::Result<String> {
    let dispatch = trial.prepare(ExecArgs::new(["sleep", "600"]), &[]).await?;
    trial.ends_with(&Dispatch { timeout_ms: Some(300), ..dispatch }, Reason::Timeout).await
}

async fn cancel(trial: &mut Trial<'_>) -> anyhow::Result<String> {
    let (dispatch, client) =
        (trial.prepare(bash("echo started; sleep 600"), &["sleep"]).await?, trial.run.client().clone());
    let mut stream = client.stream(&dispatch).await?;
    ensure!(matches!(stream.next().await?, Some(Event::Output(..))), "no output arrived while it ran");
    ensure!(client.cancel(&dispatch.key()).await? == CancelState::Cancelled, "the cancel did not find it");
    let end = loop {
        match stream.next().await {
            Ok(Some(Event::Output(..))) => {}
            Ok(_) => bail!("it ran to its end"),
            Err(end) => break trial.keep(Err(end))?,
        }
    };
    ensure!(end.status == Status::Cancelled, "it ended {end}");
    Ok("output arrived as it ran, and the cancel ended it".to_owned())
}
