//! Who is calling, and each org's share of the gateway.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use axum::extract::{FromRequestParts, Request, State};
use axum::http::request::Parts;
use axum::middleware::Next;
use axum::response::Response;
use config::Allowance;
use protocol::wire::{ApiError, ErrorCode, OrgId};
use tokio::sync::{Mutex, OwnedSemaphorePermit, Semaphore};
use tokio::time::Instant;

use super::{Gateway, Shared};
use crate::control_dir::tokens::{self, Holder};
use crate::forwarding::{self, BODY_TIMEOUT};

const REQUESTS_PER_SLOT: usize = 4;
/// A page of events is held in memory whole.
const LISTINGS_AT_ONCE: usize = 2;
const STREAMS_PER_SANDBOX: usize = 16;
/// Enough for one sandbox to run as many commands as its host allows, and for a second reader of each.
const STREAMS_MIN: usize = 256;

pub struct Org {
    pub id: OrgId,
    pub allowance: Allowance,
    pub operations: Arc<Semaphore>,
    /// Cancels have a lane of their own, so that long transfers cannot keep one out.
    pub cancels: Lane,
    pub listings: Lane,
    pub requests: Lane,
    pub live: LiveLanes,
    /// The bytes of uploads that no measurement has counted yet.
    pub uploading: AtomicU64,
    /// The bytes of all uploads so far, by which one in progress sees those that finished meanwhile.
    pub uploaded: AtomicU64,
    /// When its store was last measured again because it seemed full.
    pub remeasured: Mutex<Option<Instant>>,
}

/// What may wait for a program has a lane of its own, so that it keeps nothing else out.
pub struct LiveLanes {
    pub opens: Lane,
    /// Commands whose bodies are in memory.
    pub arrivals: Lane,
    pub streams: Lane,
    pub inputs: Lane,
    pub controls: Lane,
    pub looks: Lane,
    pub closes: Lane,
    /// When its sandboxes were last looked at because there seemed to be too many.
    pub recounted: Mutex<Option<Instant>>,
}

/// Bounds one kind of request. Further ones wait for a while.
pub struct Lane(Arc<Semaphore>);

impl Lane {
    pub async fn enter(&self) -> Result<OwnedSemaphorePermit, ApiError> {
        let permit = tokio::time::timeout(BODY_TIMEOUT, self.0.clone().acquire_owned()).await.ok().and_then(Result::ok);
        permit.ok_or_else(|| ApiError::new(ErrorCode::OrgLimit, "the org has too many requests in progress"))
    }
}

impl Org {
    fn new(id: OrgId, allowance: Allowance) -> Self {
        let lane = |width| Lane(Semaphore::new(width).into());
        let slots = allowance.max_concurrent;
        let streams = STREAMS_MIN.max(allowance.max_live * STREAMS_PER_SANDBOX);
        let [opens, arrivals, controls, looks, closes] = [slots * REQUESTS_PER_SLOT; 5].map(lane);
        let [streams, inputs] = [streams; 2].map(lane);
        Self {
            live: LiveLanes { opens, arrivals, streams, inputs, controls, looks, closes, recounted: Mutex::default() },
            id,
            allowance,
            operations: Semaphore::new(slots).into(),
            cancels: lane(slots * REQUESTS_PER_SLOT),
            listings: lane(LISTINGS_AT_ONCE),
            requests: lane(slots * REQUESTS_PER_SLOT),
            uploading: AtomicU64::new(0),
            uploaded: AtomicU64::new(0),
            remeasured: Mutex::default(),
        }
    }
}

/// The holder of an org's token.
#[derive(Clone)]
pub struct Tenant {
    pub org: Arc<Org>,
    pub token_id: String,
}

impl Tenant {
    /// The answer is the same whether or not the other org exists.
    pub fn must_be(&self, org: &OrgId) -> Result<(), ApiError> {
        if *org == self.org.id {
            return Ok(());
        }
        Err(ApiError::new(ErrorCode::Forbidden, format!("this token is for the org {} alone", self.org.id)))
    }
}

#[derive(Clone)]
pub enum Caller {
    Tenant(Tenant),
    Operator,
}

impl Caller {
    /// A place among the org's requests. An operator needs none.
    pub async fn enter(&self) -> Result<Option<OwnedSemaphorePermit>, ApiError> {
        match self {
            Self::Tenant(tenant) => tenant.org.requests.enter().await.map(Some),
            Self::Operator => Ok(None),
        }
    }
}

impl Gateway {
    fn org(&self, id: &OrgId) -> Arc<Org> {
        let mut orgs = self.orgs.lock();
        orgs.entry(id.clone()).or_insert_with(|| Org::new(id.clone(), self.config.allowance(id)).into()).clone()
    }
}

pub async fn authenticate(State(gateway): Shared, mut request: Request, next: Next) -> Response {
    let known = gateway.tokens.get();
    let Some(token) = tokens::presented(request.headers()).and_then(|hash| known.find(&hash)) else {
        gateway.metrics.unauthorized.inc();
        return forwarding::unauthorized(request);
    };
    request.extensions_mut().insert(match &token.holder {
        Holder::Org(org) => Caller::Tenant(Tenant { org: gateway.org(org), token_id: token.id.clone() }),
        Holder::Operator => Caller::Operator,
    });
    drop(known);
    next.run(request).await
}

impl<S: Sync> FromRequestParts<S> for Tenant {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, ApiError> {
        match parts.extensions.remove() {
            Some(Caller::Tenant(tenant)) => Ok(tenant),
            _ => Err(ApiError::new(ErrorCode::Forbidden, "this route needs an org's token")),
        }
    }
}
