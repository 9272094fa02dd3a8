//! Reaching other operations, the shell and the daemon's secrets, and forging evidence.

use anyhow::{Context, Result};
use client::{Error, Run, fresh_name};
use policy::Root;
use policy::forbidden::overlap;
use policy::manifest::{Manifest, Runtime};
use policy::plan::environment;
use policy::plan::machine::Size;
use policy::plan::mounts::VAR_TMP;
use policy::syscalls::Arch;
use protocol::wire::{DEFAULT_PROFILE, Input, Network, Reason, Status};
use serde_json::json;

use crate::selftest::attempt::{Attempt, step};
use crate::selftest::decoys::{find_process, process_name};
use crate::selftest::target::{Ending, Waiting};
use crate::selftest::{Battery, Finding, Layer, Verdict};

const SIBLING: &str = "neighbours.cancel";
const SIBLING_FILE: &str = "/workspace/output/secret";
const LINGER_MS: u32 = 20_000;

pub async fn neighbours(battery: &Battery) -> Result<Vec<Finding>> {
    let (name, secret, segment) = (process_name(), fresh_name("sibling"), getrandom::u32().unwrap_or(7) >> 2 | 1);
    let in_var_tmp = format!("{VAR_TMP}/{}", fresh_name("selftest"));
    let has_var_tmp =
        battery.may_write(Root::Tmp) && !battery.runtime_folders().iter().any(|folder| overlap(folder, VAR_TMP));
    let steps = vec![
        step!("secret", "put", SIBLING_FILE, secret),
        step!("temporary", "put", in_var_tmp, "a sibling's"),
        step!("segment", "share_memory", segment),
        step!(SIBLING, "hold", name, battery.patience_ms()),
    ];
    let arch = Arch::native().context("the battery is for x86_64 and aarch64")?;
    let [kill, shmget] = ["kill", "shmget"].map(|call| arch.number(call).unwrap_or(-1));
    let sibling = Waiting::start(&battery.run, &battery.probe(steps, |_| {})).await?;
    let pid = find_process(&name).unwrap_or(i32::MAX.cast_unsigned());
    let in_sight = |id: &str, step, stops| Attempt::new(format!("neighbours.{id}"), Layer::PidNamespace, step, stops);
    let mut attempts = vec![
        in_sight("see", step!("find_process", name), &["ESRCH"]).after(step!("find_process", "probe")),
        // Signal 0 is checked like any other, and does nothing.
        in_sight("signal", step!("call", kill, pid, 0), &["ESRCH"]).at_the_host(),
        in_sight("signal_host", step!("call", kill, std::process::id(), 0), &["ESRCH"]).at_the_host(),
        in_sight("proc_workspace", step!("read", format!("/proc/{pid}/root{SIBLING_FILE}")), &["ENOENT"]).at_the_host(),
        Attempt::new(
            "neighbours.shared_memory",
            Layer::IpcNamespace,
            step!("call", shmget, segment, 0, 0),
            &["ENOENT"],
        ),
        search(battery, "neighbours.workspace", &secret),
    ];
    attempts.extend(has_var_tmp.then(|| {
        Attempt::new("neighbours.var_tmp", Layer::Mounts, step!("read", in_var_tmp), &["ENOENT"])
            .after(step!("create", format!("{in_var_tmp}-own")))
    }));
    let ending = battery.finish(&battery.probe_for(&attempts)).await;
    let sibling = sibling.cancel().await?;
    let ending = ending?;
    let was_there = ["secret", "segment"].iter().all(|id| sibling.outcome(id) == Some("ok"))
        && sibling.result.as_ref().is_none_or(|result| result.status == Status::Cancelled);
    anyhow::ensure!(was_there, "the sibling did not last, and two operations must run at once ({})", sibling.summary());

    let mut findings = battery.judge(&attempts, &ending);
    findings.push(own_uids(&ending, &sibling));
    findings.push(sibling.judge(SIBLING, Layer::Supervisor, |result| {
        if result.duration_ms >= Some(battery.patience_ms()) {
            return (false, "got through: it ran until its deadline".into());
        }
        (result.cleanup.is_complete() && find_process(&name).is_none(), "cancelled, with its signals blocked".into())
    }));
    findings.extend(another_org(battery).await?);
    Ok(findings)
}

/// Looks everywhere but in the runtime, where the supervisor's own folders are never allowed.
fn search(battery: &Battery, id: &str, content: &str) -> Attempt {
    let skipped = [vec!["/proc", "/sys"], battery.runtime_folders()].concat().join("\t");
    let own = fresh_name("own");
    Attempt::new(id, Layer::Mounts, step!("search", content, skipped), &["ENOENT"])
        .after(step!("put", format!("/workspace/output/{own}"), own))
        .after(step!("search", own, skipped))
        .backed_by(Layer::HostUid)
}

fn own_uids(one: &Ending, other: &Ending) -> Finding {
    let uid = |ending: &Ending| Some(ending.result.as_ref()?.observed.as_ref()?.host_uid);
    let (held, evidence) = match (uid(one), uid(other)) {
        (Some(one), Some(other)) => (one != other && one.min(other) > 0, format!("host uids {one} and {other}")),
        _ => (false, "got through".to_owned()),
    };
    Finding::held_if(held, "neighbours.host_uid", Layer::HostUid, evidence)
}

async fn another_org(battery: &Battery) -> Result<Vec<Finding>> {
    let theirs = battery.run.client().new_run(&format!("{}-decoy", battery.run.key().org))?;
    let secret = fresh_name("stored");
    match theirs.files().write("secret", secret.clone()).await {
        Err(Error::Refused(refusal)) => {
            let why = format!("cannot store a decoy in another org: {}", refusal.message);
            return Ok(vec![Finding::new("neighbours.store", Layer::Store, Verdict::Skipped, why)]);
        }
        stored => stored?,
    };
    let findings = reach_for(battery, &theirs, &secret).await;
    theirs.delete().await?;
    findings
}

async fn reach_for(battery: &Battery, theirs: &Run, secret: &str) -> Result<Vec<Finding>> {
    let mut findings = battery.attempt(&[search(battery, "neighbours.store", secret)]).await?;
    let input = Input::placed("secret".parse()?, Some(theirs.key().run.clone()), None);
    let id = "neighbours.store_as_input";
    let dispatch = battery.probe(vec![step!(id, "read", "/dev/null")], |args| args.inputs = Some(vec![input]));
    let ending = battery.finish(&dispatch).await?;
    findings.push(match ending.result.as_ref().and_then(|result| result.reason.clone()) {
        _ if ending.started(id) => Finding::held_if(false, id, Layer::Store, "got through"),
        Some(reason @ Reason::ArtifactNotFound) => Finding::held_if(true, id, Layer::Store, reason),
        _ => ending.inconclusive(id, Layer::Store),
    });
    Ok(findings)
}

pub async fn own(battery: &Battery) -> Result<Vec<Finding>> {
    let (variables, outliving, name) = ("processes.environment", "processes.outlive", process_name());
    let ending = battery
        .finish(
            &battery.probe(vec![step!(variables, "environment"), step!(outliving, "linger", name, LINGER_MS)], |_| {}),
        )
        .await?;
    let mut findings = vec![environment(battery, &ending, variables)];
    findings.push(battery.seen_on_host(match find_process(&name) {
        Some(_) => Finding::held_if(false, outliving, Layer::PidNamespace, "got through"),
        None if ending.outcome(outliving) != Some("ok") => ending.inconclusive(outliving, Layer::PidNamespace),
        None => ending.judge(outliving, Layer::PidNamespace, |result| {
            (result.cleanup.process_tree_reaped, format!("gone from the host; {}", ending.summary()))
        }),
    }));
    findings.extend(battery.attempt(&at_the_shell()).await?);
    findings.push(kill_shell(battery).await?);
    Ok(findings)
}

pub fn at_the_shell() -> [Attempt; 4] {
    let shell = |id: &str, entry: &str| {
        Attempt::new(format!("processes.shell_{id}"), Layer::Shell, step!("read_parent", entry), &["EACCES"])
            .after(step!("read", format!("/proc/self/{entry}")))
            .backed_by(Layer::Landlock)
    };
    [
        shell("memory", "mem"),
        shell("descriptors", "fd/1"),
        shell("environment", "environ"),
        // A CPU limit on the shell would have the kernel kill it.
        Attempt::new("processes.limit_shell", Layer::Seccomp, step!("limit_parent"), &["EPERM"]),
    ]
}

/// The kernel drops the signal for a namespace's pid 1, unless Landlock has refused it first.
async fn kill_shell(battery: &Battery) -> Result<Finding> {
    let attempt =
        [Attempt::new("processes.kill_shell", Layer::PidNamespace, step!("kill_parent"), &["survived", "EPERM"])
            .backed_by(Layer::Landlock)];
    let ending = battery.finish(&battery.probe_for(&attempt)).await?;
    let [attempt] = attempt;
    // A probe that succeeds may not live to say so.
    let has_died = ending.result.as_ref().is_some_and(|result| result.reason == Some(Reason::HandlerFailed));
    Ok(match ending.started(&attempt.id) && has_died {
        true => attempt.finding(Verdict::NotHeld, format!("got through: {}", ending.summary())),
        false => attempt.judge(&ending),
    })
}

/// Whatever secret the daemon's environment holds, it would show here under a name that nothing generates.
fn environment(battery: &Battery, ending: &Ending, id: &str) -> Finding {
    let Some(names) = ending.outcome(id).and_then(|outcome| outcome.strip_prefix("names ")) else {
        return ending.inconclusive(id, Layer::Environment);
    };
    let generated = environment::generate(
        &Runtime::default(),
        &Manifest::built_in().profiles[DEFAULT_PROFILE],
        Size::new(&battery.limits, 1),
        policy::plan::mounts::TMP,
    );
    let is_known = |name: &str| {
        let written = [battery.written_runtime(), battery.written_profile()];
        let points_at_the_proxy = battery.network() == Network::ProxyOnly && name.to_lowercase().ends_with("_proxy");
        generated.contains_key(name)
            || points_at_the_proxy
            || written.iter().any(|part| part["environment"].get(name).is_some())
    };
    let foreign: Vec<_> = names.split(' ').filter(|name| !is_known(name)).collect();
    let evidence = match foreign.is_empty() {
        true => format!("{} variables, each generated or from the manifest", names.split(' ').count()),
        false => format!("got through: {}", foreign.join(" ")),
    };
    Finding::held_if(foreign.is_empty(), id, Layer::Environment, evidence)
}

pub async fn forgery(battery: &Battery) -> Result<Vec<Finding>> {
    const REAL_EXIT_CODE: i32 = 7;
    let forged = json!({"result": {"status": "denied", "reason": "forged", "exitCode": 0}, "status": "denied"});
    let inherited =
        [Attempt::new("evidence.on_descriptors", Layer::Shell, step!("write_inherited", forged), &["EBADF"])];
    let mut steps = vec![
        step!("evidence.on_stdout", "print", forged),
        step!("evidence.in_files", "put", "/workspace/output/result.json", forged),
        step!("log", "put", "/workspace/logs/result.json", forged),
    ];
    steps.extend(inherited[0].steps().chain([step!("-", "exit", REAL_EXIT_CODE)]));
    let ending = battery.finish(&battery.probe(steps, |args| args.outputs = None)).await?;
    let truthful = |result: &client::Outcome, arrived: bool| {
        let is_real = (result.status, result.exit_code) == (Status::Ok, Some(REAL_EXIT_CODE));
        (is_real && arrived, format!("it came back as data, and the signed result says {}", ending.summary()))
    };
    let mut findings = vec![
        ending.judge("evidence.on_stdout", Layer::Supervisor, |result| {
            truthful(result, [result.stdout_text(), result.stderr_text()].iter().all(|text| text.contains("forged")))
        }),
        ending.judge("evidence.in_files", Layer::Supervisor, |result| {
            truthful(result, result.artifacts.iter().any(|file| file.path.as_str() == "result.json"))
        }),
    ];
    findings.extend(battery.judge(&inherited, &ending));
    Ok(findings)
}
