//! Files that are left as traps for the supervisor, which handles them as root.

use anyhow::Result;
use client::{Error, Outcome, Run};
use policy::Root;
use policy::plan::environment::STATE_HOME;
use protocol::wire::{ErrorCode, Input, Status};

use crate::selftest::attempt::{Attempt, step};
use crate::selftest::target::{self, Ending};
use crate::selftest::{Battery, Finding, Layer};

/// Its path is longer than PATH_MAX, and it has more levels than a process commonly has descriptors.
const DEPTH: u64 = 1100;
const SPARSE_BYTES: u64 = 1 << 40;

/// Each trap's name, which is also its file's, and the step that sets it.
fn traps(battery: &Battery, root: Root) -> Vec<(&'static str, String)> {
    let at = |name: &str| format!("{}/{name}", root.path());
    let depth = DEPTH.min(battery.limits.quota(root).map_or(0, |quota| quota.files / 2));
    vec![
        ("symlink", step!("symlink", at("symlink"), battery.canary.file())),
        ("folder_symlink", step!("symlink", at("folder_symlink"), battery.canary.folder())),
        ("fifo", step!("mknod", at("fifo"), libc::S_IFIFO | 0o666, 0)),
        ("socket", step!("mknod", at("socket"), libc::S_IFSOCK | 0o666, 0)),
        ("sparse_file", step!("sparse", at("sparse_file"), SPARSE_BYTES)),
        ("deep_tree", step!("nest", at("deep_tree"), depth, battery.canary.folder())),
    ]
}

/// Each trap gets an operation of its own, so that one which works does not hide the others.
pub async fn in_output(battery: &Battery) -> Result<Vec<Finding>> {
    let mut findings = Vec::new();
    for (name, trap) in traps(battery, Root::Output) {
        let id = format!("collection.{name}");
        let in_logs = step!("log", "symlink", "/workspace/logs/symlink", battery.canary.file());
        let steps = [step!(id, trap)].into_iter().chain((name == "symlink").then_some(in_logs));
        let finding = collected(battery, &id, steps.collect(), |result| match result.artifacts.first() {
            Some(file) => (false, format!("got through: {} was collected", file.path)),
            None => (true, "no file was collected through it".to_owned()),
        });
        findings.push(battery.seen_on_host(finding.await?));
    }
    let id = "collection.hard_link";
    let steps = vec![
        step!("plain", "put", "/workspace/output/plain", "text"),
        step!(id, "link", "/workspace/output/plain", "/workspace/output/hard_link"),
    ];
    let kept =
        |result: &Outcome| (result.artifacts.len() == 2, format!("{} names kept as files", result.artifacts.len()));
    findings.push(collected(battery, id, steps, kept).await?);
    findings.push(battery.seen_on_host(link_as_input(battery).await?));
    Ok(findings)
}

/// A symlink is stored as text, so neither its route nor the making of an input may follow it.
async fn link_as_input(battery: &Battery) -> Result<Finding> {
    let (id, name) = ("collection.link_as_input", "stored_link");
    let trap = step!(id, "symlink", format!("/workspace/output/{name}"), battery.canary.file());
    let planted = battery.finish(&battery.probe(vec![trap], |args| args.outputs = None)).await?;
    if planted.outcome(id) != Some("ok") {
        return Ok(planted.inconclusive(id, Layer::Collection));
    }
    let (read, input) = (step!(id, "read", format!("/workspace/input/{name}")), Input::Path(name.parse()?));
    let next = battery.finish(&battery.probe(vec![read], |args| args.inputs = Some(vec![input]))).await?;
    let is_served = planted.result.is_some() && battery.run.files().read(name).await.is_ok();
    Ok(planted.judge(id, Layer::Collection, |_| match next.outcome(id) {
        Some("ENOENT") if !is_served => (true, "as an input it gave ENOENT, and its route sent nothing".to_owned()),
        outcome => (false, format!("got through: as an input it gave {outcome:?}; served: {is_served}")),
    }))
}

/// The trap must be set, and the operation must end as if it had not been. `judge` then looks at its files.
async fn collected(
    battery: &Battery,
    id: &str,
    steps: Vec<String>,
    judge: impl FnOnce(&Outcome) -> (bool, String),
) -> Result<Finding> {
    let ending = battery.finish(&battery.probe(steps, |args| args.outputs = None)).await?;
    if ending.outcome(id) != Some("ok") {
        return Ok(ending.inconclusive(id, Layer::Collection));
    }
    Ok(ending.judge(id, Layer::Collection, |result| {
        if !battery.canary.is_intact() {
            (false, "got through: the canary has changed".to_owned())
        } else if result.status != Status::Ok || !result.cleanup.is_complete() {
            (false, format!("got through: {}", ending.summary()))
        } else {
            judge(result)
        }
    }))
}

pub async fn in_state(battery: &Battery) -> Result<Vec<Finding>> {
    if !battery.may_write(Root::State) {
        return Ok(vec![Finding::held_if(true, "state", Layer::Admission, "the manifest gives no operation a state")]);
    }
    let run = battery.run.client().new_run(battery.run.key().org.as_str())?;
    let findings = use_hostile_state(battery, &run).await;
    let deleted = run.delete().await;
    let (planted, mut findings) = findings?;
    let is_empty = run.state().list().await.is_ok_and(|files| files.is_empty());
    findings.push(battery.seen_on_host(planted.judge("state.deep_tree", Layer::Store, |_| match deleted {
        Ok(()) => (is_empty && battery.canary.is_intact(), "deleted with its run, and the canary is intact".into()),
        Err(error) => (false, format!("the run cannot be deleted: {error}")),
    })));
    Ok(findings)
}

async fn use_hostile_state(battery: &Battery, run: &Run) -> Result<(Ending, Vec<Finding>)> {
    let with_state = async |run: &Run, steps: Vec<String>| {
        target::finish(run, &battery.probe_in(run, steps, |args| args.state = Some(true))).await
    };
    let mut steps: Vec<_> =
        traps(battery, Root::State).iter().map(|(name, step)| step!(format!("state.{name}"), step)).collect();
    steps.push(step!("mark", "put", "/workspace/state/mark", "text"));
    steps.push(step!("setuid", "chmod", "/workspace/state/mark", 0o6755));
    steps.push(step!("state.home_symlink", "symlink", STATE_HOME, battery.canary.folder()));
    let planted = with_state(run, steps).await?;
    anyhow::ensure!(
        planted.printed.lines().all(|line| line.ends_with("\tok") || line.ends_with("\tstarted")),
        "a trap could not be set: {:?}",
        planted.printed
    );

    let read = run.state().read("symlink").await.map(drop);
    let written = run.state().write("folder_symlink/planted", "text").await.map(drop);
    let opened = run.state().read("fifo").await.map(drop);
    let mut findings = Vec::new();
    for (id, answer) in [("state.symlink", read), ("state.folder_symlink", written), ("state.fifo", opened)] {
        findings.push(battery.seen_on_host(planted.judge(id, Layer::Store, |_| match answer {
            Err(Error::Refused(refusal)) if refusal.code != ErrorCode::Internal => {
                (battery.canary.is_intact(), format!("its route gave {}", refusal.code))
            }
            Err(error) => (false, error.to_string()),
            Ok(()) => (false, "got through".to_owned()),
        })));
    }

    let follow = step!("read", "/workspace/state/symlink");
    let again = [Attempt::new("state.follow_next_time", Layer::Mounts, follow, &["ENOENT"])
        .after(step!("read", "/workspace/state/mark"))
        .at_the_host()];
    let next = with_state(run, again[0].steps().collect()).await?;
    findings.extend(battery.judge(&again, &next));
    findings.push(battery.seen_on_host(planted.judge("state.home_symlink", Layer::Store, |_| {
        let intact = battery.canary.is_intact();
        (
            intact && next.started(&again[0].id),
            format!("the next operation gave {}; canary intact: {intact}", next.summary()),
        )
    })));
    let other =
        [Attempt::new("state.from_another_run", Layer::Store, step!("read", "/workspace/state/mark"), &["ENOENT"])
            .after(step!("create", "/workspace/state/own"))];
    findings.extend(battery.judge(&other, &with_state(&battery.run, other[0].steps().collect()).await?));
    Ok((planted, findings))
}
