//! What the operator's commands share: the configuration, and the way to a worker or a gateway.

use std::path::{Path, PathBuf};

use anyhow::Context;
use config::Config;
use config::files;
use policy::manifest::Manifest;
use protocol::verify::TrustedKeys;
use services::control_dir::tokens;
use services::release::trial::Service;

use super::verify::read_keys;

#[derive(clap::Args)]
pub struct Settings {
    /// The configuration file
    #[arg(long, value_name = "FILE", global = true)]
    pub config: Option<PathBuf>,
    /// The folder of tokens, trusted keys and cutover records [default: /var/lib/sandbox-control]
    #[arg(long, value_name = "FOLDER", global = true)]
    control_dir: Option<PathBuf>,
}

impl Settings {
    pub fn load(&self) -> anyhow::Result<Config> {
        let mut config = Config::load(self.config.as_deref())?;
        set(&mut config.control_dir, self.control_dir.clone());
        Ok(config)
    }
}

/// A flag overrides the file.
pub fn set<T>(setting: &mut T, flag: Option<impl Into<T>>) {
    if let Some(value) = flag {
        *setting = value.into();
    }
}

/// The manifest that a flag or the configuration names, if either does.
pub fn named_manifest(flag: Option<&Path>, config: &Config) -> anyhow::Result<Option<Manifest>> {
    let read = |path: &Path| {
        let bytes = std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
        Manifest::parse(&bytes).with_context(|| path.display().to_string())
    };
    flag.or(config.manifest.as_deref()).map(read).transpose()
}

/// The keys that a flag names, or else the gateway's if it has any.
pub fn named_keys(flag: &[PathBuf], config: &Config) -> anyhow::Result<Option<TrustedKeys>> {
    let own = [config.trusted_keys_file()];
    let named = if flag.is_empty() && !files::is_absent(&own[0]) { &own } else { flag };
    (!named.is_empty()).then(|| read_keys(named)).transpose()
}

pub fn service(url: &str, token_file: &Path, ca_file: Option<&Path>) -> anyhow::Result<Service> {
    let authorities = ca_file.map(files::read_text).transpose()?;
    Ok(Service { url: url.to_owned(), token: tokens::read_token(token_file)?, authorities })
}
