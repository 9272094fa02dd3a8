//! Standard input and controls, for a live sandbox's command or for a one-shot operation.

use axum::Json;
use axum::extract::{Request, State};
use axum::http::{Method, header};
use axum::response::{IntoResponse, Response};
use client::transport::{streamed, whole};
use protocol::routes;
use protocol::wire::{ApiError, Control, ErrorCode, OpKey, StdinAnswer, StdinOptions};
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use server::{Params, query, read_body};

use super::Sandbox;
use crate::forwarding::live::{LASTING_TIMEOUT, route_of, with_length};
use crate::forwarding::{self, BODY_TIMEOUT, SMALL_BODY_MAX_BYTES};
use crate::gateway::tenant::Tenant;
use crate::gateway::upstream::read_json;
use crate::gateway::{Gateway, Shared};

async fn request_to_host(gateway: &Gateway, key: &OpKey, route: &str) -> Result<http::request::Builder, ApiError> {
    let event = gateway.latest(key).await?.filter(|event| event.outcome.dispatched);
    let event = event.ok_or_else(|| ApiError::new(ErrorCode::NotFound, "this run has no such operation"))?;
    Ok(gateway.workers.request_at(Method::POST, route, &key.run, event.host.as_deref()))
}

pub async fn stdin(
    template: &'static str,
    State(gateway): Shared,
    tenant: Tenant,
    params: Params,
    request: Request,
) -> Result<Response, ApiError> {
    let options = query::<StdinOptions>(request.uri()).and_then(|_| forwarding::query_of(request.uri()));
    let admitted = async {
        let (key, route) = (tenant.operation(&params)?, route_of(template, &params)? + &options?);
        let lane = tenant.org.live.inputs.enter().await?;
        // Input can be code, so it needs all that a command does.
        if template == routes::COMMAND_STDIN {
            return Ok((Sandbox::for_tenant(&gateway, &tenant, &key).await?.request(Method::POST, &route), lane));
        }
        gateway.authority.clearance()?;
        Ok::<_, ApiError>((request_to_host(&gateway, &key, &route).await?, lane))
    };
    let (onward, _lane) = match admitted.await {
        Ok(admitted) => admitted,
        Err(error) => return Ok(forwarding::refuse(request, error)),
    };
    let (onward, body) = (with_length(onward, request.headers()), streamed(request.into_body().into_data_stream()));
    let answer = gateway.workers.send(onward, body, LASTING_TIMEOUT).await?;
    Ok(Json(read_json::<StdinAnswer>(answer, SMALL_BODY_MAX_BYTES).await?).into_response())
}

/// Like a cancel, it works while the gateway is closed.
pub async fn control(
    template: &'static str,
    State(gateway): Shared,
    tenant: Tenant,
    params: Params,
    request: Request,
) -> Result<Json<Value>, ApiError> {
    let _lane = tenant.org.live.controls.enter().await?;
    let body = read_body(request.into_body(), SMALL_BODY_MAX_BYTES, BODY_TIMEOUT).await?;
    let (key, route) = (tenant.operation(&params)?, route_of(template, &params)?);
    Control::parse(&body)?;
    let onward = request_to_host(&gateway, &key, &route).await?.header(header::CONTENT_TYPE, "application/json");
    gateway.workers.ask::<IgnoredAny>(onward, whole(body), SMALL_BODY_MAX_BYTES).await?;
    Ok(Json(json!({})))
}
