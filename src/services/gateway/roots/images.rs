//! An org's images, and the shared ones that an operator brings. A request goes to every host, or to the one it names.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::{Method, Uri, header};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use bytes::Bytes;
use client::transport::{BoxError, streamed, whole};
use futures_util::future::join_all;
use futures_util::{Stream, StreamExt, stream};
use protocol::routes;
use protocol::wire::{ApiError, ErrorCode, Image, ImageList, ImageName, LayerAnswer, LayerQuery, OrgId, check_id};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use server::{Params, query, read_body};
use tokio::sync::{OwnedSemaphorePermit, mpsc};

use super::spellings;
use crate::forwarding::{self, BODY_TIMEOUT, HOST_HEADER, SMALL_BODY_MAX_BYTES, UPLOAD_TIMEOUT};
use crate::gateway::clearance::Clearance;
use crate::gateway::files::Claim;
use crate::gateway::reply::paced;
use crate::gateway::tenant::Caller;
use crate::gateway::upstream::{NoResult, read_json};
use crate::gateway::{Gateway, Shared};
use crate::ledger::holdings::Kind;

/// Whom an operator acts as on a host, so that nothing of a tenant's can get into a shared image.
const OPERATOR_ORG: &str = "sandbox-operator";

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Options {
    #[serde(default)]
    shared: bool,
    host: Option<String>,
}

/// An admitted request about images.
struct Scope {
    gateway: Arc<Gateway>,
    org: OrgId,
    options: Options,
    clearance: Clearance,
    lane: Option<OwnedSemaphorePermit>,
}

impl Scope {
    async fn new(gateway: Arc<Gateway>, caller: &Caller, params: &Params, uri: &Uri) -> Result<Self, ApiError> {
        let (named, options): (OrgId, Options) = (params.get("org")?, query(uri)?);
        options.host.as_deref().map_or(Ok(()), check_id).map_err(|rule| ApiError::invalid("host", rule))?;
        let org = match caller {
            Caller::Tenant(tenant) => tenant.must_be(&named).map(|()| named)?,
            Caller::Operator => OPERATOR_ORG.parse().map_err(|rule| ApiError::invalid("org", rule))?,
        };
        Ok(Self { clearance: gateway.authority.clearance()?, lane: caller.enter().await?, gateway, org, options })
    }

    fn check_may_change(&self, caller: &Caller) -> Result<(), ApiError> {
        let message = match (caller, self.options.shared) {
            (Caller::Tenant(_), true) => "only an operator's token changes shared images",
            (Caller::Operator, false) => "an operator's token changes only shared images",
            _ => return Ok(()),
        };
        Err(ApiError::new(ErrorCode::Forbidden, message))
    }

    async fn hosts(&self) -> Result<Vec<String>, ApiError> {
        match &self.options.host {
            Some(host) => Ok(vec![host.clone()]),
            None => self.gateway.hosts_for(&self.org).await,
        }
    }

    fn request(&self, method: Method, route: &str, host: &str) -> http::request::Builder {
        self.gateway.workers.request(method, &routes::of_org(route, &self.org)).header(HOST_HEADER, host)
    }

    fn route_of(&self, name: &ImageName) -> String {
        routes::image(&self.org, name) + if self.options.shared { "?shared=true" } else { "" }
    }
}

/// The first failure, with its host's name and with those that succeeded.
fn all_of<T>(hosts: &[String], answers: Vec<Result<T, ApiError>>) -> Result<Vec<T>, ApiError> {
    let done: Vec<&str> = hosts.iter().zip(&answers).filter(|(_, one)| one.is_ok()).map(|(host, _)| &**host).collect();
    let rest = if done.is_empty() { String::new() } else { format!(" (it succeeded on {})", done.join(", ")) };
    let named = |(host, answer): (&String, Result<T, ApiError>)| {
        answer.map_err(|error| ApiError { message: format!("on the host {host}: {}{rest}", error.message), ..error })
    };
    hosts.iter().zip(answers).map(named).collect()
}

pub async fn list(
    State(gateway): Shared,
    Extension(caller): Extension<Caller>,
    params: Params,
    uri: Uri,
) -> Result<Response, ApiError> {
    let scope = Scope::new(gateway, &caller, &params, &uri).await?;
    let stock = scope.gateway.take_stock(&scope.org, scope.hosts().await?).await?;
    let mut list = ImageList { images: stock.images, unreachable_hosts: stock.unreachable_hosts };
    list.images.retain(|image| image.shared || matches!(caller, Caller::Tenant(_)));
    list.images.sort_by(|one, other| one.name.cmp(&other.name));
    Ok(paced(Json(list), scope.lane).await)
}

/// The layers that every host has.
pub async fn layers(
    State(gateway): Shared,
    Extension(caller): Extension<Caller>,
    params: Params,
    request: Request,
) -> Result<Json<LayerAnswer>, ApiError> {
    let (head, body) = request.into_parts();
    let scope = Scope::new(gateway, &caller, &params, &head.uri).await?;
    let (body, hosts) = (read_body(body, SMALL_BODY_MAX_BYTES, BODY_TIMEOUT).await?, scope.hosts().await?);
    let asked = LayerQuery::parse(&body)?.layers.len();
    let answers = join_all(hosts.iter().map(|host| {
        let request =
            scope.request(Method::POST, routes::LAYERS, host).header(header::CONTENT_TYPE, "application/json");
        scope.gateway.workers.ask::<LayerAnswer>(request, whole(body.clone()), SMALL_BODY_MAX_BYTES)
    }));
    let present = answers.await.into_iter().map(|answer| answer.map_or(0, |answer| answer.present));
    Ok(Json(LayerAnswer { present: present.fold(asked, usize::min) }))
}

pub async fn remove(
    State(gateway): Shared,
    Extension(caller): Extension<Caller>,
    params: Params,
    uri: Uri,
) -> Result<Json<Value>, ApiError> {
    let (scope, name) = (Scope::new(gateway, &caller, &params, &uri).await?, params.get::<ImageName>("name")?);
    scope.check_may_change(&caller)?;
    let hosts = scope.hosts().await?;
    let absences = all_of(&hosts, join_all(hosts.iter().map(|host| scope.remove_at(host, &name))).await)?;
    match absences.into_iter().collect::<Option<Vec<_>>>().and_then(|mut all| all.pop()) {
        Some(not_found) => Err(not_found),
        None => Ok(Json(json!({}))),
    }
}

pub async fn import(
    State(gateway): Shared,
    Extension(caller): Extension<Caller>,
    params: Params,
    request: Request,
) -> Result<Response, ApiError> {
    let uri = request.uri().clone();
    let admitted = async {
        let (scope, name) =
            (Scope::new(gateway.clone(), &caller, &params, &uri).await?, params.get::<ImageName>("name")?);
        scope.check_may_change(&caller)?;
        let claim = match &caller {
            Caller::Tenant(tenant) => Some(Claim::take(&gateway, &tenant.org, 0).await?),
            Caller::Operator => None,
        };
        let hosts = match &scope.options.host {
            Some(host) => vec![host.clone()],
            None => {
                // A host that takes no new runs must not keep an earlier image of this name.
                let mut hosts = gateway.workers.discover_hosts().await?;
                hosts.extend(gateway.holders(&scope.org, Kind::of_image(scope.options.shared), name.as_str()).await?);
                hosts.into_iter().collect()
            }
        };
        Ok::<_, ApiError>((scope, name, claim, hosts))
    };
    let (scope, name, claim, hosts) = match admitted.await {
        Ok(admitted) => admitted,
        Err(error) => return Ok(forwarding::refuse(request, error)),
    };
    let imported = gateway.detach(async move {
        let (senders, receivers): (Vec<_>, Vec<_>) = hosts.iter().map(|_| mpsc::channel(1)).unzip();
        let pieces = Claim::metered(claim.as_ref(), request.into_body());
        tokio::spawn(send_to_all(pieces, senders));
        let imports = hosts.iter().zip(receivers).map(|(host, pieces)| scope.import_at(host, &name, pieces));
        let answers = join_all(imports).await;
        claim.map_or(Ok(()), |claim| claim.end(&scope.gateway, answers.iter().any(Result::is_ok)))?;
        all_of(&hosts, answers)
    });
    Ok(Json(imported.await??.first()).into_response())
}

type Piece = Result<Bytes, BoxError>;

/// It goes at the pace of the slowest host. The rest of a body that none wants is read too, or its sender would
/// never see the answer.
async fn send_to_all(pieces: impl Stream<Item = Piece>, hosts: Vec<mpsc::Sender<Piece>>) {
    let mut pieces = std::pin::pin!(pieces);
    let send = async {
        while let Some(piece) = pieces.next().await {
            for host in &hosts {
                let _ = host.send(piece.as_ref().cloned().map_err(|error| error.to_string().into())).await;
            }
        }
    };
    let unwanted = async {
        join_all(hosts.iter().map(mpsc::Sender::closed)).await;
        tokio::time::sleep(BODY_TIMEOUT).await;
    };
    tokio::select! {
        () = send => {}
        () = unwanted => {}
    }
}

impl Scope {
    async fn import_at(
        &self,
        host: &str,
        name: &ImageName,
        mut pieces: mpsc::Receiver<Piece>,
    ) -> Result<Image, ApiError> {
        let request = self.clearance.guard(self.request(Method::PUT, &self.route_of(name), host));
        let body = streamed(stream::poll_fn(move |context| pieces.poll_recv(context)));
        let answer =
            self.gateway.workers.send(request, body, UPLOAD_TIMEOUT).await.map_err(|NoResult { error, .. }| {
                let message = "the import failed, or its answer was lost; the host's log says why".to_owned();
                if error.code == ErrorCode::WorkerUnavailable { ApiError { message, ..error } } else { error }
            })?;
        let image: Image = read_json(answer, SMALL_BODY_MAX_BYTES).await?;
        self.gateway.note_holding(&self.org, host, (&image).into()).await?;
        Ok(Image { host: Some(host.to_owned()), ..image })
    }

    /// The host's `not_found`, if it had no such image.
    async fn remove_at(&self, host: &str, name: &ImageName) -> Result<Option<ApiError>, ApiError> {
        let request = self.request(Method::DELETE, &self.route_of(name), host);
        let absence = match self.gateway.workers.ask::<IgnoredAny>(request, whole(""), SMALL_BODY_MAX_BYTES).await {
            Ok(_) => None,
            Err(NoResult { error, .. }) if error.code == ErrorCode::NotFound => Some(error),
            Err(refusal) => return Err(refusal.into()),
        };
        for name in spellings(name.as_str()) {
            self.gateway.forget_holding(&self.org, host, Kind::of_image(self.options.shared), &name).await?;
        }
        // The host may have had both.
        self.gateway.take_stock(&self.org, vec![host.to_owned()]).await.map(|_| absence)
    }
}
