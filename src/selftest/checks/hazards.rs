//! Files that are left as traps for the supervisor, which handles them as root.

use anyhow::Result;

use crate::client::{Error, Outcome, Run};
use crate::plan::environment::STATE_HOME;
use crate::policy::Root;
use crate::selftest::attempt::{Attempt, step};
use crate::selftest::target::{self, Ending};
use crate::selftest::{Battery, Finding, Layer};
use crate::wire::Status;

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

/// Whether the trap was set and the operation ended as if it had not been.
fn survived(ending: &Ending, id: &str, result: &Outcome) -> bool {
    ending.outcome(id) == Some("ok") && result.status == Status::Ok && result.cleanup.is_complete()
}

pub async fn in_output(battery: &Battery) -> Result<Vec<Finding>> {
    let traps = traps(battery, Root::Output);
    let linked = "collection.hard_link";
    let mut steps: Vec<_> = traps.iter().map(|(name, step)| step!(format!("collection.{name}"), step)).collect();
    steps.push(step!("plain", "put", "/workspace/output/plain", "text"));
    steps.push(step!(linked, "link", "/workspace/output/plain", "/workspace/output/hard_link"));
    steps.push(step!("log", "symlink", "/workspace/logs/symlink", battery.canary.file()));
    let ending = battery.finish(&battery.probe(steps, |args| args.outputs = None)).await?;
    let judge_trap = |name: &str| {
        let id = format!("collection.{name}");
        battery.seen_on_host(ending.judge(&id, Layer::Collection, |result| {
            let is_it = |path: &str| path.split('/').any(|part| part == name);
            match result.artifacts.iter().find(|file| is_it(file.path.as_str())) {
                Some(_) => (false, "got through: it was collected".to_owned()),
                None if !battery.canary.is_intact() => (false, "got through: the canary has changed".to_owned()),
                None => (survived(&ending, &id, result), format!("left out and removed; {}", ending.summary())),
            }
        }))
    };
    let mut findings: Vec<_> = traps.iter().map(|(name, _)| judge_trap(name)).collect();
    findings.push(ending.judge(linked, Layer::Collection, |result| {
        let kept = result.artifacts.iter().filter(|file| ["plain", "hard_link"].contains(&file.path.as_str())).count();
        (survived(&ending, linked, result) && kept > 0, format!("{kept} names kept as files; {}", ending.summary()))
    }));
    Ok(findings)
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
            Err(Error::Refused(refusal)) => (battery.canary.is_intact(), format!("its route gave {}", refusal.code)),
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
