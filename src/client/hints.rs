//! Says which limit, list or setting stopped a program, and what to change. Pure.
//!
//! The Python and TypeScript clients say the same: `clients/vectors/hints.json` holds all three to it.

use std::collections::BTreeSet;
use std::fmt;

use super::outcome::in_payload;
use protocol::wire::{
    Dispatch, LimitHit, Network, OperationResult, PARTIAL_FOLDER, ProfileView, Reason, SandboxPath, Skipped,
};

/// How much of the end of stderr a guess looks at.
pub(super) const STDERR_TAIL_BYTES: usize = 4096;
const EGRESS_HINTS_MAX: usize = 5;
const PARTIAL_NAMES_MAX: usize = 5;
/// A size is rounded down to a multiple of this, which is not the profile's doing.
const SIZE_STEP: u64 = 64 << 10;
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
    let facts = result.limits_hit.iter().filter_map(|limit| limit_hit(result, limit));
    let facts = facts
        .chain(dispatch.into_iter().flat_map(|sent| lowered(result, sent)))
        .chain(killed_processes(result))
        .chain(refused_egress(result))
        .chain(in_payload(result, "skipped").iter().map(skipped).collect::<Vec<_>>())
        .chain(partial(result));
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
        LimitHit::Shm => (quota, "/dev/shm is full", "shmMaxBytes"),
        LimitHit::Stdio if !result.truncated => return None,
        LimitHit::Stdio if result.was_streamed() => (Reason::OutputCapExceeded, "output was cut", "streamMaxBytes"),
        LimitHit::Stdio => (Reason::OutputCapExceeded, "output was cut", "stdioMaxBytes"),
        LimitHit::Other(name) => return Some(format!("the limit {name} was reached")),
    };
    let advice = format!("{what}; use less, or raise {key} (profile {})", result.profile);
    (result.reason != Some(reason)).then_some(advice)
}

fn lowered(result: &OperationResult, sent: &Dispatch) -> Vec<String> {
    let Some(limits) = &result.limits else { return Vec::new() };
    let asked = sent.operation.exec().and_then(|args| args.limits).unwrap_or_default();
    let each = [
        ("timeoutMs", sent.timeout_ms, Some(limits.timeout_ms), " ms", 1),
        ("memoryMaxBytes", asked.memory_max_bytes, limits.memory_max_bytes, " bytes", SIZE_STEP),
        ("pidsMax", asked.pids_max, limits.pids_max, "", 1),
        ("cpuTimeMs", asked.cpu_time_ms, limits.cpu_time_ms, " ms", 1),
        ("stackBytes", asked.stack_bytes, Some(limits.stack_bytes), " bytes", SIZE_STEP),
    ];
    let profile = &result.profile;
    let each = each.into_iter().filter_map(|(key, asked, given, unit, step)| {
        let (asked, given) = asked.zip(given).filter(|(asked, given)| asked.saturating_sub(*given) >= step)?;
        Some(format!("{key} was lowered from {asked} to {given}{unit}, the most that the profile {profile} allows"))
    });
    each.collect()
}

fn killed_processes(result: &OperationResult) -> Option<String> {
    let count = result.extensions.get("killedProcesses")?.as_u64()?;
    Some(format!("processes that outlived the program were killed ({count}); make it wait for them"))
}

fn skipped(Skipped { path, reason, message }: &Skipped) -> String {
    let text = match path.as_str() {
        "" => message.clone(),
        path => format!("\"{path}\" was not stored as an output ({reason}): {message}"),
    };
    text.replace(char::is_control, "?")
}

fn partial(result: &OperationResult) -> Option<String> {
    let folder = format!("{PARTIAL_FOLDER}/{}", result.id);
    let mut names =
        result.artifacts.iter().filter_map(|file| file.path.as_str().strip_prefix(&folder)?.strip_prefix('/'));
    let shown: Vec<_> = names.by_ref().take(PARTIAL_NAMES_MAX).map(|name| format!("\"{name}\"")).collect();
    let more = Some(names.count()).filter(|&more| more > 0).map(|more| format!(" and {more} more")).unwrap_or_default();
    (!shown.is_empty()).then(|| format!("partial outputs are kept under {folder}: {}{more}", shown.join(", ")))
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
    let refuses_any = result.extensions.get("allowAll").is_none_or(|all| all != "any_program");
    let line = stderr.lines().rfind(|line| refuses_any && mentions_refusal(line))?;
    let words = line.rsplit([' ', ':', ',', '\'', '"', '(', ')', '‘', '’']).filter(|word| !word.is_empty());
    let mut approved = words.filter_map(|word| find_approved(profile?, word, false));
    let all = sent.operation.exec().is_some_and(|args| args.allow_all == Some(true));
    if let Some(program) = approved.find(|program| !all && !sent.allowed_executables.contains(program)) {
        return Some(format!("{program} is not on this operation's allowlist; add it to allowedExecutables"));
    }
    let about_exec = result.exit_code == Some(126) || ["exec", "spawn", "run program"].iter().any(|s| line.contains(s));
    let advice = if all {
        "a program could not start, although all that the profile approves was allowed; make the file executable, or \
         use a profile that approves it"
    } else {
        "a program was not allowed to start; add it to allowedExecutables, or for a file in the workspace use a \
         profile with `executableRoots`"
    };
    about_exec.then(|| advice.to_owned())
}

/// The approved executable that a path, or a bare name on the profile's `PATH`, stands for. Allowing `all` adds some.
pub(super) fn find_approved<'a>(profile: &'a ProfileView, name: &str, all: bool) -> Option<&'a SandboxPath> {
    let others = if all { &profile.other_programs[..] } else { &[] };
    let exactly = |path: &str| profile.executables.iter().chain(others).find(|approved| approved.as_str() == path);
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
        "the network is off; ask for the network `proxy-only` under a profile whose `egress` lists the host".to_owned()
    })
}

/// Puts a caller's own names in place of the protocol's. Quoted text is a program's or a user's, and what is called
/// the profile's is a key of the manifest, so both stay.
#[doc(hidden)]
pub fn respell(text: &str, names: &[(&str, &str)]) -> String {
    let respelled = |part: &str| {
        names.iter().fold(part.to_owned(), |part, (field, own)| {
            part.replace(field, own).replace(&format!("profile's {own}"), &format!("profile's {field}"))
        })
    };
    let line = |line: &str| {
        let parts = line.split('"').enumerate();
        let parts = parts.map(|(index, part)| if index % 2 == 0 { respelled(part) } else { part.to_owned() });
        parts.collect::<Vec<_>>().join("\"")
    };
    text.lines().map(line).collect::<Vec<_>>().join("\n")
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    #[test]
    fn hint_vectors_agree() {
        let vectors: Value = serde_json::from_str(include_str!("../../clients/vectors/hints.json")).unwrap();
        let profile = serde_json::from_value(vectors["profile"].clone()).unwrap();
        for case in vectors["cases"].as_array().unwrap() {
            let changed = |key: &str| {
                let mut fields = vectors[key].as_object().unwrap().clone();
                fields.extend(case[key].as_object().cloned().unwrap_or_default());
                Value::Object(fields)
            };
            let sent = Dispatch::parse(changed("dispatch").to_string().as_bytes()).unwrap().dispatch;
            let result = serde_json::from_value(changed("result")).unwrap();
            let hints = explain(&result, Some(&sent), Some(&profile), case["stderr"].as_str().unwrap());
            assert_eq!(hints.iter().map(Hint::to_string).collect::<Value>(), case["hints"], "{case}");
        }
    }

    #[test]
    fn respelling_leaves_quotes_and_the_profiles_keys() {
        let text = "\"timeoutMs\" is late; raise timeoutMs, or the profile's timeoutMs";
        let expected = "\"timeoutMs\" is late; raise --timeout, or the profile's timeoutMs";
        assert_eq!(respell(text, &[("timeoutMs", "--timeout")]), expected);
    }
}
