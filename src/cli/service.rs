//! How the client commands find a service, and what they share besides.

use std::fs::DirBuilder;
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use client::{Builder, Client, nothing_listens};
use config::{Config, ROOT_VARIABLE, SOCKET_VARIABLE};

use super::standing;
use super::verify::read_keys;

pub const DEFAULT_ORG: &str = "local";
/// The run of a command that needs files to last and names none.
pub const DEFAULT_RUN: &str = "default";

#[derive(clap::Args)]
#[command(next_help_heading = "Service")]
pub struct Service {
    /// The daemon's socket [default: $HUMANWORK_SANDBOX_SUPERVISOR_SOCK, or the configuration's]
    #[arg(long, value_name = "PATH", conflicts_with = "url")]
    socket: Option<PathBuf>,
    /// The configuration file that names the socket, and that a private daemon reads
    #[arg(long, value_name = "FILE", conflicts_with = "url")]
    config: Option<PathBuf>,
    /// A gateway or a worker, in place of the socket
    #[arg(long, requires = "token_file")]
    url: Option<String>,
    /// A file that holds the bearer token
    #[arg(long, value_name = "FILE", requires = "url")]
    token_file: Option<PathBuf>,
    /// Certificate authorities for an https URL, in place of the system's
    #[arg(long, value_name = "FILE", requires = "url")]
    ca_file: Option<PathBuf>,
    /// Trust only these keys [default: the daemon's, or over TCP those pinned at first use]
    #[arg(long, value_name = "FILE")]
    public_key: Vec<PathBuf>,
    /// Accept development results, and start a private daemon if none runs
    #[arg(long)]
    development: bool,
}

/// What a command needs of a development daemon, where none listens on the socket.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Files {
    /// Files that other commands see too.
    Lasting,
    Throwaway,
    /// The daemon itself must outlast the command.
    Standing,
    /// A sandbox that is open already, so a new daemon is of no use.
    Open,
}

impl Service {
    /// The configuration, if the flags mean a production daemon on this host and none listens.
    pub fn unserved_config(&self) -> anyhow::Result<Option<Config>> {
        let is_unserved = self.url.is_none() && !self.development && super::health::is_vacant(&self.socket()?);
        is_unserved.then(|| Config::load(self.config.as_deref())).transpose()
    }

    pub async fn connect(&self, files: Files) -> anyhow::Result<Client> {
        Ok(self.builder(files).await?.connect().await?)
    }

    pub async fn builder(&self, files: Files) -> anyhow::Result<Builder> {
        let mut builder = Client::builder().development(self.development);
        if !self.public_key.is_empty() {
            builder = builder.trusted_keys(read_keys(&self.public_key)?);
        }
        if let Some(path) = &self.ca_file {
            builder = builder.certificate_authorities(read(path)?);
        }
        if let Some(path) = &self.token_file {
            builder = builder.token(services::control_dir::tokens::read_token(path)?);
        }
        if let Some(url) = &self.url {
            return Ok(builder.url(url));
        }
        let socket = self.socket()?;
        if !nothing_listens(&socket).await {
            return Ok(builder.socket(socket));
        }
        let advice = "start `sandbox-supervisor serve`, or pass --development for a private one";
        ensure!(self.development, "no daemon listens on {}; {advice}", socket.display());
        if files == Files::Standing {
            return Ok(builder.socket(standing::find_or_start(&lasting_root()?, self.config.as_deref()).await?));
        }
        // A command with a configuration of its own, and no use for the files, is better served by its own daemon.
        if files != Files::Throwaway || self.config.is_none() {
            let root = variable(ROOT_VARIABLE).or_else(|| Some(default_root()).filter(|root| is_own_folder(root)));
            if let Some(root) = root
                && let Some(standing) = standing::find(&root).await?
            {
                return Ok(builder.socket(standing));
            }
        }
        ensure!(
            files != Files::Open,
            "no development daemon runs, so it has ended; its run keeps its outputs and state"
        );
        builder = builder.binary(std::env::current_exe().context("cannot find this program")?);
        builder = self.config.iter().fold(builder, |builder, file| builder.private_config(file));
        if files == Files::Lasting {
            builder = builder.private_root(lasting_root()?);
        }
        Ok(builder.socket(socket))
    }

    /// A flag or the variable spares a caller who may not read the configuration.
    fn socket(&self) -> anyhow::Result<PathBuf> {
        let named = self.socket.clone().or_else(|| variable(SOCKET_VARIABLE));
        named.map_or_else(|| Ok(Config::load(self.config.as_deref())?.socket), Ok)
    }
}

fn variable(name: &str) -> Option<PathBuf> {
    std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

fn read(path: &Path) -> anyhow::Result<Vec<u8>> {
    std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))
}

/// Not in a home, which a sandbox's uid cannot pass through.
fn default_root() -> PathBuf {
    format!("/var/tmp/sandbox-supervisor-development-{}", nix::unistd::geteuid()).into()
}

fn is_own_folder(path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|found| found.is_dir() && found.uid() == nix::unistd::geteuid().as_raw())
}

fn lasting_root() -> anyhow::Result<PathBuf> {
    if let Some(root) = variable(ROOT_VARIABLE) {
        return Ok(root);
    }
    let root = default_root();
    let made = DirBuilder::new().mode(0o711).recursive(true).create(&root);
    made.with_context(|| format!("cannot make {}; name a folder in {ROOT_VARIABLE}", root.display()))?;
    ensure!(is_own_folder(&root), "{} is not yours; name a folder in {ROOT_VARIABLE}", root.display());
    Ok(root)
}

/// Does not wait for blocked threads afterwards: a read of standard input may never return.
pub fn block_on<T>(job: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(job);
    runtime.shutdown_background();
    outcome
}

/// Tells the user something. The text may quote a program or a server, so it cannot steer a terminal.
pub fn note(text: impl std::fmt::Display) {
    let mut stderr = std::io::stderr().lock();
    for line in text.to_string().lines() {
        let _ = writeln!(stderr, "sandbox-supervisor: {}", line.replace(char::is_control, "\u{fffd}"));
    }
}

/// Writes to standard output. A reader that has seen enough, such as `head`, is no error.
pub fn print(text: impl AsRef<[u8]>) -> anyhow::Result<()> {
    let mut stdout = std::io::stdout().lock();
    match stdout.write_all(text.as_ref()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => Ok(()),
        written => written.context("cannot write to standard output"),
    }
}

pub fn print_json(value: &impl serde::Serialize) -> anyhow::Result<()> {
    print(serde_json::to_string_pretty(value)? + "\n")
}
