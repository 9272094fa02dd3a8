//! `acceptance`: runs the whole matrix through a gateway, and writes the record that goes with a release.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;
use config::files;
use policy::manifest::Manifest;
use protocol::verify::Verifier;
use protocol::wire::OrgId;
use services::release::acceptance::{self, Options};

use super::audit::Scope;
use super::service::{block_on, print};
use super::settings::{Settings, named_keys, named_manifest, service};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    settings: Settings,
    /// The gateway
    #[arg(long, default_value = "http://127.0.0.1:7400")]
    url: String,
    /// A token of the org
    #[arg(long, value_name = "FILE")]
    token_file: PathBuf,
    /// An org that has the profiles `default` and `default+probe`
    #[arg(long, default_value = "acceptance")]
    org: OrgId,
    /// Certificate authorities for an https URL, in place of the system's
    #[arg(long, value_name = "FILE")]
    ca_file: Option<PathBuf>,
    /// The hosts' keys [default: the gateway's trusted keys]
    #[arg(long, value_name = "FILE")]
    public_key: Vec<PathBuf>,
    /// The hosts' manifest [default: the configuration's, or the built-in one]
    #[arg(long, value_name = "FILE")]
    manifest: Option<PathBuf>,
    /// Where to write the record
    #[arg(long, value_name = "FILE")]
    record: PathBuf,
    /// Pass although the host cannot run some checks, as where proxy-only is off
    #[arg(long)]
    allow_skipped: bool,
    /// Accept development results; the record says so
    #[arg(long)]
    development: bool,
    #[command(flatten)]
    scope: Scope,
}

pub fn main(args: Args) -> anyhow::Result<ExitCode> {
    let config = args.settings.load()?;
    let keys = named_keys(&args.public_key, &config)?.context("give the hosts' keys with --public-key")?;
    let manifest = named_manifest(args.manifest.as_deref(), &config)?.unwrap_or_else(Manifest::built_in);
    let options = Options {
        service: service(&args.url, &args.token_file, args.ca_file.as_deref())?,
        org: args.org,
        verifier: Verifier::new(keys).manifest(&manifest.written)?,
        development: args.development,
        allow_skipped: args.allow_skipped || args.development,
        exemptions: args.scope.exemptions()?,
        audited: args.scope.paths,
    };
    let record = block_on(acceptance::run(&options, &mut |finding| drop(print(format!("{finding}\n")))))?;
    files::replace_json(&args.record, &record)?;
    let verdict = if record.passed { "passed" } else { "FAILED" };
    print(format!("acceptance {verdict}; the record is {}\n", args.record.display()))?;
    Ok(if record.passed { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
