//! Images: which layers an org may use, and how an import's layers become one.

use std::os::fd::AsFd;
use std::sync::Arc;

use policy::limits::Quota;
use policy::plan::own_root::{DPKG_SETTINGS, ImageSettings};
use protocol::wire::{Digest, Image, ImageImport, ImageName, OrgId};
use sys::tree::{self, Modes};

use super::{Draft, EVERY_ORG, HeldBase, Name, Pins, now};
use crate::index::{Queries, integer};
use crate::{Store, StoreError};

const KIND: &str = "image";
const LATEST: &str = ":latest";

/// For each tar, what stands for it and for all beneath it. An OCI image calls that its ChainID.
fn chain(tars: &[Digest]) -> impl Iterator<Item = Digest> {
    tars.iter().scan(None, |below: &mut Option<Digest>, tar| {
        *below = Some(below.as_ref().map_or_else(|| tar.clone(), |below| Digest::of(format!("{below} {tar}"))));
        below.clone()
    })
}

/// `NAME` and `NAME:latest` stand for each other. The spelling that was asked for comes first.
fn spellings(name: &str) -> [String; 2] {
    [name.to_owned(), name.strip_suffix(LATEST).map_or_else(|| format!("{name}{LATEST}"), str::to_owned)]
}

fn owner(org: &OrgId, is_shared: bool) -> &str {
    if is_shared { EVERY_ORG } else { org.as_str() }
}

impl Store {
    /// The org's own image of this name, or else the shared one.
    pub fn hold_image(&self, org: &OrgId, name: &ImageName) -> Result<Option<HeldBase>, StoreError> {
        for org in [org.as_str(), EVERY_ORG] {
            for spelling in &spellings(name.as_str()) {
                if let Some((_, mut base, _pins)) = self.hold::<Image>(Name { org, kind: KIND, name: spelling })? {
                    // A verifier looks for the name that it sent.
                    base.image.iter_mut().for_each(|image| image.name = name.clone());
                    return Ok(Some(HeldBase { base: Arc::new(base), _pins }));
                }
            }
        }
        Ok(None)
    }

    /// The leading layers that one of the org's roots has, or a shared image. A hash alone gives no right to a layer.
    pub fn pin_present(&self, org: &OrgId, tars: &[Digest]) -> Result<Pins, StoreError> {
        let sql = "SELECT layer FROM layers JOIN stacks ON layer = layers.id JOIN roots ON root = roots.id
                   WHERE key = ? AND roots.org IN (?, '') LIMIT 1";
        Ok(self.layers.pin(|index| {
            chain(tars).map_while(|key| index.one(sql, [key.as_str(), org.as_str()], integer).transpose()).collect()
        })?)
    }

    pub fn draft_layer(&self, quota: Quota) -> Result<Draft, StoreError> {
        self.layers.draft(Some(quota))
    }

    /// Puts on `stack` the draft that the last of `tars` was unpacked into.
    pub fn add_layer(&self, org: &OrgId, stack: &mut Pins, tars: &[Digest], draft: &Draft) -> Result<(), StoreError> {
        chain(tars).last().map_or(Ok(()), |key| stack.push(draft, key.as_str(), org))
    }

    /// `stack` is what `tars` were unpacked into.
    pub fn put_image(
        &self,
        (org, shared): (&OrgId, bool),
        name: ImageName,
        import: ImageImport,
        (tars, stack): (&[Digest], &Pins),
    ) -> Result<Image, StoreError> {
        let ImageImport { digest, environment, working_dir, user, .. } = import;
        let user = user.unwrap_or_default();
        let content_digest = Digest::of_json(&(tars, &environment, &working_dir, &user));
        let digest = digest.unwrap_or_else(|| content_digest.clone());
        let image = Image {
            name: name.clone(),
            digest: digest.clone(),
            content_digest: content_digest.clone(),
            shared,
            layers: tars.len() as u64,
            bytes: self.layers.usage(stack.ids())?.bytes,
            created_at: now(),
            host: None,
        };
        let mut layers = stack.ids().iter().flat_map(|id| self.layers.folder(*id));
        let has_dpkg =
            layers.any(|layer| tree::open_folder(layer.as_fd(), DPKG_SETTINGS.as_ref(), Modes::Keep).is_ok());
        let settings = ImageSettings {
            name,
            digest,
            content_digest,
            layers: tars.len(),
            environment,
            working_dir,
            user,
            has_dpkg,
        };
        let name = Name { org: owner(org, shared), kind: KIND, name: image.name.as_str() };
        self.publish(name, &image, Some(&settings), stack).map(|()| image)
    }

    /// The org's own and the shared ones, by name.
    pub fn images(&self, org: &OrgId) -> Result<Vec<Image>, StoreError> {
        let mut images: Vec<Image> = self.listed(org, KIND)?;
        images.sort_by(|one, other| (&one.name, one.shared).cmp(&(&other.name, other.shared)));
        Ok(images)
    }

    pub fn remove_image(&self, org: &OrgId, is_shared: bool, name: &ImageName) -> Result<(), StoreError> {
        for name in &spellings(name.as_str()) {
            if self.withdraw(Name { org: owner(org, is_shared), kind: KIND, name })? {
                return Ok(());
            }
        }
        let whose = if is_shared { "there is no shared".to_owned() } else { format!("the org {org} has no own") };
        Err(StoreError::NotFound(format!("{whose} image `{name}`; `sandbox-supervisor image ls` lists them")))
    }
}
