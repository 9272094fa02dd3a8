//! Searches sources, units, manifests, configuration and runbooks for ways around the sandbox.
//! It catches mistakes; it does not stop an author who hides one.

mod rules;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use build_info::BUILD_ID;
use config::files;
use serde::{Deserialize, Serialize};

/// Used when it exists and no other list is named.
pub const DEFAULT_EXEMPTIONS: &str = "policy/audit-exemptions.json";
const FORMAT_VERSION: u32 = 1;
const SKIPPED_NAMES: [&str; 7] = [".git", "target", "node_modules", "__pycache__", ".zig-cache", "tests", "tests.rs"];
const FILE_MAX_BYTES: u64 = 64 << 20;
const SHOWN_MAX_CHARS: usize = 200;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Exemption {
    /// A rule's name, or `*`.
    pub rule: String,
    /// The end of the file's path.
    pub path: PathBuf,
    /// Narrows it to the lines that hold this text.
    #[serde(default)]
    pub contains: String,
    pub reason: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct ExemptionList {
    #[serde(rename = "schemaVersion")]
    _version: u32,
    exemptions: Vec<Exemption>,
}

pub fn read_exemptions(path: &Path) -> anyhow::Result<Vec<Exemption>> {
    let ExemptionList { exemptions, .. } = files::read_json(path, FORMAT_VERSION)?;
    let rules = rules::all();
    for (index, exemption) in exemptions.iter().enumerate() {
        let at = format!("{}: exemptions[{index}]", path.display());
        let is_known = exemption.rule == "*" || rules.iter().any(|rule| rule.name == exemption.rule);
        ensure!(is_known, "{at}: there is no rule {:?}", exemption.rule);
        ensure!(exemption.path.file_name().is_some(), "{at}: path must name a file");
        ensure!(!exemption.reason.trim().is_empty(), "{at}: an exemption needs a reason");
    }
    Ok(exemptions)
}

#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    pub rule: &'static str,
    pub why: &'static str,
    pub path: String,
    pub line: usize,
    pub text: String,
    /// The reason of the exemption that covers it.
    pub exempt: Option<String>,
}

#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    pub schema_version: u32,
    pub passed: bool,
    pub supervisor_build_id: &'static str,
    pub files: usize,
    pub findings: Vec<Finding>,
}

pub fn run(paths: &[PathBuf], exemptions: &[Exemption]) -> anyhow::Result<Report> {
    let rules = rules::all();
    let (mut files, mut findings) = (0, Vec::new());
    for path in walk(paths)? {
        let Some(text) = read(&path).with_context(|| format!("cannot audit {}", path.display()))? else { continue };
        files += 1;
        findings.extend(scan(&path, &text, &rules, exemptions));
    }
    ensure!(files > 0, "there is no text file to audit in the paths given");
    let passed = findings.iter().all(|finding| finding.exempt.is_some());
    Ok(Report { schema_version: FORMAT_VERSION, passed, supervisor_build_id: BUILD_ID, files, findings })
}

/// Every file under the paths, once. Links are followed, because a Nix system is made of them.
fn walk(paths: &[PathBuf]) -> anyhow::Result<Vec<PathBuf>> {
    let (mut pending, mut seen, mut found) = (paths.to_vec(), BTreeSet::new(), Vec::new());
    while let Some(path) = pending.pop() {
        let context = || format!("cannot audit {}", path.display());
        if !seen.insert(path.canonicalize().with_context(context)?) {
            continue;
        }
        if path.is_dir() {
            for entry in std::fs::read_dir(&path).with_context(context)? {
                let entry = entry.with_context(context)?;
                if !SKIPPED_NAMES.iter().any(|name| entry.file_name() == *name) && !files::is_absent(&entry.path()) {
                    pending.push(entry.path());
                }
            }
        } else if path.is_file() {
            found.push(path);
        }
    }
    found.sort();
    Ok(found)
}

/// The file's text, or `None` for a binary file.
fn read(path: &Path) -> anyhow::Result<Option<String>> {
    ensure!(path.metadata()?.len() <= FILE_MAX_BYTES, "it is larger than 64 MiB");
    let bytes = std::fs::read(path)?;
    let utf16 = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&rest.as_chunks().0.iter().map(|pair| unit(*pair)).collect::<Vec<_>>())
    };
    Ok(match bytes.as_slice() {
        [0xff, 0xfe, rest @ ..] => Some(utf16(rest, u16::from_le_bytes)),
        [0xfe, 0xff, rest @ ..] => Some(utf16(rest, u16::from_be_bytes)),
        _ if bytes.contains(&0) => None,
        _ => Some(String::from_utf8_lossy(protocol::wire::json::without_bom(&bytes)).into_owned()),
    })
}

/// The lines that count, with their numbers: continued lines are joined, and Rust's comments and tests left out.
fn production_lines(text: &str, is_rust: bool) -> Vec<(usize, String)> {
    let mut lines: Vec<(usize, String)> = Vec::new();
    let (mut before, mut in_tests) = ("", false);
    for (index, line) in text.lines().enumerate() {
        in_tests |= is_rust && before == "#[cfg(test)]" && line.starts_with("mod ") && line.ends_with('{');
        match lines.last_mut() {
            _ if in_tests => in_tests = line != "}",
            _ if is_rust && line.trim_start().starts_with("//") => {}
            Some((_, start)) if before.ends_with('\\') => {
                start.pop();
                start.push(' ');
                start.push_str(line.trim_start());
            }
            _ => lines.push((index + 1, line.to_owned())),
        }
        before = line;
    }
    lines
}

fn scan(path: &Path, text: &str, rules: &[rules::Rule], exemptions: &[Exemption]) -> Vec<Finding> {
    let shown = path.display().to_string();
    let mut findings = Vec::new();
    for (number, line) in production_lines(text, shown.ends_with(".rs")) {
        let lowered = line.to_ascii_lowercase();
        for rule in rules.iter().filter(|rule| rule.matches(&shown, &line, &lowered)) {
            let exemption = exemptions.iter().find(|one| {
                [rule.name, "*"].contains(&one.rule.as_str())
                    && path.ends_with(&one.path)
                    && line.contains(&one.contains)
            });
            findings.push(Finding {
                rule: rule.name,
                why: rule.why,
                path: shown.clone(),
                line: number,
                text: line.trim().chars().filter(|one| !one.is_control()).take(SHOWN_MAX_CHARS).collect(),
                exempt: exemption.map(|one| one.reason.clone()),
            });
        }
    }
    findings
}

#[cfg(test)]
mod tests {
    use super::*;

    fn found(path: &str, text: &str) -> Vec<&'static str> {
        scan(Path::new(path), text, &rules::all(), &[]).iter().map(|finding| finding.rule).collect()
    }

    #[test]
    fn each_spelling_of_a_bypass_is_found() {
        for (rule, path, text) in [
            ("none-backend", "a.toml", "sandboxBackend = \"none\""),
            ("none-backend", "a.env", "SANDBOX_BACKEND=none"),
            ("development-backend", "a.json", "{\"sandboxBackend\": \"linux-bwrap-development\"}"),
            ("development-backend", "a.sh", "sandbox-supervisor serve --config /c.toml \\\n  --development"),
            ("development-backend", "a.yaml", "args: [\"gateway\", \"--development\"]"),
            ("development-backend", "a.yaml", "  - --development"),
            ("sandbox-off", "a.md", "Set `sandbox=off` in an emergency."),
            ("sandbox-off", "a.nix", "sandbox.enable = false;"),
            ("degraded-success", "a.toml", "allowDegraded = true"),
            ("degraded-success", "a.rs", "ruleset.set_compatibility(CompatLevel::BestEffort)"),
            ("direct-shell", "a.rs", "Command::new(\"/bin/sh\").arg(code)"),
            ("direct-shell", "a.py", "subprocess.run(code, shell=True)"),
            ("direct-shell", "a.service", "ExecStart=/bin/bash -c \"$CODE\""),
            ("bare-bwrap", "a.sh", "bwrap --unshare-all true"),
            ("bare-bwrap", "a.rs", "Command::new(\"bwrap\")"),
            ("broad-bind", "a.rs", "[\"--ro-bind\", \"/\", \"/\"]"),
            ("broad-bind", "a.json", "{\"source\": \"/home/someone\"}"),
            ("broad-bind", "a.yaml", "    path: /var/run/docker.sock"),
            ("broad-bind", "a.service", "BindPaths=/etc"),
            ("environment-passthrough", "a.rs", "command.envs(std::env::vars())"),
            ("environment-passthrough", "a.py", "run(argv, env=os.environ)"),
            ("environment-passthrough", "a.service", "PassEnvironment=AWS_SECRET_ACCESS_KEY"),
            ("run-json-in-worker", "a.service", "ExecStart=sandbox-supervisor --run-json"),
            ("run-json-in-worker", "src/worker/a.rs", "args.push(\"--run-json\")"),
        ] {
            assert_eq!(found(path, text), [rule], "{text}");
        }
    }

    #[test]
    fn ordinary_lines_pass() {
        for (path, text) in [
            ("a.rs", "Self { sandbox: None, backend: None }"),
            ("a.rs", "// never sh -c\n#[cfg(test)]\nmod tests {\n    Command::new(\"sh\");\n}"),
            ("a.rs", "[\"--ro-bind\", \"/usr\", \"/usr\"]"),
            ("a.md", "sandbox-supervisor run --allow-all -- bash -c 'echo hi'"),
            ("a.md", "`bwrap --version` must say 0.12.0, and `git push -c` is no shell."),
            ("a.yaml", "    path: /var/lib/sandbox-supervisor"),
        ] {
            assert_eq!(found(path, text), [""; 0], "{text}");
        }
    }

    #[test]
    fn code_after_a_test_module_still_counts() {
        assert_eq!(found("a.rs", "#[cfg(test)]\nmod tests {\n}\nCommand::new(\"sh\");"), ["direct-shell"]);
    }
}
