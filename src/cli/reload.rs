//! `reload`: has the daemon take up a changed manifest and newly installed programs.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, anyhow, bail};
use client::transport::{Endpoint, Transport, read_whole, whole};
use http::Method;
use protocol::routes;
use protocol::wire::{ErrorBody, Reloaded};

use super::serve::ConfigArgs;
use super::service::{block_on, print};

const ANSWER_MAX_BYTES: usize = 1 << 20;

#[derive(clap::Args)]
pub struct Args {
    /// The daemon's socket
    #[arg(long, value_name = "PATH")]
    socket: Option<PathBuf>,
    #[command(flatten)]
    config: ConfigArgs,
}

pub fn main(args: &Args) -> anyhow::Result<ExitCode> {
    let socket = args.config.load(args.socket.as_ref())?.socket;
    let body = block_on(async {
        let transport = Transport::new(Endpoint::Unix(socket.clone()), None, None).map_err(|error| anyhow!(error))?;
        let answer = transport.send(transport.request(Method::POST, routes::RELOAD), whole("")).await?;
        Ok(read_whole(answer.into_body(), ANSWER_MAX_BYTES).await?)
    });
    let body = body.with_context(|| format!("cannot ask the daemon at {}", socket.display()))?;
    if let Ok(ErrorBody { error, .. }) = serde_json::from_slice(&body) {
        bail!(error);
    }
    let Reloaded { manifest_hash } = serde_json::from_slice(&body)?;
    print(format!("reloaded; the manifest is {manifest_hash}\n")).map(|()| ExitCode::SUCCESS)
}
