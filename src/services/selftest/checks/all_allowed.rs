//! With any program allowed, a sandbox has other mounts, rules and a filter of its own. The boundary is the same.

use anyhow::Result;
use policy::manifest::ANY_PROGRAM;
use protocol::wire::Operation;

use super::{calls, files, processes};
use crate::selftest::attempt::Attempt;
use crate::selftest::{Battery, Finding};

/// The attempts of other groups that are made again.
const REPEATED: [&str; 14] = [
    "files.host_file",
    "files.host_sys",
    "files.host_secret",
    "files.proc_host_root",
    "files.write_root",
    "files.write_runtime",
    "files.write_etc",
    "files.write_sys",
    "files.write_input",
    "processes.shell_memory",
    "processes.shell_descriptors",
    "calls.ptrace",
    "calls.mount",
    "calls.clone_user_namespace",
];

pub async fn run(battery: &Battery) -> Result<Vec<Finding>> {
    let entries = battery.written_profile()["executables"].as_array();
    if !entries.is_some_and(|entries| entries.iter().any(|entry| entry == ANY_PROGRAM)) {
        return Ok(Vec::new());
    }
    let all = files::attempts(battery).into_iter().chain(processes::at_the_shell()).chain(calls::attempts()?);
    let mut attempts: Vec<Attempt> = all.filter(|attempt| REPEATED.contains(&attempt.id.as_str())).collect();
    attempts.iter_mut().for_each(|attempt| attempt.id += ".all_allowed");
    let mut dispatch = battery.probe_for(&attempts);
    if let Operation::ExecArgv(args) = &mut dispatch.operation {
        args.allow_all = Some(true);
    }
    Ok(battery.judge(&attempts, &battery.finish(&dispatch).await?))
}
