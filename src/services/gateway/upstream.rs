//! The way to the workers, and what may be repeated of their refusals.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::Context;
use client::transport::{Body, Endpoint, Transport, TransportError, read_whole, whole};
use config::Config;
use config::files;
use futures_util::{StreamExt, stream};
use http::{Method, Response, StatusCode};
use protocol::routes;
use protocol::wire::{ApiError, Digest, ErrorBody, ErrorCode, RunKey, check_id};
use serde::de::DeserializeOwned;
use tokio::time::timeout;

use crate::control_dir::tokens;
use crate::forwarding::{self, ANSWER_TIMEOUT, HOST_HEADER, RUN_HEADER, SMALL_BODY_MAX_BYTES};

const MESSAGE_MAX_CHARS: usize = 400;
const PLACEMENT_TIMEOUT: Duration = Duration::from_secs(30);
/// The made-up runs that are placed when hosts are looked for.
const PROBES_A_ROUND: usize = 32;
const PROBES_AT_ONCE: usize = 4;
const PROBES_MAX: usize = 16_384;

/// No result came.
#[derive(Clone, Debug)]
pub struct NoResult {
    pub error: ApiError,
    /// Whether an operation may have run all the same.
    pub dispatched: bool,
}

impl From<NoResult> for ApiError {
    fn from(refusal: NoResult) -> Self {
        refusal.error
    }
}

impl From<TransportError> for NoResult {
    fn from(error: TransportError) -> Self {
        tracing::warn!("the worker is unavailable: {error}");
        if error.may_have_been_sent() { Self::lost() } else { Self::unreached() }
    }
}

/// Text from a worker, made fit to show to a tenant.
pub fn sanitised(text: &str) -> String {
    text.chars().filter(|one| !one.is_control()).take(MESSAGE_MAX_CHARS).collect()
}

impl NoResult {
    fn new(code: ErrorCode, message: &str, dispatched: bool) -> Self {
        Self { error: ApiError::new(code, message), dispatched }
    }

    fn unreached() -> Self {
        Self::new(ErrorCode::WorkerUnavailable, "no worker could be reached, so nothing ran; try again", false)
    }

    pub fn lost() -> Self {
        let message = "the worker's answer was lost; an operation may have run, and will not be run again";
        Self::new(ErrorCode::WorkerUnavailable, message, true)
    }

    pub fn expired() -> Self {
        let message =
            "this operation was dispatched before, and its result is gone; the run's events say what is known";
        Self::new(ErrorCode::ResultExpired, message, true)
    }

    /// Whether the host says that it has nothing more of this.
    pub fn is_gone(&self) -> bool {
        matches!(self.error.code, ErrorCode::NotFound | ErrorCode::ResultExpired | ErrorCode::SandboxEnded)
    }

    /// What a tenant is told of a worker's error. A message that may describe the host is replaced.
    pub fn from_worker(error: &ApiError) -> Self {
        let code = error.code.clone();
        match code {
            ErrorCode::InvalidRequest
            | ErrorCode::NotFound
            | ErrorCode::DuplicateId
            | ErrorCode::AmbiguousId
            | ErrorCode::RunBusy
            | ErrorCode::TooLarge
            | ErrorCode::StoreFull
            | ErrorCode::Forbidden
            | ErrorCode::OrgLimit
            | ErrorCode::SandboxEnded
            | ErrorCode::CommandEnded
            | ErrorCode::CutoverMissing => {
                let field = error.field.as_deref().map(sanitised);
                let error = ApiError { field, message: sanitised(&error.message), ..error.clone() };
                Self { error, dispatched: false }
            }
            ErrorCode::AtCapacity => Self::new(code, "the host is at capacity; try again", false),
            ErrorCode::HostNotReady => Self::new(code, "the host is not ready; try again", false),
            ErrorCode::RunHostUnavailable => {
                Self::new(code, "the host that holds this run's files is away; try again, or start another run", false)
            }
            ErrorCode::ResultExpired => Self::expired(),
            ErrorCode::Unauthorized => {
                tracing::error!("the worker refuses the gateway's token");
                Self::unreached()
            }
            ErrorCode::Denied | ErrorCode::Timeout | ErrorCode::Cancelled | ErrorCode::OperationFailed => {
                Self::new(ErrorCode::BadEvidence, "the worker gave a verdict without a signed result", true)
            }
            _ => Self::lost(),
        }
    }
}

pub struct Workers(Transport);

impl Workers {
    pub fn new(config: &Config) -> anyhow::Result<Self> {
        let endpoint = Endpoint::from_url(&config.gateway.worker).map_err(anyhow::Error::msg)?;
        let advice = "the gateway needs the workers' token: run `token worker`, or give --worker-token-file";
        let token = tokens::read_token(&config.worker_token_file()).context(advice)?;
        let authorities = config.gateway.worker_ca.as_deref().map(files::read_text).transpose()?;
        let transport = Transport::new(endpoint, Some(&token), authorities.as_deref().map(str::as_bytes));
        transport.map(Self).map_err(anyhow::Error::msg)
    }

    /// A request for any worker.
    pub fn request(&self, method: Method, route: &str) -> http::request::Builder {
        self.0.request(method, route)
    }

    /// A request about a run, for its host if it has one.
    pub fn request_at(&self, method: Method, route: &str, run: &RunKey, host: Option<&str>) -> http::request::Builder {
        let request = self.request(method, route).header(RUN_HEADER, format!("{}/{}", run.org, run.run));
        host.into_iter().fold(request, |request, host| request.header(HOST_HEADER, host))
    }

    /// The answer, of any status.
    pub async fn exchange(
        &self,
        request: http::request::Builder,
        body: Body,
        within: Duration,
    ) -> Result<Response<Body>, NoResult> {
        Ok(timeout(within, self.0.send(request, body)).await.map_err(|_| NoResult::lost())??)
    }

    /// The answer, if it is a success.
    pub async fn send(
        &self,
        request: http::request::Builder,
        body: Body,
        within: Duration,
    ) -> Result<Response<Body>, NoResult> {
        let response = self.exchange(request, body, within).await?;
        if response.status().is_success() { Ok(response) } else { Err(refusal_in(response).await) }
    }

    /// Sends a small request, and reads its JSON answer.
    pub async fn ask<T: DeserializeOwned>(
        &self,
        request: http::request::Builder,
        body: Body,
        max_bytes: usize,
    ) -> Result<T, NoResult> {
        read_json(self.send(request, body, ANSWER_TIMEOUT).await?, max_bytes).await
    }

    /// The host that the balancer gives a new run to.
    pub async fn propose_host(&self, run: &RunKey) -> Result<String, NoResult> {
        self.host_by_hash(format!("{}/{}", run.org, run.run)).await
    }

    /// The same among `hosts`. If it gives the run to none of them, the first, which may be draining or away.
    pub async fn propose_among(&self, run: &RunKey, hosts: &[String]) -> Option<String> {
        let first = hosts.first()?;
        let proposed = self.probe(run.run.as_str()).await.into_iter().flatten().find(|host| hosts.contains(host));
        Some(proposed.unwrap_or_else(|| first.clone()))
    }

    /// The hosts that take new runs. Only the balancer has their list, so it is asked to place made-up runs, until as
    /// many rounds as there are hosts have found no other.
    pub async fn discover_hosts(&self) -> Result<BTreeSet<String>, NoResult> {
        let (mut hosts, mut idle_rounds) = (BTreeSet::new(), 0);
        for round in 0..PROBES_MAX / PROBES_A_ROUND {
            let (known, answers) = (hosts.len(), self.probe(&round.to_string()).await);
            hosts.extend(answers.iter().flatten().cloned());
            if let Some(refusal) = answers.into_iter().find_map(Result::err).filter(|_| hosts.is_empty()) {
                return Err(refusal);
            }
            idle_rounds = if hosts.len() > known { 0 } else { idle_rounds + 1 };
            if idle_rounds >= hosts.len() {
                break;
            }
        }
        Ok(hosts)
    }

    async fn probe(&self, seed: &str) -> Vec<Result<String, NoResult>> {
        // Spread out, since HAProxy's default hash keeps similar names together.
        let key = |number| Digest::of(format!("{seed}/{number}")).to_string();
        let probes: Vec<_> = (0..PROBES_A_ROUND).map(|number| self.host_by_hash(key(number))).collect();
        stream::iter(probes).buffered(PROBES_AT_ONCE).collect().await
    }

    async fn host_by_hash(&self, key: String) -> Result<String, NoResult> {
        let request = self.request(Method::GET, routes::HOST).header(RUN_HEADER, key);
        let response = self.exchange(request, whole(""), PLACEMENT_TIMEOUT).await.map_err(|_| NoResult::unreached())?;
        match response.status() {
            StatusCode::NO_CONTENT => {
                let name = response.headers().get(HOST_HEADER).and_then(|name| name.to_str().ok());
                name.filter(|name| check_id(name).is_ok()).map(str::to_owned).ok_or_else(NoResult::unreached)
            }
            _ => Err(Some(refusal_in(response).await)
                .filter(|refusal| refusal.error.code == ErrorCode::HostNotReady)
                .unwrap_or_else(NoResult::unreached)),
        }
    }
}

pub async fn read_json<T: DeserializeOwned>(response: Response<Body>, max_bytes: usize) -> Result<T, NoResult> {
    let body = timeout(ANSWER_TIMEOUT, read_whole(response.into_body(), max_bytes)).await;
    let body = body.map_err(|_| NoResult::lost())??;
    forwarding::compute(body.len(), || serde_json::from_slice(&body)).map_err(|_| NoResult::lost())
}

pub async fn refusal_in(response: Response<Body>) -> NoResult {
    let status = response.status();
    let body = read_json::<ErrorBody>(response, SMALL_BODY_MAX_BYTES).await;
    let refusal = body.map_or_else(|lost| lost, |body| NoResult::from_worker(&body.error));
    if refusal.error.code == ErrorCode::WorkerUnavailable {
        tracing::warn!(status = status.as_u16(), "the worker is unavailable");
    }
    refusal
}
