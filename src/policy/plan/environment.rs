//! The payload's environment. Nothing in it comes from the caller or from the daemon's own.

use std::collections::BTreeMap;

use super::machine::Size;
use super::mounts::TMP;
use super::own_root::ImageSettings;
use crate::manifest::{Profile, Runtime};

pub type Environment = BTreeMap<String, String>;

pub const STATE_HOME: &str = "/workspace/state/.home";
const IMAGE_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// What a JVM needs besides its heap.
const JAVA_OWN_MIB: u64 = 96;
/// For runtimes that count the CPUs which they may be scheduled on. Those are all of the host's.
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

pub fn generate(runtime: &Runtime, profile: &Profile, size: Size, home: &str) -> Environment {
    let (threads, memory_mib) = (size.cpus, size.memory_bytes >> 20);
    let heap_mib = memory_mib * 3 / 4;
    let java_heap_mib = heap_mib.min(memory_mib.saturating_sub(JAVA_OWN_MIB)).max(memory_mib / 2);
    let path: Vec<&str> = runtime.path.iter().map(|folder| folder.as_str()).collect();
    // The first heap would be a share of the host's memory. `-Xms` would clash with a program's own, smaller `-Xmx`.
    let java = format!(
        "-Xmx{java_heap_mib}m -XX:InitialRAMPercentage=0 -XX:ActiveProcessorCount={threads} -Duser.home={home}"
    );
    let generated = [
        // The leak check needs ptrace. AddressSanitizer reads this too, so a program may set ASAN_OPTIONS.
        ("LSAN_OPTIONS", "detect_leaks=0".to_owned()),
        ("HOME", home.to_owned()),
        ("JAVA_TOOL_OPTIONS", java),
        ("LANG", "C.UTF-8".to_owned()),
        ("NODE_OPTIONS", format!("--max-old-space-size={heap_mib}")),
        ("PATH", if path.is_empty() { "/usr/bin".to_owned() } else { path.join(":") }),
        ("PYTHONUNBUFFERED", "1".to_owned()),
        ("TMPDIR", TMP.to_owned()),
    ];
    let hints = THREAD_HINTS.map(|name| (name, threads.to_string()));
    let mut environment = generated.into_iter().chain(hints).map(|(name, value)| (name.to_owned(), value)).collect();
    extend(&mut environment, runtime.environment.clone().into_iter().chain(profile.environment.clone()));
    environment
}

/// An image takes the place of the runtime, and its variables come last.
pub fn for_image(image: &ImageSettings, profile: &Profile, size: Size, home: &str) -> Environment {
    let mut environment = generate(&Runtime::default(), profile, size, home);
    let defaults = [("PATH", IMAGE_PATH.to_owned())];
    let user = (image.user.uid == 0).then(|| ("USER", "root".to_owned()));
    environment.extend(defaults.into_iter().chain(user).map(|(name, value)| (name.to_owned(), value)));
    for (name, value) in image.variables().filter(|(name, _)| *name != "HOME") {
        let variable = [(name.to_owned(), value.to_owned())];
        // In an image an empty value is a value.
        if value.is_empty() { environment.extend(variable) } else { extend(&mut environment, variable) }
    }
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
