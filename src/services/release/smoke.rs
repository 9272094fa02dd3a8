//! Shows in a few seconds that a worker's host really runs operations in the sandbox.

use anyhow::{Context, bail, ensure};
use client::fresh_name;
use policy::manifest::Manifest;
use protocol::verify::{TrustedKeys, Verifier};
use protocol::wire::{ArtifactReadArgs, Digest, ExecArgs, Health, Operation, Readiness, Reason};
use serde::Serialize;

use super::trial::{Finding, Service, Trial, Verdict};
use crate::control_dir::records::{self, Assets};

const REPORT_VERSION: u32 = 1;
const ORG: &str = "smoke";

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    pub schema_version: u32,
    pub status: Readiness,
    pub passed: bool,
    /// False if the worker's own word was taken for its keys. Such a report opens no gateway.
    pub trusted_keys: bool,
    pub supervisor_build_id: Option<Digest>,
    pub assets: Assets,
    pub findings: Vec<Finding>,
}

/// What the results are held to. The worker's own keys and manifest stand in for what is not given.
pub struct Expectations {
    pub keys: Option<TrustedKeys>,
    pub manifest: Option<Manifest>,
}

pub async fn run(
    service: anyhow::Result<Service>,
    expected: Expectations,
    progress: &mut dyn FnMut(&Finding),
) -> Report {
    let mut report = Report {
        schema_version: REPORT_VERSION,
        status: Readiness::NoGo,
        passed: false,
        trusted_keys: expected.keys.is_some(),
        supervisor_build_id: None,
        assets: Assets::new(),
        findings: Vec::new(),
    };
    if let Err(error) = attempt(service, expected, progress, &mut report).await {
        report.findings.push(Finding::new("health", Err(error), Vec::new()));
        report.findings.last().into_iter().for_each(progress);
    }
    report.passed = report.findings.iter().all(|finding| finding.verdict != Verdict::Failed);
    Report { status: Readiness::from_ready(report.passed), ..report }
}

async fn attempt(
    service: anyhow::Result<Service>,
    expected: Expectations,
    progress: &mut dyn FnMut(&Finding),
    report: &mut Report,
) -> anyhow::Result<()> {
    let service = service?;
    let asker = service.client(None, false).await?;
    let health =
        tokio::time::timeout(crate::forwarding::ANSWER_TIMEOUT, asker.health()).await.context("no answer")??;
    report.supervisor_build_id = health.supervisor_build_id.clone();
    if health.status != Readiness::Go {
        let failed = health.checks.iter().filter(|check| !check.ok);
        let causes: Vec<String> = failed.map(|check| format!("{}: {}", check.name, check.detail)).collect();
        bail!("the host is NO_GO ({})", if causes.is_empty() { "development mode".into() } else { causes.join("; ") });
    }
    let keys = match expected.keys {
        Some(keys) => keys,
        None => TrustedKeys::from_listed(&asker.keys().await?)?,
    };
    let manifest = match expected.manifest {
        Some(manifest) => manifest.written,
        None => asker.manifest().await?.manifest,
    };
    let client = service.client(Some(Verifier::new(keys).manifest(&manifest)?), false).await?;
    let mut trial = Trial::new(client.new_run(ORG)?, progress);
    trial.check("health", async |_| Ok("GO".to_owned())).await;
    run_checks(&mut trial).await;
    trial
        .check("assets", async |trial| {
            signed_assets(trial, &health).map(|assets| {
                report.assets = assets;
                "health and the signed results agree".to_owned()
            })
        })
        .await;
    trial.check("cleanup", async |trial| Ok(trial.run.delete().await.map(|()| "the run is removed".to_owned())?)).await;
    report.findings = trial.findings;
    Ok(())
}

async fn run_checks(trial: &mut Trial<'_>) {
    trial.check("artifact_read", artifact_read).await;
    trial.check("exec_argv", exec_argv).await;
    trial.check("unlisted program", unlisted_program).await;
    trial.check("unlisted child", Trial::unlisted_child).await;
    trial.check("unknown operation", unknown_operation).await;
    let write = ExecArgs::new(["mkdir", "/smoke"]);
    trial.check("read-only root", async |trial| trial.is_stopped(write, &[], &["Read-only file system"]).await).await;
    let look = ExecArgs::new(["ls", "/etc/shadow"]);
    trial.check("host files", async |trial| trial.is_stopped(look, &[], &["No such file"]).await).await;
}

async fn artifact_read(trial: &mut Trial<'_>) -> anyhow::Result<String> {
    let word = fresh_name("smoke");
    trial.run.files().write("word", word.clone()).await?;
    let dispatch = trial.run.new_dispatch(Operation::ArtifactRead(ArtifactReadArgs::new("word".parse()?)));
    let outcome = trial.send(&dispatch).await?;
    ensure!(outcome.raw["payload"]["content"] == word.as_str(), "it read something else: {outcome}");
    Ok("verified".to_owned())
}

async fn exec_argv(trial: &mut Trial<'_>) -> anyhow::Result<String> {
    let word = fresh_name("smoke");
    let outcome = trial.exec(ExecArgs::new(["echo", &word]), &[]).await?;
    ensure!(outcome.stdout_text().trim_end() == word, "it printed something else: {outcome}");
    Ok("verified".to_owned())
}

async fn unlisted_program(trial: &mut Trial<'_>) -> anyhow::Result<String> {
    let mut dispatch = trial.prepare(ExecArgs::new(["echo"]), &[]).await?;
    dispatch.allowed_executables.clear();
    trial.ends_with(&dispatch, Reason::ExecutableNotAllowed).await
}

async fn unknown_operation(trial: &mut Trial<'_>) -> anyhow::Result<String> {
    let dispatch = trial.run.new_dispatch(Operation::Unknown { op: "shell".to_owned(), args: Default::default() });
    trial.ends_with(&dispatch, Reason::UnknownOp).await
}

/// Health is not signed, so what it says of the build and its assets counts only if a result says the same.
fn signed_assets(trial: &Trial<'_>, health: &Health) -> anyhow::Result<Assets> {
    let result = trial.sample().context("no operation ran")?;
    ensure!(health.supervisor_build_id.as_ref() == Some(&result.supervisor_build_id), "health names another build");
    let mut assets = health.assets.clone();
    for (name, hash) in records::assets_of(result) {
        let hash = hash.with_context(|| format!("a result has no hash of {name}"))?;
        let listed = assets.insert(name.to_owned(), hash.clone());
        ensure!(listed.is_none_or(|listed| listed == *hash), "health names another {name}");
    }
    Ok(assets)
}
