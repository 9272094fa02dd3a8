//! `worker`: puts the supervisor's routes on TCP.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;

use services::forwarding::listen::run_service;

use super::settings::{Settings, set};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    settings: Settings,
    /// The address and port [default: 127.0.0.1:7401]
    #[arg(long, value_name = "ADDR")]
    listen: Option<SocketAddr>,
    /// The supervisor's socket
    #[arg(long, value_name = "PATH")]
    socket: Option<PathBuf>,
    /// The tokens that callers may present, or their hashes, one a line [default: the one that `token worker` made]
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// What the ledger and HAProxy call this host [default: its host name]
    #[arg(long)]
    name: Option<String>,
    /// Serve HTTPS with this certificate chain
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// The certificate's private key
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
}

pub fn main(args: Args) -> anyhow::Result<ExitCode> {
    let mut config = args.settings.load()?;
    set(&mut config.socket, args.socket);
    set(&mut config.worker.listen, args.listen);
    set(&mut config.worker.token_file, args.token_file);
    set(&mut config.worker.name, args.name);
    set(&mut config.worker.tls_cert, args.tls_cert);
    set(&mut config.worker.tls_key, args.tls_key);
    super::logging::start();
    run_service(services::worker::serve(&config)).map(|()| ExitCode::SUCCESS)
}
