//! The routes about operations that were already sent: cancel, progress and the run's events.

use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::{Request, State};
use axum::http::{Method, Uri, header};
use axum::response::Response;
use client::transport::whole;
use protocol::routes;
use protocol::verify::{self, Expected};
use protocol::wire::{
    ApiError, CancelAnswer, CancelScope, CancelState, ErrorCode, OpId, OpKey, OpState, OpStatus, OrgId, RunId, RunKey,
};
use serde_json::{Value, json};
use server::{Params, read_body};

use super::conclusion::{as_recorded, bad_evidence};
use super::reply::paced;
use super::tenant::Tenant;
use super::upstream::NoResult;
use super::{Gateway, Shared, live};
use crate::forwarding::{BODY_TIMEOUT, SMALL_BODY_MAX_BYTES};
use crate::ledger::{Database, Event, EventType, events};

/// How long after `requested` a dispatch may still be on its way to the supervisor.
const IN_TRANSIT: Duration = Duration::from_secs(10);
const PAGE_MAX: i64 = 1000;
/// How many runs a cancel that names none is looked for in.
const SEARCHED_RUNS_MAX: i64 = 64;
/// A result that its gateway is about to record is waited for this often, and this long each time.
const RECORDING_POLLS: (usize, Duration) = (20, Duration::from_millis(100));
/// JSON's longest escape for one byte.
const ESCAPE_BYTES: usize = 6;
/// A full `artifact_read`, or a full run's list of files.
const DETAILS_MAX_BYTES: usize = 64 << 20;

impl Gateway {
    pub(super) fn result_max_bytes(&self) -> usize {
        self.authority.manifests.most(None, |limits| limits.stdio_max_bytes) as usize * ESCAPE_BYTES + DETAILS_MAX_BYTES
    }

    pub(super) fn request_for_copy(&self, event: &Event) -> http::request::Builder {
        let key = event.subject.key();
        let route = routes::progress(&key);
        self.workers.request_at(Method::GET, &route, &key.run, event.host.as_deref())
    }

    /// What the run's host says of an operation, unverified. `None` if it knows nothing of it.
    pub(super) async fn copy_of(&self, event: &Event) -> Result<Option<(OpState, Option<Value>)>, NoResult> {
        let request = self.request_for_copy(event);
        match self.workers.ask::<OpStatus>(request, whole(""), self.result_max_bytes()).await {
            Ok(status) => Ok(Some((status.state, status.result))),
            Err(refusal) if refusal.error.code == ErrorCode::NotFound => Ok(None),
            Err(refusal) if refusal.error.code == ErrorCode::ResultExpired => Ok(Some((OpState::Finished, None))),
            Err(refusal) => Err(refusal),
        }
    }

    pub(super) async fn latest(&self, key: &OpKey) -> Result<Option<Event>, ApiError> {
        let key = key.clone();
        Ok(self.ledger.read(move |ledger| events::latest(ledger, &key)).await?)
    }
}

pub fn age_of(event: &Event) -> Duration {
    humantime::parse_rfc3339(&event.at).map_or(Duration::MAX, |at| at.elapsed().unwrap_or_default())
}

pub fn is_in_transit(event: &Event) -> bool {
    event.outcome.kind == EventType::Requested && age_of(event) < IN_TRANSIT
}

/// The run that a cancel without one means: the only one where the id is open, or else the only one that had it.
fn find_run(ledger: &mut dyn Database, org: &OrgId, id: &OpId) -> anyhow::Result<Result<Option<RunId>, ApiError>> {
    let runs = events::runs_with(ledger, org, id, SEARCHED_RUNS_MAX + 1)?;
    let mut open = Vec::new();
    for run in &runs {
        let latest = events::latest(ledger, &OpKey::new(RunKey::new(org.clone(), run.clone()), id.clone()))?;
        open.extend(latest.filter(|event| event.outcome.is_open()).map(|_| run));
    }
    if (open.len() != 1 && runs.len() > 1) || runs.len() as i64 > SEARCHED_RUNS_MAX {
        return Ok(Err(ApiError::new(ErrorCode::AmbiguousId, "several runs have this id; send {\"runId\": …}")));
    }
    Ok(Ok(open.first().copied().or(runs.first()).cloned()))
}

/// An operation that never reached a host may be sent again, and a cancel then waits for it.
fn has_ended(event: &Event) -> bool {
    event.outcome.dispatched && !event.outcome.is_open()
}

/// This alone works while the gateway is closed, so that what is running can be stopped.
pub async fn cancel(
    State(gateway): Shared,
    tenant: Tenant,
    params: Params,
    request: Request,
) -> Result<Json<CancelAnswer>, ApiError> {
    let (id, org, _lane) = (params.get::<OpId>("id")?, tenant.org.id.clone(), tenant.org.cancels.enter().await?);
    let asked = CancelScope::parse(&read_body(request.into_body(), SMALL_BODY_MAX_BYTES, BODY_TIMEOUT).await?)?;
    asked.org_id.iter().try_for_each(|org| tenant.must_be(org))?;
    let run_id = match asked.run_id {
        Some(run) => Some(run),
        None => {
            let (org, id) = (org.clone(), id.clone());
            gateway.ledger.read(move |ledger| find_run(ledger, &org, &id)).await??
        }
    };
    let route = routes::cancel(&id);
    let request = match run_id.clone().map(|run| OpKey::new(RunKey::new(org.clone(), run), id.clone())) {
        None => gateway.workers.request(Method::POST, &route),
        Some(key) => {
            // For a new run, or without the ledger, the run's hash finds its host unless the fleet has changed.
            let host = match gateway.latest(&key).await {
                Ok(Some(event)) if has_ended(&event) => {
                    return Ok(Json(CancelAnswer { id, state: CancelState::Finished }));
                }
                Ok(_) => gateway.host_of(&key.run).await.unwrap_or_default(),
                Err(_) => None,
            };
            gateway.workers.request_at(Method::POST, &route, &key.run, host.as_deref())
        }
    };
    let scope = whole(json!(CancelScope { org_id: Some(org), run_id }).to_string());
    let request = request.header(header::CONTENT_TYPE, "application/json");
    let answer: CancelAnswer = gateway.workers.ask(request, scope, SMALL_BODY_MAX_BYTES).await?;
    Ok(Json(CancelAnswer { id, state: answer.state }))
}

pub async fn progress(State(gateway): Shared, tenant: Tenant, params: Params) -> Result<Response, ApiError> {
    let key = OpKey::new(params.run()?, params.get("id")?);
    tenant.must_be(&key.run.org)?;
    let lane = tenant.org.requests.enter().await?;
    Ok(paced(status_of(&gateway, &key).await?, lane).await)
}

/// A result is shown only if it is the very one that the ledger recorded.
async fn status_of(gateway: &Arc<Gateway>, key: &OpKey) -> Result<Json<OpStatus>, ApiError> {
    let clearance = gateway.authority.clearance()?.for_earlier();
    let status = |state, result| Ok(Json(OpStatus { id: key.id.clone(), state, result }));
    let unknown = || ApiError::new(ErrorCode::NotFound, "this run has no such operation");
    for _ in 0..RECORDING_POLLS.0 {
        let event = gateway.latest(key).await?.ok_or_else(unknown)?;
        let is_requested = matches!(event.outcome.kind, EventType::Requested | EventType::Opened);
        if !is_requested && event.outcome.evidence.is_none() && !event.outcome.is_open() {
            return status(OpState::Finished, None);
        }
        match (gateway.copy_of(&event).await?, event.outcome.evidence.as_ref().filter(|_| !is_requested)) {
            (Some((_, Some(_))), None) if event.subject.is_sandbox() => {
                live::settler::settle(gateway, key, false).await?;
            }
            (Some((_, Some(raw))), Some(evidence)) => {
                clearance.verify(&raw, Expected::default()).map_err(|why| bad_evidence(&why.to_string()))?;
                let is_recorded = verify::signed_part(&raw) == *evidence;
                return if is_recorded {
                    status(OpState::Finished, Some(raw))
                } else {
                    Err(as_recorded(&event.outcome))
                };
            }
            (_, Some(_)) => return Err(NoResult::expired().into()),
            (Some((state @ (OpState::Queued | OpState::Running), _)), None) => return status(state, None),
            (None, None) if is_in_transit(&event) => return status(OpState::Queued, None),
            _ if is_requested => tokio::time::sleep(RECORDING_POLLS.1).await,
            _ => break,
        }
    }
    status(OpState::Finished, None)
}

fn page_of(uri: &Uri) -> Result<(i64, i64), ApiError> {
    let (mut after, mut limit) = (0, PAGE_MAX);
    for pair in uri.query().unwrap_or_default().split('&').filter(|pair| !pair.is_empty()) {
        let (name, value) = pair.split_once('=').unwrap_or((pair, ""));
        match (name, value.parse()) {
            ("after", Ok(number @ 0..)) => after = number,
            ("limit", Ok(number @ 1..=PAGE_MAX)) => limit = number,
            ("after", _) => return Err(ApiError::invalid("after", "must be an event's `seq`")),
            ("limit", _) => return Err(ApiError::invalid("limit", format!("must be from 1 to {PAGE_MAX}"))),
            _ => return Err(ApiError::invalid("query", "may hold only `after` and `limit`")),
        }
    }
    Ok((after, limit))
}

/// `{"events": […], "next": …}`, where `next` is the `after` of the following page, or null.
pub async fn events(State(gateway): Shared, tenant: Tenant, params: Params, uri: Uri) -> Result<Response, ApiError> {
    let (run, (after, limit)) = (params.run()?, page_of(&uri)?);
    tenant.must_be(&run.org)?;
    gateway.authority.clearance()?;
    let lane = tenant.org.listings.enter().await?;
    let list = move |ledger: &mut dyn Database| events::list(ledger, &run.org, Some(&run.run), after, limit + 1);
    let mut page = gateway.ledger.read(list).await?;
    let has_more = page.len() as i64 > limit;
    page.truncate(limit as usize);
    let next = page.last().filter(|_| has_more).map(|entry| entry.event.seq);
    Ok(paced(Json(json!({"events": page, "next": next})), lane).await)
}
