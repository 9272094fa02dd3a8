//! One operation's way through the gateway: admit, record, dispatch, verify, record, answer.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Request, State};
use axum::http::{Method, header};
use axum::response::Response;
use bytes::Bytes;
use hyper::body::Incoming;
use serde_json::Value;
use tokio::time::{Instant, sleep, timeout};

use super::clearance::Clearance;
use super::conclusion::{Answer, Conclusion, as_recorded, bad_evidence, refused};
use super::reply::{READER_GRACE, Reply};
use super::tenant::Tenant;
use super::tracking::is_in_transit;
use super::upstream::Refusal;
use super::{Gateway, Shared, files, internal};
use crate::client::transport::{Lines, read_whole, whole};
use crate::edge::{self, BODY_TIMEOUT};
use crate::http::{read_body, wants_stream};
use crate::ledger::events::{self, Begun};
use crate::ledger::{Event, Subject};
use crate::policy::admission::{self, Verdict};
use crate::verify::{self, Expected, Received, ReceivedHashes};
use crate::wire::{ApiError, BODY_MAX_BYTES, Chunk, ErrorCode, NDJSON, OpState, Operation, Reason, RunId, Submitted};

const POLL_PAUSES: (Duration, Duration) = (Duration::from_millis(20), Duration::from_secs(1));
/// The pauses before each attempt to record a final event.
const RECORD_PAUSES_MS: [u64; 4] = [0, 200, 1000, 3000];

struct Job {
    gateway: Arc<Gateway>,
    tenant: Tenant,
    clearance: Clearance,
    submitted: Submitted,
    subject: Subject,
    streamed: bool,
}

pub async fn dispatch(State(gateway): Shared, tenant: Tenant, request: Request) -> Result<Response, ApiError> {
    // The slot comes before the body, so that it also bounds an org's share of the gateway's memory.
    let slot = tenant.org.operations.clone().try_acquire_owned().map_err(|_| {
        let most = tenant.org.allowance.max_concurrent;
        gateway.metrics.limited(&tenant.org.id, "concurrency");
        ApiError::new(ErrorCode::OrgLimit, format!("the org may run {most} operations at once (maxConcurrent)"))
    });
    let (clearance, slot) = match gateway.authority.clearance().and_then(|clearance| Ok((clearance, slot?))) {
        Ok(admitted) => admitted,
        Err(error) => return Ok(edge::refuse(request, error)),
    };
    let streamed = wants_stream(request.headers());
    let body = read_body(request.into_body(), BODY_MAX_BYTES, BODY_TIMEOUT).await?;
    let submitted = edge::parse_dispatch(&body)?;
    tenant.must_be(&submitted.dispatch.org_id)?;
    admission::check_roots(&gateway.manifest, &submitted.dispatch)?;
    let subject = subject_of(&submitted, &tenant, gateway.development);
    let job = Job { gateway: gateway.clone(), tenant, clearance, submitted, subject, streamed };
    let admitted = job.admit();
    let (mut reply, response) = Reply::new(admitted.clone().unwrap_or_default());
    drop(gateway.detach(async move {
        let started = Instant::now();
        let answer = match admitted {
            Ok(timeout) => job.run(body, timeout, &mut reply).await,
            Err(verdict) => job.never_sent(verdict.into()).await,
        };
        let answer = answer.unwrap_or_else(refused);
        job.gateway.metrics.answered(&job.tenant.org.id, &answer, started.elapsed());
        drop(job);
        reply.end(answer, slot).await;
    }));
    response.await.map_err(|_| internal())
}

fn subject_of(submitted: &Submitted, tenant: &Tenant, development: bool) -> Subject {
    let dispatch = &submitted.dispatch;
    Subject {
        org_id: dispatch.org_id.clone(),
        run_id: dispatch.run_id.clone(),
        id: dispatch.id.clone(),
        correlation_id: dispatch.correlation_id.clone(),
        op: dispatch.operation.name().to_owned(),
        profile: dispatch.operation.profile().to_owned(),
        dispatch_hash: submitted.hash.clone(),
        token_id: tenant.token_id.clone(),
        development,
    }
}

impl Job {
    /// The operation's deadline, if the org and the manifest allow it.
    fn admit(&self) -> Result<Duration, Verdict> {
        let (dispatch, allowed) = (&self.submitted.dispatch, &self.tenant.org.allowance.profiles);
        let profile = dispatch.operation.profile();
        let chooses_profile = matches!(dispatch.operation, Operation::ExecArgv(_) | Operation::BrowserAction(_));
        if chooses_profile && !allowed.iter().any(|name| name == profile) {
            let message = format!("the org has no profile {profile:?}; it has {}", allowed.join(", "));
            return Err(Verdict::new(Reason::UnknownProfile, message));
        }
        let admitted = admission::admit(&self.gateway.manifest, dispatch, self.streamed, |_| None)?;
        Ok(Duration::from_millis(admitted.limits.timeout_ms))
    }

    fn ledger_request(&self) -> events::Request {
        let operation = &self.submitted.dispatch.operation;
        let inputs = operation.exec().into_iter().flat_map(|args| args.inputs.iter().flatten().chain(&args.stdin_from));
        let sources: BTreeSet<&RunId> = inputs.filter_map(|input| input.run()).collect();
        let can_store = !matches!(operation, Operation::ArtifactRead(_));
        events::Request {
            subject: self.subject.clone(),
            sources: sources.into_iter().cloned().collect(),
            proposed_host: None,
            store_max_bytes: can_store.then_some(self.tenant.org.allowance.store_max_bytes),
        }
    }

    async fn run(&self, body: Bytes, timeout: Duration, reply: &mut Reply) -> Result<Answer, ApiError> {
        let Self { gateway, tenant, .. } = self;
        let mut request = self.ledger_request();
        if request.sources.len() > events::SOURCES_MAX {
            return Err(ApiError::invalid("args.inputs", format!("must name at most {} runs", events::SOURCES_MAX)));
        }
        let patience = timeout + Duration::from_secs(gateway.config.queue_seconds);
        let (give_up, mut pause) = (Instant::now() + patience, POLL_PAUSES.0);
        loop {
            let attempt = request.clone();
            match gateway.ledger.write(tenant.org.id.clone(), |ledger| events::begin(ledger, attempt)).await? {
                Begun::Go(host) => return self.execute(body, &host, patience, reply).await,
                Begun::Unplaced => match gateway.workers.propose_host(&self.subject.key().run).await {
                    Ok(host) => request.proposed_host = Some(host),
                    Err(refusal) => return self.never_sent(refusal.into()).await,
                },
                Begun::StoreFull if files::frees_space(gateway, &tenant.org).await => {}
                Begun::StoreFull => return Err(files::store_limit(gateway, &tenant.org)),
                Begun::Apart(source) => {
                    let rule = format!(
                        "the run {source} is on another host; take inputs from it in a new run's first request"
                    );
                    return Err(ApiError::invalid("args.inputs", rule));
                }
                Begun::Repeat(event) => match self.repeat(&event).await? {
                    Some(answer) => return Ok(answer),
                    None if reply.is_abandoned() || Instant::now() > give_up => return Err(Refusal::lost().into()),
                    None => {
                        sleep(pause).await;
                        pause = POLL_PAUSES.1.min(pause * 2);
                    }
                },
            }
        }
    }

    /// Records an operation that ended before it reached a worker.
    async fn never_sent(&self, conclusion: Conclusion) -> Result<Answer, ApiError> {
        let (subject, outcome) = (self.subject.clone(), conclusion.outcome);
        let org = self.tenant.org.id.clone();
        match self.gateway.ledger.write(org, |ledger| events::refuse(ledger, subject, outcome)).await? {
            None => Ok(conclusion.answer),
            Some(earlier) => self.repeat(&earlier).await?.ok_or_else(|| Refusal::lost().into()),
        }
    }

    async fn execute(
        &self,
        body: Bytes,
        host: &str,
        patience: Duration,
        reply: &mut Reply,
    ) -> Result<Answer, ApiError> {
        let limit = if self.streamed { patience + READER_GRACE } else { patience };
        let exchanged = timeout(limit, self.exchange(body, host, limit, reply)).await;
        let conclusion = exchanged.unwrap_or_else(|_| Err(Refusal::lost())).unwrap_or_else(Conclusion::from);
        self.record(conclusion, host).await
    }

    async fn exchange(
        &self,
        body: Bytes,
        host: &str,
        limit: Duration,
        reply: &mut Reply,
    ) -> Result<Conclusion, Refusal> {
        let workers = &self.gateway.workers;
        let mut request = workers.request_at(Method::POST, edge::OPS, &self.subject.key().run, Some(host));
        request = request.header(header::CONTENT_TYPE, "application/json");
        request = request.header(header::ACCEPT, if self.streamed { NDJSON } else { "application/json" });
        if let Some(fingerprints) = self.clearance.fingerprints() {
            request = request.header(edge::RECORDS_HEADER, fingerprints);
        }
        let response = workers.send(request, whole(body), limit).await?;
        let kind = response.headers().get(header::CONTENT_TYPE);
        if self.streamed && kind.is_some_and(|kind| kind.as_bytes().starts_with(NDJSON.as_bytes())) {
            return self.relay_stream(response.into_body(), reply).await;
        }
        let document = read_whole(response.into_body(), self.gateway.result_max_bytes()).await?;
        Ok(edge::compute(document.len(), || match verify::parse(&document) {
            Ok(raw) => self.conclude(raw, &ReceivedHashes::default()),
            Err(rejection) => rejection.into(),
        }))
    }

    fn conclude(&self, raw: Value, received: &ReceivedHashes) -> Conclusion {
        Conclusion::of(raw, Expected::dispatch(&self.submitted).received(received), &self.clearance)
    }

    /// Passes output on as it comes, and keeps only its hashes to hold the result to.
    async fn relay_stream(&self, body: Incoming, reply: &mut Reply) -> Result<Conclusion, Refusal> {
        let broken = |why| Refusal { error: bad_evidence(why), dispatched: true };
        let profile = self.gateway.manifest.profile(&self.subject.profile);
        let mut room = profile.map_or(0, |profile| profile.limits.stream_max_bytes);
        let (mut lines, mut received, mut has_output) =
            (Lines::new(body, self.gateway.result_max_bytes()), Received::default(), false);
        reply.start_stream();
        let last = loop {
            let line = lines.next().await?.ok_or_else(Refusal::lost)?;
            let Ok(chunk) = serde_json::from_slice::<Chunk>(&line) else { break line };
            let bytes = chunk.encoding.decode(&chunk.data).ok_or_else(|| broken("a piece of output is not base64"))?;
            room = room.checked_sub(bytes.len() as u64).ok_or_else(|| broken("the output passes streamMaxBytes"))?;
            received.update(chunk.stream, &bytes);
            has_output = true;
            // Only what was understood goes on.
            reply.send_line(serde_json::to_vec(&chunk).unwrap_or_default()).await;
        };
        // Reading the answer's end lets the connection be used again.
        tokio::spawn(timeout(POLL_PAUSES.1, async move { lines.next().await }));
        let mut last = verify::parse(&last).map_err(|_| broken("a line is not JSON"))?;
        if let Some(raw) = last.get_mut("result").map(Value::take).filter(|raw| !raw.is_null()) {
            return Ok(self.conclude(raw, &received.finish()));
        }
        let error = last.get_mut("error").and_then(|error| serde_json::from_value(error.take()).ok());
        let refusal = Refusal::from_worker(&error.ok_or_else(|| broken("a line is neither output nor a result"))?);
        Err(if has_output && !refusal.dispatched { Refusal::lost() } else { refusal })
    }

    /// Answers an id that was dispatched before, from the worker's copy. `None` means that it has not ended yet.
    async fn repeat(&self, earlier: &Event) -> Result<Option<Answer>, ApiError> {
        if earlier.subject.dispatch_hash != self.submitted.hash {
            return Err(ApiError::new(ErrorCode::DuplicateId, "a different dispatch has this id in this run"));
        } else if earlier.outcome.evidence.is_none() && !earlier.outcome.is_open() {
            return Err(as_recorded(&earlier.outcome));
        }
        let conclusion = match self.gateway.copy_of(earlier).await? {
            Some((_, Some(raw))) => Conclusion::of(raw, Expected::dispatch(&self.submitted), &self.clearance),
            Some((OpState::Queued | OpState::Running, None)) => return Ok(None),
            None if is_in_transit(earlier) => return Ok(None),
            _ => Refusal::expired().into(),
        };
        self.record(conclusion, earlier.host.as_deref().unwrap_or_default()).await.map(Some)
    }

    /// No result is given out before the ledger has it.
    async fn record(&self, conclusion: Conclusion, host: &str) -> Result<Answer, ApiError> {
        let Conclusion { outcome, answer } = conclusion;
        let Subject { org_id: org, run_id: run, id, .. } = &self.subject;
        if outcome.code == Some(ErrorCode::BadEvidence) {
            tracing::error!(%org, %run, %id, host, rule = outcome.reason, "a worker's result does not verify");
        }
        // A commit may succeed unseen. If it freed the id, a second one could close the caller's next attempt.
        let attempts = if outcome.dispatched { RECORD_PAUSES_MS.len() } else { 1 };
        for pause in RECORD_PAUSES_MS.into_iter().take(attempts) {
            if pause > 0 {
                sleep(Duration::from_millis(pause)).await;
            }
            let (subject, ours) = (self.subject.clone(), outcome.clone());
            let written = self.gateway.ledger.write(org.clone(), |ledger| events::finish(ledger, subject, ours));
            let Ok(stands) = written.await else { continue };
            if outcome.evidence.is_some() && stands.evidence != outcome.evidence {
                return Err(as_recorded(&stands));
            }
            if outcome.dispatched && self.may_have_stored(&answer) {
                files::measure(&self.gateway, &self.subject.key().run, host).await;
            }
            return Ok(answer);
        }
        tracing::error!(%org, %run, %id, "an operation's end could not be recorded");
        let message =
            "the operation was dispatched, but the ledger could not record its end; send it again to collect it";
        Err(ApiError::new(ErrorCode::LedgerUnavailable, message))
    }

    fn may_have_stored(&self, answer: &Answer) -> bool {
        let Some(result) = answer.as_ref().map_or_else(|error| error.result.as_ref(), Some) else { return true };
        let uses_state = self.submitted.dispatch.operation.exec().is_some_and(|args| args.state == Some(true));
        uses_state || result["artifacts"].as_array().is_some_and(|artifacts| !artifacts.is_empty())
    }
}
