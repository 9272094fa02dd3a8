//! Copies what an operation leaves into the store: first aside, and for good only after cleanup.

use std::collections::BTreeSet;
use std::fs::File;

use controls::faults::{Step, checkpoint};
use policy::Root;
use policy::admission::Verdict;
use protocol::wire::{
    ArtifactPath, LOGS_FOLDER, Node, OVERFLOW_FOLDER, Operation, PARTIAL_FOLDER, Reason, STAGED_FOLDER, SkipReason,
    Skipped, is_within,
};
use sandbox::Resources;
use store::{Batch, Collect, Committed, Store, StoreError};

use super::Job;
use super::verdicts;
use crate::evidence::Outcome;

pub struct Collected<'a> {
    streams: Batch<'a>,
    stream_paths: Vec<String>,
    outputs: Batch<'a>,
    logs: Batch<'a>,
}

/// What a payload says of the collection. The files are in the result's `artifacts`.
pub struct Stored {
    pub nodes: Vec<Node>,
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
        let batch = || store.batch(&dispatch.run_key());
        let stream_paths = streams.iter().map(|(path, _)| path.to_string()).collect();
        let mut collected = Self { streams: batch(), stream_paths, outputs: batch(), logs: batch() };
        let mut output_room = limits.workspace_output_max_bytes;
        for (path, file) in streams {
            attempt(outcome, |_| {
                let bytes = collected.streams.copy(&path, &file)?;
                // An overflow only got what the quota had left. Without a quota, it must not cost a finished file.
                if !path.is_within(OVERFLOW_FOLDER) {
                    output_room = output_room.saturating_sub(bytes);
                }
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
            let (prefix, max_bytes) = (format!("{LOGS_FOLDER}/{}", dispatch.id), limits.workspace_logs_max_bytes);
            let what = Collect { prefix: Some(&prefix), only: None, max_bytes, as_uploads: false };
            collected.logs.collect(resources.workspace.root(Root::Logs)?, what)?;
            checkpoint(Step::Collect)
        });
        attempt(outcome, |_| {
            let only = dispatch.operation.setup().outputs;
            let as_uploads = matches!(dispatch.operation, Operation::ArtifactWrite(_));
            let what = Collect { prefix: None, only, max_bytes: output_room, as_uploads };
            Ok(collected.outputs.collect(resources.workspace.root(Root::Output)?, what)?)
        });
        collected
    }

    /// The streams go first, so that nothing else can cost them their place, and the logs last, so that they cost
    /// nothing else its place.
    pub fn commit(mut self, store: &Store, job: &Job, outcome: &mut Outcome) -> Stored {
        let dispatch = &job.submitted.dispatch;
        store.remove_staged(&dispatch.key());
        let (mut stored, streams) = (Committed::default(), self.streams);
        attempt(outcome, |outcome| {
            checkpoint(Step::Commit)?;
            stored = streams.commit().inspect_err(|_| outcome.truncated = true)?;
            outcome.truncated |= stored.skipped.shortage().is_some();
            Ok(())
        });
        let [partial, overflow, staged, logs] = [PARTIAL_FOLDER, OVERFLOW_FOLDER, STAGED_FOLDER, LOGS_FOLDER]
            .map(|folder| format!("{folder}/{}", dispatch.id));
        let (ended_well, is_write) =
            (outcome.verdict.is_none(), matches!(dispatch.operation, Operation::ArtifactWrite(_)));
        if !ended_well {
            self.outputs.move_into(&partial, |_| true);
        } else if !is_write {
            self.stream_paths.extend([partial.clone(), overflow, staged]);
            step_aside(&mut self.outputs, &self.stream_paths, &partial);
        }
        let (outputs, partial_outputs) =
            if ended_well { (Some(self.outputs), None) } else { (None, Some(self.outputs)) };
        attempt(outcome, |_| {
            outputs.map(Batch::commit).transpose()?.into_iter().for_each(|outputs| stored.append(outputs));
            stored.skipped.shortage().map_or(Ok(()), |why| Err(StoreError::Full(why.to_owned()).into()))
        });
        // What is kept only as a help changes no status.
        for (batch, folder) in [(partial_outputs.filter(|_| !is_write), partial), (Some(self.logs), logs)] {
            match batch.map(Batch::commit).transpose() {
                Ok(committed) => stored.append(committed.unwrap_or_default()),
                Err(error) => {
                    tracing::warn!(%error, folder, "an operation's files were not stored");
                    stored.skipped.note(&folder, (SkipReason::StoreFull, error.to_string()));
                }
            }
        }
        let Committed { mut artifacts, mut nodes, skipped } = stored;
        artifacts.sort_by(|one, other| one.path.cmp(&other.path));
        nodes.sort_by(|one, other| one.path.cmp(&other.path));
        let skipped = skipped.finish();
        if let Some(Skipped { message, .. }) = skipped.first().filter(|_| is_write && outcome.verdict.is_none()) {
            outcome.note(Verdict::new(Reason::HandlerFailed, format!("the file was not stored: {message}")));
        }
        outcome.artifacts = artifacts;
        Stored { nodes, skipped }
    }
}

/// Moves the outputs that are in the way of a `taken` path into the folder `partial`.
fn step_aside(outputs: &mut Batch<'_>, taken: &[String], partial: &str) {
    let mut conflicts = BTreeSet::new();
    outputs.move_into(partial, |item| {
        let path = item.path().as_str();
        let above = taken.iter().map(String::as_str).find(|taken| is_within(path, taken));
        let blocks = || !item.is_folder() && taken.iter().any(|taken| is_within(taken, path));
        above.or_else(|| blocks().then_some(path)).map(|place| conflicts.insert(place.to_owned())).is_some()
    });
    for path in conflicts {
        let why = format!("a stream or the supervisor needs that path, so the output is kept as `{partial}/{path}`");
        outputs.skipped.note(&path, (SkipReason::Conflict, why));
    }
}
