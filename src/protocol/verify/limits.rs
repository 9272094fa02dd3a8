//! An `ok` ran under its profile's limits, as the dispatch narrowed them.
//!
//! The arithmetic is stated here a second time on purpose. A test holds it to `policy`.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;

use super::{Rejection, Rule};
use crate::wire::{
    DEFAULT_STDIO_MAX_BYTES, DEFAULT_TIMEOUT_MS, Digest, Dispatch, Limits, OperationResult, Unenforced, json,
    with_default_limits,
};

const MANIFEST_VERSION: u32 = 1;
const BYTE_STEP: u64 = 64 << 10;
const NUMBER_MAX: u64 = 1 << 53;

/// Why a document cannot be a manifest.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("not a manifest: {0}")]
pub struct ManifestError(String);

/// What a verifier needs of a manifest.
#[derive(Clone, Debug)]
pub struct Profiles {
    hash: Digest,
    by_name: BTreeMap<String, Profile>,
}

#[derive(Deserialize)]
struct Document {
    profiles: BTreeMap<String, Profile>,
}

#[derive(Clone, Debug, Deserialize)]
struct Profile {
    limits: Ceilings,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Ceilings {
    timeout_ms: u64,
    stdio_max_bytes: u64,
    stream_max_bytes: u64,
    pids_max: u64,
    memory_max_bytes: u64,
    cpu_max: String,
    cpu_time_ms: Option<u64>,
    stack_bytes: u64,
    io_bytes_per_second: u64,
    io_ops_per_second: u64,
    workspace_max_bytes: u64,
    workspace_output_max_bytes: u64,
    workspace_logs_max_bytes: u64,
    state_max_bytes: u64,
}

impl Profiles {
    pub fn read(manifest: &Value) -> Result<Self, ManifestError> {
        let document = json::check_version(manifest, MANIFEST_VERSION)
            .and_then(|()| json::typed(with_default_limits(manifest), ""));
        let document: Document = document.map_err(|error| ManifestError(error.message))?;
        Ok(Self { hash: Digest::of_json(manifest), by_name: document.profiles })
    }

    pub fn check_hash(&self, result: &OperationResult) -> Result<(), Rejection> {
        let detail = format_args!("is {}, and the trusted manifest's is {}", result.operation_manifest_hash, self.hash);
        Rule::Manifest.require(result.operation_manifest_hash == self.hash, "operationManifestHash", detail)
    }

    fn ceilings(&self, profile: &str) -> Result<&Ceilings, Rejection> {
        let found = self.by_name.get(profile.strip_suffix("+probe").unwrap_or(profile));
        found.map(|found| &found.limits).ok_or_else(|| Rule::Manifest.broken("profile", "is not in the manifest"))
    }
}

/// What is known of one limit.
#[derive(Clone, Copy)]
struct Bound {
    /// The lowest of the values known to bound it.
    most: Option<u64>,
    /// Whether all that decides it is known, so that it must be `most` itself.
    exact: bool,
    /// Whether it may be `null` when nothing known bounds it.
    optional: bool,
}

impl Bound {
    fn check(self, name: &str, actual: Option<u64>) -> Result<(), Rejection> {
        let field = &format!("limits.{name}");
        let require = |holds, detail| Rule::Limits.require(holds, field, detail);
        match (actual, self.most) {
            (None, most) => require(self.optional && most.is_none(), "must not be null".to_owned()),
            (Some(actual), None) => require(!self.exact, format!("is {actual}, and must be null")),
            (Some(actual), Some(most)) if self.exact => require(actual == most, format!("is {actual}, not {most}")),
            (Some(actual), Some(most)) => require(actual <= most, format!("is {actual}, above {most}")),
        }
    }
}

pub fn check(result: &OperationResult, manifest: Option<&Profiles>, sent: Option<&Dispatch>) -> Result<(), Rejection> {
    let profile = manifest.map(|manifest| manifest.ceilings(&result.profile)).transpose()?;
    let limits = result.limits.as_ref().ok_or_else(|| Rule::Limits.broken("limits", "must not be null"))?;
    // Only a development result gets this far with anything in `unenforced`.
    let (no_cgroup, no_quota) =
        (result.unenforced.contains(&Unenforced::Cgroup), result.unenforced.contains(&Unenforced::Quota));
    for (name, actual, bound) in bounds(limits, result.was_streamed(), profile, sent) {
        let waived = if matches!(name, "pidsMax" | "memoryMaxBytes") { no_cgroup } else { no_quota && is_quota(name) };
        if actual.is_some() || !waived {
            bound.check(name, actual)?;
        }
    }
    if limits.cpu_max.is_some() || !no_cgroup {
        check_cpu(limits, profile)?;
    }
    if limits.io_max.is_some() || !no_cgroup {
        check_io(limits, profile)?;
    }
    Ok(())
}

fn is_quota(name: &str) -> bool {
    name.starts_with("workspace") || name == "stateMaxBytes"
}

fn bounds(
    limits: &Limits,
    streamed: bool,
    profile: Option<&Ceilings>,
    sent: Option<&Dispatch>,
) -> [(&'static str, Option<u64>, Bound); 10] {
    let setup = sent.map(|dispatch| dispatch.operation.setup());
    let asked = setup.unwrap_or_default().limits;
    let stepped = |bytes: Option<u64>| bytes.map(|bytes| bytes - bytes % BYTE_STEP);
    let lowest = |asked: Option<u64>, ceiling: Option<u64>| Bound {
        most: asked.into_iter().chain(ceiling).min(),
        exact: profile.is_some() && sent.is_some(),
        optional: false,
    };
    let narrowed = |asked, ceiling: fn(&Ceilings) -> u64| lowest(asked, profile.map(ceiling));
    let fixed = |ceiling| Bound { exact: profile.is_some(), ..narrowed(None, ceiling) };
    let timeout = sent.map(|dispatch| dispatch.timeout_ms.unwrap_or(DEFAULT_TIMEOUT_MS));
    let inline = sent.map(|dispatch| dispatch.stdio_max_bytes.unwrap_or(DEFAULT_STDIO_MAX_BYTES));
    let stdio = if streamed { fixed(|all| all.stream_max_bytes) } else { narrowed(inline, |all| all.stdio_max_bytes) };
    let cpu_time = lowest(asked.cpu_time_ms.map(|ms| ms.min(NUMBER_MAX)), profile.and_then(|all| all.cpu_time_ms));
    let has_state = setup.map_or(limits.state_max_bytes.is_some(), |setup| setup.state);
    let no_state = Bound { most: None, exact: true, optional: true };
    [
        ("timeoutMs", Some(limits.timeout_ms), narrowed(timeout, |all| all.timeout_ms)),
        ("stdioMaxBytes", Some(limits.stdio_max_bytes), stdio),
        ("pidsMax", limits.pids_max, narrowed(asked.pids_max, |all| all.pids_max)),
        (
            "memoryMaxBytes",
            limits.memory_max_bytes,
            narrowed(stepped(asked.memory_max_bytes), |all| all.memory_max_bytes),
        ),
        ("stackBytes", Some(limits.stack_bytes), narrowed(stepped(asked.stack_bytes), |all| all.stack_bytes)),
        ("cpuTimeMs", limits.cpu_time_ms, Bound { optional: true, ..cpu_time }),
        ("workspaceMaxBytes", limits.workspace_max_bytes, fixed(|all| all.workspace_max_bytes)),
        ("workspaceOutputMaxBytes", limits.workspace_output_max_bytes, fixed(|all| all.workspace_output_max_bytes)),
        ("workspaceLogsMaxBytes", limits.workspace_logs_max_bytes, fixed(|all| all.workspace_logs_max_bytes)),
        ("stateMaxBytes", limits.state_max_bytes, if has_state { fixed(|all| all.state_max_bytes) } else { no_state }),
    ]
}

fn quota_and_period(cpu_max: &str) -> Option<(u64, u64)> {
    let (quota, period) = cpu_max.split_once(' ')?;
    Some((quota.parse().ok()?, period.parse().ok()?))
}

fn check_cpu(limits: &Limits, profile: Option<&Ceilings>) -> Result<(), Rejection> {
    let actual = limits.cpu_max.as_deref().and_then(quota_and_period);
    Rule::Limits.require(actual.is_some(), "limits.cpuMax", "must be a quota and a period, never unlimited")?;
    let same = profile.is_none_or(|profile| quota_and_period(&profile.cpu_max) == actual);
    Rule::Limits.require(same, "limits.cpuMax", "is not the profile's")
}

/// Device numbers differ between hosts, so only the rates are compared.
fn check_io(limits: &Limits, profile: Option<&Ceilings>) -> Result<(), Rejection> {
    let devices = limits.io_max.as_deref().unwrap_or_default();
    Rule::Limits.require(!devices.is_empty(), "limits.ioMax", "must name a device")?;
    let same = profile.is_none_or(|profile| {
        let (bytes, ops) = (profile.io_bytes_per_second, profile.io_ops_per_second);
        devices.iter().all(|device| [device.rbps, device.wbps, device.riops, device.wiops] == [bytes, bytes, ops, ops])
    });
    Rule::Limits.require(same, "limits.ioMax", "does not have the profile's rates")
}
