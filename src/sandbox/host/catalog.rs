//! All that a reload replaces: the assets, and the runtimes as this host has them now.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Context;
use config::Config;

use super::assets::Assets;
use super::runtime::{Approved, HostRuntime};
use super::spawner::Spawner;
use super::{Host, stage};

/// Each sandbox holds the one that it was built from.
pub struct Catalog {
    pub assets: Assets,
    pub runtimes: BTreeMap<String, HostRuntime>,
    /// By profile.
    pub approved: BTreeMap<String, Arc<Approved>>,
    /// Its mount namespace has what these runtimes need.
    pub spawner: Spawner,
    _etc: EtcFolder,
}

/// Holds each runtime's `/etc`, until it is dropped.
struct EtcFolder(PathBuf);

impl Drop for EtcFolder {
    fn drop(&mut self) {
        let _ = std::fs::remove_dir_all(&self.0);
    }
}

impl Catalog {
    pub fn new(host: &Host, config: &Config, assets: Assets) -> anyhow::Result<Self> {
        let (root, etc) = (&host.root.path, EtcFolder(host.root.new_etc_folder()?));
        let manifest = &assets.manifest;
        let (mut runtimes, mut approved, mut expanded) = (BTreeMap::new(), BTreeMap::new(), BTreeMap::new());
        let private = [root.as_path(), &config.socket];
        for (name, profile) in &manifest.profiles {
            if !runtimes.contains_key(&profile.runtime) {
                let name = &profile.runtime;
                let runtime = HostRuntime::load(name, &manifest.runtimes[name], etc.0.join(name), &private);
                runtimes.insert(name.clone(), runtime.map_err(|error| assets.locate(error))?);
            }
            // Profiles often approve the same folders, and reading one takes a while.
            let programs = expanded.entry((&profile.runtime, &profile.executables));
            let programs =
                programs.or_insert_with(|| Arc::new(runtimes[&profile.runtime].expand(&profile.executables)));
            approved.insert(name.clone(), Arc::clone(programs));
        }
        let sources = runtimes.values().flat_map(|runtime| &runtime.resolved.binds).map(|bind| &bind.source);
        let needed: Vec<_> =
            sources.chain(assets.bwrap.as_ref().map(|bwrap| &bwrap.path)).flat_map(std::fs::canonicalize).collect();
        let spawner = Spawner::start(|| host.slots.range().map_or(Ok(()), |_| stage::enter(root, &needed)))
            .context("a folder above the root is closed to other users (chmod o+x it)")?;
        Ok(Self { assets, runtimes, approved, spawner, _etc: etc })
    }
}
