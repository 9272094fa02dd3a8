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
