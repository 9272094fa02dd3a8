//! A run's files, and the limit on what an org may store across all hosts.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, SystemTime};

use axum::extract::{Request, State};
use axum::http::{HeaderValue, Method, header};
use axum::response::Response;
use client::transport::{BoxError, streamed, whole};
use futures_util::StreamExt;
use protocol::routes;
use protocol::wire::{ApiError, ErrorCode, OrgId, RunKey, RunListOptions, RunUsage};
use server::{Params, declared_length};
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Instant, timeout};

use super::settler::settle_run;
use super::tenant::{Org, Tenant};
use super::{Gateway, Shared};
use crate::forwarding::{self, FileRequest, SMALL_BODY_MAX_BYTES};
use crate::ledger::runs::{self, Measured};

/// Even an empty file takes a block's worth of the host's disk.
const FILE_OVERHEAD_BYTES: u64 = 4096;
/// Keeps a lying worker's figure from overflowing an org's total.
const RUN_MAX_BYTES: u64 = 1 << 46;
const MEASURE_TIMEOUT: Duration = Duration::from_secs(10);
const REMEASURE_PAUSE: Duration = Duration::from_secs(1);

impl Gateway {
    pub(super) async fn host_of(&self, run: &RunKey) -> Result<Option<String>, ApiError> {
        let run = run.clone();
        Ok(self.ledger.read(move |ledger| runs::host_of(ledger, &run)).await?)
    }

    /// The run's host. A run that has none gets one now.
    async fn place(&self, run: &RunKey) -> Result<String, ApiError> {
        if let Some(host) = self.host_of(run).await? {
            return Ok(host);
        }
        let (proposed, run) = (self.workers.propose_host(run).await?, run.clone());
        Ok(self.ledger.write(run.org.clone(), move |ledger| runs::place(ledger, &run, proposed)).await?)
    }

    async fn stored_bytes(&self, org: &Org) -> Result<u64, ApiError> {
        let org = org.id.clone();
        Ok(self.ledger.read(move |ledger| runs::stored_bytes(ledger, &org)).await?)
    }
}

/// What a run counts for.
fn weight(bytes: u64, files: u64) -> i64 {
    bytes.saturating_add(files.saturating_mul(FILE_OVERHEAD_BYTES)).min(RUN_MAX_BYTES) as i64
}

async fn note_usage(gateway: &Gateway, org: &OrgId, weights: Vec<(RunKey, i64)>, at: SystemTime) {
    let at = at.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_micros() as i64;
    let noted = gateway.ledger.write(org.clone(), move |ledger| {
        weights.iter().try_for_each(|(run, bytes)| runs::set_usage(ledger, run, *bytes, at))
    });
    // A failure is logged by the ledger, and the run's next change is measured afresh.
    let _ = noted.await;
}

/// Asks the host what a run holds, and notes it in the ledger. `None` if the host did not say.
pub async fn measure(gateway: &Gateway, run: &RunKey, host: &str) -> Option<i64> {
    let request = gateway.workers.request_at(Method::GET, &routes::of_run(routes::USAGE, run), run, Some(host));
    let at = SystemTime::now();
    let asked = timeout(MEASURE_TIMEOUT, gateway.workers.ask::<RunUsage>(request, whole(""), SMALL_BODY_MAX_BYTES));
    let usage = asked.await.ok()?.ok()?;
    let bytes = weight(usage.bytes, usage.files);
    note_usage(gateway, &run.org, vec![(run.clone(), bytes)], at).await;
    Some(bytes)
}

/// The runs among `noted` that their host now lists as smaller, or not at all. `None` if the host did not say.
async fn shrunken(gateway: &Gateway, org: &OrgId, host: &str, noted: Vec<&Measured>) -> Option<Vec<(RunKey, i64)>> {
    let mut now: HashMap<_, _> = noted.iter().map(|before| (before.run.run.clone(), 0)).collect();
    let mut options = RunListOptions { org: Some(org.clone()), ..RunListOptions::default() };
    loop {
        let page = gateway.runs_at(host, &options).await?;
        for run in page.runs {
            now.entry(run.run_id).and_modify(|bytes| *bytes = weight(run.bytes, run.files));
        }
        let Some(next) = page.next else { break };
        options.after = Some(next);
    }
    let smaller = noted.into_iter().filter(|before| now[&before.run.run] < before.bytes);
    Some(smaller.map(|before| (before.run.clone(), now[&before.run.run])).collect())
}

/// Files expire on their hosts unannounced, and operators delete them there, so a full store is measured again.
/// True if that found it smaller.
pub async fn frees_space(gateway: &Gateway, org: &Org) -> bool {
    let mut last = org.remeasured.lock().await;
    if last.is_some_and(|last| last.elapsed() < REMEASURE_PAUSE) {
        return false;
    }
    let (id, at) = (org.id.clone(), SystemTime::now());
    let noted = gateway.ledger.read(move |ledger| runs::with_files(ledger, &id)).await.unwrap_or_default();
    let mut by_host = BTreeMap::<_, Vec<_>>::new();
    noted.iter().for_each(|run| by_host.entry(run.host.as_str()).or_default().push(run));
    let asked =
        by_host.into_iter().map(|(host, noted)| timeout(MEASURE_TIMEOUT, shrunken(gateway, &org.id, host, noted)));
    let answers = futures_util::future::join_all(asked.collect::<Vec<_>>()).await;
    let smaller: Vec<_> = answers.into_iter().flatten().flatten().flatten().collect();
    let before = gateway.stored_bytes(org).await;
    if !smaller.is_empty() {
        note_usage(gateway, &org.id, smaller, at).await;
    }
    let shrank = matches!((before, gateway.stored_bytes(org).await), (Ok(before), Ok(now)) if now < before);
    *last = (!shrank).then(Instant::now);
    shrank
}

pub fn store_limit(gateway: &Gateway, org: &Org) -> ApiError {
    gateway.metrics.limited(&org.id, "store");
    let most = org.allowance.store_max_bytes;
    let message =
        format!("the org may store {most} bytes (storeMaxBytes); delete runs, which `sandbox-supervisor runs` lists");
    ApiError { is_lasting: true, ..ApiError::new(ErrorCode::OrgLimit, message) }
}

/// An upload's claim on the org's store, until a measurement has counted it.
struct Claim {
    org: Arc<Org>,
    /// The org's store and its `uploaded`, when the upload began.
    stored: u64,
    uploaded: u64,
    claimed: AtomicU64,
    overran: AtomicBool,
}

impl Claim {
    /// Raises the claim to `bytes`, and says whether all the org's uploads still fit.
    fn raise_to(&self, bytes: u64) -> bool {
        let bytes = bytes.saturating_add(FILE_OVERHEAD_BYTES).min(RUN_MAX_BYTES);
        let more = bytes.saturating_sub(self.claimed.fetch_max(bytes, Relaxed));
        let uploading = self.org.uploading.fetch_add(more, Relaxed) + more;
        let stored = self.stored + (self.org.uploaded.load(Relaxed) - self.uploaded);
        let fits = more == 0 || stored + uploading <= self.org.allowance.store_max_bytes;
        self.overran.fetch_or(!fits, Relaxed);
        fits
    }

    async fn take(gateway: &Gateway, org: &Arc<Org>, bytes: u64) -> Result<Self, ApiError> {
        loop {
            let uploaded = org.uploaded.load(Relaxed);
            let stored = gateway.stored_bytes(org).await?;
            let claim = Self { org: org.clone(), stored, uploaded, claimed: 0.into(), overran: false.into() };
            if claim.raise_to(bytes) {
                return Ok(claim);
            }
            drop(claim);
            if !frees_space(gateway, org).await {
                return Err(store_limit(gateway, org));
            }
        }
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.org.uploading.fetch_sub(*self.claimed.get_mut(), Relaxed);
    }
}

struct Transfer {
    file: FileRequest,
    host: Option<String>,
    claim: Option<Arc<Claim>>,
    lane: OwnedSemaphorePermit,
}

pub async fn serve(
    State(gateway): Shared,
    tenant: Tenant,
    params: Params,
    request: Request,
) -> Result<Response, ApiError> {
    let (file, length) = (FileRequest::read(&params, &request), declared_length(request.headers()));
    let prepared = async {
        let file = file?;
        tenant.must_be(&file.run.org)?;
        let clearance = gateway.authority.clearance()?;
        let lane = tenant.org.requests.enter().await?;
        if file.method == Method::DELETE && file.route == routes::of_run(routes::RUN, &file.run) {
            settle_run(&gateway, file.run.clone(), &clearance).await?;
        }
        if !file.has_body() {
            return Ok::<_, ApiError>(Transfer { host: gateway.host_of(&file.run).await?, file, claim: None, lane });
        }
        let claim = match file.is_upload() {
            true => Some(Claim::take(&gateway, &tenant.org, length.unwrap_or(0)).await?.into()),
            false => None,
        };
        Ok(Transfer { host: Some(gateway.place(&file.run).await?), file, claim, lane })
    };
    match prepared.await {
        Ok(transfer) => gateway.detach(forward(gateway.clone(), transfer, request)).await?,
        Err(error) => Ok(forwarding::refuse(request, error)),
    }
}

async fn forward(gateway: Arc<Gateway>, transfer: Transfer, request: Request) -> Result<Response, ApiError> {
    let Transfer { file, host, claim, lane } = transfer;
    let (weak_claim, mut seen) = (claim.as_ref().map(Arc::downgrade).unwrap_or_default(), 0);
    let pieces = request.into_body().into_data_stream().map(move |piece| {
        let piece = piece?;
        seen += piece.len() as u64;
        // Once the host has answered the claim is gone, and the rest is only being drained.
        let fits = weak_claim.upgrade().is_none_or(|claim| claim.raise_to(seen));
        fits.then_some(piece).ok_or_else(|| BoxError::from("the upload passed the org's store limit"))
    });
    let body = if file.has_body() { streamed(pieces) } else { whole("") };
    let request = gateway.workers.request_at(file.method.clone(), &file.route, &file.run, host.as_deref());
    let answer = gateway.workers.send(file.with_length(request), body, file.timeout()).await;
    if let Some(host) = host.filter(|_| !file.method.is_safe()) {
        measure(&gateway, &file.run, &host).await;
    }
    if let Some(claim) = claim.as_ref().filter(|_| answer.is_ok()) {
        claim.org.uploaded.fetch_add(claim.claimed.load(Relaxed), Relaxed);
    }
    if let Some(claim) = claim.filter(|claim| claim.overran.load(Relaxed)) {
        return Err(store_limit(&gateway, &claim.org));
    }
    let mut response = forwarding::relay(answer?, lane);
    response.headers_mut().insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    Ok(response)
}
