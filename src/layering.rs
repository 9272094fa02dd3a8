//! Imports point one way, and only `sys` is unsafe or starts a sandbox.

use std::fs;
use std::path::{Path, PathBuf};

/// Each module, and all that it may import.
const IMPORTS: [(&str, &[&str]); 21] = [
    ("wire", &[]),
    ("verify", &["wire"]),
    ("client", &["verify", "wire"]),
    ("mcp", &["client", "wire"]),
    ("sys", &[]),
    ("policy", &["controls", "wire"]),
    ("config", &["policy", "wire"]),
    ("http", &["wire"]),
    ("plan", &["policy", "wire"]),
    ("evidence", &["policy", "wire"]),
    ("host", &["build_info", "config", "controls", "operator", "plan", "policy", "proxy", "sys", "wire"]),
    ("store", &["config", "controls", "host", "policy", "sys", "wire"]),
    ("sandbox", &["controls", "evidence", "host", "plan", "policy", "store", "sys", "wire"]),
    ("proxy", &["client", "config", "controls", "policy", "wire"]),
    ("selftest", &["build_info", "client", "controls", "plan", "policy", "wire"]),
    (
        "daemon",
        &["build_info", "config", "controls", "evidence", "host", "http", "policy", "sandbox", "store", "sys", "wire"],
    ),
    ("operator", &["config", "verify", "wire"]),
    ("ledger", &["client", "config", "operator", "wire"]),
    ("edge", &["client", "config", "http", "operator", "wire"]),
    ("worker", &["client", "config", "edge", "http", "operator", "wire"]),
    ("gateway", &["build_info", "client", "config", "edge", "http", "ledger", "operator", "policy", "verify", "wire"]),
];
/// These face the network without privileges.
const EDGES: [&str; 7] = ["proxy", "worker", "gateway", "edge", "http", "ledger", "operator"];

/// Each file of a module with its text, tests left out.
fn sources(module: &str) -> Vec<(PathBuf, String)> {
    let top = Path::new(env!("CARGO_MANIFEST_DIR")).join("src").join(module);
    let (mut ahead, mut found) = (vec![top.with_extension("rs"), top], Vec::new());
    while let Some(path) = ahead.pop() {
        if path.file_stem().is_some_and(|stem| stem.to_string_lossy().ends_with("tests")) {
            continue;
        }
        ahead.extend(fs::read_dir(&path).into_iter().flatten().map(|entry| entry.unwrap().path()));
        if let Some(text) =
            fs::read_to_string(&path).ok().filter(|_| path.extension().is_some_and(|ending| ending == "rs"))
        {
            found.push((path, text.split("#[cfg(test)]\nmod tests {").next().unwrap().to_owned()));
        }
    }
    assert!(!found.is_empty(), "there is no module {module}");
    found
}

/// The modules that a text names after `crate::`, alone or in braces.
fn imports(text: &str) -> Vec<&str> {
    let first_word =
        |text| str::trim_start(text).split(|c: char| !c.is_alphanumeric() && c != '_').next().unwrap_or_default();
    let named = text.split("crate::").skip(1).flat_map(|rest| match rest.strip_prefix('{') {
        Some(group) => group.split('}').next().unwrap().split(',').map(first_word).collect(),
        None => vec![first_word(rest)],
    });
    named.filter(|name| !name.is_empty()).collect()
}

#[test]
fn imports_point_one_way() {
    let mut wrong = Vec::new();
    for (module, allowed) in IMPORTS {
        for (path, text) in sources(module) {
            let foreign = imports(&text).into_iter().filter(|name| *name != module && !allowed.contains(name));
            wrong.extend(foreign.map(|name| format!("{} imports {name}", path.display())));
        }
    }
    assert_eq!(wrong, [""; 0]);
}

#[test]
fn no_edge_can_reach_a_sandbox_or_start_a_process() {
    for (path, text) in EDGES.into_iter().flat_map(sources) {
        for name in imports(&text) {
            assert!(
                !["daemon", "host", "sandbox", "store", "sys", "cli"].contains(&name),
                "{} imports {name}",
                path.display()
            );
        }
        // The client can start a private daemon; its transport cannot.
        assert_eq!(
            text.matches("crate::client").count(),
            ["transport", "tls"]
                .map(|part| text.matches(&format!("crate::client::{part}")).count())
                .iter()
                .sum::<usize>(),
            "{}",
            path.display()
        );
        for word in ["Command", "process::{", "unistd::exec", "fork(", "posix_spawn"] {
            assert!(!text.contains(word), "{} mentions {word}", path.display());
        }
    }
}

#[test]
fn only_sys_may_be_unsafe() {
    let allowing = sources("").into_iter().filter(|(_, text)| text.contains(concat!("allow(", "unsafe_code)")));
    let files: Vec<_> = allowing.map(|(path, _)| path.file_name().unwrap().to_owned()).collect();
    assert_eq!(files, ["lib.rs"]);
}
