//! Finds the images that a call has saved.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use client::{Entry, EntryKind, Error, SandboxFiles};
use protocol::wire::Nanoseconds;

use super::content::is_named_like_an_image;
use super::tree::{Tree, depth};
use super::workplace::{OUTPUT, STATE};

/// The images that are not news, with their sizes and times.
#[derive(Default)]
pub struct Seen {
    versions: BTreeMap<String, (u64, Nanoseconds)>,
    has_looked: bool,
}

impl Seen {
    /// What was there before the first call is not its doing.
    pub async fn catch_up(&mut self, files: &SandboxFiles) {
        if !self.has_looked {
            let _ = self.new_images(files).await;
        }
    }

    /// Whether it is news.
    pub fn note(&mut self, file: &Entry) -> bool {
        let version = (file.bytes, file.modified_ns);
        let is_image = file.kind == EntryKind::File && is_named_like_an_image(&file.path);
        is_image && self.versions.insert(file.path.clone(), version) != Some(version)
    }

    /// Outputs come first, then those nearest the top, and then the newest.
    pub async fn new_images(&mut self, files: &SandboxFiles) -> Result<Vec<String>, Error> {
        let (outputs, state) = tokio::try_join!(Tree::read(files, OUTPUT), Tree::read(files, STATE))?;
        let mut images: Vec<_> =
            outputs.entries.into_iter().chain(state.entries).filter(|file| self.note(file)).collect();
        images.sort_by_key(|file| (file.path.starts_with(STATE), depth(&file.path), Reverse(file.modified_ns)));
        self.has_looked = true;
        Ok(images.into_iter().map(|file| file.path).collect())
    }
}
