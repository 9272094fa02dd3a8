//! Where a client's keys come from.

use std::path::PathBuf;
use std::sync::Arc;

use protocol::verify::{Rejection, Rule, TrustedKeys, Verifier};
use tokio::sync::Mutex;

use super::{Client, Error, pinning};

pub enum KeySource {
    Given,
    /// Whoever holds the socket is the host itself.
    Daemon,
    Pinned(PathBuf),
}

pub struct Trust {
    source: KeySource,
    development: bool,
    verifier: Mutex<Option<Arc<Verifier>>>,
}

impl Trust {
    pub fn new(source: KeySource, given: Option<Verifier>, development: bool) -> Self {
        let verifier = given.map(|verifier| Arc::new(verifier.development(development)));
        Self { source, development, verifier: Mutex::new(verifier) }
    }

    pub async fn verifier(&self, client: &Client) -> Result<Arc<Verifier>, Error> {
        let mut held = self.verifier.lock().await;
        if let Some(verifier) = &*held {
            return Ok(verifier.clone());
        }
        let keys = match &self.source {
            KeySource::Pinned(file) => match pinning::read(file)? {
                Some(keys) => keys,
                None => pinning::pin(file, listed_keys(client).await?)?,
            },
            _ => listed_keys(client).await?,
        };
        Ok(held.insert(Arc::new(Verifier::new(keys).development(self.development))).clone())
    }

    pub async fn check<T>(
        &self,
        client: &Client,
        verify: impl Fn(&Verifier) -> Result<T, Rejection>,
    ) -> Result<T, Error> {
        let mut rejection = match verify(&*self.verifier(client).await?) {
            Ok(result) => return Ok(result),
            Err(rejection) => rejection,
        };
        match (rejection.rule, &self.source) {
            // The daemon has restarted with a new key.
            (Rule::Key, KeySource::Daemon) => {
                self.verifier.lock().await.take();
                return verify(&*self.verifier(client).await?).map_err(Error::Evidence);
            }
            (Rule::Key, KeySource::Pinned(file)) => {
                rejection.detail += &format!("; if the service's keys have changed, add it to {}", file.display());
            }
            _ => {}
        }
        Err(Error::Evidence(rejection))
    }
}

async fn listed_keys(client: &Client) -> Result<TrustedKeys, Error> {
    TrustedKeys::from_listed(&client.keys().await?).map_err(|error| Error::Protocol(format!("the key list {error}")))
}
