//! `browser_action` from outside: the browser's command line, the driver's script, and the reading of its results.
//!
//! The driver is `capability-shell/src/browser.zig`. It runs as the payload, so its lines are as untrusted as any output.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::evidence::Outcome;
use policy::admission::Verdict;
use policy::limits::ProfileLimits;
use protocol::wire::{BrowserStep, Reason, SandboxPath};

const FLAGS: [&str; 22] = [
    "--headless",
    "--remote-debugging-pipe",
    "--no-startup-window",
    // Its own sandbox needs a user namespace, which ours forbids.
    "--no-sandbox",
    "--user-data-dir=/tmp/browser",
    // A dead end for the browser's own requests. The driver gives the page's context the real proxy.
    "--proxy-server=http://127.0.0.1:9",
    "--disable-background-networking",
    "--disable-component-extensions-with-background-pages",
    "--disable-component-update",
    "--disable-crash-reporter",
    "--disable-default-apps",
    "--disable-extensions",
    "--disable-field-trial-config",
    "--disable-gpu",
    "--disable-sync",
    "--no-first-run",
    "--password-store=basic",
    "--hide-scrollbars",
    "--mute-audio",
    "--disable-background-timer-throttling",
    "--disable-back-forward-cache",
    // These would send requests that no page made from the page's context, or stop at a warning about http.
    "--disable-features=AutofillServerCommunication,HttpsFirstBalancedMode,HttpsFirstModeIncognito,HttpsUpgrades,\
     MediaRouter,OptimizationHints,Translate",
];
const TEXT_MAX_BYTES: u64 = 8 << 20;
/// For the keys of 256 results, an error, and the log of a browser that did not start.
const OVERHEAD_MAX_BYTES: u64 = 64 << 10;
const QUOTED_MAX_CHARS: usize = 400;

pub fn command_line(browser: &SandboxPath) -> Vec<String> {
    [browser.as_str()].into_iter().chain(FLAGS).map(str::to_owned).collect()
}

/// The driver's standard input, and the most that it may write.
pub fn script(steps: &[BrowserStep], limits: &ProfileLimits) -> (Vec<u8>, u64) {
    let text_budget = limits.stdio_max_bytes.min(TEXT_MAX_BYTES);
    let script = json!({"waitMs": limits.timeout_ms / 2, "textBudgetBytes": text_budget, "steps": steps});
    (script.to_string().into_bytes(), text_budget + OVERHEAD_MAX_BYTES)
}

/// One of the driver's lines.
#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
struct Reported {
    error: Option<String>,
    url: Option<String>,
    title: Option<String>,
    status: Option<i32>,
    text: Option<String>,
    truncated: Option<bool>,
    bytes: Option<u32>,
}

/// Turns the driver's output into the payload, and a failed step into a verdict.
pub fn conclude(steps: &[BrowserStep], outcome: &mut Outcome) {
    let [lines, log] = std::mem::take(&mut outcome.output)
        .map(|stream| stream.encoding.decode(stream.inline.as_deref().unwrap_or("")).unwrap_or_default().into_owned());
    let (mut results, mut failure) = (Vec::new(), None);
    for (step, line) in steps.iter().zip(lines.split(|byte| *byte == b'\n')) {
        let Ok(reported) = serde_json::from_slice::<Reported>(line) else { break };
        failure =
            reported.error.as_deref().map(|why| format!("{} failed: {}", name(steps, results.len()), quoted(why)));
        results.push(result_of(step, &reported));
        if failure.is_some() {
            break;
        }
    }
    match (failure, &mut outcome.verdict) {
        (Some(message), _) => outcome.note(Verdict::new(Reason::StepFailed, message)),
        _ if results.len() == steps.len() => {}
        (None, Some(verdict)) => verdict.message += &format!(" ({} did not finish)", name(steps, results.len())),
        (None, None) => {
            let log = String::from_utf8_lossy(&log);
            let last_words = log.lines().last().map(|line| format!(": {}", quoted(line))).unwrap_or_default();
            let message = format!("the browser stopped before {}{last_words}", name(steps, results.len()));
            outcome.note(Verdict::new(Reason::HandlerFailed, message));
        }
    }
    explain_tunnel(outcome);
    outcome.payload = Some(Map::from_iter([("steps".to_owned(), results.into())]));
}

/// Of a refused https request the browser says only that a tunnel failed. The proxy knows why.
fn explain_tunnel(outcome: &mut Outcome) {
    let refusal = outcome.egress.iter().rev().find_map(|record| Some((record, record.reason.as_ref()?)));
    if let (Some(verdict), Some((record, reason))) = (&mut outcome.verdict, refusal)
        && verdict.message.ends_with("ERR_TUNNEL_CONNECTION_FAILED")
    {
        verdict.message += &format!("; the proxy reports {}:{} as {reason}", record.host, record.port);
    }
}

/// A step's action and path come from the dispatch, whatever the driver says.
fn result_of(step: &BrowserStep, reported: &Reported) -> Value {
    let (asked, mut result) = (json!(step), json!(reported));
    result["ok"] = reported.error.is_none().into();
    for key in ["action", "path"] {
        result[key] = asked[key].clone();
    }
    result.as_object_mut().into_iter().for_each(|fields| fields.retain(|_, value| !value.is_null()));
    result
}

fn name(steps: &[BrowserStep], index: usize) -> String {
    format!("steps[{index}] ({})", json!(steps[index])["action"].as_str().unwrap_or_default())
}

fn quoted(text: &str) -> String {
    text.chars().filter(|character| !character.is_control()).take(QUOTED_MAX_CHARS).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn concluded(lines: &str, verdict: Option<Verdict>) -> (Value, Option<Verdict>) {
        let steps = json!([{"action": "text"}, {"action": "pdf", "path": "a.pdf"}]);
        let mut outcome = Outcome { verdict, ..Outcome::default() };
        outcome.output[0].inline = Some(lines.to_owned());
        conclude(&serde_json::from_value::<Vec<BrowserStep>>(steps).unwrap(), &mut outcome);
        (outcome.payload.unwrap()["steps"].clone(), outcome.verdict)
    }

    #[test]
    fn there_is_one_result_for_each_step_whatever_the_driver_writes() {
        let (results, verdict) = concluded("{\"text\":\"hi\"}\n{\"bytes\":7}\n{\"error\":\"one too many\"}\n", None);
        let expected = json!([
            {"action": "text", "ok": true, "text": "hi"},
            {"action": "pdf", "ok": true, "path": "a.pdf", "bytes": 7},
        ]);
        assert_eq!((results, verdict), (expected, None));
    }

    #[test]
    fn a_failure_ends_the_results() {
        let (results, verdict) = concluded("{\"error\":\"no\\u001b[2J\"}\n{}\n", None);
        assert_eq!(results.as_array().unwrap().len(), 1);
        assert_eq!(verdict, Some(Verdict::new(Reason::StepFailed, "steps[0] (text) failed: no[2J")));
    }

    #[test]
    fn missing_or_forged_results_are_never_ok() {
        for lines in ["", "{}\n", "{}\n{\"path\":\"other.pdf\"}\n", "{}\nnot json\n{}\n"] {
            assert_eq!(concluded(lines, None).1.unwrap().reason, Reason::HandlerFailed, "{lines}");
        }
    }

    #[test]
    fn a_deadline_keeps_its_reason_and_names_the_step() {
        let verdict = concluded("{}\n", Some(Verdict::new(Reason::Timeout, "late"))).1;
        assert_eq!(verdict, Some(Verdict::new(Reason::Timeout, "late (steps[1] (pdf) did not finish)")));
    }
}
