//! Turns what was observed of an operation into its signed result. Pure.

mod outcome;
mod subject;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD as BASE64;
use ed25519_dalek::{Signer as _, SigningKey};
pub use outcome::{Launched, Outcome};
use protocol::wire::{
    DEVELOPMENT_BACKEND, Digest, OperationResult, PRODUCTION_BACKEND, SCHEMA_VERSION, SIGNATURE_ALGORITHM, Signature,
    Status, UNSIGNED_FIELDS, Unenforced, canonical_json,
};
use serde_json::{Map, Value, json};
pub use subject::Subject;

/// What is the same in every result under one manifest.
#[derive(Clone)]
pub struct Witness {
    pub key: SigningKey,
    pub development: bool,
    pub unenforced: Vec<Unenforced>,
    pub version: String,
    pub build_id: Digest,
    /// Its version, path and hash.
    pub bwrap: Option<(String, String, Digest)>,
    pub sandbox_init_hash: Digest,
    pub capability_shell_hash: Digest,
    pub manifest_hash: Digest,
}

impl Witness {
    /// Also returns its link.
    pub fn sign(&self, subject: &Subject, outcome: Outcome) -> (OperationResult, Digest) {
        let mut result = self.envelope(subject, outcome);
        // Set aside, so that large output is not copied only to be dropped.
        let unsigned = (result.stdout.take(), result.stderr.take(), result.payload.take());
        let lists = (std::mem::take(&mut result.artifacts), std::mem::take(&mut result.egress));
        let link;
        (result.signature.value, link) = self.seal(&result);
        (result.stdout, result.stderr, result.payload) = unsigned;
        (result.artifacts, result.egress) = lists;
        (result, link)
    }

    /// The signature's value for a result or a receipt, and the hash of what it signs.
    pub fn seal(&self, record: &impl serde::Serialize) -> (String, Digest) {
        let mut signed = match serde_json::to_value(record) {
            Ok(Value::Object(fields)) => fields,
            _ => Map::new(),
        };
        signed.retain(|name, _| !UNSIGNED_FIELDS.contains(&name.as_str()));
        let bytes = canonical_json(&signed);
        (BASE64.encode(self.key.sign(&bytes).to_bytes()), Digest::of(bytes))
    }

    /// A signature that has no value yet.
    pub fn unsigned(&self) -> Signature {
        let (algorithm, key_id) = (SIGNATURE_ALGORITHM.to_owned(), Digest::of(self.key.verifying_key()));
        Signature { algorithm, key_id, value: String::new() }
    }

    fn envelope(&self, subject: &Subject, outcome: Outcome) -> OperationResult {
        let Outcome { verdict, launched, payload, artifacts, egress, output: [stdout, stderr], .. } = outcome;
        let (reason, message) = verdict.map(|verdict| (verdict.reason, verdict.message)).unzip();
        let status = reason.as_ref().map_or(Status::Ok, |reason| reason.status());
        let (launched, bwrap) = (launched.as_ref(), self.bwrap.as_ref());
        let details = json!({"message": message, "payload": payload, "artifacts": artifacts, "egress": egress});
        OperationResult {
            schema_version: SCHEMA_VERSION,
            id: subject.id.clone(),
            org_id: subject.org_id.clone(),
            run_id: subject.run_id.clone(),
            correlation_id: subject.correlation_id.clone(),
            op: subject.op.clone(),
            profile: subject.profile.clone(),
            status,
            reason,
            event_type: status.event_type().to_owned(),
            sandbox_backend: if self.development { DEVELOPMENT_BACKEND } else { PRODUCTION_BACKEND }.to_owned(),
            unenforced: self.unenforced.clone(),
            supervisor_version: self.version.clone(),
            supervisor_build_id: self.build_id.clone(),
            bwrap_version: bwrap.map(|(version, ..)| version.clone()),
            bwrap_path: bwrap.map(|(_, path, _)| path.clone()),
            bwrap_hash: bwrap.map(|(.., hash)| hash.clone()),
            sandbox_init_hash: self.sandbox_init_hash.clone(),
            capability_shell_hash: self.capability_shell_hash.clone(),
            operation_manifest_hash: self.manifest_hash.clone(),
            sandbox_profile_hash: launched.map(|launched| launched.profile_hash.clone()),
            seccomp_profile_hash: launched.map(|launched| launched.seccomp_hash.clone()),
            dispatch_hash: subject.dispatch_hash.clone(),
            inputs_hash: launched.map(|launched| launched.inputs_hash.clone()),
            requested_network: subject.network,
            effective_network: launched.map(|launched| launched.network),
            proxy: launched.and_then(|launched| launched.proxy.clone()),
            limits: launched.map(|launched| launched.limits.clone()),
            landlock: launched.map(|launched| launched.landlock.clone()),
            observed: launched.map(|launched| launched.observed.clone()),
            cleanup: outcome.cleanup,
            exit_code: outcome.exit_code,
            signal: outcome.signal,
            started_at: launched.map(|launched| humantime::format_rfc3339_millis(launched.at).to_string()),
            duration_ms: launched.map(|launched| launched.duration.as_millis() as u64),
            usage: outcome.usage,
            limits_hit: outcome.limits_hit.into_iter().collect(),
            truncated: outcome.truncated,
            extensions: outcome.extensions,
            stdout_encoding: stdout.encoding,
            stdout_bytes: stdout.written_bytes,
            stdout_hash: stdout.hash,
            stderr_encoding: stderr.encoding,
            stderr_bytes: stderr.written_bytes,
            stderr_hash: stderr.hash,
            details_hash: Digest::of_json(&details),
            stdout: stdout.inline,
            stderr: stderr.inline,
            message,
            payload,
            egress,
            artifacts,
            signature: self.unsigned(),
        }
    }
}
