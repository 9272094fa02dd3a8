//! Copies what an operation leaves into the store: first aside, and for good only after cleanup.

use std::fs::File;
use std::io::{self, Seek};

use super::operation::Job;
use super::resources::Resources;
use super::verdicts;
use crate::controls::{Step, checkpoint};
use crate::evidence::Outcome;
use crate::policy::Root;
use crate::policy::admission::Verdict;
use crate::store::{Batch, Collect, Staged, Store};
use crate::wire::{ArtifactPath, LOGS_FOLDER, Operation, Reason, SkipReason, Skipped};

pub struct Collected<'a> {
    /// Kept after any status.
    logs: Batch<'a>,
    streams: Vec<(ArtifactPath, Staged)>,
    /// Kept only after `ok`.
    outputs: Batch<'a>,
    pub skipped: Vec<Skipped>,
}

fn attempt(outcome: &mut Outcome, step: impl FnOnce(&mut Outcome) -> anyhow::Result<()>) {
    if let Err(error) = step(outcome) {
        outcome.note(verdicts::of_error(&error, Reason::HandlerFailed));
    }
}

impl<'a> Collected<'a> {
    pub fn gather(
        store: &'a Store,
        job: &Job,
        resources: &Resources,
        streams: Vec<(ArtifactPath, File)>,
        outcome: &mut Outcome,
    ) -> Self {
        let (dispatch, limits) = (&job.submitted.dispatch, &job.admitted.limits);
        let run = dispatch.run_key();
        let mut collected =
            Self { logs: store.batch(&run), streams: Vec::new(), outputs: store.batch(&run), skipped: Vec::new() };
        let mut output_room = limits.workspace_output_max_bytes;
        for (path, mut file) in streams {
            attempt(outcome, |_| {
                let mut staged = store.stage()?;
                file.rewind()?;
                output_room -= io::copy(&mut file, &mut staged)?;
                collected.streams.push((path, staged));
                Ok(())
            });
        }
        if !resources.are_processes_gone() {
            return collected;
        }
        attempt(outcome, |_| {
            if resources.uid.is_none() {
                resources.workspace.reopen_roots()?;
            }
            let prefix = format!("{LOGS_FOLDER}/{}", dispatch.id);
            let what = Collect { prefix: Some(&prefix), only: None, max_bytes: limits.workspace_logs_max_bytes };
            collected.skipped = collected.logs.collect(resources.workspace.root(Root::Logs)?, what)?;
            checkpoint(Step::Collect)
        });
        if outcome.verdict.is_none() {
            attempt(outcome, |_| {
                let only = dispatch.operation.exec().and_then(|args| args.outputs.as_deref());
                let what = Collect { prefix: None, only, max_bytes: output_room };
                collected
                    .skipped
                    .splice(..0, collected.outputs.collect(resources.workspace.root(Root::Output)?, what)?);
                match (&dispatch.operation, collected.skipped.first()) {
                    (Operation::ArtifactWrite(_), Some(Skipped { message, .. })) => {
                        Err(Verdict::new(Reason::HandlerFailed, format!("the file was not stored: {message}")).into())
                    }
                    _ => Ok(()),
                }
            });
        }
        collected
    }

    /// Returns what was skipped. The streams go first, so that nothing else can cost them their place, and the logs
    /// last, so that they cost nothing else its place.
    pub fn commit(mut self, store: &'a Store, job: &Job, outcome: &mut Outcome) -> Vec<Skipped> {
        let dispatch = &job.submitted.dispatch;
        let mut streams = store.batch(&dispatch.run_key());
        for (path, stream) in self.streams {
            if self.outputs.withdraw(&path) {
                self.skipped.push(Skipped::new(
                    path.as_str(),
                    SkipReason::Conflict,
                    "a redirected stream has that path",
                ));
            }
            streams.add(path, stream, false);
        }
        attempt(outcome, |outcome| {
            checkpoint(Step::Commit)?;
            outcome.artifacts = streams.commit()?;
            if outcome.verdict.is_none() {
                outcome.artifacts.extend(self.outputs.commit()?);
            }
            Ok(())
        });
        match self.logs.commit() {
            Ok(logs) => outcome.artifacts.extend(logs),
            Err(error) => {
                tracing::warn!(%error, "an operation's logs were not stored");
                self.skipped.push(Skipped::new(
                    format!("{LOGS_FOLDER}/{}", dispatch.id),
                    SkipReason::StoreFull,
                    error.to_string(),
                ));
            }
        }
        outcome.artifacts.sort_by(|one, other| one.path.cmp(&other.path));
        self.skipped
    }
}
