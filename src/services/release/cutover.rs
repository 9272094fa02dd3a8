//! Turns reports and pins into attestations, and attestations into the record.

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use config::files;
use config::{Config, Pins};
use protocol::wire::{Digest, json};
use serde::Deserialize;

use crate::control_dir::records::{self, Assets, Attestation, MANIFEST_HASH, REQUIRED_PINS, Record, Requirement};

/// What the reports of smoke, selftest and audit have in common.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Summary {
    schema_version: u32,
    passed: bool,
    supervisor_build_id: Option<Digest>,
    /// Smoke's.
    trusted_keys: Option<bool>,
    #[serde(default)]
    assets: Assets,
    /// The selftest's.
    development: Option<bool>,
    operation_manifest_hash: Option<Digest>,
    /// The audit's.
    files: Option<u64>,
}

/// Files a check's JSON report under the build that it ran on. A failure replaces an earlier pass.
pub fn record_report(control_dir: &Path, requirement: Requirement, report: &[u8]) -> anyhow::Result<Attestation> {
    let name = requirement.name();
    let foreign = || format!("it is not what `{name} --json` prints");
    let mut summary: Summary = serde_json::from_slice(json::without_bom(report)).with_context(foreign)?;
    ensure!(summary.schema_version == 1, "the report has version {}, not 1", summary.schema_version);
    match requirement {
        Requirement::Smoke => {
            let has_keys = summary.trusted_keys.with_context(foreign)?;
            ensure!(has_keys, "smoke took the worker's word for its keys; run `trust add`, or give it --public-key");
        }
        Requirement::Selftest => {
            ensure!(!summary.development.with_context(foreign)?, "the selftest ran in development mode");
            summary.assets.insert(MANIFEST_HASH.to_owned(), summary.operation_manifest_hash.with_context(foreign)?);
        }
        _ => ensure!(summary.files.is_some(), foreign()),
    }
    let build = summary.supervisor_build_id.with_context(|| format!("{name} reached no supervisor"))?;
    let earlier = Record::gather(control_dir, &build)?;
    if requirement == Requirement::Smoke && earlier.assets().is_some_and(|assets| *assets != summary.assets) {
        // A selftest does not name its assets, so it lasts only as long as smoke sees the same ones.
        Attestation::withdraw(control_dir, &build, Requirement::Selftest)?;
    }
    let path = records::build_folder(control_dir, &build).join("reports").join(format!("{name}.json"));
    files::replace(&path, report, files::PUBLIC)?;
    let attestation =
        Attestation::new(requirement, build, summary.passed, Digest::of(report).to_string(), summary.assets);
    attestation.save(control_dir).map(|()| attestation)
}

fn configured(pins: &Pins) -> Assets {
    let Pins {
        bwrap,
        sandbox_init,
        capability_shell,
        manifest,
        seccomp_base,
        seccomp_exec_argv,
        seccomp_browser_action,
    } = pins;
    let named = [
        ("bwrap", bwrap),
        ("sandboxInit", sandbox_init),
        ("capabilityShell", capability_shell),
        ("manifest", manifest),
        ("seccompBase", seccomp_base),
        ("seccompExecArgv", seccomp_exec_argv),
        ("seccompBrowserAction", seccomp_browser_action),
    ];
    named.into_iter().filter_map(|(name, pin)| Some((name.to_owned(), pin.clone()?))).collect()
}

/// Records the configuration's `[pins]`. With `from_smoke`, what smoke saw stands in for the pins that it lacks.
pub fn record_pins(config: &Config, build: &Digest, from_smoke: bool) -> anyhow::Result<()> {
    let seen = Record::gather(&config.control_dir, build)?.assets().cloned().unwrap_or_default();
    let mut pins = if from_smoke { seen.clone() } else { Assets::new() };
    pins.extend(configured(&config.pins));
    let example = |name: &&str| format!("{name} = \"{}\"", seen.get(*name).map_or("sha256:…", Digest::as_str));
    let lists = ["seccompBase", "seccompExecArgv", "seccompBrowserAction"];
    let required = REQUIRED_PINS.iter().chain(lists.iter().filter(|_| config.seccomp_dir.is_some()));
    let lacking: Vec<String> = required.filter(|name| !pins.contains_key(**name)).map(example).collect();
    ensure!(lacking.is_empty(), "the configuration's [pins] lacks {}", lacking.join(" and "));
    let source = if from_smoke { "as smoke found them" } else { "from the configuration" };
    Attestation::new(Requirement::Pins, build.clone(), true, source.to_owned(), pins).save(&config.control_dir)
}

/// Writes the record and returns its path, or else the requirements that are missing.
pub fn conclude(config: &Config, build: &Digest, manifest: &Digest) -> anyhow::Result<Result<PathBuf, Vec<String>>> {
    let record = Record::gather(&config.control_dir, build)?;
    let missing = record.missing(&config.gateway.approvers, manifest);
    if missing.is_empty() { record.save(&config.control_dir).map(Ok) } else { Ok(Err(missing)) }
}
