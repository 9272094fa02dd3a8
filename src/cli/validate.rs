//! `validate`: checks a configuration and a manifest without serving.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;

use crate::config::Config;
use crate::policy::manifest::Manifest;

#[derive(clap::Args)]
pub struct Args {
    /// The configuration file
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The manifest, in place of the one that the configuration names
    #[arg(long, value_name = "FILE")]
    manifest: Option<PathBuf>,
}

pub fn main(args: &Args) -> anyhow::Result<ExitCode> {
    let config = Config::load(args.config.as_deref())?;
    let manifest = match args.manifest.as_ref().or(config.manifest.as_ref()) {
        Some(path) => {
            let bytes = std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
            Manifest::parse(&bytes).with_context(|| path.display().to_string())?
        }
        None => Manifest::built_in(),
    };
    println!("valid: manifest {}", manifest.hash);
    Ok(ExitCode::SUCCESS)
}
