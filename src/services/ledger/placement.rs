//! Chooses a run's host, so that it meets what it needs.

use protocol::wire::{RunId, RunKey};

use super::database::Database;
use super::loose::{self, Move};
use super::runs;

/// Each source is looked up while every other write waits.
pub const SOURCES_MAX: usize = 64;

/// What decides where a run may be.
#[derive(Clone, Debug, Default)]
pub struct Needs {
    /// The other runs whose files it takes.
    pub sources: Vec<RunId>,
    /// Whatever else lies on one host, such as a snapshot: its description and that host.
    pub anchors: Vec<(String, String)>,
    /// Where to place the run if nothing else says.
    pub proposed_host: Option<String>,
}

/// Why a run has no fitting host yet.
#[derive(Clone, Debug, PartialEq)]
pub enum Obstacle {
    /// It needs a `proposed_host`.
    Unplaced,
    /// This lies on another host than the run, or than the rest.
    Apart(String),
    /// The caller has the right to move the run there first.
    Elsewhere(Box<Move>),
    /// It, or a source, is being moved.
    Moving,
}

/// The run's host. From then on the run and its sources stay where they are.
pub fn settle(database: &mut dyn Database, run: &RunKey, needs: Needs) -> anyhow::Result<Result<String, Obstacle>> {
    let (placed, own) = (runs::host_of(database, run)?, loose::find(database, run)?);
    let (mut anchors, mut loose_runs) = (needs.anchors, Vec::from_iter(own.clone().map(|own| (run.clone(), own))));
    for source in needs.sources.into_iter().filter(|source| *source != run.run) {
        let key = RunKey::new(run.org.clone(), source);
        anchors.extend(runs::host_of(database, &key)?.map(|host| (format!("the run {}", key.run), host)));
        loose_runs.extend(loose::find(database, &key)?.map(|loose| (key, loose)));
    }
    if loose_runs.iter().any(|(_, loose)| loose.is_moving()) {
        return Ok(Err(Obstacle::Moving));
    }
    let fixed = placed.clone().filter(|_| own.is_none());
    let wanted = fixed.or_else(|| anchors.first().map(|(_, host)| host.clone()));
    let Some(host) = wanted.or(placed.clone()).or(needs.proposed_host) else { return Ok(Err(Obstacle::Unplaced)) };
    if let Some((apart, _)) = anchors.into_iter().find(|(_, there)| *there != host) {
        return Ok(Err(Obstacle::Apart(apart)));
    }
    match (placed, own) {
        (None, _) => runs::insert(database, run, &host)?,
        (Some(from), Some(loose)) if from != host => {
            let started = Move { run: run.clone(), from, to: host, loose }.start(database)?;
            return Ok(Err(Obstacle::Elsewhere(started.into())));
        }
        _ => {}
    }
    loose_runs.iter().try_for_each(|(run, _)| loose::fix(database, run)).map(|()| Ok(host))
}
