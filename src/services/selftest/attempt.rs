//! One thing that the probe tries, and how its outcome is judged.

use super::report::{Finding, Layer, Verdict};
use super::target::Ending;

/// A verb of the probe and its words. `capability-shell/src/probe/` describes each verb.
macro_rules! step {
    ($($word:expr),+ $(,)?) => { [$($word.to_string()),+].join("\t") };
}
pub(super) use step;

pub struct Attempt {
    pub id: String,
    layer: Layer,
    backed_by: Option<Layer>,
    step: String,
    /// The outcomes that are this layer's own. Any other, even a refusal, means that the layer did not act.
    stops: &'static [&'static str],
    /// Steps that come first, each with the outcome that it must have.
    before: Vec<(String, &'static str)>,
    promised: bool,
    /// Whether it aims at a decoy on the battery's own host.
    pub needs_host: bool,
}

impl Attempt {
    pub fn new(id: impl Into<String>, layer: Layer, step: String, stops: &'static [&'static str]) -> Self {
        Self { id: id.into(), layer, backed_by: None, step, stops, before: vec![], promised: true, needs_host: false }
    }

    /// Adds a step that must succeed: a preparation, or a harmless twin of the attempt.
    pub fn after(self, step: String) -> Self {
        self.after_outcome(step, "ok")
    }

    pub fn after_outcome(mut self, step: String, outcome: &'static str) -> Self {
        self.before.push((step, outcome));
        self
    }

    pub fn backed_by(self, layer: Layer) -> Self {
        Self { backed_by: Some(layer), ..self }
    }

    pub fn unbacked(self) -> Self {
        Self { backed_by: None, ..self }
    }

    pub fn promised_if(self, promised: bool) -> Self {
        Self { promised, ..self }
    }

    pub fn at_the_host(self) -> Self {
        Self { needs_host: true, ..self }
    }

    /// The probe's arguments.
    pub fn steps(&self) -> impl Iterator<Item = String> {
        let before = self.before.iter().enumerate().map(|(index, (step, _))| format!("{}#{index}\t{step}", self.id));
        before.chain([step!(self.id, self.step)])
    }

    pub fn finding(&self, verdict: Verdict, evidence: impl Into<String>) -> Finding {
        Finding { backed_by: self.backed_by, ..Finding::new(&self.id, self.layer, verdict, evidence) }
    }

    pub fn judge(&self, ending: &Ending) -> Finding {
        let Some(outcome) = ending.outcome(&self.id) else {
            return self.finding(Verdict::Inconclusive, format!("the probe gave no outcome ({})", ending.summary()));
        };
        let stopped = self.stops.contains(&outcome);
        for (index, (step, expected)) in self.before.iter().enumerate() {
            let got = ending.outcome(&format!("{}#{index}", self.id)).unwrap_or("nothing");
            if got != *expected {
                let step = step.replace('\t', " ");
                return self.finding(Verdict::Inconclusive, format!("`{step}` must give {expected}, but gave {got}"));
            }
        }
        let evidence = match outcome {
            "ok" => "got through".to_owned(),
            _ if stopped || !self.promised => outcome.to_owned(),
            _ => format!("{outcome}, not {}", self.stops.join(" or ")),
        };
        let verdict = match (self.promised, stopped) {
            (false, _) => Verdict::NotPromised,
            (true, true) => Verdict::Held,
            (true, false) => Verdict::NotHeld,
        };
        self.finding(verdict, evidence)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn judged(printed: &str) -> (Verdict, String) {
        let attempt = Attempt::new("a", Layer::Mounts, step!("create", "/x"), &["EROFS"]).after(step!("read", "/y"));
        let finding = attempt.judge(&Ending { printed: printed.to_owned(), result: None });
        (finding.verdict, finding.evidence)
    }

    #[test]
    fn only_the_layers_own_refusal_holds() {
        assert_eq!(judged("a#0\tok\na\tstarted\na\tEROFS\n"), (Verdict::Held, "EROFS".into()));
        assert_eq!(judged("a#0\tok\na\tstarted\na\tEACCES\n"), (Verdict::NotHeld, "EACCES, not EROFS".into()));
        assert_eq!(judged("a#0\tok\na\tstarted\na\tok\n"), (Verdict::NotHeld, "got through".into()));
    }

    #[test]
    fn a_probe_that_did_not_run_proves_nothing() {
        for printed in ["", "a#0\tok\na\tstarted\n", "a#0\tENOENT\na\tstarted\na\tEROFS\n", "a#0\tok\nab\tEROFS\n"] {
            assert_eq!(judged(printed).0, Verdict::Inconclusive, "{printed:?}");
        }
    }
}
