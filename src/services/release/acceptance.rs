//! Runs the whole matrix through a gateway, and makes the record that goes with a release.

use std::path::PathBuf;

use anyhow::{Context, bail, ensure};
use client::transport::{read_whole, whole};
use config::files;
use http::Method;
use protocol::routes;
use protocol::verify::{self, Expected, Verifier};
use protocol::wire::{Digest, OrgId};
use serde::{Deserialize, Serialize};

use super::audit::{self, Exemption};
use super::matrix::{self, CANARY};
use super::trial::{Finding, Service, Trial, Verdict};
use crate::control_dir::records::{self, Assets};
use crate::ledger::{Entry, EventType};
use crate::selftest::{self, Group};

const RECORD_VERSION: u32 = 1;
const EVENTS_MAX_BYTES: usize = 16 << 20;

pub struct Options {
    pub service: Service,
    pub org: OrgId,
    pub verifier: Verifier,
    pub development: bool,
    /// Whether a check that this host cannot run still lets the whole pass.
    pub allow_skipped: bool,
    pub audited: Vec<PathBuf>,
    pub exemptions: Vec<Exemption>,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Record {
    pub schema_version: u32,
    pub passed: bool,
    pub development: bool,
    pub recorded_at: String,
    pub supervisor_build_id: Option<Digest>,
    pub assets: Assets,
    pub findings: Vec<Finding>,
    /// What the battery found of each denied system call.
    pub calls: Vec<selftest::Finding>,
    pub audit: Option<audit::Report>,
    pub events: Vec<Entry>,
}

pub async fn run(options: &Options, progress: &mut dyn FnMut(&Finding)) -> anyhow::Result<Record> {
    let client = options.service.client(Some(options.verifier.clone()), options.development).await?;
    client.manifest().await.context("the gateway does not serve")?;
    let mut trial = Trial::new(client.new_run(options.org.as_str())?, progress);
    let mut record = Record { schema_version: RECORD_VERSION, development: options.development, ..Record::default() };
    matrix::run(&mut trial).await;
    trial.check("denied calls", async |trial| denied_calls(trial, &mut record).await).await;
    trial.check("cleanup", cleanup).await;
    trial.check("evidence schema", async |trial| schema(trial, options)).await;
    trial.check("ledger", async |trial| ledger(trial, &options.service, &mut record).await).await;
    trial.check("audit", async |_| audited(options, &mut record)).await;
    if let Some(result) = trial.sample() {
        let assets = records::assets_of(result).into_iter();
        record.assets = assets.filter_map(|(name, hash)| Some((name.to_owned(), hash?.clone()))).collect();
        record.supervisor_build_id = Some(result.supervisor_build_id.clone());
    }
    let holds = |verdict| verdict == Verdict::Passed || (verdict == Verdict::Skipped && options.allow_skipped);
    let passed = trial.findings.iter().all(|finding| holds(finding.verdict));
    Ok(Record { passed, recorded_at: files::now(), findings: trial.findings, ..record })
}

async fn denied_calls(trial: &Trial<'_>, record: &mut Record) -> anyhow::Result<String> {
    let options =
        selftest::Options { org: trial.run.key().org.to_string(), only: vec![Group::Calls], ..Default::default() };
    record.calls = selftest::run(trial.run.client(), &options, |_| {}).await?.findings;
    record.calls.retain(|finding| finding.id.starts_with("calls"));
    ensure!(!record.calls.is_empty(), "the battery tried no call");
    match record.calls.iter().find(|finding| !finding.verdict.passes()) {
        Some(finding) => bail!("{} is {}: {}", finding.id, finding.verdict.words(), finding.evidence),
        None => Ok(format!("the battery's {} probes held", record.calls.len())),
    }
}

async fn cleanup(trial: &mut Trial<'_>) -> anyhow::Result<String> {
    let untidy = trial.outcomes.iter().find(|outcome| !outcome.cleanup.is_complete());
    ensure!(untidy.is_none(), "{:?} left something behind", untidy.map(|outcome| &outcome.id));
    trial.run.delete().await?;
    ensure!(trial.run.files().read("given").await.is_err(), "a deleted run still has its files");
    Ok(format!("{} operations left nothing, and the run is removed", trial.outcomes.len()))
}

/// The client has verified each result. This shows that it would have noticed a changed one.
fn schema(trial: &Trial<'_>, options: &Options) -> anyhow::Result<String> {
    let verifier = options.verifier.clone().development(options.development);
    let genuine = &trial.outcomes.first().context("no operation ran")?.raw;
    verifier.verify(genuine, Expected::default())?;
    let fields = genuine.as_object().context("a result is no object")?;
    for field in fields.keys() {
        let mut rest = fields.clone();
        rest.remove(field);
        ensure!(verifier.verify(&rest.into(), Expected::default()).is_err(), "a result without {field} verifies");
    }
    Ok(format!("{} results verified, and none does without any one of {} fields", trial.outcomes.len(), fields.len()))
}

#[derive(Deserialize)]
struct Page {
    events: Vec<Entry>,
}

async fn ledger(trial: &Trial<'_>, service: &Service, record: &mut Record) -> anyhow::Result<String> {
    let transport = service.transport()?;
    let request = transport.request(Method::GET, &routes::of_run(routes::EVENTS, trial.run.key()));
    let body = read_whole(transport.send(request, whole("")).await?.into_body(), EVENTS_MAX_BYTES).await?;
    ensure!(!String::from_utf8_lossy(&body).contains(CANARY), "an argument or an output is in the ledger");
    record.events = serde_json::from_slice::<Page>(&body).context("it lists no events; is it a gateway?")?.events;
    ensure!(record.events.iter().all(|entry| Digest::of_json(&entry.event) == entry.hash), "an event's hash is wrong");
    for outcome in &trial.outcomes {
        let own = record.events.iter().filter(|entry| entry.event.subject.id == outcome.id);
        let found: Vec<_> = own.map(|entry| (entry.event.outcome.kind, entry.event.outcome.evidence.clone())).collect();
        let end = EventType::of(outcome.status);
        let expected = [(EventType::Requested, None), (end, Some(verify::signed_part(&outcome.raw)))];
        ensure!(found == expected, "the events of {} are not `requested` and then its signed end", outcome.id);
    }
    Ok(format!("{} events, each operation with its evidence and without its data", record.events.len()))
}

fn audited(options: &Options, record: &mut Record) -> anyhow::Result<String> {
    let report = record.audit.insert(audit::run(&options.audited, &options.exemptions)?);
    ensure!(report.passed, "it found a bypass; `audit` shows where");
    Ok(format!("no bypass in {} files", report.files))
}
