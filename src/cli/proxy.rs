//! `proxy`: the egress proxy.

use std::path::PathBuf;
use std::process::ExitCode;

use config::{Config, DEFAULT_PROXY_SOCKET};

#[derive(clap::Args)]
pub struct Args {
    /// Where the supervisor finds the proxy [default: network.proxyEndpoint, or
    /// /run/sandbox-supervisor-proxy/proxy.sock]
    #[arg(long, value_name = "PATH")]
    socket: Option<PathBuf>,
    /// The configuration file, for its `[proxy]` table
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

pub fn main(args: &Args) -> anyhow::Result<ExitCode> {
    super::logging::start();
    let config = Config::load(args.config.as_deref())?;
    let socket = args.socket.clone().or(config.network.proxy_endpoint).unwrap_or_else(|| DEFAULT_PROXY_SOCKET.into());
    proxy::serve(&socket, config.proxy)?;
    Ok(ExitCode::SUCCESS)
}
