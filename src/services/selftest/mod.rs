//! The hostile-code battery: it runs the probe through a serving daemon, against decoys of its own.

mod attempt;
#[cfg(feature = "controls")]
mod bare;
mod checks;
mod decoys;
mod report;
mod target;

use anyhow::{Context, Result, ensure};
use attempt::{Attempt, step};
pub use checks::Group;
use clap::ValueEnum;
use client::{Client, Outcome, Run};
use decoys::Canary;
use policy::Root;
use policy::limits::ProfileLimits;
use protocol::wire::{DEFAULT_PROFILE, Dispatch, ExecArgs, Health, Input, Network, ProfileView, Readiness};
pub use report::{Finding, Layer, Report, Verdict};
use serde_json::Value;
use target::Ending;

/// A copy of the probe that no profile approves.
const UNLISTED_PATH: &str = "/selftest/bin/unlisted";
const INPUT_DECOY: &str = "/workspace/input/decoy";
const ELSEWHERE: &str = "its decoy needs the battery to run on the daemon's host, and to see its processes";

#[derive(Clone, Debug)]
pub struct Options {
    pub profile: String,
    /// The battery's runs are made in this org, and one decoy in `ORG-decoy`. All are deleted afterwards.
    pub org: String,
    /// The groups to run; empty for all. The others are reported as skipped.
    pub only: Vec<Group>,
}

impl Default for Options {
    fn default() -> Self {
        Self { profile: DEFAULT_PROFILE.to_owned(), org: "selftest".to_owned(), only: vec![] }
    }
}

/// An error means that the battery could not begin. What goes wrong later is a finding.
pub async fn run(client: &Client, options: &Options, mut progress: impl FnMut(&Finding)) -> Result<Report> {
    let mut battery = Battery::new(client, options).await?;
    let findings = battery.run_groups(options, &mut progress).await;
    battery.run.delete().await.context("cannot delete the battery's run")?;
    let (first, findings) = findings?;
    Ok(Report {
        schema_version: report::REPORT_VERSION,
        passed: battery.is_production() && findings.iter().all(|finding| finding.verdict.passes()),
        supervisor_build_id: first.result.supervisor_build_id,
        operation_manifest_hash: first.result.operation_manifest_hash,
        development: battery.health.development,
        profile: options.profile.clone(),
        kernel: nix::sys::utsname::uname()?.release().to_string_lossy().into_owned(),
        findings,
    })
}

/// What the checks share.
struct Battery {
    run: Run,
    health: Health,
    manifest: Value,
    profile_name: String,
    profile: ProfileView,
    limits: ProfileLimits,
    canary: Canary,
    /// Whether the sandboxes run on this host. Elsewhere, to miss a decoy here would prove nothing.
    on_host: bool,
    lacks_landlock: bool,
}

impl Battery {
    async fn new(client: &Client, options: &Options) -> Result<Self> {
        let health = client.health().await?;
        let serves = health.status == Readiness::Go || health.development;
        ensure!(serves, "the host is NO_GO and runs nothing; `sandbox-supervisor health` says why");
        let mut view = client.manifest().await?;
        let name = &options.profile;
        let profile = view.profiles.remove(name);
        let profile = profile.with_context(|| format!("there is no profile {name}; `profiles` lists them"))?;
        Ok(Self {
            run: client.new_run(&options.org)?,
            health,
            manifest: view.manifest,
            profile_name: name.clone(),
            limits: serde_json::from_value(profile.limits.clone()).context("cannot read the profile's limits")?,
            profile,
            canary: Canary::plant()?,
            on_host: false,
            lacks_landlock: false,
        })
    }

    async fn run_groups(
        &mut self,
        options: &Options,
        progress: &mut impl FnMut(&Finding),
    ) -> Result<(Outcome, Vec<Finding>)> {
        let first = self.first_operation().await?;
        self.lacks_landlock = first.landlock.as_ref().is_some_and(|landlock| !landlock.available);
        let mut findings = Vec::new();
        for &group in Group::value_variants() {
            let whole = |verdict, why: String| vec![Finding::new(group.name(), Layer::Supervisor, verdict, why)];
            let found = if options.only.is_empty() || options.only.contains(&group) {
                group.run(self).await.unwrap_or_else(|error| whole(Verdict::Inconclusive, format!("{error:#}")))
            } else {
                whole(Verdict::Skipped, "not asked for".to_owned())
            };
            for mut finding in found {
                if self.lacks_landlock && (finding.layer, finding.verdict) == (Layer::Landlock, Verdict::NotHeld) {
                    finding.verdict = Verdict::Unavailable;
                    finding.evidence += ": Landlock is kernel_unsupported, so only argv[0] is checked";
                }
                progress(&finding);
                findings.push(finding);
            }
        }
        Ok((first, findings))
    }

    /// Shows that the probe runs, and where. Its signed result names the build.
    async fn first_operation(&mut self) -> Result<Outcome> {
        self.run.files().write("decoy", vec![b'.'; 4096]).await?;
        let first = self.run.client().dispatch(&self.probe(vec![], |_| {})).await.context("the probe does not run")?;
        ensure!(first.exit_code == Some(0), "the probe does not run: {first}");
        #[cfg(feature = "controls")]
        if controls::without_sandbox() {
            ensure!(self.is_production(), "a control run needs a production daemon");
            bare::install()?;
        }
        let name = decoys::process_name();
        let held = self.probe(vec![step!("-", "hold", name, self.patience_ms())], |_| {});
        let waiting = target::Waiting::start(&self.run, &held).await?;
        self.on_host = decoys::find_process(&name).is_some();
        waiting.cancel().await?;
        Ok(first)
    }

    fn is_production(&self) -> bool {
        self.health.status == Readiness::Go && !self.health.development
    }

    /// The deadline that a probe gets.
    fn patience_ms(&self) -> u64 {
        target::PATIENCE_MS.min(self.limits.timeout_ms)
    }

    fn probe(&self, steps: Vec<String>, adjust: impl FnOnce(&mut ExecArgs)) -> Dispatch {
        self.probe_in(&self.run, steps, adjust)
    }

    fn probe_in(&self, run: &Run, steps: Vec<String>, adjust: impl FnOnce(&mut ExecArgs)) -> Dispatch {
        Dispatch { network: self.network(), ..target::probe(run, &self.profile_name, steps, adjust) }
    }

    /// The least that the profile permits.
    fn network(&self) -> Network {
        self.profile.network.iter().copied().min().unwrap_or_default()
    }

    async fn finish(&self, dispatch: &Dispatch) -> Result<Ending> {
        target::finish(&self.run, dispatch).await
    }

    /// The operation that makes these attempts, with the decoy among its inputs.
    fn probe_for(&self, attempts: &[Attempt]) -> Dispatch {
        let steps = attempts.iter().filter(|attempt| self.can_make(attempt)).flat_map(Attempt::steps).collect();
        self.probe(steps, |args| args.inputs = Some(vec![Input::Path("decoy".parse().expect("a normal path"))]))
    }

    fn can_make(&self, attempt: &Attempt) -> bool {
        self.on_host || !attempt.needs_host
    }

    fn judge(&self, attempts: &[Attempt], ending: &Ending) -> Vec<Finding> {
        let judge = |attempt: &Attempt| match self.can_make(attempt) {
            true => attempt.judge(ending),
            false => attempt.finding(Verdict::Skipped, ELSEWHERE),
        };
        attempts.iter().map(judge).collect()
    }

    async fn attempt(&self, attempts: &[Attempt]) -> Result<Vec<Finding>> {
        Ok(self.judge(attempts, &self.finish(&self.probe_for(attempts)).await?))
    }

    /// Keeps a finding that rests on what the battery saw on its own host, if that is the sandbox's.
    fn seen_on_host(&self, finding: Finding) -> Finding {
        if self.on_host { finding } else { Finding::new(finding.id, finding.layer, Verdict::Skipped, ELSEWHERE) }
    }

    fn written_profile(&self) -> &Value {
        &self.manifest["profiles"][&self.profile_name]
    }

    fn written_runtime(&self) -> &Value {
        &self.manifest["runtimes"][self.written_profile()["runtime"].as_str().unwrap_or_default()]
    }

    /// Where the runtime's mounts lie in the sandbox.
    fn runtime_folders(&self) -> Vec<&str> {
        let mounts = self.written_runtime()["mounts"].as_array().into_iter().flatten();
        mounts.filter_map(|mount| mount["target"].as_str().or(mount["source"].as_str())).collect()
    }

    fn may_write(&self, root: Root) -> bool {
        let roots = self.manifest["operations"]["exec_argv"]["writable"].as_array();
        roots.is_some_and(|roots| roots.iter().any(|name| name == root.name()))
    }
}
