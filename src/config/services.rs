//! The worker's and the gateway's tables in the configuration file.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use policy::mistake::{Mistake, require};
use protocol::wire::{BODY_MAX_BYTES, DEFAULT_PROFILE, LIVE_PROFILE, OrgId, check_id};
use serde::Deserialize;

pub const DEFAULT_CONTROL_DIR: &str = "/var/lib/sandbox-control";
const DEFAULT_LEDGER: &str = "/var/lib/sandbox-gateway/ledger.sqlite";
const DEFAULT_WORKER: &str = "http://127.0.0.1:7401";
const DRAIN_SECONDS: u64 = 30;

/// A file that may be a systemd credential: a relative path is then looked up in `$CREDENTIALS_DIRECTORY`.
pub fn credential(path: &Path) -> PathBuf {
    let passed = std::env::var_os("CREDENTIALS_DIRECTORY").map(|folder| Path::new(&folder).join(path));
    passed.filter(|path| path.exists()).unwrap_or_else(|| path.to_owned())
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct WorkerConfig {
    pub listen: SocketAddr,
    /// What the ledger and HAProxy call this host. The default is its host name.
    pub name: Option<String>,
    /// Each line is a token that callers may present, or its hash.
    pub token_file: Option<PathBuf>,
    pub tls_cert: Option<PathBuf>,
    pub tls_key: Option<PathBuf>,
    /// The bodies of all dispatches that are being read and checked.
    pub max_request_bytes: usize,
    pub drain_seconds: u64,
}

impl Default for WorkerConfig {
    fn default() -> Self {
        Self {
            listen: ([127, 0, 0, 1], 7401).into(),
            name: None,
            token_file: None,
            tls_cert: None,
            tls_key: None,
            max_request_bytes: 64 << 20,
            drain_seconds: DRAIN_SECONDS,
        }
    }
}

impl WorkerConfig {
    pub fn validate(&self) -> Result<(), Mistake> {
        if let Some(Err(rule)) = self.name.as_deref().map(check_id) {
            return Err(Mistake::new("worker.name", rule));
        }
        require(self.tls_cert.is_some() == self.tls_key.is_some(), "worker.tlsKey", "goes together with tlsCert")?;
        let fits_one = (BODY_MAX_BYTES..=u32::MAX as usize).contains(&self.max_request_bytes);
        require(fits_one, "worker.maxRequestBytes", "must be from 8 MiB, the largest dispatch, to 4 GiB")?;
        require(self.drain_seconds <= 86_400, "worker.drainSeconds", "must be at most 86400")
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct GatewayConfig {
    pub listen: SocketAddr,
    /// The URL of the worker, or of the HAProxy in front of several.
    pub worker: String,
    pub worker_token_file: Option<PathBuf>,
    /// The certificates that vouch for the worker's. The default is the system's.
    pub worker_ca: Option<PathBuf>,
    pub trusted_keys: Option<PathBuf>,
    /// An SQLite file, or a `postgresql://` URL.
    pub ledger: String,
    pub ledger_password_file: Option<PathBuf>,
    pub ledger_ca: Option<PathBuf>,
    pub tls_cert: Option<PathBuf>,
    pub tls_key: Option<PathBuf>,
    /// Everyone who must approve a build. With no names, any one approval does.
    pub approvers: Vec<String>,
    /// How much longer than its own deadline an operation's answer may take, for the queue and the cleanup.
    pub queue_seconds: u64,
    pub drain_seconds: u64,
    pub org_defaults: OrgSettings,
    pub orgs: BTreeMap<OrgId, OrgSettings>,
}

impl Default for GatewayConfig {
    fn default() -> Self {
        Self {
            listen: ([127, 0, 0, 1], 7400).into(),
            worker: DEFAULT_WORKER.into(),
            worker_token_file: None,
            worker_ca: None,
            trusted_keys: None,
            ledger: DEFAULT_LEDGER.into(),
            ledger_password_file: None,
            ledger_ca: None,
            tls_cert: None,
            tls_key: None,
            approvers: Vec::new(),
            queue_seconds: 900,
            drain_seconds: DRAIN_SECONDS,
            org_defaults: OrgSettings::default(),
            orgs: BTreeMap::new(),
        }
    }
}

impl GatewayConfig {
    /// What an org may use: its own table, then `orgDefaults`, then the built-in values.
    pub fn allowance(&self, org: &OrgId) -> Allowance {
        let (own, defaults) = (self.orgs.get(org).unwrap_or(&self.org_defaults), &self.org_defaults);
        let profiles = own.profiles.as_ref().or(defaults.profiles.as_ref());
        Allowance {
            profiles: profiles.cloned().unwrap_or_else(|| [DEFAULT_PROFILE, LIVE_PROFILE].map(str::to_owned).into()),
            max_concurrent: own.max_concurrent.or(defaults.max_concurrent).unwrap_or(8),
            max_live: own.max_live.or(defaults.max_live).unwrap_or(64),
            store_max_bytes: own.store_max_bytes.or(defaults.store_max_bytes).unwrap_or(8 << 30),
        }
    }

    /// Each table of org settings, with its key.
    pub fn org_tables(&self) -> impl Iterator<Item = (String, &OrgSettings)> {
        let named = self.orgs.iter().map(|(org, settings)| (format!("gateway.orgs.{org}"), settings));
        named.chain([("gateway.orgDefaults".to_owned(), &self.org_defaults)])
    }

    pub fn validate(&self) -> Result<(), Mistake> {
        let is_web = ["http://", "https://"].iter().any(|scheme| self.worker.starts_with(scheme));
        require(is_web, "gateway.worker", "must begin with http:// or https://")?;
        let scheme = self.ledger.split_once("://").map(|(scheme, _)| scheme);
        let is_known = !self.ledger.is_empty() && matches!(scheme, None | Some("postgres" | "postgresql"));
        require(is_known, "gateway.ledger", "must be a file or a postgresql:// URL")?;
        require(self.tls_cert.is_some() == self.tls_key.is_some(), "gateway.tlsKey", "goes together with tlsCert")?;
        let named = self.approvers.iter().all(|name| !name.is_empty() && name.trim() == name);
        require(named, "gateway.approvers", "must hold names, without spaces around them")?;
        require(self.drain_seconds <= 86_400, "gateway.drainSeconds", "must be at most 86400")?;
        require((1..=86_400).contains(&self.queue_seconds), "gateway.queueSeconds", "must be from 1 to 86400")?;
        self.org_tables().try_for_each(|(at, settings)| settings.validate(&at))
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct OrgSettings {
    pub profiles: Option<Vec<String>>,
    pub max_concurrent: Option<usize>,
    pub max_live: Option<usize>,
    pub store_max_bytes: Option<u64>,
}

impl OrgSettings {
    fn validate(&self, at: &str) -> Result<(), Mistake> {
        let slots = self.max_concurrent.is_none_or(|slots| (1..=65_536).contains(&slots));
        require(slots, format_args!("{at}.maxConcurrent"), "must be from 1 to 65536")?;
        let open = self.max_live.is_none_or(|open| (1..=65_536).contains(&open));
        require(open, format_args!("{at}.maxLive"), "must be from 1 to 65536")?;
        let bytes = self.store_max_bytes.is_none_or(|bytes| (1..=1 << 53).contains(&bytes));
        require(bytes, format_args!("{at}.storeMaxBytes"), "must be from 1 to 2^53")
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Allowance {
    pub profiles: Vec<String>,
    /// Operations at once, at each gateway.
    pub max_concurrent: usize,
    /// Live sandboxes that are open at once, through all gateways together.
    pub max_live: usize,
    pub store_max_bytes: u64,
}

#[cfg(test)]
mod tests {
    use crate::Config;

    #[test]
    fn an_org_inherits_what_its_table_leaves_out() {
        let text = "[gateway.orgDefaults]\nmaxConcurrent = 3\n[gateway.orgs.acme]\nprofiles = [\"judge\"]\n";
        let gateway = Config::parse(text.as_bytes()).unwrap().gateway;
        let [acme, other] = ["acme", "other"].map(|org| gateway.allowance(&org.parse().unwrap()));
        assert_eq!((acme.profiles, acme.max_concurrent), (vec!["judge".to_owned()], 3));
        assert_eq!((other.profiles, other.max_concurrent), (vec!["default".to_owned(), "agent".to_owned()], 3));
    }

    #[test]
    fn a_mistake_names_its_line_and_key() {
        for (text, expected) in [
            ("[gateway.orgs.acme]\n\nmaxConcurrent = 0\n", "line 3: gateway.orgs.acme.maxConcurrent"),
            ("[worker]\nname = \"two words\"\n", "line 2: worker.name"),
            ("[gateway]\nworker = \"host:7401\"\n", "line 2: gateway.worker"),
        ] {
            let mistake = Config::parse(text.as_bytes()).unwrap_err().to_string();
            assert!(mistake.starts_with(expected), "{mistake}");
        }
    }
}
