//! Images and snapshots, which lie on single hosts: the gateway asks every host, and notes in the ledger who has what.

mod images;
mod snapshots;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::SystemTime;

use axum::Router;
use axum::routing::{delete, get, post, put};
use futures_util::future::{join, join_all};
use protocol::routes;
use protocol::wire::{ApiError, Image, ImageList, ImageName, OrgId, Reason, Snapshot, SnapshotId, SnapshotList};

use super::Gateway;
use crate::ledger::holdings::{self, Holding, Kind};
use crate::ledger::micros;

pub fn routes() -> Router<Arc<Gateway>> {
    Router::new()
        .route(routes::IMAGES, get(images::list))
        .route(routes::IMAGE, put(images::import).delete(images::remove))
        .route(routes::LAYERS, post(images::layers))
        .route(routes::TAKE_SNAPSHOT, post(snapshots::take))
        .route(routes::SNAPSHOTS, get(snapshots::list))
        .route(routes::SNAPSHOT, delete(snapshots::remove))
        .route(routes::STATE_COPY, post(snapshots::copy_state))
}

/// A host takes `NAME` and `NAME:latest` for each other.
fn spellings(name: &str) -> [String; 2] {
    [name.to_owned(), name.strip_suffix(":latest").map_or_else(|| format!("{name}:latest"), str::to_owned)]
}

/// What hosts have for one org.
#[derive(Default)]
pub struct Stock {
    images: Vec<Image>,
    snapshots: Vec<Snapshot>,
    unreachable_hosts: Vec<String>,
}

impl Gateway {
    async fn holders(&self, org: &OrgId, kind: Kind, name: &str) -> Result<Vec<String>, ApiError> {
        let (org, name) = (org.clone(), name.to_owned());
        Ok(self.ledger.read(move |ledger| holdings::holders(ledger, &org, kind, &name)).await?)
    }

    pub(super) async fn hosts_with_holdings(&self, org: &OrgId) -> Result<Vec<String>, ApiError> {
        let org = org.clone();
        Ok(self.ledger.read(move |ledger| holdings::hosts(ledger, &org)).await?)
    }

    /// The hosts that take new runs, and any other that has an image or a snapshot of the org.
    async fn hosts_for(&self, org: &OrgId) -> Result<Vec<String>, ApiError> {
        let noted = self.hosts_with_holdings(org).await?;
        let mut hosts = match self.workers.discover_hosts().await {
            Err(refusal) if noted.is_empty() => return Err(refusal.into()),
            found => found.unwrap_or_default(),
        };
        hosts.extend(noted);
        Ok(hosts.into_iter().collect())
    }

    /// Asks hosts what they have, and brings the ledger's notes up to date.
    pub(super) async fn take_stock(&self, org: &OrgId, hosts: Vec<String>) -> Result<Stock, ApiError> {
        let (asked_us, mut stock) = (micros(SystemTime::now()), Stock::default());
        let [images, snapshots] = [routes::IMAGES, routes::SNAPSHOTS].map(|route| routes::of_org(route, org));
        let ask = |host| {
            join(self.list_at::<ImageList>(host, &images, &()), self.list_at::<SnapshotList>(host, &snapshots, &()))
        };
        for (lists, host) in join_all(hosts.iter().map(String::as_str).map(ask)).await.into_iter().zip(hosts.clone()) {
            let (Some(ImageList { images, .. }), Some(SnapshotList { mut snapshots, .. })) = lists else {
                stock.unreachable_hosts.push(host);
                continue;
            };
            snapshots.retain(|snapshot| snapshot.org_id == *org);
            let held: Vec<_> = images.iter().map(Holding::from).chain(snapshots.iter().map(Holding::from)).collect();
            stock.images.extend(images.into_iter().map(|image| Image { host: Some(host.clone()), ..image }));
            stock.snapshots.extend(snapshots.into_iter().map(|one| Snapshot { host: Some(host.clone()), ..one }));
            let own = org.clone();
            self.ledger
                .write(org.clone(), move |ledger| holdings::replace(ledger, &own, &host, &held, asked_us))
                .await?;
        }
        Ok(stock)
    }

    /// A host that lacks what the ledger says it has is asked again.
    pub(super) async fn heed_denial(&self, org: &OrgId, host: &str, reason: Option<&str>) {
        if [Reason::ImageNotFound, Reason::SnapshotNotFound].iter().any(|lack| Some(lack.as_str()) == reason) {
            let _ = self.take_stock(org, vec![host.to_owned()]).await;
        }
    }

    async fn survey(&self, org: &OrgId) -> Result<Stock, ApiError> {
        self.take_stock(org, self.hosts_for(org).await?).await
    }

    async fn note_holding(&self, org: &OrgId, host: &str, holding: Holding) -> Result<(), ApiError> {
        let (own, host, seen_us) = (org.clone(), host.to_owned(), micros(SystemTime::now()));
        self.record(org, move |ledger| holdings::note(ledger, &own, &host, &holding, seen_us)).await
    }

    async fn forget_holding(&self, org: &OrgId, host: &str, kind: Kind, name: &str) -> Result<(), ApiError> {
        let (own, host, name) = (org.clone(), host.to_owned(), name.to_owned());
        self.record(org, move |ledger| holdings::forget(ledger, &own, &host, kind, &name)).await
    }

    pub(super) async fn host_of_snapshot(&self, org: &OrgId, id: &str) -> Result<Option<String>, ApiError> {
        // No database takes a NUL, and no snapshot has such a name.
        if id.parse::<SnapshotId>().is_err() {
            return Ok(None);
        } else if let Some(host) = self.holders(org, Kind::Snapshot, id).await?.pop() {
            return Ok(Some(host));
        }
        Ok(self.survey(org).await?.snapshots.into_iter().find(|one| one.id.as_str() == id).and_then(|one| one.host))
    }

    /// The hosts that were last seen with an image of this name, the org's own or a shared one.
    pub(super) async fn image_holders(&self, org: &OrgId, name: &str) -> Result<Vec<String>, ApiError> {
        if name.parse::<ImageName>().is_err() {
            return Ok(Vec::new());
        }
        let mut hosts = BTreeSet::new();
        for name in spellings(name) {
            hosts.extend(self.holders(org, Kind::Image, &name).await?);
            hosts.extend(self.holders(org, Kind::SharedImage, &name).await?);
        }
        Ok(hosts.into_iter().collect())
    }

    /// A host that does not answer is left to refuse the operation itself.
    pub(super) async fn has_image(&self, org: &OrgId, host: &str, name: &str) -> Result<bool, ApiError> {
        if self.image_holders(org, name).await?.iter().any(|holder| holder == host) {
            return Ok(true);
        }
        let stock = self.take_stock(org, vec![host.to_owned()]).await?;
        Ok(!stock.unreachable_hosts.is_empty()
            || stock.images.iter().any(|image| spellings(name).contains(&image.name.to_string())))
    }

    pub(super) async fn hosts_with_image(&self, org: &OrgId, name: &str) -> Result<Vec<String>, ApiError> {
        if self.image_holders(org, name).await?.is_empty() {
            self.survey(org).await?;
        }
        self.image_holders(org, name).await
    }
}
