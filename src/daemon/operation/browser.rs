//! `browser_action` from outside: the browser's command line, the driver's script, and the payload.
//!
//! The driver is `capability-shell/src/browser.zig`. It runs as the payload, so it is as untrusted as any. It reports
//! in records of a fixed size, with texts that are only bounded and quoted here.

use policy::admission::Verdict;
use policy::limits::ProfileLimits;
use protocol::wire::{BrowserStep, Reason, SandboxPath};
use serde_json::{Map, Value, json};

use crate::evidence::Outcome;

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
/// For the heads of 256 records, an error, and the log of a browser that did not start.
const OVERHEAD_MAX_BYTES: u64 = 64 << 10;
const QUOTED_MAX_CHARS: usize = 400;
/// How a step ended. Any other number is a failure too.
const DONE: u32 = 0;
const TUNNEL_FAILED: u32 = 2;

pub fn command_line(browser: &SandboxPath) -> Vec<String> {
    [browser.as_str()].into_iter().chain(FLAGS).map(str::to_owned).collect()
}

/// The driver's standard input, and the most that it may write.
pub fn script(steps: &[BrowserStep], limits: &ProfileLimits) -> (Vec<u8>, u64) {
    let text_budget = limits.stdio_max_bytes.min(TEXT_MAX_BYTES);
    let script = json!({"waitMs": limits.timeout_ms / 2, "textBudgetBytes": text_budget, "steps": steps});
    (script.to_string().into_bytes(), text_budget + OVERHEAD_MAX_BYTES)
}

struct Record<'a> {
    ending: u32,
    number: u32,
    texts: [&'a str; 2],
}

impl<'a> Record<'a> {
    /// Takes the driver's `Head`, and the two texts whose sizes it gives.
    fn take(bytes: &mut &'a [u8]) -> Option<Self> {
        let mut word = || bytes.split_off(..4)?.try_into().ok().map(u32::from_ne_bytes);
        let (ending, number, sizes) = (word()?, word()?, [word()?, word()?]);
        let mut text = |size: u32| str::from_utf8(bytes.split_off(..size as usize)?).ok();
        Some(Self { ending, number, texts: [text(sizes[0])?, text(sizes[1])?] })
    }

    /// The keys, the action and the path come from the dispatch, whatever the driver says.
    fn result_of(&self, step: &BrowserStep) -> Value {
        let (ok, number, [first, second]) = (self.ending == DONE, self.number, self.texts);
        let mut result = match step {
            BrowserStep::Screenshot { path } | BrowserStep::Pdf { path } if ok => {
                json!({"path": path, "bytes": number})
            }
            BrowserStep::Screenshot { path } | BrowserStep::Pdf { path } => json!({"path": path, "error": first}),
            _ if !ok => json!({"error": first}),
            BrowserStep::Goto { .. } => json!({"url": first, "title": second, "status": number as i32}),
            BrowserStep::Text { .. } => json!({"text": first, "truncated": number != 0}),
            _ => json!({}),
        };
        (result["action"], result["ok"]) = (json!(step)["action"].take(), ok.into());
        result
    }
}

/// Turns the driver's output into the payload, and a failed step into a verdict.
pub fn conclude(steps: &[BrowserStep], outcome: &mut Outcome) {
    let [records, log] = std::mem::take(&mut outcome.output)
        .map(|stream| stream.encoding.decode(stream.inline.as_deref().unwrap_or("")).unwrap_or_default().into_owned());
    // Quoting can make a text six times as long, so it is bounded as it will stand in the result.
    let stdio_max_bytes = outcome.launched.as_ref().map_or(0, |launched| launched.limits.stdio_max_bytes);
    let mut room = &mut vec![0_u8; (stdio_max_bytes.min(TEXT_MAX_BYTES) + OVERHEAD_MAX_BYTES) as usize][..];
    let (mut records, mut results, mut failure) = (&records[..], Vec::new(), None);
    while let (Some(step), None) = (steps.get(results.len()), &failure)
        && let Some(record) = Record::take(&mut records)
        && serde_json::to_writer(&mut room, &record.texts).is_ok()
    {
        failure = (record.ending != DONE).then(|| {
            let refusal = last_refusal(outcome).filter(|_| record.ending == TUNNEL_FAILED).unwrap_or_default();
            format!("{} failed: {}{refusal}", name(steps, results.len()), quoted(record.texts[0]))
        });
        results.push(record.result_of(step));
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
    outcome.payload = Some(Map::from_iter([("steps".to_owned(), results.into())]));
}

/// Of a refused https request the browser says only that a tunnel failed. The proxy knows why.
fn last_refusal(outcome: &Outcome) -> Option<String> {
    let (record, reason) = outcome.egress.iter().rev().find_map(|record| Some((record, record.reason.as_ref()?)))?;
    Some(format!("; the proxy reports {}:{} as {reason}", record.host, record.port))
}

fn name(steps: &[BrowserStep], index: usize) -> String {
    format!("steps[{index}] ({})", json!(steps[index])["action"].as_str().unwrap_or_default())
}

fn quoted(text: &str) -> String {
    text.chars().filter(|character| !character.is_control()).take(QUOTED_MAX_CHARS).collect()
}

#[cfg(test)]
mod tests {
    use sandbox::command::Delivered;

    use super::*;

    fn record(ending: u32, number: u32, text: &[u8]) -> Vec<u8> {
        [[ending, number, text.len() as u32, 0].map(u32::to_ne_bytes).as_flattened(), text].concat()
    }

    fn concluded(records: &[Vec<u8>], verdict: Option<Verdict>) -> (Value, Option<Verdict>) {
        let steps = json!([{"action": "text"}, {"action": "pdf", "path": "a.pdf"}]);
        let mut outcome = Outcome { verdict, ..Outcome::default() };
        outcome.output[0] = Delivered::inline(records.concat(), 0);
        conclude(&serde_json::from_value::<Vec<BrowserStep>>(steps).unwrap(), &mut outcome);
        (outcome.payload.unwrap()["steps"].clone(), outcome.verdict)
    }

    #[test]
    fn there_is_one_result_for_each_step_whatever_the_driver_writes() {
        let records = [record(DONE, 0, b"hi"), record(DONE, 255, b"other.pdf"), record(1, 0, b"one too many")];
        let expected = json!([
            {"action": "text", "ok": true, "text": "hi", "truncated": false},
            {"action": "pdf", "ok": true, "path": "a.pdf", "bytes": 255},
        ]);
        assert_eq!(concluded(&records, None), (expected, None));
    }

    #[test]
    fn a_failure_ends_the_results() {
        let (results, verdict) = concluded(&[record(1, 0, b"no\x1b[2J"), record(DONE, 0, b"")], None);
        assert_eq!(results, json!([{"action": "text", "ok": false, "error": "no\u{1b}[2J"}]));
        assert_eq!(verdict, Some(Verdict::new(Reason::StepFailed, "steps[0] (text) failed: no[2J")));
    }

    #[test]
    fn a_record_that_is_missing_cut_not_text_or_too_long_once_quoted_is_never_ok() {
        let cut = |at: usize| record(DONE, 0, b"hi")[..at].to_vec();
        for second in [cut(0), cut(15), cut(17), record(DONE, 0, b"\xff"), record(DONE, 0, &[1; 16 << 10])] {
            let (results, verdict) = concluded(&[record(DONE, 0, b""), second], None);
            assert_eq!((results.as_array().unwrap().len(), verdict.unwrap().reason), (1, Reason::HandlerFailed));
        }
    }

    #[test]
    fn a_deadline_keeps_its_reason_and_names_the_step() {
        let verdict = concluded(&[record(DONE, 0, b"")], Some(Verdict::new(Reason::Timeout, "late"))).1;
        assert_eq!(verdict, Some(Verdict::new(Reason::Timeout, "late (steps[1] (pdf) did not finish)")));
    }
}
