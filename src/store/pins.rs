//! The files that an org's operations and downloads hold open. Deleting one frees nothing until they end.

use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use parking_lot::Mutex;
use protocol::wire::{OpKey, OrgId};

use super::blobs::BlobId;
use super::{Store, StoreError};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Pinned {
    Input(BlobId),
    Download { inode: u64 },
}

#[derive(Default)]
struct OrgPins {
    holders: HashMap<Pinned, usize>,
    /// Each file counts once.
    bytes: u64,
}

type Orgs = Arc<Mutex<HashMap<OrgId, OrgPins>>>;

#[derive(Default)]
pub(super) struct Pins {
    orgs: Orgs,
    inputs: Mutex<HashMap<OpKey, Vec<Pin>>>,
}

/// Counts some files, each with its bytes, until it is dropped.
pub struct Pin {
    orgs: Orgs,
    org: OrgId,
    files: Vec<(Pinned, u64)>,
}

impl Pins {
    fn pin(&self, org: &OrgId, files: Vec<(Pinned, u64)>) -> Pin {
        let mut orgs = self.orgs.lock();
        let own = orgs.entry(org.clone()).or_default();
        for (file, bytes) in &files {
            let holders = own.holders.entry(*file).or_default();
            own.bytes += if *holders == 0 { *bytes } else { 0 };
            *holders += 1;
        }
        Pin { orgs: Arc::clone(&self.orgs), org: org.clone(), files }
    }

    pub fn pin_inputs(&self, operation: &OpKey, files: Vec<(Pinned, u64)>) {
        let pin = self.pin(&operation.run.org, files);
        self.inputs.lock().entry(operation.clone()).or_default().push(pin);
    }

    pub fn bytes_of(&self, org: &OrgId) -> u64 {
        self.orgs.lock().get(org).map_or(0, |own| own.bytes)
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        let mut orgs = self.orgs.lock();
        let Some(own) = orgs.get_mut(&self.org) else { return };
        for (file, bytes) in &self.files {
            match own.holders.get_mut(file) {
                Some(holders @ 2..) => *holders -= 1,
                // A state's file may have another length by now.
                _ => own.bytes = own.holders.remove(file).map_or(own.bytes, |_| own.bytes.saturating_sub(*bytes)),
            }
        }
        if own.holders.is_empty() {
            orgs.remove(&self.org);
        }
    }
}

impl Store {
    pub fn pin_download(&self, org: &OrgId, file: &File) -> Result<Pin, StoreError> {
        let found = file.metadata()?;
        Ok(self.pins.pin(org, vec![(Pinned::Download { inode: found.ino() }, found.blocks() * 512)]))
    }

    /// To be called once the operation's workspace is gone.
    pub fn unpin_inputs(&self, operation: &OpKey) {
        let pins = self.pins.inputs.lock().remove(operation);
        drop(pins);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_counts_once_and_until_its_last_holder_ends() {
        let (pins, org) = (Pins::default(), "org".parse().unwrap());
        let first = pins.pin(&org, vec![(Pinned::Input(1), 10), (Pinned::Input(2), 5)]);
        let second = pins.pin(&org, vec![(Pinned::Input(1), 10)]);
        assert_eq!((pins.bytes_of(&org), pins.bytes_of(&"other".parse().unwrap())), (15, 0));
        drop(first);
        assert_eq!(pins.bytes_of(&org), 10);
        drop(second);
        assert!(pins.orgs.lock().is_empty());
    }
}
