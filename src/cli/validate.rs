//! `validate`: checks a configuration and a manifest without serving.

use std::fs;
use std::path::Path;
use std::process::ExitCode;

use anyhow::Context;
use config::Config;
use policy::manifest::{Manifest, Mount};
use policy::mistake::Mistake;
use policy::syscalls::{self, SyscallList};
use sandbox::host::runtime::resolve_source;

use super::serve::ConfigArgs;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    config: ConfigArgs,
}

pub fn main(args: &Args) -> anyhow::Result<ExitCode> {
    let config = args.config.load(None)?;
    let manifest = match &config.manifest {
        Some(path) => check_file(path, |bytes| {
            let manifest = Manifest::parse(bytes)?;
            check_mounts(&config, &manifest).map_err(|mistake| mistake.located_in_json(bytes)).map(|()| manifest)
        })?,
        None => Manifest::built_in(),
    };
    if let Some(folder) = &config.seccomp_dir {
        for (profile, _) in syscalls::BUILT_IN {
            check_file(&folder.join(syscalls::file_name(profile)), SyscallList::parse)?;
        }
    }
    services::gateway::check_profiles(&config.gateway, &manifest)?;
    services::ledger::parse_location(&config.gateway).context("gateway.ledger")?;
    println!("valid: manifest {}", manifest.hash);
    Ok(ExitCode::SUCCESS)
}

fn check_file<T>(path: &Path, parse: impl FnOnce(&[u8]) -> Result<T, Mistake>) -> anyhow::Result<T> {
    let bytes = fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    parse(&bytes).with_context(|| path.display().to_string())
}

/// A source that is missing passes, because files are often checked on another machine than the one they are for.
fn check_mounts(config: &Config, manifest: &Manifest) -> Result<(), Mistake> {
    for (name, runtime) in &manifest.runtimes {
        for (index, mount) in runtime.mounts.iter().enumerate() {
            resolve_source(&Mount { optional: true, ..mount.clone() }, &[&config.root, &config.socket])
                .map_err(|rule| Mistake::new(format!("runtimes.{name}.mounts[{index}].source"), rule))?;
        }
    }
    Ok(())
}
