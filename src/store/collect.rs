//! Copies the regular files of a hostile folder into a batch.

use std::collections::BTreeMap;
use std::io;
use std::ops::Bound;
use std::os::fd::BorrowedFd;

use super::index::{self, Holding};
use super::{Batch, StoreError, new_folders};
use crate::controls::{Layer, without};
use crate::host::tree::{self, Entry, Kind, Modes, Visitor};
use crate::wire::{ArtifactPath, SkipReason, Skipped};

const DEPTH_MAX: usize = 128;
const SKIPPED_MAX: usize = 100;
const SKIPPED_PATH_MAX_BYTES: usize = 512;

#[derive(Clone, Copy, Debug)]
pub struct Collect<'a> {
    /// The folder of the store that the files go to. With one they are logs: they may land under `.logs`, and those
    /// for which the run has no room are skipped.
    pub prefix: Option<&'a str>,
    /// The files and folders to take, if not all.
    pub only: Option<&'a [ArtifactPath]>,
    /// Caps the sum of the files' lengths, which holes and hard links can raise above any quota.
    pub max_bytes: u64,
}

impl Batch<'_> {
    /// Adds the regular files under `dir`, where nothing may be writing, and returns what was left out.
    pub fn collect(&mut self, dir: BorrowedFd, what: Collect) -> Result<Vec<Skipped>, StoreError> {
        if what.only.is_some_and(<[_]>::is_empty) {
            return Ok(Vec::new());
        }
        let wanted = what.only.map(|only| only.iter().map(|path| (path.as_str(), false)).collect());
        let skipped = SkippedList::default();
        let bytes_left = if without(Layer::Collection) { u64::MAX } else { what.max_bytes };
        let mut collector = Collector { batch: self, what, wanted, bytes_left, skipped };
        tree::walk(dir, Modes::Override, &mut collector)?;
        for (path, _) in collector.wanted.iter().flatten().filter(|(_, seen)| !**seen) {
            collector
                .skipped
                .note(path.as_bytes(), (SkipReason::Missing, "the program made no such file or folder".into()));
        }
        Ok(collector.skipped.finish())
    }
}

struct Collector<'a, 'store> {
    batch: &'a mut Batch<'store>,
    what: Collect<'a>,
    /// Each path that was asked for, and whether it was seen.
    wanted: Option<BTreeMap<&'a str, bool>>,
    bytes_left: u64,
    skipped: SkippedList,
}

impl Collector<'_, '_> {
    /// Whether a path is asked for, lies in a folder that is, or is on the way to one.
    fn wants(&mut self, entry: &Entry) -> bool {
        let Some(wanted) = &mut self.wanted else { return true };
        let path = String::from_utf8_lossy(entry.path);
        if let Some(seen) = wanted.get_mut(&*path) {
            *seen = true;
            return true;
        }
        let [after, before] = index::folder_bounds(&path);
        let inside = (Bound::Excluded(&*after), Bound::Excluded(&*before));
        (entry.kind != Kind::File && wanted.range::<str, _>(inside).next().is_some())
            || new_folders("", &path).any(|folder| wanted.contains_key(folder))
    }

    fn copy(&mut self, entry: &Entry, path: ArtifactPath) -> Result<(), StoreError> {
        let (file, stat) = tree::open_file(entry.parent, entry.name, Modes::Override)?;
        let len = stat.st_size.cast_unsigned();
        let Some(bytes_left) = self.bytes_left.checked_sub(len) else {
            let most = self.what.max_bytes;
            let why = format!("its {len} bytes would take the files past {most} bytes in all");
            self.skipped.note(entry.path, (SkipReason::TooLarge, why));
            return Ok(());
        };
        let mut add = || {
            let held = self.held()?;
            self.batch.check_room(held, &path, len)?;
            let mut staged = self.batch.store.stage()?;
            staged.copy_from(&file, len)?;
            self.batch.try_add(path.clone(), staged, stat.st_mode & 0o111 != 0)
        };
        match add() {
            Ok(()) => self.bytes_left = bytes_left,
            Err(StoreError::Full(reason)) if self.what.prefix.is_some() => {
                self.skipped.note(path.as_str().as_bytes(), (SkipReason::StoreFull, reason))
            }
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// What is sure to stay beside the batch. Outputs may replace anything, and logs replace nothing.
    fn held(&self) -> rusqlite::Result<Holding> {
        let held = self.what.prefix.map(|_| index::holding(&self.batch.store.index.read(), &self.batch.run));
        Ok(held.transpose()?.flatten().unwrap_or_default())
    }
}

impl Visitor for Collector<'_, '_> {
    type Error = StoreError;

    fn visit(&mut self, entry: &Entry) -> Result<bool, StoreError> {
        if !self.wants(entry) {
            return Ok(false);
        }
        match artifact_path(entry, self.what.prefix) {
            Err(why) => self.skipped.note(entry.path, why),
            Ok(path) if self.what.prefix.is_none() && path.is_reserved() => {
                self.skipped.note(entry.path, (SkipReason::BadPath, "the name is reserved for logs".into()));
            }
            Ok(_) if entry.kind == Kind::Folder => return Ok(true),
            Ok(path) => self.copy(entry, path)?,
        }
        Ok(false)
    }

    fn leave(&mut self, _: &Entry, entered: io::Result<()>) -> Result<(), StoreError> {
        Ok(entered?)
    }
}

/// Why an entry is left out, as a code and in words.
pub(super) type Why = (SkipReason, String);

/// The path under which a file or folder can be shown to a caller, or why it cannot.
pub(super) fn artifact_path(entry: &Entry, prefix: Option<&str>) -> Result<ArtifactPath, Why> {
    let bad_path = |why| (SkipReason::BadPath, why);
    match entry.kind {
        Kind::Symlink => return Err((SkipReason::Symlink, "it is a symlink".into())),
        Kind::Special => return Err((SkipReason::NotRegular, "it is not a regular file".into())),
        Kind::Folder if entry.depth >= DEPTH_MAX => {
            return Err(bad_path(format!("it is more than {DEPTH_MAX} folders deep")));
        }
        Kind::File | Kind::Folder => {}
    }
    let path = str::from_utf8(entry.path).map_err(|_| bad_path("its path must be valid UTF-8".into()))?;
    let path = prefix.map_or_else(|| path.to_owned(), |prefix| format!("{prefix}/{path}"));
    path.try_into().map_err(|rule| bad_path(format!("its path {rule}")))
}

/// The first entries that were left out, and a count of the rest.
#[derive(Default)]
pub(super) struct SkippedList {
    first: Vec<Skipped>,
    more: u64,
}

impl SkippedList {
    pub fn note(&mut self, path: &[u8], (reason, message): Why) {
        if self.first.len() == SKIPPED_MAX {
            self.more += 1;
            return;
        }
        let shown = String::from_utf8_lossy(&path[..path.len().min(SKIPPED_PATH_MAX_BYTES)]);
        self.first.push(Skipped::new(shown.replace(char::is_control, "\u{fffd}"), reason, message));
    }

    pub fn finish(mut self) -> Vec<Skipped> {
        self.first.sort_by(|one, other| one.path.cmp(&other.path));
        if self.more > 0 {
            self.first.push(Skipped::new("", SkipReason::More, format!("and {} more", self.more)));
        }
        self.first
    }
}
