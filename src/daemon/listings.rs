//! What an operator sees: stored runs, live operations and recent failures.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use axum::Json;
use axum::extract::State;
use axum::http::Uri;
use parking_lot::Mutex;
use protocol::wire::{
    ApiError, FAILURES_LISTED_MAX, OpFailure, OpList, OpListOptions, OpState, OpSummary, OperationResult, OrgId,
    Reason, RunList, RunListOptions, Status,
};
use server::query;

use super::Daemon;
use super::registry::Live;
use super::routes::off_thread;

/// Of all orgs together.
const FAILURES_KEPT_MAX: usize = 2000;
/// An unknown operation's name is the caller's own text.
const OP_NAME_MAX_CHARS: usize = 32;

/// The newest is first.
#[derive(Default)]
pub struct Failures(Mutex<VecDeque<(Instant, OpFailure)>>);

impl Failures {
    /// Logs and keeps an ending that is not `ok`. Its message is left out, because that may quote arguments.
    pub fn note(&self, result: &OperationResult) {
        if result.status == Status::Ok {
            return;
        }
        let failure = OpFailure {
            org_id: result.org_id.clone(),
            run_id: result.run_id.clone(),
            id: result.id.clone(),
            op: result.op.chars().take(OP_NAME_MAX_CHARS).collect(),
            status: result.status,
            reason: result.reason.clone(),
            age_ms: 0,
            host: None,
        };
        let OpFailure { org_id: org, run_id: run, id, op, .. } = &failure;
        let (status, reason) = (result.status.as_str(), result.reason.as_ref().map(Reason::as_str));
        tracing::info!(%org, %run, %id, op, status, reason, "an operation failed");
        let mut kept = self.0.lock();
        // An org that fails all the time pushes out its own.
        let own = kept.iter().enumerate().filter(|(_, (_, earlier))| earlier.org_id == *org);
        let oldest_own = own.map(|(index, _)| index).nth(FAILURES_LISTED_MAX - 1);
        kept.remove(oldest_own.unwrap_or(FAILURES_KEPT_MAX - 1));
        kept.push_front((Instant::now(), failure));
    }

    fn latest(&self, is_wanted: impl Fn(&OrgId) -> bool) -> Vec<OpFailure> {
        let kept = self.0.lock();
        let wanted = kept.iter().filter(|(_, failure)| is_wanted(&failure.org_id)).take(FAILURES_LISTED_MAX);
        wanted.map(|(at, failure)| OpFailure { age_ms: at.elapsed().as_millis() as u64, ..failure.clone() }).collect()
    }
}

fn summary(live: &Live) -> OpSummary {
    let usage = live.handle.usage();
    OpSummary {
        org_id: live.key.run.org.clone(),
        run_id: live.key.run.run.clone(),
        id: live.key.id.clone(),
        state: match (live.is_open(), live.has_started()) {
            (true, _) => OpState::Open,
            (_, true) => OpState::Running,
            _ => OpState::Queued,
        },
        age_ms: live.arrived.elapsed().as_millis() as u64,
        cpu_time_ms: usage.as_ref().map(|usage| usage.cpu_time.as_millis() as u64),
        memory_bytes: usage.map(|usage| usage.memory_bytes),
        host: None,
    }
}

pub async fn operations(State(daemon): State<Arc<Daemon>>, uri: Uri) -> Result<Json<OpList>, ApiError> {
    let OpListOptions { org } = query(&uri)?;
    off_thread(move || {
        let is_wanted = |owner: &OrgId| org.as_ref().is_none_or(|org| org == owner);
        let mut live = daemon.registry.live();
        live.retain(|live| is_wanted(&live.key.run.org));
        live.sort_by_key(|live| live.arrived);
        let operations = live.iter().map(|live| summary(live)).collect();
        Json(OpList { operations, failures: daemon.failures.latest(is_wanted), unreachable_hosts: Vec::new() })
    })
    .await
}

pub async fn runs(State(daemon): State<Arc<Daemon>>, uri: Uri) -> Result<Json<RunList>, ApiError> {
    let options: RunListOptions = query(&uri)?;
    let (size, after) = (options.page_size()?, options.after.unwrap_or_default());
    Ok(Json(off_thread(move || daemon.services.store.list_runs(options.org.as_ref(), &after, size)).await??))
}
