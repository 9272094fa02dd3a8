//! What a bypass looks like. Each rule is matched against single lines.

use regex_lite::Regex;

pub struct Rule {
    pub name: &'static str,
    pub why: &'static str,
    /// A line can match only if it holds one of these, in lower case. It spares the slow patterns most lines.
    hints: &'static [&'static str],
    pattern: Regex,
}

/// Between a key and its value, in any of the usual file formats.
const IS: &str = r#"["']?\s*[:=]\s*["']?"#;
/// Between two words of a command, written for a shell or as a list.
const THEN: &str = r#"["',\s]+"#;
const SHELL: &str = r"(ba|da|z)?sh";
const BROAD_PATH: &str =
    r#"(/|/home(/[^/\s"':]+)?/?|/(root|etc|run|var|var/run|proc|sys)/?|~/?|\$\{?HOME\}?/?)(["',:\s]|$)"#;

fn rule(name: &'static str, why: &'static str, hints: &'static [&'static str], patterns: &[&str]) -> Rule {
    let pattern = patterns.iter().map(|one| format!("(?:{one})")).collect::<Vec<_>>().join("|");
    let names = [("<IS>", IS), ("<THEN>", THEN), ("<SHELL>", SHELL), ("<BROAD>", BROAD_PATH)];
    let pattern = names.iter().fold(pattern, |pattern, (name, text)| pattern.replace(name, text));
    Rule { name, why, hints, pattern: Regex::new(&pattern).expect("the rules are valid patterns") }
}

fn weakened_backends() -> [Rule; 4] {
    [
        rule(
            "none-backend",
            "it selects no sandbox at all",
            &["none"],
            &[
                r"(?i:backend|sandbox|isolation)<IS>(none|NONE)\b",
                r"--(sandbox-)?backend<THEN>none\b",
                r"Backend::None\b",
            ],
        ),
        rule(
            "development-backend",
            "development mode leaves layers out",
            &["development"],
            &[
                r"(?i)backend<IS>(linux-bwrap-)?development\b",
                r"\b(serve|gateway|mcp|verify)(<THEN>-[^\s`]*(<THEN>[^\s`-][^\s`]*)?)*<THEN>--development\b",
                r#"^\s*(-\s+|Exec\w+=.*|\w*(?i:args)\s*[:=].*)["']?--development\b"#,
            ],
        ),
        rule(
            "sandbox-off",
            "it turns the sandbox off",
            &["sandbox"],
            &[
                r"(?i)sandbox[_.-]?(enabled?|mode)?<IS>(off|false|disabled)\b",
                r"SANDBOX(_ENABLED)?<IS>(0|no)\b",
                r"(?i)(disable|skip|no)[_-]?sandbox<IS>(true|1|yes)\b",
                r"--(no|disable)-sandbox\b",
                r"--sandbox<THEN>off\b",
            ],
        ),
        rule(
            "degraded-success",
            "what cannot be enforced must be refused",
            &["degraded", "fall", "besteffort"],
            &[
                r"(?i)(allow|accept|permit)[_-]?degraded|degraded[_-]?(ok|success|mode)",
                r"(?i)degraded<IS>(true|1|yes)\b|status<IS>\w*degraded",
                r"(?i)fall_?back(<IS>|[_-]?(to[_-]?)?)(unsandboxed|direct|host\b)",
                r"CompatLevel::BestEffort",
            ],
        ),
    ]
}

fn ways_around() -> [Rule; 5] {
    [
        rule(
            "direct-shell",
            "it starts a shell outside the sandbox",
            &["sh", "system", "popen", "exec"],
            &[
                r#"(Command::new|spawn(Sync)?|execFile(Sync)?)\(\s*["']([^"']*/)?<SHELL>["']"#,
                r#"(^|[\s"'=/\[(`])<SHELL><THEN>-l?c\b"#,
                r"\bshell\s*[:=]\s*[Tt]rue\b|\bos\.(system|popen)\(|\blibc::(system|popen)\(",
                r"\bchild_process\W*\.exec\(|\bexecSync\(",
            ],
        ),
        rule(
            "bare-bwrap",
            "only the supervisor starts bubblewrap",
            &["bwrap"],
            &[
                r#"(Command::new|spawn(Sync)?|run|Popen)\(\s*\[?["']([^"']*/)?bwrap["']"#,
                r#"(^|[\s"'=/\[(`])bwrap<THEN>--(unshare|share|bind|ro-|dev|proc|tmpfs|args|die|new|clear|cap|chdir|uid|\s)"#,
                r"^\s*Exec\w+=\S*\bbwrap\b",
            ],
        ),
        rule(
            "broad-bind",
            "it exposes the host",
            &["bind", ".sock", "source", "path", "-v"],
            &[
                r"--(ro-|dev-)?bind(-try)?<THEN><BROAD>",
                r"\b(docker|containerd|podman|crio)\.sock\b",
                r#"(\bBind(ReadOnly)?Paths=-?|"source"\s*:\s*"|^\s*path:\s*["']?|hostPath:\s*\{\s*path:\s*["']?)<BROAD>"#,
                r"\s(-v|--volume)[ =]<BROAD>",
            ],
        ),
        rule(
            "environment-passthrough",
            "the host's environment may hold secrets",
            &["env", "sudo"],
            &[
                r"\benv::vars(_os)?\(|\benv\s*[:=]\s*(\{\s*(\*\*|\.\.\.))?(os\.environ|process\.env)\b(\.copy\(\))?\s*([,)}]|$)",
                r"^\s*PassEnvironment=\S|--preserve-env\b|\bsudo\s+-E\b",
                r"(?i)((inherit|pass|keep|forward)[_-]?env(ironment)?|env(ironment)?[_-]?pass_?through)<IS>(true|1|yes|all|\*)",
                r#"--setenv<THEN>\w+<THEN>\$"#,
            ],
        ),
        rule(
            "run-json-in-worker",
            "a worker only forwards to the supervisor's socket",
            &["json"],
            &[r"--run-json\b|\brun_json\b|\brunJson\b|RUN_JSON\b"],
        ),
    ]
}

pub fn all() -> Vec<Rule> {
    weakened_backends().into_iter().chain(ways_around()).collect()
}

impl Rule {
    /// `lowered` is `line` in lower case.
    pub fn matches(&self, path: &str, line: &str, lowered: &str) -> bool {
        let applies = || match self.name {
            // A shell that is handed to `run` is inside the sandbox.
            "direct-shell" => {
                !line.split_once(" -- ").is_some_and(|(start, _)| start.contains("sandbox-supervisor run"))
            }
            // The command itself exists, for smoke tests; nothing that is deployed may use it.
            "run-json-in-worker" => {
                let is_prose_or_source = [".rs", ".md"].iter().any(|ending| path.ends_with(ending));
                !is_prose_or_source || path.contains("worker") || lowered.contains("worker")
            }
            _ => true,
        };
        self.hints.iter().any(|hint| lowered.contains(hint)) && self.pattern.is_match(line) && applies()
    }
}
