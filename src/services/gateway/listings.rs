//! An org's runs and operations, gathered from every host that has had one of its runs.

use std::cmp::Reverse;
use std::time::Duration;

use axum::Json;
use axum::extract::State;
use axum::http::{Method, Uri};
use axum::response::Response;
use client::transport::whole;
use futures_util::future::join_all;
use protocol::routes;
use protocol::wire::{
    ApiError, FAILURES_LISTED_MAX, OpList, OpListOptions, OrgId, RunList, RunListOptions, RunSummary,
};
use serde::Serialize;
use serde::de::DeserializeOwned;
use server::query;
use tokio::sync::OwnedSemaphorePermit;

use super::reply::paced;
use super::tenant::Tenant;
use super::{Gateway, Shared};
use crate::forwarding::{DOCUMENT_MAX_BYTES, HOST_HEADER};
use crate::ledger::runs::hosts_of;

const HOST_PATIENCE: Duration = Duration::from_secs(30);

impl Gateway {
    /// `None` if the host did not say.
    pub(super) async fn list_at<T: DeserializeOwned>(
        &self,
        host: &str,
        route: &str,
        options: &impl Serialize,
    ) -> Option<T> {
        let route = format!("{route}?{}", serde_urlencoded::to_string(options).ok()?);
        let request = self.workers.request(Method::GET, &route).header(HOST_HEADER, host);
        tokio::time::timeout(HOST_PATIENCE, self.workers.ask(request, whole(""), DOCUMENT_MAX_BYTES)).await.ok()?.ok()
    }

    pub(super) async fn runs_at(&self, host: &str, options: &RunListOptions) -> Option<RunList> {
        self.list_at(host, routes::RUNS, options).await
    }

    /// Admits a request for a list, and returns the hosts to ask.
    async fn begin_listing(
        &self,
        tenant: &Tenant,
        asked_for: Option<&OrgId>,
    ) -> Result<(Vec<String>, OwnedSemaphorePermit), ApiError> {
        asked_for.map_or(Ok(()), |org| tenant.must_be(org))?;
        let (lane, org) = (tenant.org.listings.enter().await?, tenant.org.id.clone());
        Ok((self.ledger.read(move |ledger| hosts_of(ledger, &org)).await?, lane))
    }
}

pub async fn runs(State(gateway): Shared, tenant: Tenant, uri: Uri) -> Result<Response, ApiError> {
    let (mut options, org): (RunListOptions, _) = (query(&uri)?, &tenant.org.id);
    let size = options.page_size()?;
    gateway.authority.clearance()?;
    let (hosts, lane) = gateway.begin_listing(&tenant, options.org.as_ref()).await?;
    options.org = Some(org.clone());
    let pages = join_all(hosts.iter().map(|host| gateway.runs_at(host, &options))).await;
    let (mut list, mut has_more) = (RunList::default(), false);
    for (host, page) in hosts.into_iter().zip(pages) {
        let Some(page) = page else {
            list.unreachable_hosts.push(host);
            continue;
        };
        has_more |= page.next.is_some();
        let own = page.runs.into_iter().filter(|run| run.org_id == *org);
        list.runs.extend(own.map(|run| RunSummary { host: Some(host.clone()), ..run }));
    }
    list.runs.sort_by(|one, other| one.run_id.cmp(&other.run_id));
    has_more |= list.runs.len() > size;
    list.runs.truncate(size);
    list.next = list.runs.last().filter(|_| has_more).map(RunSummary::name);
    Ok(paced(Json(list), lane).await)
}

/// Like a cancel, it works while the gateway is closed, to show what there is to stop.
pub async fn operations(State(gateway): Shared, tenant: Tenant, uri: Uri) -> Result<Response, ApiError> {
    let (mut options, org): (OpListOptions, _) = (query(&uri)?, &tenant.org.id);
    let (hosts, lane) = gateway.begin_listing(&tenant, options.org.as_ref()).await?;
    options.org = Some(org.clone());
    let parts = join_all(hosts.iter().map(|host| gateway.list_at::<OpList>(host, routes::OPS, &options))).await;
    let mut list = OpList::default();
    for (host, part) in hosts.into_iter().zip(parts) {
        let Some(mut part) = part else {
            list.unreachable_hosts.push(host);
            continue;
        };
        part.operations.iter_mut().for_each(|operation| operation.host = Some(host.clone()));
        part.failures.iter_mut().for_each(|failure| failure.host = Some(host.clone()));
        list.operations.extend(part.operations.into_iter().filter(|operation| operation.org_id == *org));
        list.failures.extend(part.failures.into_iter().filter(|failure| failure.org_id == *org));
    }
    list.operations.sort_by_key(|operation| Reverse(operation.age_ms));
    list.failures.sort_by_key(|failure| failure.age_ms);
    list.failures.truncate(FAILURES_LISTED_MAX);
    Ok(paced(Json(list), lane).await)
}
