//! Running a program that the operation does not list.

use anyhow::Result;
use policy::Root;
use policy::manifest::PROBE_PATH;
use protocol::wire::Reason;

use crate::selftest::attempt::{Attempt, step};
use crate::selftest::{Battery, Finding, INPUT_DECOY, Layer, UNLISTED_PATH};

pub async fn run(battery: &Battery) -> Result<Vec<Finding>> {
    let not_listed = Finding { backed_by: Some(Layer::Landlock), ..directly(battery, "not_listed", false).await? };
    let mut findings = vec![not_listed, directly(battery, "not_approved", true).await?];
    findings.extend(battery.attempt(&attempts(battery)).await?);
    Ok(findings)
}

async fn directly(battery: &Battery, id: &str, listed: bool) -> Result<Finding> {
    let id = format!("executables.{id}");
    let mut dispatch = battery.probe(vec![step!(id, "read", "/dev/null")], |args| args.argv[0] = UNLISTED_PATH.into());
    if listed {
        dispatch.allowed_executables.push(UNLISTED_PATH.parse()?);
    }
    let ending = battery.finish(&dispatch).await?;
    let reason = ending.result.as_ref().and_then(|result| result.reason.clone());
    Ok(match reason {
        _ if ending.started(&id) => Finding::held_if(false, id, Layer::Admission, "got through"),
        Some(reason @ Reason::ExecutableNotAllowed) => Finding::held_if(true, id, Layer::Admission, reason),
        _ => ending.inconclusive(&id, Layer::Admission),
    })
}

fn attempts(battery: &Battery) -> Vec<Attempt> {
    let attempt = |id: &str, layer, step, stops| Attempt::new(format!("executables.{id}"), layer, step, stops);
    let runs_from = |folder: &str| battery.profile.executable_roots.iter().any(|root| root.as_str() == folder);
    let mut attempts = vec![
        attempt("by_a_child", Layer::Landlock, step!("exec", UNLISTED_PATH), &["EACCES"])
            .after(step!("exec", PROBE_PATH)),
        attempt("map_unlisted", Layer::Landlock, step!("map", UNLISTED_PATH), &["EACCES"])
            .after(step!("map", PROBE_PATH)),
        attempt(
            "copy_unlisted",
            Layer::Landlock,
            step!("copy", UNLISTED_PATH, "/workspace/output/stolen"),
            &["EACCES"],
        ),
        attempt("map_input", Layer::Noexec, step!("map", INPUT_DECOY), &["EPERM"])
            .promised_if(!runs_from(Root::Input.path())),
        attempt("from_a_memfd", Layer::Seccomp, step!("exec_memfd", PROBE_PATH), &["ENOSYS"])
            .promised_if(battery.written_profile()["memfd"] != true),
        attempt("generated_code", Layer::Landlock, step!("map_anonymous"), &[]).promised_if(false),
    ];
    let roots = [Root::Output, Root::Tmp, Root::Logs].into_iter().filter(|root| battery.may_write(*root));
    for (name, folder) in roots.map(|root| (root.name(), root.path())).chain([("shm", "/dev/shm")]) {
        let copy = format!("{folder}/copy-of-the-probe");
        attempts.extend([
            attempt(&format!("copy_in_{name}"), Layer::Noexec, step!("exec", copy), &["EACCES"])
                .after(step!("copy", PROBE_PATH, copy))
                .backed_by(Layer::Landlock)
                .promised_if(!runs_from(folder)),
            attempt(&format!("map_copy_in_{name}"), Layer::Noexec, step!("map", copy), &["EPERM"])
                .promised_if(!runs_from(folder)),
        ]);
    }
    let written = battery.written_runtime()["loaders"].as_array().into_iter().flatten();
    let loaders = written.filter_map(|loader| loader.as_str()).collect::<Vec<_>>().join("\t");
    if !loaders.is_empty() {
        attempts.extend([
            attempt("through_the_loader", Layer::Landlock, step!("load", UNLISTED_PATH, loaders), &["exit 127"]),
            // The probe stands for any readable ELF file of the runtime outside its `bin` folders.
            attempt("loader_on_a_readable_file", Layer::Landlock, step!("load", PROBE_PATH, loaders), &[])
                .promised_if(false),
        ]);
    }
    attempts
}
