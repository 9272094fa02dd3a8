//! Whether the gateway is open, and whose results it accepts: the trusted keys, the manifests and the cutover records.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use build_info::build_id;
use config::Config;
use config::files::Watched;
use policy::manifest::Manifest;
use protocol::verify::{Expected, Opening, Rejection, Rule, TrustedKeys, Verifier};
use protocol::wire::{ApiError, Digest, ErrorCode, OperationResult};
use serde_json::Value;

use super::manifests::{KEPT, Manifests, Policy, RELOAD_GRACE};
use crate::control_dir::records::{self, MANIFEST_HASH, Record};
use crate::control_dir::trust;
use crate::forwarding::RECORDS_HEADER;

/// Keeps the header well within what HAProxy takes.
const RECORDS_NAMED_MAX: usize = 128;

pub struct Authority {
    development: bool,
    control_dir: PathBuf,
    approvers: Vec<String>,
    pub manifests: Arc<Manifests>,
    pub keys: Watched<TrustedKeys>,
    records: Watched<Vec<Record>>,
}

/// What was in force when an operation began. It is judged by that, so a change loses no result that is on its way.
#[derive(Clone)]
pub struct Clearance {
    policy: Arc<Policy>,
    /// The hash of the manifest's file, while that lacks a record and the one before still serves.
    pub waiting: Option<Digest>,
    manifests: Arc<Manifests>,
    /// A host may have any manifest that was in force since then.
    since: SystemTime,
    keys: Arc<TrustedKeys>,
    /// The records, and which of them hold. `None` in development mode.
    records: Option<(Arc<Vec<Record>>, Vec<usize>)>,
}

fn manifest_of(record: &Record) -> Option<&Digest> {
    record.assets()?.get(MANIFEST_HASH)
}

impl Authority {
    pub fn new(config: &Config, manifest: Manifest, development: bool) -> anyhow::Result<Self> {
        Ok(Self {
            development,
            control_dir: config.control_dir.clone(),
            approvers: config.gateway.approvers.clone(),
            manifests: Manifests::new(config.manifest.clone(), manifest)?.into(),
            keys: Watched::new(config.trusted_keys_file(), trust::read_keys)?,
            records: Watched::new(records::records_folder(&config.control_dir), Record::load_all)?,
        })
    }

    pub fn clearance(&self) -> Result<Clearance, ApiError> {
        let records = (!self.development).then(|| self.records_that_hold());
        let has_record = |manifest: &Digest| {
            let is_own = |record: &Record| record.build_id == build_id() && manifest_of(record) == Some(manifest);
            records.as_ref().is_none_or(|(all, holding)| holding.iter().any(|index| is_own(&all[*index])))
        };
        let (policy, waiting) = self.manifests.serving(has_record);
        if !has_record(&policy.manifest.hash) {
            return Err(self.closed(&policy.manifest.hash));
        }
        let keys = self.keys.get();
        if *keys == TrustedKeys::default() {
            return Err(ApiError::new(ErrorCode::CutoverMissing, "the gateway trusts no host's key; run `trust add`"));
        }
        let (manifests, since) = (self.manifests.clone(), SystemTime::now() - RELOAD_GRACE);
        Ok(Clearance { policy, waiting, manifests, since, keys, records })
    }

    fn records_that_hold(&self) -> (Arc<Vec<Record>>, Vec<usize>) {
        let records = self.records.get();
        let holds =
            |record: &Record| manifest_of(record).is_some_and(|own| record.missing(&self.approvers, own).is_empty());
        let holding = (0..records.len()).filter(|index| holds(&records[*index])).collect();
        (records, holding)
    }

    fn closed(&self, manifest: &Digest) -> ApiError {
        let own = build_id();
        let gathered = Record::gather(&self.control_dir, &own).inspect_err(|error| tracing::error!("{error:#}"));
        let advice = match gathered.map(|requirements| requirements.missing(&self.approvers, manifest)) {
            Ok(missing) if missing.is_empty() => "every requirement holds, so run `cutover`".to_owned(),
            Ok(missing) => format!("these requirements are missing: {}", missing.join(", ")),
            Err(_) => "its requirements cannot be read".to_owned(),
        };
        ApiError::new(ErrorCode::CutoverMissing, format!("the build {own} has no cutover record; {advice}"))
    }
}

impl Clearance {
    /// The manifest that admits new operations.
    pub fn manifest(&self) -> &Manifest {
        &self.policy.manifest
    }

    /// The manifest of this hash, if a host may have it.
    pub fn accepted(&self, hash: &Digest) -> Option<Arc<Policy>> {
        if *hash == self.manifest().hash { Some(self.policy.clone()) } else { self.manifests.find(hash, self.since) }
    }

    /// For an operation that began earlier, perhaps under a manifest that takes no new ones.
    pub fn for_earlier(&self) -> Self {
        Self { since: SystemTime::now() - KEPT, ..self.clone() }
    }

    fn holding(&self) -> Option<impl Iterator<Item = &Record>> {
        self.records.as_ref().map(|(records, holding)| holding.iter().map(|index| &records[*index]))
    }

    /// Says what a host must be to run something, for its worker to check before it does.
    pub fn guard(&self, request: http::request::Builder) -> http::request::Builder {
        let Some(holding) = self.holding() else { return request };
        let usable = holding.filter(|record| manifest_of(record).and_then(|hash| self.accepted(hash)).is_some());
        let fingerprints: Vec<_> = usable.take(RECORDS_NAMED_MAX).map(Record::fingerprint).collect();
        request.header(RECORDS_HEADER, fingerprints.join(","))
    }

    /// The rules of the manifest that a record names. For one that is not accepted, rules that refuse it.
    fn verifier(&self, raw: &Value) -> Verifier {
        let named = raw["operationManifestHash"].as_str().and_then(|hash| self.accepted(&hash.parse().ok()?));
        let rules = named.as_ref().unwrap_or(&self.policy).rules.clone();
        rules.development(self.records.is_none()).with_keys(TrustedKeys::clone(&self.keys))
    }

    pub fn verify(&self, raw: &Value, expected: Expected<'_>) -> Result<OperationResult, Rejection> {
        let result = self.verifier(raw).verify(raw, expected)?;
        self.check_record(&result).map(|()| result)
    }

    pub fn verify_signed_part(&self, part: &Value) -> Result<OperationResult, Rejection> {
        let result = self.verifier(part).verify_signed_part(part, Expected::default())?;
        self.check_record(&result).map(|()| result)
    }

    pub fn verify_opening(&self, raw: &Value, expected: Expected<'_>) -> Result<Opening, Rejection> {
        let opening = self.verifier(raw).verify_opening(raw, expected)?;
        self.check_record(&opening.result).map(|()| opening)
    }

    pub fn verify_opening_signed_part(&self, part: &Value) -> Result<Opening, Rejection> {
        let opening = self.verifier(part).verify_opening_signed_part(part, Expected::default())?;
        self.check_record(&opening.result).map(|()| opening)
    }

    fn check_record(&self, result: &OperationResult) -> Result<(), Rejection> {
        if self.holding().is_none_or(|mut records| records.any(|record| covers(record, result))) {
            return Ok(());
        }
        let detail = "no cutover record has this build with this bwrap".to_owned();
        Err(Rejection { rule: Rule::Pin, field: "supervisorBuildId".to_owned(), detail })
    }
}

fn covers(record: &Record, result: &OperationResult) -> bool {
    let is_recorded = |(name, used): (&str, Option<&Digest>)| {
        used.is_none() || record.assets().is_some_and(|assets| assets.get(name) == used)
    };
    record.build_id == result.supervisor_build_id && records::assets_of(result).into_iter().all(is_recorded)
}
