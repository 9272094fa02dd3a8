//! The routes that describe the service. A tenant sees only what concerns its org.

use std::collections::{BTreeMap, BTreeSet};

use axum::extract::State;
use axum::http::{Method, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use client::transport::whole;
use policy::manifest::{Manifest, Profile, split_probe};
use protocol::routes;
use protocol::wire::{
    ApiError, Check, ErrorCode, Health, Keys, ManifestView, ProfileView, PublicKey, Readiness, SIGNATURE_ALGORITHM,
    SandboxPath,
};
use serde_json::{Value, json};

use super::clearance::Clearance;
use super::conclusion::bad_evidence;
use super::reply::paced;
use super::tenant::Caller;
use super::upstream::read_json;
use super::{Gateway, Shared};
use crate::forwarding::{ANSWER_TIMEOUT, DOCUMENT_MAX_BYTES};

async fn own_checks(gateway: &Gateway) -> (Vec<Check>, Option<Health>) {
    let cutover = match gateway.authority.clearance() {
        Ok(Clearance { waiting: Some(hash), .. }) => {
            let detail = format!("the changed manifest {hash} has no record, so the one before still serves");
            Check::warning("cutover", detail, "run `cutover check` on a host that has it")
        }
        Ok(_) => Check::passed("cutover", if gateway.development { "waived" } else { "recorded" }),
        Err(closed) => Check::failed("cutover", closed.message, "see `cutover status` and `trust list`"),
    };
    let ledger = match gateway.ledger.read(|ledger| ledger.query("SELECT version FROM ledger_format", &[])).await {
        Ok(_) => Check::passed("ledger", "it answers"),
        Err(_) => Check::failed("ledger", "it does not answer", "the gateway's log has the cause"),
    };
    let request = gateway.workers.request(Method::GET, routes::HEALTH);
    let host = async {
        read_json(gateway.workers.exchange(request, whole(""), ANSWER_TIMEOUT).await?, DOCUMENT_MAX_BYTES).await
    };
    let host: Option<Health> = host.await.ok();
    let worker = match host {
        Some(_) => Check::passed("worker", "it answers"),
        None => Check::failed("worker", "it does not answer", "check gateway.worker and the workers' token"),
    };
    (vec![cutover, ledger, worker], host)
}

/// In a fleet, the host's part is that of whichever worker answered.
pub async fn health(State(gateway): Shared, Extension(caller): Extension<Caller>) -> Result<Response, ApiError> {
    let _lane = caller.enter().await?;
    let (mut checks, host) = own_checks(&gateway).await;
    let is_open = checks.iter().all(|check| check.ok);
    let readiness = |of: fn(&Health) -> Readiness| host.as_ref().filter(|_| is_open).map_or(Readiness::NoGo, of);
    let status = if gateway.development { Readiness::NoGo } else { readiness(|host| host.status) };
    let mut body = match caller {
        Caller::Tenant(_) => json!({}),
        Caller::Operator => {
            checks.extend(host.iter().flat_map(|host| host.checks.clone()));
            let mut details = host.as_ref().map_or(json!({}), |host| json!(host));
            details["checks"] = json!(checks);
            details
        }
    };
    body["status"] = json!(status);
    body["proxyOnly"] = json!(readiness(|host| host.proxy_only));
    body["development"] = json!(gateway.development);
    let code = if status == Readiness::Go { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
    Ok((code, Json(body)).into_response())
}

pub async fn ready(State(gateway): Shared) -> (StatusCode, &'static str) {
    match gateway.authority.clearance() {
        Ok(_) if gateway.development => (StatusCode::SERVICE_UNAVAILABLE, "DEVELOPMENT\n"),
        Ok(_) => (StatusCode::OK, "GO\n"),
        Err(_) => (StatusCode::SERVICE_UNAVAILABLE, "NO_GO\n"),
    }
}

/// Only a host can say which programs an approved folder holds, so that alone is taken from it.
fn view_of(manifest: &Manifest, profile: &Profile, on_host: Option<ProfileView>) -> ProfileView {
    let approved: BTreeSet<&str> = profile.executables.iter().map(SandboxPath::as_str).collect();
    let (mut executables, others) = on_host.map(|view| (view.executables, view.other_programs)).unwrap_or_default();
    executables.retain(|path| {
        let folder = path.as_str().rsplit_once('/').map_or("", |(folder, _)| folder);
        approved.contains(path.as_str()) || approved.contains(folder)
    });
    ProfileView {
        description: profile.description.clone(),
        executables,
        other_programs: if profile.approves_any_program() { others } else { Vec::new() },
        executable_roots: profile.executable_roots.clone(),
        path: manifest.runtimes.get(&profile.runtime).map(|runtime| runtime.path.clone()).unwrap_or_default(),
        browser: profile.browser.clone(),
        network: profile.network.clone(),
        egress: profile.egress.clone(),
        limits: json!(profile.limits),
    }
}

/// The gateway's copy of the manifest that the answering host has. The hash is of the whole, as results carry it.
pub async fn manifest(State(gateway): Shared, Extension(caller): Extension<Caller>) -> Result<Response, ApiError> {
    let (clearance, lane) = (gateway.authority.clearance()?, caller.enter().await?);
    let request = gateway.workers.request(Method::GET, routes::MANIFEST);
    let mut on_host: ManifestView = gateway.workers.ask(request, whole(""), DOCUMENT_MAX_BYTES).await?;
    let accepted = clearance.accepted(&on_host.hash);
    let own = &accepted.ok_or_else(|| bad_evidence("the host has another manifest than the gateway"))?.manifest;
    let is_shown = |name: &str| match &caller {
        Caller::Tenant(tenant) => tenant.org.allowance.profiles.iter().any(|allowed| split_probe(allowed).0 == name),
        Caller::Operator => true,
    };
    let shown: BTreeMap<_, _> = own.profiles.iter().filter(|(name, _)| is_shown(name)).collect();
    let mut written = own.written.clone();
    if let Some(profiles) = written.get_mut("profiles").and_then(Value::as_object_mut) {
        profiles.retain(|name, _| is_shown(name));
    }
    if let Some(runtimes) = written.get_mut("runtimes").and_then(Value::as_object_mut) {
        runtimes.retain(|name, _| matches!(caller, Caller::Operator) || shown.values().any(|one| one.runtime == *name));
    }
    let views = shown.into_iter().map(|(name, one)| (name.clone(), view_of(own, one, on_host.profiles.remove(name))));
    let view = ManifestView { manifest: written, hash: own.hash.clone(), profiles: views.collect() };
    Ok(paced(Json(view), lane).await)
}

/// The keys that the gateway trusts, not the ones that a worker offers.
pub async fn keys(State(gateway): Shared) -> Json<Keys> {
    let listed = |(id, public_key): (&protocol::wire::Digest, String)| PublicKey {
        key_id: id.clone(),
        algorithm: SIGNATURE_ALGORITHM.to_owned(),
        public_key,
        retired: false,
    };
    Json(Keys { keys: gateway.authority.keys.get().iter().map(listed).collect() })
}

pub async fn metrics(State(gateway): Shared, Extension(caller): Extension<Caller>) -> Result<Response, ApiError> {
    if !matches!(caller, Caller::Operator) {
        return Err(ApiError::new(ErrorCode::Forbidden, "this route needs an operator's token"));
    }
    Ok(server::metrics_response(&gateway.registry()))
}
