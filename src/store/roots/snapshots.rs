//! Snapshots: what a sandbox has changed in its root, as one more layer on what it started from.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use policy::plan::own_root::{Base, ImageSettings};
use protocol::wire::{Digest, OrgId, RunUsage, Snapshot, SnapshotId};

use super::fingerprint::fingerprint;
use super::{Draft, HeldBase, Name, Pins, copy_tree, now};
use crate::{Store, StoreError};

const KIND: &str = "snapshot";
/// Beyond this many layers on its image, a snapshot gets one that holds them all.
const DEPTH_MAX: usize = 16;

/// A root's files, copied while its sandbox stood still.
pub struct Captured {
    org: OrgId,
    digest: Digest,
    image: Option<ImageSettings>,
    stack: Pins,
    /// The layer that the stack still lacks, unless an equal one was there.
    draft: Option<Draft>,
}

/// An org learns nothing of what another has.
fn key(org: &OrgId, digest: &Digest) -> String {
    format!("{org}/{digest}")
}

impl Store {
    pub fn hold_snapshot(&self, org: &OrgId, id: &str) -> Result<Option<HeldBase>, StoreError> {
        Ok(self.hold(Name { org: org.as_str(), kind: KIND, name: id })?.map(|(listed, base, _pins)| {
            let Snapshot { id, digest, .. } = listed;
            HeldBase { base: Arc::new(Base { snapshot: Some((id, digest)), ..base }), _pins }
        }))
    }

    /// Nothing may change `upper` meanwhile, and `base` must be held.
    pub fn capture(&self, org: &OrgId, base: Option<&Base>, upper: BorrowedFd<'_>) -> Result<Captured, StoreError> {
        let (image, below) = (base.and_then(|base| base.image.clone()), base.map_or(&[][..], |base| &base.layers));
        let (changes, usage) = fingerprint(upper)?;
        let of_snapshot = base.and_then(|base| base.snapshot.as_ref()).map(|(_, digest)| digest);
        let digest = Digest::of_json(&(of_snapshot.or(image.as_ref().map(|image| &image.content_digest)), changes));

        let own = image.as_ref().map_or(0, |image| image.layers);
        let (kept, merged) = below.split_at(if below.len() - own < DEPTH_MAX { below.len() } else { own });
        let mut stack = self.layers.pin(|_| Ok(kept.to_vec()))?;
        let draft = if stack.push_known(&key(org, &digest))? {
            None
        } else {
            let RunUsage { bytes, files } = self.layers.usage(merged)?;
            let mut arrival = self.begin_upload(org);
            self.admit_piece(&mut arrival, usage.bytes + bytes + (usage.files + files) * self.space()?.file_bytes)?;
            let draft = self.layers.draft(None)?;
            merged.iter().try_for_each(|layer| copy_tree(self.layers.folder(*layer)?.as_fd(), &draft))?;
            copy_tree(upper, &draft)?;
            Some(draft)
        };
        Ok(Captured { org: org.clone(), digest, image, stack, draft })
    }

    /// The sandbox may go on meanwhile.
    pub fn put_snapshot(&self, captured: Captured, id: SnapshotId, profile: String) -> Result<Snapshot, StoreError> {
        let Captured { org, digest, image, mut stack, draft } = captured;
        draft.map_or(Ok(()), |draft| stack.push(&draft, &key(&org, &digest), &org))?;
        let RunUsage { bytes, files } =
            self.layers.usage(&stack.ids()[image.as_ref().map_or(0, |image| image.layers)..])?;
        let snapshot = Snapshot {
            id,
            org_id: org,
            digest,
            image: image.as_ref().map(|image| image.name.clone()),
            profile,
            bytes,
            files,
            created_at: now(),
            host: None,
        };
        let name = Name { org: snapshot.org_id.as_str(), kind: KIND, name: snapshot.id.as_str() };
        self.publish(name, &snapshot, image.as_ref(), &stack).map(|()| snapshot)
    }

    pub fn snapshots(&self, org: &OrgId) -> Result<Vec<Snapshot>, StoreError> {
        self.listed(org, KIND)
    }

    pub fn remove_snapshot(&self, org: &OrgId, id: &SnapshotId) -> Result<(), StoreError> {
        let was_there = self.withdraw(Name { org: org.as_str(), kind: KIND, name: id.as_str() })?;
        was_there.then_some(()).ok_or_else(|| StoreError::NotFound(format!("the org {org} has no snapshot `{id}`")))
    }
}
