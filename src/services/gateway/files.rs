//! A run's files, and the limit on what an org may store across all hosts.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, SystemTime};

use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::{HeaderValue, Method, header};
use axum::response::Response;
use bytes::Bytes;
use client::transport::{BoxError, streamed, whole};
use futures_util::{Stream, StreamExt};
use protocol::routes;
use protocol::wire::{
    ApiError, ErrorCode, OrgId, RunExpiry, RunKey, RunListOptions, RunUsage, UploadOptions, check_expiry,
};
use server::{Params, declared_length, query, read_body};
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Instant, timeout};

use super::placement::{Remark, Whereabouts};
use super::settler::settle_run;
use super::tenant::{Org, Tenant};
use super::{Gateway, Shared};
use crate::forwarding::{self, BODY_TIMEOUT, FileRequest, SMALL_BODY_MAX_BYTES};
use crate::ledger::micros;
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
    let at = micros(at);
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
    let _ = gateway.take_stock(&org.id, gateway.hosts_with_holdings(&org.id).await.unwrap_or_default()).await;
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
    let message = format!(
        "the org may store {most} bytes (storeMaxBytes); delete runs, which `sandbox-supervisor runs` lists, or images and snapshots"
    );
    ApiError { is_lasting: true, ..ApiError::new(ErrorCode::OrgLimit, message) }
}

/// An upload's claim on the org's store, until a measurement has counted it.
pub struct Claim {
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

    /// A body that raises the claim as it passes, and breaks off at the org's limit.
    pub fn metered(claim: Option<&Arc<Self>>, body: Body) -> impl Stream<Item = Result<Bytes, BoxError>> + use<> {
        let (claim, mut seen) = (claim.map(Arc::downgrade).unwrap_or_default(), 0);
        body.into_data_stream().map(move |piece| {
            let piece = piece?;
            seen += piece.len() as u64;
            // Once the host has answered the claim is gone, and the rest is only being drained.
            let fits = claim.upgrade().is_none_or(|claim| claim.raise_to(seen));
            fits.then_some(piece).ok_or_else(|| BoxError::from("the upload passed the org's store limit"))
        })
    }

    /// For when the ledger has counted what was stored.
    pub fn end(self: Arc<Self>, gateway: &Gateway, is_stored: bool) -> Result<(), ApiError> {
        if is_stored {
            self.org.uploaded.fetch_add(self.claimed.load(Relaxed), Relaxed);
        }
        if self.overran.load(Relaxed) { Err(store_limit(gateway, &self.org)) } else { Ok(()) }
    }

    pub async fn take(gateway: &Gateway, org: &Arc<Org>, bytes: u64) -> Result<Arc<Self>, ApiError> {
        loop {
            let uploaded = org.uploaded.load(Relaxed);
            let stored = gateway.stored_bytes(org).await?;
            let claim = Self { org: org.clone(), stored, uploaded, claimed: 0.into(), overran: false.into() };
            if claim.raise_to(bytes) {
                return Ok(claim.into());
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
        if deletes_the_run(&file) {
            settle_run(&gateway, file.run.clone(), &clearance).await?;
        }
        let claim = match file.is_upload() {
            true => Some(Claim::take(&gateway, &tenant.org, length.unwrap_or(0)).await?),
            false => None,
        };
        Ok::<_, ApiError>(Transfer { file, claim, lane })
    };
    let transfer = match prepared.await {
        Ok(transfer) => transfer,
        Err(error) => return Ok(forwarding::refuse(request, error)),
    };
    let (request, remark) = remark_in(request, &transfer.file).await?;
    let whereabouts = match transfer.file.has_body() {
        true => gateway.place(&transfer.file.run, remark).await,
        false => gateway.whereabouts(&transfer.file.run).await,
    };
    match whereabouts {
        Ok(whereabouts) => gateway.detach(forward(gateway.clone(), transfer, whereabouts, request.into_body())).await?,
        Err(error) => Ok(forwarding::refuse(request, error)),
    }
}

fn deletes_the_run(file: &FileRequest) -> bool {
    file.method == Method::DELETE
        && file.route.split('?').next() == Some(routes::of_run(routes::RUN, &file.run).as_str())
}

async fn remark_in(request: Request, file: &FileRequest) -> Result<(Request, Remark), ApiError> {
    if file.is_upload() || !file.has_body() {
        // The host refuses a bad query.
        let UploadOptions { staged_for, run_expire_seconds, .. } = query(request.uri()).unwrap_or_default();
        let is_valid = |seconds: &u64| check_expiry("", Some(*seconds)).is_ok();
        return Ok((request, Remark { staged_for, expire_seconds: run_expire_seconds.filter(is_valid).map(Some) }));
    }
    let (head, body) = request.into_parts();
    let body = read_body(body, SMALL_BODY_MAX_BYTES, BODY_TIMEOUT).await?;
    let remark = Remark { staged_for: None, expire_seconds: Some(RunExpiry::parse(&body)?.seconds) };
    Ok((Request::from_parts(head, body.into()), remark))
}

async fn forward(
    gateway: Arc<Gateway>,
    transfer: Transfer,
    whereabouts: Whereabouts,
    body: Body,
) -> Result<Response, ApiError> {
    let (Transfer { file, claim, lane }, host) = (transfer, whereabouts.host.as_deref());
    let body = if file.has_body() { streamed(Claim::metered(claim.as_ref(), body)) } else { whole("") };
    let request = gateway.workers.request_at(file.method.clone(), &file.route, &file.run, host);
    let answer = gateway.workers.send(file.with_length(request), body, file.timeout()).await;
    if let Some(host) = host.filter(|_| !file.method.is_safe()) {
        gateway.check_stayed(&file.run, &whereabouts).await?;
        if answer.is_ok() && deletes_the_run(&file) {
            gateway.note_deleted(&file.run, &whereabouts).await?;
        }
        measure(&gateway, &file.run, host).await;
    }
    claim.map_or(Ok(()), |claim| claim.end(&gateway, answer.is_ok()))?;
    let mut response = forwarding::relay(answer?, lane);
    response.headers_mut().insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    Ok(response)
}
