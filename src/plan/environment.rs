//! The payload's environment. Nothing in it comes from the caller or from the daemon's own.

use std::collections::BTreeMap;

use crate::policy::Root;
use crate::policy::limits::ProfileLimits;
use crate::policy::manifest::{Profile, Runtime};

pub type Environment = BTreeMap<String, String>;

pub const STATE_HOME: &str = "/workspace/state/.home";
/// Runtimes size their thread pools to the host's CPUs unless these tell them otherwise.
const THREAD_HINTS: [&str; 6] = [
    "GOMAXPROCS",
    "MKL_NUM_THREADS",
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "PYTHON_CPU_COUNT",
    "RAYON_NUM_THREADS",
];
/// These are lists of options, to which each source adds.
const OPTION_LISTS: [&str; 2] = ["JAVA_TOOL_OPTIONS", "NODE_OPTIONS"];

pub fn generate(runtime: &Runtime, profile: &Profile, limits: &ProfileLimits, state: bool) -> Environment {
    let home = if state { STATE_HOME } else { Root::Tmp.path() };
    let threads = limits.cpu_max.cpus().min((limits.pids_max / 4).max(1));
    let heap_mib = limits.memory_max_bytes / 4 * 3 / (1 << 20);
    let path: Vec<&str> = runtime.path.iter().map(|folder| folder.as_str()).collect();
    let java = format!("-XX:MaxRAM={} -XX:ActiveProcessorCount={threads} -Duser.home={home}", limits.memory_max_bytes);
    let generated = [
        ("HOME", home.to_owned()),
        ("JAVA_TOOL_OPTIONS", java),
        ("LANG", "C.UTF-8".to_owned()),
        ("NODE_OPTIONS", format!("--max-old-space-size={heap_mib}")),
        ("PATH", if path.is_empty() { "/usr/bin".to_owned() } else { path.join(":") }),
        ("PYTHONUNBUFFERED", "1".to_owned()),
        ("TMPDIR", super::mounts::TMP.to_owned()),
    ];
    let hints = THREAD_HINTS.map(|name| (name, threads.to_string()));
    let mut environment = generated.into_iter().chain(hints).map(|(name, value)| (name.to_owned(), value)).collect();
    extend(&mut environment, runtime.environment.clone().into_iter().chain(profile.environment.clone()));
    environment
}

/// A later value replaces an earlier one, except in a list of options. An empty value removes the variable.
pub fn extend(environment: &mut Environment, more: impl IntoIterator<Item = (String, String)>) {
    for (name, value) in more {
        match environment.get_mut(&name) {
            _ if value.is_empty() => drop(environment.remove(&name)),
            Some(options) if OPTION_LISTS.contains(&name.as_str()) => *options = format!("{options} {value}"),
            _ => drop(environment.insert(name, value)),
        }
    }
}
