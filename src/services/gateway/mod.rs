//! What an application calls. It knows the tenants, believes nothing that a worker says without evidence, and
//! records every operation before it answers.

mod clearance;
mod conclusion;
mod files;
mod info;
mod listings;
mod live;
mod manifests;
mod metrics;
mod operation;
mod placement;
mod reply;
mod roots;
mod settler;
mod tenant;
mod tracking;
mod upstream;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use axum::Router;
use axum::extract::State;
use axum::routing::{get, post};
use config::files::Watched;
use config::{Config, GatewayConfig};
use parking_lot::Mutex;
use policy::manifest::Manifest;
use protocol::routes;
use protocol::wire::{ApiError, ErrorCode, OrgId};
use server::with_fallbacks;
use tokio::sync::watch;

use crate::control_dir::tokens::Tokens;
use crate::forwarding;
use crate::forwarding::listen::Listener;
use crate::ledger::{self, Database, Ledger};

/// The pauses before each attempt to record what has already happened.
const RECORD_PAUSES_MS: [u64; 4] = [0, 200, 1000, 3000];

struct Gateway {
    config: GatewayConfig,
    development: bool,
    tokens: Watched<Tokens>,
    authority: clearance::Authority,
    workers: upstream::Workers,
    ledger: Ledger,
    orgs: Mutex<HashMap<OrgId, Arc<tenant::Org>>>,
    metrics: metrics::Metrics,
    /// Each piece of work that must outlast its caller holds a receiver.
    detached: watch::Sender<()>,
}

type Shared = State<Arc<Gateway>>;

/// The org settings must name profiles that exist.
pub fn check_profiles(config: &GatewayConfig, manifest: &Manifest) -> anyhow::Result<()> {
    for (key, settings) in config.org_tables() {
        let unknown = settings.profiles.iter().flatten().find(|name| manifest.profile(name).is_none());
        ensure!(unknown.is_none(), "{key}.profiles: the manifest has no profile {:?}", unknown.map_or("", |name| name));
    }
    Ok(())
}

pub async fn serve(config: &Config, manifest: Manifest, development: bool) -> anyhow::Result<()> {
    let settings = &config.gateway;
    ensure!(!development || settings.listen.ip().is_loopback(), "a development gateway listens on loopback only");
    check_profiles(settings, &manifest)?;
    let location = ledger::locate(settings)?;
    let gateway = Arc::new(Gateway {
        config: settings.clone(),
        development,
        tokens: Watched::new(config.tokens_file(), Tokens::load)?,
        authority: clearance::Authority::new(config, manifest, development)?,
        workers: upstream::Workers::new(config)?,
        ledger: tokio::task::spawn_blocking(move || Ledger::open(&location)).await.context("the ledger failed")??,
        orgs: Mutex::default(),
        metrics: metrics::Metrics::default(),
        detached: watch::Sender::new(()),
    });
    if let Err(closed) = gateway.authority.clearance() {
        tracing::warn!("{closed}");
    }
    // The ledger logs its own failure, and the sandboxes' settler tries again.
    let _ = gateway.authority.manifests.share(&gateway.ledger).await;
    let listener = Listener::bind(settings.listen, settings.tls_cert.as_deref().zip(settings.tls_key.as_deref()))?;
    let drain = Duration::from_secs(settings.drain_seconds);
    tokio::spawn(settler::settle_for_ever(gateway.clone()));
    tokio::spawn(live::settler::settle_for_ever(gateway.clone()));
    listener.serve(router(gateway.clone()), drain, gateway.detached.closed()).await
}

fn router(gateway: Arc<Gateway>) -> Router {
    let routes = Router::new()
        .route(routes::OPS, post(operation::dispatch).get(listings::operations))
        .route(routes::RUNS, get(listings::runs))
        .route(routes::CANCEL, post(tracking::cancel))
        .route(routes::PROGRESS, get(tracking::progress))
        .route(routes::EVENTS, get(tracking::events))
        .route(routes::HEALTH, get(info::health))
        .route(routes::MANIFEST, get(info::manifest))
        .route(routes::KEYS, get(info::keys))
        .route(routes::OPENAPI, get(async || axum::Json(protocol::wire::openapi())))
        .route(routes::METRICS, get(info::metrics))
        .merge(live::routes())
        .merge(roots::routes());
    with_fallbacks(forwarding::with_file_routes(routes, files::serve))
        .layer(axum::middleware::from_fn_with_state(gateway.clone(), tenant::authenticate))
        .route(routes::READY, get(info::ready))
        .with_state(gateway)
}

impl Gateway {
    /// Writes what has already happened, and so tries more than once. `work` must be safe to repeat.
    async fn record<T: Send + 'static>(
        &self,
        org: &OrgId,
        work: impl FnOnce(&mut dyn Database) -> anyhow::Result<T> + Clone + Send + 'static,
    ) -> Result<T, ApiError> {
        for pause in RECORD_PAUSES_MS {
            if pause > 0 {
                tokio::time::sleep(Duration::from_millis(pause)).await;
            }
            if let Ok(written) = self.ledger.write(org.clone(), work.clone()).await {
                return Ok(written);
            }
        }
        tracing::error!(%org, "what a host has done could not be recorded");
        let message =
            "the operation was dispatched, but the ledger could not record its end; send it again to collect it";
        Err(ApiError::new(ErrorCode::LedgerUnavailable, message))
    }

    /// Runs `work` to its end, even if the caller goes away.
    fn detach<T: Send + 'static, W: Future<Output = T> + Send + 'static>(
        &self,
        work: W,
    ) -> impl Future<Output = Result<T, ApiError>> + use<T, W> {
        let held = self.detached.subscribe();
        let task = tokio::spawn(async move { (work.await, held).0 });
        async { task.await.map_err(|_| internal()) }
    }
}

fn internal() -> ApiError {
    ApiError::new(ErrorCode::Internal, "the gateway failed; its log says why")
}
