//! Signed results for tests, built from the protocol's text and not by the code under test.

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD as BASE64;
use ed25519_dalek::pkcs8::EncodePublicKey;
use ed25519_dalek::pkcs8::spki::der::pem::LineEnding;
use ed25519_dalek::{Signer, SigningKey};
use serde_json::{Value, json};

use super::wire::{DETAIL_FIELDS, Digest, UNSIGNED_FIELDS, canonical_json};

pub fn key(seed: u8) -> SigningKey {
    SigningKey::from_bytes(&[seed; 32])
}

pub fn public_pem(key: &SigningKey) -> String {
    key.verifying_key().to_public_key_pem(LineEnding::LF).unwrap()
}

/// Sets `detailsHash` and `signature`.
pub fn sign(result: Value, key: &SigningKey) -> Value {
    sign_with_details(result, &DETAIL_FIELDS, key)
}

pub fn sign_receipt(receipt: Value, key: &SigningKey) -> Value {
    sign_with_details(receipt, &["message", "payload"], key)
}

fn sign_with_details(mut record: Value, details: &[&str], key: &SigningKey) -> Value {
    let details: Value = details.iter().map(|&field| (field, record[field].clone())).collect();
    record["detailsHash"] = json!(Digest::of_json(&details));
    let value = BASE64.encode(key.sign(&signed_bytes(&record)).to_bytes());
    record["signature"] =
        json!({"algorithm": "ed25519", "keyId": Digest::of(key.verifying_key().as_bytes()), "value": value});
    record
}

fn signed_bytes(record: &Value) -> Vec<u8> {
    let mut signed = record.as_object().unwrap().clone();
    signed.retain(|field, _| !UNSIGNED_FIELDS.contains(&field.as_str()));
    canonical_json(&signed)
}

/// Merges objects at every depth. The string `"<absent>"` removes a key; anything else replaces it.
pub fn patched(mut base: Value, patch: &Value) -> Value {
    let (Some(members), Some(changes)) = (base.as_object_mut(), patch.as_object()) else { return patch.clone() };
    for (key, change) in changes {
        let old = members.remove(key).unwrap_or_default();
        if change != "<absent>" {
            members.insert(key.clone(), patched(old, change));
        }
    }
    base
}

pub fn manifest() -> Value {
    json!({"schemaVersion": 1, "profiles": {
        "default": {"runtime": "host"},
        "judge": {"runtime": "host", "limits": {"cpuMax": "100000 100000", "cpuTimeMs": 10000, "timeoutMs": 20000}},
    }})
}

pub fn dispatch() -> Value {
    json!({
        "id": "op_1", "orgId": "org_1", "runId": "run_1", "correlationId": "c_1", "op": "exec_argv",
        "args": {"argv": ["/usr/bin/python3", "-c", "print(6*7)"]},
        "network": "off", "allowedExecutables": ["/usr/bin/python3"],
    })
}

/// An unsigned `ok` in production, under the default profile, whose program printed `42`.
pub fn result_for(dispatch: &Value) -> Value {
    let identity = json!({
        "schemaVersion": 1, "id": dispatch["id"], "orgId": dispatch["orgId"], "runId": dispatch["runId"],
        "correlationId": dispatch["correlationId"], "op": dispatch["op"],
        "profile": dispatch["args"]["profile"].as_str().unwrap_or("default"),
        "status": "ok", "reason": null, "eventType": "sandbox.exec.finished",
        "sandboxBackend": "linux-bwrap-supervisor", "unenforced": [],
        "requestedNetwork": dispatch["network"], "effectiveNetwork": dispatch["network"], "proxy": null,
    });
    let assets = json!({
        "supervisorVersion": "0.1.0", "supervisorBuildId": Digest::of("build"),
        "bwrapVersion": "0.12.0", "bwrapPath": "/usr/bin/bwrap", "bwrapHash": Digest::of("bwrap"),
        "sandboxInitHash": Digest::of("init"), "capabilityShellHash": Digest::of("shell"),
        "operationManifestHash": Digest::of_json(&manifest()), "sandboxProfileHash": Digest::of("profile"),
        "seccompProfileHash": Digest::of("seccomp"), "dispatchHash": Digest::of_json(dispatch),
        "inputsHash": Digest::of("[]"),
    });
    let limits = json!({"limits": {
        "timeoutMs": 30000, "stdioMaxBytes": 262144, "pidsMax": 64, "memoryMaxBytes": 536870912,
        "cpuMax": "50000 100000",
        "ioMax": [{"major": 8, "minor": 0, "rbps": 10485760, "wbps": 10485760, "riops": 1000, "wiops": 1000}],
        "workspaceMaxBytes": 1073741824, "workspaceOutputMaxBytes": 268435456, "workspaceLogsMaxBytes": 67108864,
        "stateMaxBytes": null, "cpuTimeMs": null, "stackBytes": 8388608,
    }});
    let sandbox = json!({
        "landlock": {"available": true, "enabled": true, "abi": 6, "rulesetApplied": true, "reason": null},
        "observed": {"hostUid": 61001, "noNewPrivs": true, "capabilities": [], "seccompMode": 2,
            "namespaces": {"user": 4026532701_u64}},
        "cleanup": {"processTreeReaped": true, "cgroupKilled": false, "cgroupRemoved": true,
            "workspaceTornDown": true, "quotaReleased": true},
        "usage": {"queuedMs": 0, "cpuUserUs": 14000, "cpuSystemUs": 4000, "memoryPeakBytes": 4200000,
            "maxRssBytes": 8900000, "pidsPeak": 3, "ioReadBytes": 0, "ioWriteBytes": 0, "workspaceBytes": 0},
    });
    let ending = json!({
        "exitCode": 0, "signal": null, "startedAt": "2026-12-25T06:00:00.000Z", "durationMs": 21,
        "limitsHit": [], "truncated": false, "extensions": {},
        "stdoutEncoding": "utf8", "stdoutBytes": 3, "stdoutHash": Digest::of("42\n"), "stdout": "42\n",
        "stderrEncoding": "utf8", "stderrBytes": 0, "stderrHash": Digest::of(""), "stderr": "",
        "message": null, "payload": {"skipped": []}, "egress": [],
        "artifacts": [{"path": "plot.png", "bytes": 3, "hash": Digest::of("png"), "executable": false}],
    });
    [assets, limits, sandbox, ending].iter().fold(identity, patched)
}

/// The unsigned receipt that follows `previous`, of a command that printed `42`.
pub fn receipt_after(opening: &Value, previous: &Value) -> Value {
    let seq = previous["seq"].as_u64().unwrap_or(0) + 1;
    let place = json!({
        "schemaVersion": 1, "kind": "command", "orgId": opening["orgId"], "runId": opening["runId"],
        "sandboxId": opening["id"], "id": format!("command_{seq}"), "seq": seq, "requestHash": Digest::of("request"),
        "previous": Digest::of(signed_bytes(previous)), "openingLink": Digest::of(signed_bytes(opening)),
    });
    let ending = json!({
        "status": "ok", "reason": null, "exitCode": 0, "signal": null, "startedAt": "2026-12-25T06:00:01.000Z",
        "durationMs": 2, "usage": opening["usage"], "limitsHit": [], "truncated": false, "extensions": {},
        "stdinBytes": 0, "stdinHash": Digest::of(""), "stdoutBytes": 3, "stdoutHash": Digest::of("42\n"),
        "stderrBytes": 0, "stderrHash": Digest::of(""),
        "message": null, "payload": {"argv": ["echo", "42"], "cwd": "/home/user"},
    });
    patched(place, &ending)
}

/// The patch that makes a result the streamed one.
pub fn streamed() -> Value {
    json!({"stdout": null, "stderr": null, "extensions": {"streamed": true}, "limits": {"stdioMaxBytes": 67108864}})
}

/// The patch that makes a result a denial, before anything was launched.
pub fn denied() -> Value {
    json!({
        "status": "denied", "reason": "executable_not_allowed", "eventType": "sandbox.exec.denied",
        "message": "list it", "effectiveNetwork": null, "limits": null, "landlock": null, "observed": null,
        "usage": null, "exitCode": null, "startedAt": null, "durationMs": null, "sandboxProfileHash": null,
        "seccompProfileHash": null, "inputsHash": null, "payload": null, "artifacts": [],
        "stdout": "", "stdoutBytes": 0, "stdoutHash": Digest::of(""),
    })
}

/// Fails if `clients/vectors/NAME` is not `content`. With `UPDATE_VECTORS=1` it writes the file first.
pub fn assert_current(name: &str, shared: Value, cases: &[Value]) {
    let members = shared.as_object().unwrap().iter().map(|(key, value)| format!("\"{key}\": {value},\n"));
    let cases: Vec<_> = cases.iter().map(Value::to_string).collect();
    let content = format!("{{\n{}\"cases\": [\n{}\n]}}\n", members.collect::<String>(), cases.join(",\n"));
    let path = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("../../clients/vectors").join(name);
    if std::env::var_os("UPDATE_VECTORS").is_some() {
        std::fs::write(&path, &content).unwrap();
    }
    let current = std::fs::read_to_string(&path).is_ok_and(|committed| committed == content);
    assert!(current, "clients/vectors/{name} is stale: run `UPDATE_VECTORS=1 cargo test --workspace --lib vectors`");
}
