//! `gateway`: what an application calls.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;

use policy::manifest::Manifest;
use services::forwarding::listen::run_service;

use super::settings::{Settings, named_manifest, set};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    settings: Settings,
    /// The address and port [default: 127.0.0.1:7400]
    #[arg(long, value_name = "ADDR")]
    listen: Option<SocketAddr>,
    /// The worker, or the HAProxy in front of several [default: http://127.0.0.1:7401]
    #[arg(long, value_name = "URL")]
    worker: Option<String>,
    /// The token to present to it [default: the one that `token worker` made]
    #[arg(long, value_name = "FILE")]
    worker_token_file: Option<PathBuf>,
    /// The hosts' manifest [default: the configuration's, or the built-in one]
    #[arg(long, value_name = "FILE")]
    manifest: Option<PathBuf>,
    /// The hosts' public keys, in PEM [default: those that `trust add` added]
    #[arg(long, value_name = "FILE")]
    trusted_keys: Option<PathBuf>,
    /// An SQLite file or a postgresql:// URL [default: /var/lib/sandbox-gateway/ledger.sqlite]
    #[arg(long, value_name = "FILE|URL")]
    ledger: Option<String>,
    /// Accept development results and need no cutover record; loopback only
    #[arg(long)]
    development: bool,
}

pub fn main(args: Args) -> anyhow::Result<ExitCode> {
    let mut config = args.settings.load()?;
    set(&mut config.gateway.listen, args.listen);
    set(&mut config.gateway.worker, args.worker);
    set(&mut config.gateway.worker_token_file, args.worker_token_file);
    set(&mut config.gateway.trusted_keys, args.trusted_keys);
    set(&mut config.gateway.ledger, args.ledger);
    set(&mut config.manifest, args.manifest);
    let manifest = named_manifest(None, &config)?.unwrap_or_else(Manifest::built_in);
    super::logging::start();
    run_service(services::gateway::serve(&config, manifest, args.development)).map(|()| ExitCode::SUCCESS)
}
