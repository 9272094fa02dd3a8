//! Whether the gateway is open, and whose results it accepts: the trusted keys and the cutover records.

use std::path::PathBuf;
use std::sync::Arc;

use build_info::build_id;
use config::Config;
use config::files::Watched;
use policy::manifest::Manifest;
use protocol::verify::{Expected, Rejection, Rule, TrustedKeys, Verifier};
use protocol::wire::{ApiError, Digest, ErrorCode, OperationResult};
use serde_json::Value;

use crate::control_dir::records::{self, Record};
use crate::control_dir::trust;

/// Keeps the header well within what HAProxy takes.
const RECORDS_NAMED_MAX: usize = 128;

pub struct Authority {
    development: bool,
    control_dir: PathBuf,
    approvers: Vec<String>,
    manifest_hash: Digest,
    rules: Verifier,
    pub keys: Watched<TrustedKeys>,
    records: Watched<Vec<Record>>,
}

/// What was in force when an operation began. It is judged by that, so a change loses no result that is on its way.
pub struct Clearance {
    verifier: Verifier,
    /// The records, and which of them hold. `None` in development mode.
    records: Option<(Arc<Vec<Record>>, Vec<usize>)>,
}

impl Authority {
    pub fn new(config: &Config, manifest: &Manifest, development: bool) -> anyhow::Result<Self> {
        Ok(Self {
            development,
            control_dir: config.control_dir.clone(),
            approvers: config.gateway.approvers.clone(),
            manifest_hash: manifest.hash.clone(),
            rules: Verifier::new(TrustedKeys::default()).development(development).manifest(&manifest.written)?,
            keys: Watched::new(config.trusted_keys_file(), trust::read_keys)?,
            records: Watched::new(records::records_folder(&config.control_dir), Record::load_all)?,
        })
    }

    pub fn clearance(&self) -> Result<Clearance, ApiError> {
        let records = (!self.development).then(|| self.records_that_hold()).transpose()?;
        let keys = self.keys.get();
        if *keys == TrustedKeys::default() {
            return Err(ApiError::new(ErrorCode::CutoverMissing, "the gateway trusts no host's key; run `trust add`"));
        }
        let verifier = self.rules.clone().with_keys(TrustedKeys::clone(&keys));
        Ok(Clearance { verifier, records })
    }

    fn records_that_hold(&self) -> Result<(Arc<Vec<Record>>, Vec<usize>), ApiError> {
        let (records, own) = (self.records.get(), build_id());
        let holds = |index: &usize| records[*index].missing(&self.approvers, &self.manifest_hash).is_empty();
        let holding: Vec<usize> = (0..records.len()).filter(holds).collect();
        if holding.iter().any(|index| records[*index].build_id == own) {
            return Ok((records, holding));
        }
        let gathered = Record::gather(&self.control_dir, &own).inspect_err(|error| tracing::error!("{error:#}"));
        let advice = match gathered.map(|requirements| requirements.missing(&self.approvers, &self.manifest_hash)) {
            Ok(missing) if missing.is_empty() => "every requirement holds, so run `cutover`".to_owned(),
            Ok(missing) => format!("these requirements are missing: {}", missing.join(", ")),
            Err(_) => "its requirements cannot be read".to_owned(),
        };
        Err(ApiError::new(ErrorCode::CutoverMissing, format!("the build {own} has no cutover record; {advice}")))
    }
}

impl Clearance {
    fn holding(&self) -> Option<impl Iterator<Item = &Record>> {
        self.records.as_ref().map(|(records, holding)| holding.iter().map(|index| &records[*index]))
    }

    /// What a host must be to run an operation, for its worker to check before it does.
    pub fn fingerprints(&self) -> Option<String> {
        Some(self.holding()?.take(RECORDS_NAMED_MAX).map(Record::fingerprint).collect::<Vec<_>>().join(","))
    }

    pub fn verify(&self, raw: &Value, expected: Expected<'_>) -> Result<OperationResult, Rejection> {
        self.check_record(self.verifier.verify(raw, expected)?)
    }

    pub fn verify_signed_part(&self, part: &Value) -> Result<OperationResult, Rejection> {
        self.check_record(self.verifier.verify_signed_part(part, Expected::default())?)
    }

    fn check_record(&self, result: OperationResult) -> Result<OperationResult, Rejection> {
        if self.holding().is_none_or(|mut records| records.any(|record| covers(record, &result))) {
            return Ok(result);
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
