//! `serve`: the daemon.

use std::path::PathBuf;
use std::process::ExitCode;

use crate::config::Config;
use crate::daemon::{self, Stop};

/// The flags that say which configuration holds.
#[derive(clap::Args)]
pub struct ConfigArgs {
    /// The configuration file [default: /etc/sandbox-supervisor/config.toml, if it exists]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The manifest, in place of the configured or built-in one
    #[arg(long, value_name = "FILE")]
    manifest: Option<PathBuf>,
}

impl ConfigArgs {
    pub fn load(&self, socket: Option<&PathBuf>) -> anyhow::Result<Config> {
        let mut config = Config::load(self.config.as_deref())?;
        config.manifest = self.manifest.as_ref().map(std::path::absolute).transpose()?.or(config.manifest);
        config.socket = socket.cloned().unwrap_or(config.socket);
        Ok(config)
    }
}

#[derive(clap::Args)]
pub struct Args {
    /// The Unix socket to listen on
    #[arg(long, value_name = "PATH")]
    socket: Option<PathBuf>,
    #[command(flatten)]
    config: ConfigArgs,
    /// Serve on a NO_GO host with the layers that it has; results say what is missing
    #[arg(long)]
    development: bool,
    #[arg(long, hide = true)]
    until_stdin_closes: bool,
}

pub fn main(args: &Args) -> anyhow::Result<ExitCode> {
    let mut config = args.config.load(args.socket.as_ref())?;
    if args.development {
        config.prefer_own_root();
    }
    super::logging::start();
    let stop = if args.until_stdin_closes { Stop::WhenStdinCloses } else { Stop::OnSignal };
    daemon::serve(config, args.development, stop).map(|()| ExitCode::SUCCESS)
}
