//! Takes up a changed manifest and newly installed programs. What is running keeps the generation that admitted it.

use std::fs;
use std::sync::Arc;

use anyhow::{bail, ensure};
use config::Config;
use protocol::wire::Digest;
use sandbox::Builder;
use sandbox::host::Catalog;
use sandbox::host::assets::Assets;

use super::Daemon;
use crate::evidence::Witness;

/// Reads the configuration as it is now.
pub type ConfigSource = Box<dyn Fn() -> anyhow::Result<Config> + Send + Sync>;

/// One manifest, with what builds its sandboxes and signs their results.
pub struct Generation {
    pub builder: Builder,
    pub witness: Witness,
}

impl Daemon {
    /// Blocks. After an error nothing has changed. Of the configuration it takes only the assets' paths and pins.
    pub(super) fn reload(&self) -> anyhow::Result<Digest> {
        let source = self.config_source.lock();
        let Config { manifest, seccomp_dir, pins, .. } = source()?;
        let config = Config { manifest, seccomp_dir, pins, ..self.config.clone() };
        let (assets, old) = (Assets::load(&config)?, self.services.generation());
        if let Some(check) = assets.checks().into_iter().find(|check| !check.ok) {
            bail!("{}: {}", check.name, check.detail);
        }
        let bwrap_hash = |assets: &Assets| assets.bwrap.as_ref().map(|bwrap| bwrap.hash.clone());
        let is_same_bwrap = bwrap_hash(&assets) == bwrap_hash(&old.builder.catalog.assets);
        ensure!(is_same_bwrap, "bubblewrap has changed, which takes a restart");
        let hash = assets.manifest.hash.clone();
        let builder = Builder::new(Arc::clone(&self.host), Catalog::new(&self.host, &config, assets)?);
        let generation =
            Generation { builder, witness: Witness { manifest_hash: hash.clone(), ..old.witness.clone() } };
        let generation = Arc::new(generation);
        self.readiness.replace(&generation.builder, || *self.services.current.write() = Arc::clone(&generation))?;
        self.pool.ring();
        // A worker asks again what is serving once the socket's status has changed.
        let _ =
            fs::metadata(&config.socket).and_then(|socket| fs::set_permissions(&config.socket, socket.permissions()));
        tracing::info!(manifest = %hash, "reloaded");
        Ok(hash)
    }
}
