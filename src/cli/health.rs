//! `health`: the daemon's checks, or this host's if none runs.

use std::fmt::Write as _;
use std::io::ErrorKind;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, anyhow};
use client::transport::{Endpoint, Transport, read_whole, whole};
use config::Config;
use http::Method;
use protocol::routes;
use protocol::wire::{ErrorBody, Health, Readiness};
use tokio::time::timeout;

use super::serve::ConfigArgs;
use super::service::{block_on, note, print, print_json};

const ANSWER_MAX_BYTES: usize = 1 << 20;
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
pub struct Args {
    /// Print the checks as JSON
    #[arg(long)]
    json: bool,
    /// The daemon's socket
    #[arg(long, value_name = "PATH")]
    socket: Option<PathBuf>,
    #[command(flatten)]
    config: ConfigArgs,
}

pub fn main(args: &Args) -> anyhow::Result<ExitCode> {
    let config = args.config.load(args.socket.as_ref())?;
    let health = if is_vacant(&config.socket) {
        note(format_args!("no daemon listens on {}; checking this host", config.socket.display()));
        survey(config)?
    } else {
        block_on(async { timeout(PATIENCE, ask(&config.socket)).await.context("it did not answer within a minute")? })
            .with_context(|| format!("cannot ask the daemon at {}", config.socket.display()))?
    };
    if args.json { print_json(&health) } else { print(table(&health)) }?;
    Ok(if health.status == Readiness::Go { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Checks in a scratch root, on the configured root's filesystem if possible.
fn survey(mut config: Config) -> anyhow::Result<Health> {
    let scratch_in = |folder: &Path| tempfile::Builder::new().prefix(".sandbox-supervisor-health-").tempdir_in(folder);
    let nearest = config.root.ancestors().find(|folder| folder.is_dir()).unwrap_or(Path::new("/"));
    let scratch =
        scratch_in(nearest).or_else(|_| scratch_in(&std::env::temp_dir())).context("cannot make a scratch folder")?;
    config.root = scratch.path().to_owned();
    daemon::survey(&config)
}

/// Whether no daemon listens there. One that refuses this user is still a daemon.
pub fn is_vacant(socket: &Path) -> bool {
    UnixStream::connect(socket)
        .is_err_and(|error| matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused))
}

async fn ask(socket: &Path) -> anyhow::Result<Health> {
    let transport = Transport::new(Endpoint::Unix(socket.to_owned()), None, None).map_err(anyhow::Error::msg)?;
    let response = transport.send(transport.request(Method::GET, routes::HEALTH), whole("")).await?;
    let body = read_whole(response.into_body(), ANSWER_MAX_BYTES).await?;
    let refusal = |error| serde_json::from_slice(&body).map_or(anyhow!("{error}"), |body: ErrorBody| body.error.into());
    serde_json::from_slice(&body).map_err(refusal)
}

fn table(health: &Health) -> String {
    let width = health.checks.iter().map(|check| check.name.len()).max().unwrap_or(0);
    let mut text = String::new();
    for check in &health.checks {
        let mark = match (check.ok, &check.fix) {
            (false, _) => "FAIL",
            (true, Some(_)) => "warn",
            (true, None) => "ok",
        };
        let _ = writeln!(text, "{mark:4}  {:width$}  {}", check.name, check.detail);
        if let Some(fix) = &check.fix {
            let _ = writeln!(text, "{:4}  {:width$}  fix: {fix}", "", "");
        }
    }
    text + &format!("\nproxy-only: {}\nstatus: {}\n", health.proxy_only.as_str(), health.status.as_str())
}
