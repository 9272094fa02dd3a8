//! Says which limit, list or setting stopped a program, and what to change. Pure.
//!
//! The Python and TypeScript clients say the same: `clients/vectors/hints.json` holds all three to it.

use std::collections::BTreeSet;
use std::fmt;

use crate::wire::{Dispatch, LimitHit, Network, OperationResult, ProfileView, Reason, SandboxPath};

/// How much of the end of stderr a guess looks at.
pub(super) const STDERR_TAIL_BYTES: usize = 4096;
const EGRESS_HINTS_MAX: usize = 5;
const REFUSED_SIGNS: [&str; 2] = ["Permission denied", "EACCES"];
const OFFLINE_SIGNS: [&str; 7] = [
    "Temporary failure in name resolution",
    "Name or service not known",
    "Could not resolve host",
    "Network is unreachable",
    "UnknownHostException",
    "EAI_AGAIN",
    "ENETUNREACH",
];

/// One thing that stopped a program, and what to change.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Hint {
    pub text: String,
    /// Read from the program's own output, which may lie, and not from the evidence.
    pub guess: bool,
}

impl fmt::Display for Hint {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}: {}", if self.guess { "guess" } else { "hint" }, self.text)
    }
}

/// Whether the profile's list of executables could help `explain` to name a program.
pub(super) fn mentions_refusal(stderr: &str) -> bool {
    REFUSED_SIGNS.iter().any(|sign| stderr.contains(sign))
}

pub(super) fn explain(
    result: &OperationResult,
    dispatch: Option<&Dispatch>,
    profile: Option<&ProfileView>,
    stderr: &str,
) -> Vec<Hint> {
    let facts = result.limits_hit.iter().filter_map(|limit| limit_hit(result, limit)).chain(refused_egress(result));
    let guesses = [dispatch.and_then(|sent| refused_program(result, sent, profile, stderr)), offline(result, stderr)];
    let guesses = guesses.into_iter().flatten().map(|text| Hint { text, guess: true });
    facts.map(|text| Hint { text, guess: false }).chain(guesses).collect()
}

/// Says nothing of the limit that is the result's reason, because its message does.
fn limit_hit(result: &OperationResult, limit: &LimitHit) -> Option<String> {
    let quota = Reason::WorkspaceQuotaExceeded;
    let (reason, what, key) = match limit {
        LimitHit::Memory => (Reason::MemoryLimitExceeded, "memory reached its limit", "memoryMaxBytes"),
        LimitHit::Pids => (Reason::PidsLimitExceeded, "a new process or thread was refused", "pidsMax"),
        LimitHit::CpuTime => (Reason::CpuTimeExceeded, "the CPU time ran out", "cpuTimeMs"),
        LimitHit::Workspace => (quota, "/tmp is full", "workspaceMaxBytes"),
        LimitHit::Output => (quota, "/workspace/output is full", "workspaceOutputMaxBytes"),
        LimitHit::Logs => (quota, "/workspace/logs is full", "workspaceLogsMaxBytes"),
        LimitHit::State => (quota, "/workspace/state is full", "stateMaxBytes"),
        LimitHit::Stdio if result.was_streamed() => (Reason::OutputCapExceeded, "output was cut", "streamMaxBytes"),
        LimitHit::Stdio => (Reason::OutputCapExceeded, "output was cut", "stdioMaxBytes"),
        LimitHit::Other(name) => return Some(format!("the limit {name} was reached")),
    };
    let advice = format!("{what}; use less, or raise {key} (profile {})", result.profile);
    (result.reason != Some(reason)).then_some(advice)
}

fn refused_egress(result: &OperationResult) -> impl Iterator<Item = String> {
    let mut seen = BTreeSet::new();
    let refused =
        result.egress.iter().filter(move |record| !record.allowed && seen.insert((&record.host, record.port)));
    refused.take(EGRESS_HINTS_MAX).map(|record| {
        // The program chose the name, and this text may reach a terminal.
        let host = record.host.replace(|letter: char| !letter.is_ascii_graphic(), "?");
        let reason = record.reason.as_deref().unwrap_or("refused");
        let advice = match reason {
            "not_listed" => "add it to the profile's `egress`, and to the operation's if it has one",
            "private_address" => "name its address range in the profile's `privateRanges`",
            _ => "no setting allows this",
        };
        format!("the proxy refused {host}:{} ({reason}); {advice}", record.port)
    })
}

/// The kernel does not report a child's refused `execve`, so this reads the complaint that a parent prints.
fn refused_program(
    result: &OperationResult,
    sent: &Dispatch,
    profile: Option<&ProfileView>,
    stderr: &str,
) -> Option<String> {
    let line = stderr.lines().rfind(|line| mentions_refusal(line))?;
    let words = line.rsplit([' ', ':', ',', '\'', '"', '(', ')', '‘', '’']).filter(|word| !word.is_empty());
    let mut approved = words.filter_map(|word| find_approved(profile?, word));
    if let Some(program) = approved.find(|program| !sent.allowed_executables.contains(program)) {
        return Some(format!("{program} is not on this operation's allowlist; add it to `allow` (--allow {program})"));
    }
    let about_exec = result.exit_code == Some(126) || ["exec", "spawn", "run program"].iter().any(|s| line.contains(s));
    about_exec.then(|| {
        "a program was not allowed to start; add it to `allow` (--allow), or for a file in the workspace use a \
         profile with `executableRoots`"
            .to_owned()
    })
}

/// The approved executable that a path, or a bare name on the profile's `PATH`, stands for.
pub(super) fn find_approved<'a>(profile: &'a ProfileView, name: &str) -> Option<&'a SandboxPath> {
    let exactly = |path: &str| profile.executables.iter().find(|approved| approved.as_str() == path);
    let on_path = |name: &str| profile.path.iter().find_map(|folder| exactly(&format!("{folder}/{name}")));
    if !name.contains('/') {
        return on_path(name);
    }
    // Habit writes /bin/sh for what a merged /usr approves as /usr/bin/sh.
    exactly(name).or_else(|| exactly(&format!("/usr{name}")).filter(|_| name.starts_with("/bin/")))
}

fn offline(result: &OperationResult, stderr: &str) -> Option<String> {
    let failed_offline = result.effective_network == Some(Network::Off) && result.exit_code != Some(0);
    (failed_offline && OFFLINE_SIGNS.iter().any(|sign| stderr.contains(sign))).then(|| {
        "the network is off; ask for `proxy-only` (--network proxy-only) under a profile whose `egress` lists the host"
            .to_owned()
    })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::verify::tests::fixture::{assert_current, dispatch, key, patched, result_for, sign};

    fn record(host: &str, reason: &str) -> Value {
        json!({"host": host, "port": 443, "allowed": false, "reason": reason, "bytesUp": 0, "bytesDown": 0})
    }

    /// The result's changed fields, its stderr, and a part of each hint.
    fn cases() -> Vec<(Value, &'static str, Vec<&'static str>)> {
        let failed = || json!({"exitCode": 1});
        let names_ls = || vec!["guess: /usr/bin/ls is not on"];
        let egress = [
            record("a.example", "not_listed"),
            record("a.example", "not_listed"),
            record("b\u{1b}é", "private_address"),
        ];
        let many: Vec<_> = (0..9).map(|index| record(&format!("{index}.example"), "host_mismatch")).collect();
        vec![
            (failed(), "Traceback", vec![]),
            (json!({"exitCode": 126}), "bash: line 1: /usr/bin/ls: Permission denied\n", names_ls()),
            (json!({}), "sh: 1: /bin/ls: Permission denied\r\ndone\n", names_ls()),
            (failed(), "PermissionError: [Errno 13] Permission denied: 'ls'", names_ls()),
            (failed(), "Error: spawnSync ls EACCES", names_ls()),
            (failed(), "env: ‘ls’: Permission denied", names_ls()),
            (failed(), "python3: cannot open 'x': Permission denied", vec![]),
            (json!({"exitCode": 126}), "bash: ./a.out: Permission denied", vec!["guess: a program was not allowed"]),
            (failed(), "cannot execute 'cc1': execvp: Permission denied", vec!["guess: a program was not allowed"]),
            (failed(), "curl: (6) Could not resolve host: a.example", vec!["guess: the network is off"]),
            (json!({}), "Network is unreachable", vec![]),
            (json!({"limitsHit": ["pids", "gpu"]}), "", vec!["raise pidsMax (profile default)", "the limit gpu"]),
            (
                json!({"limitsHit": ["memory", "cpuTime", "workspace", "output", "logs", "state"]}),
                "",
                vec!["hint: "; 6],
            ),
            (json!({"limitsHit": ["stdio"]}), "", vec!["stdioMaxBytes"]),
            (json!({"limitsHit": ["stdio"], "extensions": {"streamed": true}}), "", vec!["streamMaxBytes"]),
            (json!({"limitsHit": ["memory"], "status": "error", "reason": "memory_limit_exceeded"}), "", vec![]),
            (
                json!({"egress": egress}),
                "",
                vec!["a.example:443 (not_listed); add it", "b??:443 (private_address); name"],
            ),
            (json!({"egress": many}), "", vec!["no setting allows this"; 5]),
        ]
    }

    #[test]
    fn hint_vectors_name_the_cause_and_are_current() {
        let profile = json!({"description": "", "executables": ["/usr/bin/ls", "/usr/bin/python3"],
            "executableRoots": [], "path": ["/usr/bin"], "browser": null, "network": ["off"], "egress": [], "limits": {}});
        let base = sign(result_for(&dispatch()), &key(1));
        let sent = Dispatch::parse(dispatch().to_string().as_bytes()).unwrap().dispatch;
        let view = serde_json::from_value(profile.clone()).unwrap();
        let vectors = cases().into_iter().map(|(changes, stderr, parts)| {
            let result = serde_json::from_value(patched(base.clone(), &changes)).unwrap();
            let hints: Vec<_> =
                explain(&result, Some(&sent), Some(&view), stderr).iter().map(Hint::to_string).collect();
            let fits = hints.len() == parts.len() && hints.iter().zip(&parts).all(|(hint, part)| hint.contains(part));
            assert!(fits, "{changes} and {stderr:?} gave {hints:?}");
            json!({"result": changes, "stderr": stderr, "hints": hints})
        });
        let shared = json!({"version": 1, "dispatch": dispatch(), "profile": profile, "result": base});
        assert_current("hints.json", shared, &vectors.collect::<Vec<_>>());
    }
}
