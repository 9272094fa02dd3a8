//! Snapshots, and copies of a run's state. Each stays on the host where it was made.

use axum::Json;
use axum::extract::{Request, State};
use axum::http::{Method, header};
use axum::response::Response;
use client::transport::whole;
use protocol::routes;
use protocol::wire::{ApiError, ErrorCode, OrgId, Snapshot, SnapshotId, SnapshotList, StateCopy};
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use server::{Params, read_body};

use crate::forwarding::{BODY_TIMEOUT, HOST_HEADER, SMALL_BODY_MAX_BYTES, UPLOAD_TIMEOUT};
use crate::gateway::Shared;
use crate::gateway::files::{self, Claim};
use crate::gateway::live::Sandbox;
use crate::gateway::reply::paced;
use crate::gateway::tenant::Tenant;
use crate::gateway::upstream::read_json;
use crate::ledger::holdings::Kind;
use crate::ledger::placement::{self, Needs};

pub async fn take(State(gateway): Shared, tenant: Tenant, params: Params) -> Result<Json<Snapshot>, ApiError> {
    let (key, lane) = (tenant.operation(&params)?, tenant.org.requests.enter().await?);
    let sandbox = Sandbox::for_tenant(&gateway, &tenant, &key).await?;
    let claim = Claim::take(&gateway, &tenant.org, 0).await?;
    let taken = gateway.detach(async move {
        let (gateway, request, _held) =
            (&sandbox.gateway, sandbox.request(Method::POST, routes::TAKE_SNAPSHOT), (lane, claim));
        let answer = gateway.workers.send(request, whole(""), UPLOAD_TIMEOUT).await?;
        let snapshot: Snapshot = read_json(answer, SMALL_BODY_MAX_BYTES).await?;
        gateway.note_holding(&key.run.org, sandbox.host(), (&snapshot).into()).await?;
        Ok(Json(Snapshot { host: Some(sandbox.host().to_owned()), ..snapshot }))
    });
    taken.await?
}

pub async fn list(State(gateway): Shared, tenant: Tenant, params: Params) -> Result<Response, ApiError> {
    tenant.must_be(&params.get("org")?)?;
    gateway.authority.clearance()?;
    let lane = tenant.org.listings.enter().await?;
    let mut stock = gateway.survey(&tenant.org.id).await?;
    stock.snapshots.sort_by(|one, other| one.created_at.cmp(&other.created_at));
    Ok(paced(Json(SnapshotList { snapshots: stock.snapshots, unreachable_hosts: stock.unreachable_hosts }), lane).await)
}

pub async fn remove(State(gateway): Shared, tenant: Tenant, params: Params) -> Result<Json<Value>, ApiError> {
    let (org, id): (OrgId, SnapshotId) = (params.get("org")?, params.get("snapshot")?);
    tenant.must_be(&org)?;
    gateway.authority.clearance()?;
    let _lane = tenant.org.requests.enter().await?;
    let request = gateway.workers.request(Method::DELETE, &routes::snapshot(&org, &id));
    // Any host gives the answer for a snapshot that none has.
    let host = gateway.host_of_snapshot(&org, id.as_str()).await?;
    let request = host.iter().fold(request, |request, host| request.header(HOST_HEADER, host));
    let removed = gateway.workers.ask::<IgnoredAny>(request, whole(""), SMALL_BODY_MAX_BYTES).await;
    let is_gone = removed.as_ref().err().is_none_or(|refusal| refusal.error.code == ErrorCode::NotFound);
    if let Some(host) = host.filter(|_| is_gone) {
        gateway.forget_holding(&org, &host, Kind::Snapshot, id.as_str()).await?;
    }
    Ok(removed.map(|_| Json(json!({})))?)
}

pub async fn copy_state(
    State(gateway): Shared,
    tenant: Tenant,
    params: Params,
    request: Request,
) -> Result<Json<Value>, ApiError> {
    let lane = tenant.org.requests.enter().await?;
    let (run, body) = (params.run()?, read_body(request.into_body(), SMALL_BODY_MAX_BYTES, BODY_TIMEOUT).await?);
    tenant.must_be(&run.org)?;
    let mut needs = Needs { sources: vec![StateCopy::parse(&body)?.from], ..Needs::default() };
    gateway.authority.clearance()?;
    let claim = Claim::take(&gateway, &tenant.org, 0).await?;
    let copied = gateway.clone().detach(async move {
        let (_held, route) = ((lane, claim), routes::of_run(routes::STATE_COPY, &run));
        let host = loop {
            let (own, asked) = (run.clone(), needs.clone());
            match gateway.ledger.write(run.org.clone(), move |ledger| placement::settle(ledger, &own, asked)).await? {
                Ok(host) => break host,
                Err(obstacle) => gateway.overcome(obstacle, &run, &mut needs, "from").await?,
            }
        };
        let request = gateway.workers.request_at(Method::POST, &route, &run, Some(&host));
        let request = request.header(header::CONTENT_TYPE, "application/json");
        let answer = gateway.workers.send(request, whole(body), UPLOAD_TIMEOUT).await;
        files::measure(&gateway, &run, &host).await;
        Ok::<_, ApiError>(answer.map(|_| Json(json!({})))?)
    });
    copied.await?
}
