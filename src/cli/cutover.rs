//! `cutover`: records a build's requirements, and writes the record that opens the gateway.

use std::path::PathBuf;
use std::process::{Command, ExitCode, Stdio};

use anyhow::{Context, ensure};
use build_info::build_id;
use clap::builder::NonEmptyStringValueParser;
use config::Config;
use policy::manifest::Manifest;
use protocol::wire::Digest;
use services::control_dir::records::{self, Assets, Attestation, Record, Requirement};
use services::release::cutover::{conclude, record_pins, record_report};

use super::service::{note, print};
use super::settings::{Settings, named_manifest};
use super::{audit, smoke};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    settings: Settings,
    /// Another build than this program, by the id that its `cutover build-id` prints
    #[arg(long, value_name = "ID", global = true)]
    build: Option<Digest>,
    /// The manifest that the build will serve [default: the configuration's, or the built-in one]
    #[arg(long, value_name = "FILE", global = true)]
    manifest: Option<PathBuf>,
    /// Without one, the record is written if every requirement holds
    #[command(subcommand)]
    action: Option<Action>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Check {
    Smoke,
    Selftest,
    Audit,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Show each requirement, and whether there is a record
    Status,
    /// Print this program's build id
    BuildId,
    /// Record that a person approves the build
    Approve {
        #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
        by: String,
    },
    /// Record the build's CI result
    #[group(required = true, multiple = false)]
    Ci {
        /// Where to find the run that passed, such as its URL
        #[arg(long, value_name = "REFERENCE", value_parser = NonEmptyStringValueParser::new())]
        passed: Option<String>,
        /// Where to find the run that failed
        #[arg(long, value_name = "REFERENCE")]
        failed: Option<String>,
    },
    /// Record the configuration's [pins]
    Pins {
        /// Pin the rest to what the recorded smoke ran with
        #[arg(long)]
        from_smoke: bool,
    },
    /// Record the JSON report of a check that ran elsewhere, under the build that it names
    Record { check: Check, report: PathBuf },
    /// Run smoke, selftest and audit on this host, record them and the pins, and write the record if all is there
    Check {
        #[command(flatten)]
        target: smoke::Target,
        /// Pin what [pins] leaves out to what smoke runs with
        #[arg(long)]
        pins_from_smoke: bool,
        #[command(flatten)]
        scope: audit::Scope,
    },
    /// Withdraw the build's records and approvals; gateways stop serving it at once
    Revoke,
}

struct Cutover {
    config: Config,
    build: Digest,
}

pub fn main(args: Args) -> anyhow::Result<ExitCode> {
    if matches!(args.action, Some(Action::BuildId)) {
        return print(format!("{}\n", build_id())).map(|()| ExitCode::SUCCESS);
    }
    let mut config = args.settings.load()?;
    config.manifest = args.manifest.or(config.manifest);
    let holds = Cutover { config, build: args.build.unwrap_or_else(build_id) }.act(args.action)?;
    Ok(if holds { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

impl Cutover {
    fn act(&self, action: Option<Action>) -> anyhow::Result<bool> {
        let Self { config, build } = self;
        match action {
            None => return self.conclude(),
            Some(Action::Status | Action::BuildId) => return self.status(),
            Some(Action::Check { target, pins_from_smoke, scope }) => {
                return self.check(&target, pins_from_smoke, &scope);
            }
            Some(Action::Approve { by }) => {
                let approvers = &config.gateway.approvers;
                let is_named = approvers.is_empty() || approvers.iter().any(|name| name == by.trim());
                ensure!(is_named, "gateway.approvers does not name {by:?}; it names {}", approvers.join(", "));
                self.attest(Requirement::Approval, true, &by)?;
            }
            Some(Action::Ci { passed, failed }) => {
                self.attest(Requirement::Ci, passed.is_some(), &passed.or(failed).unwrap_or_default())?;
            }
            Some(Action::Pins { from_smoke }) => record_pins(config, build, from_smoke)?,
            Some(Action::Record { check, report }) => {
                let requirement = [Requirement::Smoke, Requirement::Selftest, Requirement::Audit][check as usize];
                let bytes = std::fs::read(&report).with_context(|| format!("cannot read {}", report.display()))?;
                return self.record(requirement, &bytes).with_context(|| report.display().to_string());
            }
            Some(Action::Revoke) => {
                print(format!("revoked {} records\n", Record::revoke(&config.control_dir, build)?))?
            }
        }
        Ok(true)
    }

    fn manifest_hash(&self) -> anyhow::Result<Digest> {
        Ok(named_manifest(None, &self.config)?.unwrap_or_else(Manifest::built_in).hash)
    }

    fn attest(&self, requirement: Requirement, passed: bool, detail: &str) -> anyhow::Result<()> {
        let detail = detail.trim();
        ensure!(!detail.is_empty() && !detail.contains(char::is_control), "give one line of text");
        Attestation::new(requirement, self.build.clone(), passed, detail.to_owned(), Assets::new())
            .save(&self.config.control_dir)?;
        print(format!("recorded {} for the build {}\n", requirement.name(), self.build))
    }

    fn record(&self, requirement: Requirement, report: &[u8]) -> anyhow::Result<bool> {
        let Attestation { passed, build_id, .. } = record_report(&self.config.control_dir, requirement, report)?;
        let verdict = if passed { "passed" } else { "FAILED" };
        print(format!("recorded that {} {verdict} for the build {build_id}\n", requirement.name())).map(|()| passed)
    }

    fn conclude(&self) -> anyhow::Result<bool> {
        let written = conclude(&self.config, &self.build, &self.manifest_hash()?)?;
        match &written {
            Ok(path) => print(format!("wrote the record {}\n", path.display()))?,
            Err(missing) => {
                note(format_args!("no record was written; these requirements are missing: {}", missing.join(", ")))
            }
        }
        Ok(written.is_ok())
    }

    fn status(&self) -> anyhow::Result<bool> {
        let Config { control_dir, gateway, .. } = &self.config;
        let (gathered, manifest) = (Record::gather(control_dir, &self.build)?, self.manifest_hash()?);
        print(format!("{:10}{}\n", "build", self.build))?;
        for requirement in Requirement::ALL {
            let held = gathered.of(requirement).map(|one| format!("{} ({})", one.detail, one.recorded_at));
            let fault = gathered.fault(requirement, &gateway.approvers, &manifest).map(|why| format!("MISSING: {why}"));
            print(format!(
                "{:10}{}\n",
                requirement.name(),
                fault.unwrap_or_else(|| held.collect::<Vec<_>>().join(", "))
            ))?;
        }
        let saved = Record::load_all(&records::records_folder(control_dir))?;
        let holds = |record: &&Record| {
            record.build_id == self.build && record.missing(&gateway.approvers, &manifest).is_empty()
        };
        let record = saved.iter().find(holds);
        print(format!("{:10}{}\n", "record", record.map_or("NONE: a gateway serves nothing", |one| &one.recorded_at)))?;
        Ok(record.is_some())
    }

    /// True if the three checks pass, whether or not the people's requirements are there yet.
    fn check(&self, target: &smoke::Target, pins_from_smoke: bool, scope: &audit::Scope) -> anyhow::Result<bool> {
        ensure!(self.build == build_id(), "a build checks only itself; run the other build's program");
        // A check that cannot run must not leave an earlier pass standing.
        for requirement in [Requirement::Audit, Requirement::Smoke, Requirement::Selftest] {
            Attestation::withdraw(&self.config.control_dir, &self.build, requirement)?;
        }
        let smoke = || {
            let report = target.smoke(&self.config, &mut |finding| drop(print(format!("{finding}\n"))))?;
            let is_own = report.supervisor_build_id.as_ref().is_none_or(|build| *build == self.build);
            ensure!(is_own, "the supervisor is another build; restart it");
            self.record(Requirement::Smoke, &serde_json::to_vec_pretty(&report)?)
        };
        let audit = || {
            let report = scope.audit()?;
            print(audit::describe(&report))?;
            self.record(Requirement::Audit, &serde_json::to_vec_pretty(&report)?)
        };
        let passes = |name, passed: anyhow::Result<bool>| {
            passed.inspect_err(|error| note(format_args!("{name}: {error:#}"))).unwrap_or(false)
        };
        let passed = passes("audit", audit()) & (passes("smoke", smoke()) && passes("selftest", self.selftest()));
        passes("pins", record_pins(&self.config, &self.build, pins_from_smoke).map(|()| true));
        self.conclude().map(|_| passed)
    }

    fn selftest(&self) -> anyhow::Result<bool> {
        let mut command = Command::new(std::env::current_exe()?);
        command.args(["selftest", "--json", "--socket"]).arg(&self.config.socket).stderr(Stdio::inherit());
        self.record(Requirement::Selftest, &command.output().context("cannot start it")?.stdout)
    }
}
