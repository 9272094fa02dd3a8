//! An org's images and snapshots.

use std::io;
use std::sync::Arc;

use futures_util::{Stream, StreamExt};
use http::{Method, header};
use parking_lot::Mutex;
use protocol::routes;
use protocol::wire::{Digest, Image, ImageList, LayerAnswer, LayerQuery, OrgId, Snapshot, SnapshotList};

use super::bridge::Piece;
use super::retry::Repeat;
use super::transport::streamed;
use super::{Client, Error, to_json, typed};

fn org_id(org: &str) -> Result<OrgId, Error> {
    org.parse().map_err(Error::invalid("org"))
}

fn of_org(route: &str, org: &str) -> Result<String, Error> {
    Ok(routes::of_org(route, &org_id(org)?))
}

fn of_image(org: &str, name: &str, shared: bool) -> Result<String, Error> {
    let route = routes::image(&org_id(org)?, &name.parse().map_err(Error::invalid("image"))?);
    Ok(route + if shared { "?shared=true" } else { "" })
}

fn complete<T>(list: T, unreachable: &[String]) -> Result<T, Error> {
    let incomplete = || io::Error::other(format!("the list is incomplete: the hosts {unreachable:?} did not answer"));
    if unreachable.is_empty() { Ok(list) } else { Err(incomplete().into()) }
}

impl Client {
    /// The org's own images and the shared ones. It fails if a host of a fleet does not answer.
    pub async fn images(&self, org: &str) -> Result<Vec<Image>, Error> {
        let list = self.image_list(org).await?;
        complete(list.images, &list.unreachable_hosts)
    }

    /// Like `images`, from the hosts that answer.
    pub async fn image_list(&self, org: &str) -> Result<ImageList, Error> {
        self.get(&of_org(routes::IMAGES, org)?).await
    }

    /// What is built on it keeps working.
    pub async fn remove_image(&self, org: &str, name: &str, shared: bool) -> Result<(), Error> {
        self.delete(&of_image(org, name, shared)?).await
    }

    /// Oldest first. It fails if a host of a fleet does not answer.
    pub async fn snapshots(&self, org: &str) -> Result<Vec<Snapshot>, Error> {
        let list = self.snapshot_list(org).await?;
        complete(list.snapshots, &list.unreachable_hosts)
    }

    /// Like `snapshots`, from the hosts that answer.
    pub async fn snapshot_list(&self, org: &str) -> Result<SnapshotList, Error> {
        self.get(&of_org(routes::SNAPSHOTS, org)?).await
    }

    /// What is built on it keeps working.
    pub async fn remove_snapshot(&self, org: &str, id: &str) -> Result<(), Error> {
        self.delete(&routes::snapshot(&org_id(org)?, &id.parse().map_err(Error::invalid("snapshot"))?)).await
    }

    /// How many leading layers an import need not send.
    #[doc(hidden)]
    pub async fn present_layers(&self, org: &str, layers: Vec<Digest>) -> Result<usize, Error> {
        let (route, body) = (of_org(routes::LAYERS, org)?, to_json(&LayerQuery { layers }));
        Ok(typed::<LayerAnswer>(self.ask(Method::POST, &route, body, Repeat::Safe).await?).await?.present)
    }

    /// `body` is an `ImageImport` and its layers.
    #[doc(hidden)]
    pub async fn put_image(
        &self,
        org: &str,
        name: &str,
        shared: bool,
        body: impl Stream<Item = Piece> + Send + 'static,
    ) -> Result<Image, Error> {
        let request = self.request(Method::PUT, &of_image(org, name, shared)?);
        let failure = Arc::new(Mutex::new(None));
        let noted = failure.clone();
        let body = body.map(move |piece| piece.map_err(|error| noted.lock().insert(error).to_string()));
        let answer = self.send(request.header(header::CONTENT_TYPE, "application/octet-stream"), streamed(body)).await;
        let failure = failure.lock().take();
        failure.map_or(Ok(()), Err)?;
        typed(answer?).await
    }
}
