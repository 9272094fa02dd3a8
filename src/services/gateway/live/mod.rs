//! Live sandboxes. All that a gateway knows of one is in the ledger, so any gateway can serve any request for it.

mod commands;
mod input;
mod receipts;
mod sandbox;
pub mod settler;

use std::sync::Arc;

use axum::extract::State;
use axum::http::Method;
use axum::response::Response;
use axum::routing::{get, post};
use axum::{Json, Router};
use client::transport::whole;
use protocol::routes;
use protocol::verify::Expected;
use protocol::wire::{ApiError, OpKey};
use server::Params;

pub use self::sandbox::Sandbox;
use super::reply::paced;
use super::tenant::Tenant;
use super::upstream::read_json;
use super::{Gateway, Shared, operation};
use crate::forwarding::UPLOAD_TIMEOUT;

pub fn routes() -> Router<Arc<Gateway>> {
    Router::new()
        .route(routes::SANDBOXES, post(operation::open))
        .route(routes::SANDBOX, get(status))
        .route(routes::CLOSE, post(close))
        .route(routes::RECEIPTS, get(receipts::list))
        .route(routes::COMMANDS, post(commands::start))
        .route(routes::COMMAND, get(commands::follow))
        .route(
            routes::COMMAND_STDIN,
            post(|gateway, tenant, params, request| {
                input::stdin(routes::COMMAND_STDIN, gateway, tenant, params, request)
            }),
        )
        .route(
            routes::OP_STDIN,
            post(|gateway, tenant, params, request| input::stdin(routes::OP_STDIN, gateway, tenant, params, request)),
        )
        .route(
            routes::COMMAND_CONTROL,
            post(|gateway, tenant, params, request| {
                input::control(routes::COMMAND_CONTROL, gateway, tenant, params, request)
            }),
        )
        .route(
            routes::OP_CONTROL,
            post(|gateway, tenant, params, request| {
                input::control(routes::OP_CONTROL, gateway, tenant, params, request)
            }),
        )
}

impl Tenant {
    /// The operation that a route names, which must be this org's.
    pub fn operation(&self, params: &Params) -> Result<OpKey, ApiError> {
        let key = OpKey::new(params.run()?, params.get("id")?);
        self.must_be(&key.run.org).map(|()| key)
    }
}

async fn status(State(gateway): Shared, tenant: Tenant, params: Params) -> Result<Response, ApiError> {
    let (key, lane) = (tenant.operation(&params)?, tenant.org.live.looks.enter().await?);
    let mut sandbox = Sandbox::for_tenant(&gateway, &tenant, &key).await?;
    let status = sandbox.ask_status().await?;
    Ok(paced(Json(sandbox.take_status(status, Expected::default()).await?), lane).await)
}

async fn close(State(gateway): Shared, tenant: Tenant, params: Params) -> Result<Response, ApiError> {
    let (key, lane) = (tenant.operation(&params)?, tenant.org.live.closes.enter().await?);
    let mut sandbox = Sandbox::for_tenant(&gateway, &tenant, &key).await?;
    let closing = gateway.detach(async move {
        let (workers, request) = (&sandbox.gateway.workers, sandbox.request(Method::POST, routes::CLOSE));
        let answer = workers.send(request, whole(""), UPLOAD_TIMEOUT).await?;
        let raw = read_json(answer, sandbox.gateway.result_max_bytes()).await?;
        sandbox.take_result(&raw, Expected::default()).await.map(|()| raw)
    });
    Ok(paced(Json(closing.await??), lane).await)
}
