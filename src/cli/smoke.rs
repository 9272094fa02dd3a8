//! `smoke`: shows that a worker's host really runs operations in the sandbox.

use std::path::PathBuf;
use std::process::ExitCode;

use config::Config;
use services::release::smoke::{self, Expectations, Report};
use services::release::trial::Finding;

use super::service::{block_on, print, print_json};
use super::settings::{Settings, named_keys, named_manifest, service};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    settings: Settings,
    #[command(flatten)]
    target: Target,
    /// The manifest that the host must have [default: the configuration's, or else the worker's own]
    #[arg(long, value_name = "FILE")]
    manifest: Option<PathBuf>,
    /// Print the report, with its evidence
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub struct Target {
    /// The worker [default: gateway.worker]
    #[arg(long, value_name = "URL")]
    worker: Option<String>,
    /// The worker's token [default: the one that `token worker` made]
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// Certificate authorities for an https URL [default: gateway.workerCa, or the system's]
    #[arg(long, value_name = "FILE")]
    ca_file: Option<PathBuf>,
    /// The host's keys [default: the gateway's trusted keys, or else the worker's own]
    #[arg(long, value_name = "FILE")]
    public_key: Vec<PathBuf>,
}

impl Target {
    pub fn smoke(&self, config: &Config, progress: &mut dyn FnMut(&Finding)) -> anyhow::Result<Report> {
        let expected =
            Expectations { keys: named_keys(&self.public_key, config)?, manifest: named_manifest(None, config)? };
        let url = self.worker.as_ref().unwrap_or(&config.gateway.worker);
        let token_file = self.token_file.clone().unwrap_or_else(|| config.worker_token_file());
        let service = service(url, &token_file, self.ca_file.as_deref().or(config.gateway.worker_ca.as_deref()));
        block_on(async { Ok(smoke::run(service, expected, progress).await) })
    }
}

pub fn main(args: Args) -> anyhow::Result<ExitCode> {
    let mut config = args.settings.load()?;
    config.manifest = args.manifest.or(config.manifest);
    let report = args.target.smoke(&config, &mut |finding| {
        if !args.json {
            let _ = print(format!("{finding}\n"));
        }
    })?;
    if args.json { print_json(&report) } else { print(format!("{}\n", report.status.as_str())) }?;
    Ok(if report.passed { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
