//! `forward`: a port on this machine that leads to one on a sandbox's loopback.

use std::net::{Ipv4Addr, SocketAddr};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Context;
use client::{Error, Sandbox};
use protocol::wire::ErrorCode;
use tokio::net::{TcpListener, TcpStream};

use super::Target;
use crate::cli::run::watch::Signals;
use crate::cli::service::{Service, note, print};

const LOOK_EVERY: Duration = Duration::from_secs(2);
const RETRY_PAUSE: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    target: Target,
    /// The port in the sandbox
    #[arg(value_parser = clap::value_parser!(u16).range(1..))]
    port: u16,
    /// A port of 127.0.0.1, or an address with a port. Whoever reaches it reaches the sandbox's [default: a free port]
    #[arg(long, value_name = "[ADDRESS:]PORT", value_parser = parse_address)]
    listen: Option<SocketAddr>,
    #[command(flatten)]
    service: Service,
}

fn parse_address(text: &str) -> Result<SocketAddr, &'static str> {
    let local = text.parse().map(|port: u16| (Ipv4Addr::LOCALHOST, port).into());
    local.or_else(|_| text.parse()).map_err(|_| "must be a port, or an address such as 127.0.0.1:8000")
}

pub fn main(args: &Args) -> anyhow::Result<ExitCode> {
    super::act(async { Signals::listen()?.unless(forward(args)).await })
}

async fn forward(args: &Args) -> anyhow::Result<ExitCode> {
    let sandbox = args.target.attach(&args.service).await?;
    sandbox.running().await?;
    let address = args.listen.unwrap_or((Ipv4Addr::LOCALHOST, 0).into());
    let listener = TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}"))?;
    print(format!("{}\n", listener.local_addr()?))?;
    tokio::select! {
        never = accept_all(&listener, &sandbox, args.port) => never,
        ended = ending_of(&sandbox) => note(ended),
    }
    Ok(ExitCode::SUCCESS)
}

async fn accept_all(listener: &TcpListener, sandbox: &Sandbox, port: u16) {
    loop {
        match listener.accept().await {
            Ok((local, _)) => drop(tokio::spawn(relay(local, sandbox.clone(), port))),
            Err(error) => {
                note(format_args!("cannot accept a connection: {error}"));
                tokio::time::sleep(RETRY_PAUSE).await;
            }
        }
    }
}

async fn relay(mut local: TcpStream, sandbox: Sandbox, port: u16) {
    let _ = local.set_nodelay(true);
    match sandbox.connect(port).await {
        Ok(mut inner) => drop(tokio::io::copy_bidirectional(&mut local, &mut inner).await),
        Err(error) => note(format_args!("cannot connect to port {port} in the sandbox: {error}")),
    }
}

/// Asking also keeps the sandbox from being idle.
async fn ending_of(sandbox: &Sandbox) -> Error {
    loop {
        tokio::time::sleep(LOOK_EVERY).await;
        match sandbox.running().await {
            Err(error) if matches!(error.code(), Some(ErrorCode::SandboxEnded | ErrorCode::NotFound)) => return error,
            _ => {}
        }
    }
}
