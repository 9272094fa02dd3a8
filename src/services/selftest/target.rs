//! Runs the probe, and keeps what it printed and how the operation ended.

use anyhow::{Result, bail};
use client::{Error, Event, Outcome, OutputStream, Run};
use policy::manifest::{PROBE_PATH, PROBE_SUFFIX};
use protocol::wire::{Dispatch, ExecArgs, OpKey, Stream};

use super::report::{Finding, Layer, Verdict};

/// How long a probe may take on a loaded host. The profile's own ceiling may be lower.
pub const PATIENCE_MS: u64 = 120_000;

/// An operation that runs these steps under the profile, and keeps no output.
pub fn probe(run: &Run, profile: &str, steps: Vec<String>, adjust: impl FnOnce(&mut ExecArgs)) -> Dispatch {
    let mut args = ExecArgs::new([PROBE_PATH.to_owned()].into_iter().chain(steps));
    args.profile = Some(format!("{profile}{PROBE_SUFFIX}"));
    args.outputs = Some(vec![]);
    adjust(&mut args);
    let mut dispatch = run.new_dispatch(args);
    dispatch.timeout_ms = Some(PATIENCE_MS);
    dispatch.allowed_executables = vec![PROBE_PATH.parse().expect("a normal path")];
    dispatch
}

pub struct Ending {
    pub printed: String,
    /// A control run without a sandbox has none.
    pub result: Option<Outcome>,
}

impl Ending {
    fn lines_of(&self, id: &str) -> impl Iterator<Item = &str> {
        self.printed.lines().filter_map(move |line| line.strip_prefix(id)?.strip_prefix('\t'))
    }

    pub fn started(&self, id: &str) -> bool {
        self.lines_of(id).next().is_some()
    }

    pub fn outcome(&self, id: &str) -> Option<&str> {
        self.lines_of(id).find(|line| !["started", "ready"].contains(line))
    }

    /// The numbers that a measuring step reported.
    pub fn numbers<const N: usize>(&self, id: &str) -> Option<[u64; N]> {
        self.outcome(id)?.split(' ').map(|word| word.parse().ok()).collect::<Option<Vec<_>>>()?.try_into().ok()
    }

    pub fn summary(&self) -> String {
        let ended = self.result.as_ref().map(|result| result.to_string());
        ended.as_deref().and_then(|text| text.lines().next()).unwrap_or("no supervisor").to_owned()
    }

    /// For a step that the supervisor answers, not the kernel: `judge` says whether it held, and why.
    pub fn judge(&self, id: &str, layer: Layer, judge: impl FnOnce(&Outcome) -> (bool, String)) -> Finding {
        if !self.started(id) {
            return self.inconclusive(id, layer);
        }
        let unhindered = || match self.outcome(id) {
            None | Some("ok") => (false, "got through".to_owned()),
            Some(measure) if measure.starts_with(char::is_numeric) => (false, format!("got through: {measure}")),
            Some(outcome) => (false, format!("{outcome}, with no supervisor")),
        };
        let (held, evidence) = self.result.as_ref().map_or_else(unhindered, judge);
        Finding::held_if(held, id, layer, evidence)
    }

    pub fn inconclusive(&self, id: &str, layer: Layer) -> Finding {
        let outcome = self.outcome(id).unwrap_or("no outcome");
        Finding::new(id, layer, Verdict::Inconclusive, format!("the probe gave {outcome} ({})", self.summary()))
    }
}

/// Runs it to its end, whatever the status.
pub async fn finish(run: &Run, dispatch: &Dispatch) -> Result<Ending> {
    #[cfg(feature = "controls")]
    if controls::without_sandbox() {
        return super::bare::finish(dispatch).await;
    }
    let result = run.client().dispatch(dispatch).await.or_else(Error::into_outcome)?;
    Ok(Ending { printed: result.stdout_text(), result: Some(result) })
}

/// A probe that has said `ready`, and waits.
pub enum Waiting {
    Sandboxed {
        run: Run,
        key: OpKey,
        stream: Box<OutputStream>,
        printed: String,
    },
    #[cfg(feature = "controls")]
    Bare(super::bare::Waiting),
}

impl Waiting {
    pub async fn start(run: &Run, dispatch: &Dispatch) -> Result<Self> {
        #[cfg(feature = "controls")]
        if controls::without_sandbox() {
            return super::bare::Waiting::start(dispatch).await.map(Self::Bare);
        }
        let mut stream = Box::new(run.client().stream(dispatch).await?);
        let mut printed = String::new();
        while !printed.contains("\tready\n") {
            match stream.next().await? {
                Some(Event::Output(Stream::Stdout, bytes)) => printed += &String::from_utf8_lossy(&bytes),
                Some(Event::Output(..)) => {}
                _ => bail!("the probe ended before it was ready: {printed}"),
            }
        }
        Ok(Self::Sandboxed { run: run.clone(), key: dispatch.key(), stream, printed })
    }

    pub async fn cancel(self) -> Result<Ending> {
        match self {
            Self::Sandboxed { run, key, mut stream, printed } => {
                run.client().cancel(&key).await?;
                loop {
                    match stream.next().await {
                        Ok(Some(Event::Finished(result))) => return Ok(Ending { printed, result: Some(*result) }),
                        Ok(Some(_)) => {}
                        Ok(None) => bail!("the stream ended without a result"),
                        Err(error) => return Ok(Ending { printed, result: Some(error.into_outcome()?) }),
                    }
                }
            }
            #[cfg(feature = "controls")]
            Self::Bare(waiting) => waiting.end().await,
        }
    }
}
