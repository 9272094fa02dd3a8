//! Tells cheaply whether a file or a folder has changed.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;

/// Changes whenever a file's content or a folder's entries can have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stamp(u64, u64, u64, i64, i64);

impl Stamp {
    pub fn of(metadata: &Metadata) -> Self {
        Self(metadata.dev(), metadata.ino(), metadata.len(), metadata.ctime(), metadata.ctime_nsec())
    }
}
