//! What the service's profiles allow, as it said a moment ago.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use protocol::routes;
use protocol::wire::ProfileView;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::{Client, Error};

/// How long a manifest is used to resolve names before it is fetched again.
const LIFETIME: Duration = Duration::from_secs(30);

/// Each profile lists thousands of paths, so it is parsed only when it is wanted.
#[derive(Deserialize)]
pub(super) struct Profiles {
    profiles: BTreeMap<String, Box<RawValue>>,
    #[serde(skip)]
    parsed: BTreeMap<String, Arc<ProfileView>>,
    #[serde(skip, default = "Instant::now")]
    fetched: Instant,
}

impl Client {
    #[doc(hidden)]
    pub async fn recent_profile(&self, name: &str) -> Result<Option<Arc<ProfileView>>, Error> {
        let mut held = self.0.profiles.lock().await;
        let Profiles { profiles, parsed, .. } = match &mut *held {
            Some(recent) if recent.fetched.elapsed() < LIFETIME => recent,
            stale => stale.insert(self.get(routes::MANIFEST).await?),
        };
        if let Some(raw) = profiles.get(name).filter(|_| !parsed.contains_key(name)) {
            let view = serde_json::from_str(raw.get()).map_err(|error| Error::Protocol(error.to_string()))?;
            parsed.insert(name.to_owned(), Arc::new(view));
        }
        Ok(parsed.get(name).cloned())
    }
}
