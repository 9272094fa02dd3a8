//! Requests to a live sandbox, which ride out a busy service, a restarting gateway and a broken connection.

use std::io;
use std::time::{Duration, Instant};

use bytes::Bytes;
use http::{Method, Response, header};
use protocol::wire::ErrorCode;
use reqwest::Body;

use super::transport::{TransportError, whole};
use super::{Client, Error, read_json, refusal};

const PATIENCE: Duration = Duration::from_secs(20);
const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// Whether a request that may have arrived can be sent again.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Repeat {
    Safe,
    Never,
}

/// Counts from the first of a row of failures.
#[derive(Default)]
pub struct Patience(Option<Instant>);

impl Patience {
    /// Returns when it is time to try again, or else gives back `failure`.
    pub async fn wait(&mut self, client: &Client, failure: Error, repeat: Repeat) -> Result<(), Error> {
        let may_pass = match &failure {
            // A daemon that has gone took its sandboxes along, but a gateway holds none.
            Error::Transport(error) if !error.may_have_been_sent() => client.0.transport.has_reached_a_url(),
            Error::Transport(_) => repeat == Repeat::Safe,
            other => repeat == Repeat::Safe && other.code() == Some(&ErrorCode::WorkerUnavailable),
        };
        let waited = self.0.get_or_insert_with(Instant::now).elapsed();
        if !may_pass || waited > PATIENCE {
            return Err(failure);
        }
        tokio::time::sleep(waited.clamp(FIRST_PAUSE, LONGEST_PAUSE)).await;
        Ok(())
    }
}

impl Client {
    /// Anything but a success is an error.
    pub(crate) async fn ask(
        &self,
        method: Method,
        route: &str,
        body: impl Into<Bytes>,
        repeat: Repeat,
    ) -> Result<Response<Body>, Error> {
        let response = self.persist(method, route, body.into(), repeat).await?;
        if response.status().is_success() {
            return Ok(response);
        }
        let (status, answer) = read_json(response).await?;
        Err(refusal(status, &answer))
    }

    /// The first answer that waiting would not change.
    pub(crate) async fn persist(
        &self,
        method: Method,
        route: &str,
        body: Bytes,
        repeat: Repeat,
    ) -> Result<Response<Body>, Error> {
        let (mut patience, mut turn) = (Patience::default(), self.0.turns.anonymous());
        let kind = if route.contains("/stdin") { "application/octet-stream" } else { "application/json" };
        loop {
            let request = self.request(method.clone(), route).header(header::CONTENT_TYPE, kind);
            let failure = match self.0.transport.send(request, whole(body.clone())).await {
                Ok(response) if is_from_a_balancer(&response) => {
                    TransportError::broken(&io::Error::other(format!("HTTP {}", response.status())))
                }
                Ok(response)
                    if response.status().is_success() || !response.headers().contains_key(header::RETRY_AFTER) =>
                {
                    return Ok(response);
                }
                Ok(response) => {
                    let (status, answer) = read_json(response).await?;
                    turn.wait(refusal(status, &answer)).await?;
                    continue;
                }
                Err(failure) => failure,
            };
            patience.wait(self, failure.into(), repeat).await?;
        }
    }
}

fn is_from_a_balancer(response: &Response<Body>) -> bool {
    let is_json = response
        .headers()
        .get(header::CONTENT_TYPE)
        .is_some_and(|kind| kind.as_bytes().starts_with(b"application/json"));
    matches!(response.status().as_u16(), 502..=504) && !is_json
}
