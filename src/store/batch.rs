//! Entries that enter a run's store in one transaction. One that cannot costs no other its place.

use std::fs::File;
use std::io::Seek;

use controls::faults::{Step, checkpoint};
use protocol::wire::{Artifact, ArtifactPath, Node, OpId, RunKey, SkipReason};
use rusqlite::Connection;

use super::blobs::{BlobId, Pending};
use super::index::{self, Holding, Queries, Span, Write};
use super::item::{folder_node, symlink_node};
use super::{Content, Item, PATHS_MAX_BYTES, SkippedList, Store, StoreError, Upload, new_folders};

/// Which stored files an entry may take the place of. Folders and symlinks always give way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Replaces {
    NoFile,
    SamePath,
    /// Also one where it needs a folder, and all that lie under its own path.
    AllInTheWay,
}

struct Added {
    item: Item,
    blob: Option<Pending>,
    replaces: Replaces,
    staged_for: Option<OpId>,
}

/// Whether an entry was stored, and if not, why.
type Fate = Result<(), StoreError>;

/// Dropping a batch discards it.
pub struct Batch<'a> {
    store: &'a Store,
    run: RunKey,
    entries: Vec<Added>,
    bytes: u64,
    text_bytes: usize,
    pub skipped: SkippedList,
}

/// What became of a batch.
#[derive(Default)]
pub struct Committed {
    pub artifacts: Vec<Artifact>,
    pub nodes: Vec<Node>,
    pub skipped: SkippedList,
}

impl Committed {
    pub fn append(&mut self, other: Self) {
        self.artifacts.extend(other.artifacts);
        self.nodes.extend(other.nodes);
        self.skipped.append(other.skipped);
    }
}

impl Store {
    pub fn batch(&self, run: &RunKey) -> Batch<'_> {
        let skipped = SkippedList::default();
        Batch { store: self, run: run.clone(), entries: Vec::new(), bytes: 0, text_bytes: 0, skipped }
    }

    /// Stores one entry, and returns it once it is on disk.
    pub fn put_artifact(&self, run: &RunKey, upload: Upload) -> Result<Item, StoreError> {
        let mut batch = self.batch(run);
        batch.add(upload, Replaces::SamePath)?;
        let (item, fate) = batch.store_all()?.remove(0);
        fate.map(|()| item)
    }
}

impl Batch<'_> {
    pub(super) fn add(&mut self, upload: Upload, replaces: Replaces) -> Result<(), StoreError> {
        let (mode, Upload { path, content, attributes, staged_for, .. }) = (upload.mode(), upload);
        let (item, blob) = match content {
            Content::File(file) => {
                let (bytes, executable) = (file.len(), mode & 0o111 != 0);
                // An input is this very inode. Any sandbox must be able to read it, and none to write it.
                let shown = (mode | if executable { 0o555 } else { 0o444 }) & !0o002;
                let (blob, hash, _) = file.seal(shown, attributes.modified_ns)?;
                (Item::File(Artifact { path, bytes, hash, executable, attributes }), Some(blob))
            }
            Content::Folder => (Item::Node(folder_node(path, attributes)), None),
            Content::Symlink(target) => (Item::Node(symlink_node(path, &target, attributes)), None),
        };
        (self.bytes, self.text_bytes) = (self.bytes + item.bytes(), self.text_bytes + item.text_bytes());
        self.entries.push(Added { item, blob, replaces, staged_for });
        Ok(())
    }

    /// Adds what `make` gives, or notes that there is no room for it. What no run could hold is not even made.
    pub(super) fn offer(
        &mut self,
        path: &ArtifactPath,
        bytes: u64,
        replaces: Replaces,
        make: impl FnOnce(&Store) -> Result<Upload, StoreError>,
    ) -> Result<(), StoreError> {
        let added = if self.text_bytes + path.as_str().len() > PATHS_MAX_BYTES {
            Err(StoreError::Full("the files' paths add up to more than 16 MiB; narrow `outputs`".into()))
        } else {
            let room = self.store.check_limits(self.entries.len() as u64 + 1, self.bytes + bytes);
            room.and_then(|()| self.add(make(self.store)?, replaces))
        };
        match added {
            Err(StoreError::Full(why)) => self.skipped.note(path.as_str(), (SkipReason::StoreFull, why)),
            other => other?,
        }
        Ok(())
    }

    /// Adds a copy of a whole file, and returns its length.
    pub fn copy(&mut self, path: &ArtifactPath, mut file: &File) -> Result<u64, StoreError> {
        let len = file.metadata()?.len();
        file.rewind()?;
        let make = |store: &Store| Ok(Upload::new(path.clone(), store.stage_copy(file, len)?));
        self.offer(path, len, Replaces::AllInTheWay, make).map(|()| len)
    }

    /// Moves the entries that `is_chosen` picks into `folder`.
    pub fn move_into(&mut self, folder: &str, mut is_chosen: impl FnMut(&Item) -> bool) {
        self.entries.retain_mut(|Added { item, .. }| {
            if !is_chosen(item) {
                return true;
            }
            let moved = ArtifactPath::try_from(format!("{folder}/{}", item.path())).map(|path| *item.path_mut() = path);
            let why = |rule| (SkipReason::BadPath, format!("its path under `{folder}` {rule}"));
            moved.map_err(|rule| self.skipped.note(item.path().as_str(), why(rule))).is_ok()
        });
    }

    /// Stores all that can be stored, and returns once it is on disk.
    pub fn commit(mut self) -> Result<Committed, StoreError> {
        let fates = self.store_all()?;
        let mut committed = Committed { skipped: self.skipped, ..Committed::default() };
        for (item, fate) in fates {
            match (item, fate) {
                (Item::File(file), Ok(())) => committed.artifacts.push(file),
                (Item::Node(node), Ok(())) => committed.nodes.push(node),
                (item, Err(refusal)) => {
                    let is_full = matches!(refusal, StoreError::Full(_));
                    let reason = if is_full { SkipReason::StoreFull } else { SkipReason::Conflict };
                    committed.skipped.note(item.path().as_str(), (reason, refusal.to_string()));
                }
            }
        }
        Ok(committed)
    }

    fn store_all(&mut self) -> Result<Vec<(Item, Fate)>, StoreError> {
        let mut fates = self.shed_for_the_disk()?;
        if self.entries.is_empty() {
            return Ok(fates);
        }
        // Where not all fit, files matter more than their folders.
        self.entries.sort_by(|one, other| {
            (one.blob.is_none(), one.item.path()).cmp(&(other.blob.is_none(), other.item.path()))
        });
        let blobs: Vec<_> = self.entries.iter().filter_map(|entry| Some(entry.blob.as_ref()?.id)).collect();
        self.store.blobs.persist(&blobs)?;
        checkpoint(Step::Persist).map_err(std::io::Error::other)?;
        let (recorded, replaced) = self.store.index.write(Write::Addition, |index| self.record(index))?;
        let _ = checkpoint(Step::Index);
        for (Added { item, blob, .. }, fate) in self.entries.drain(..).zip(recorded) {
            blob.into_iter().for_each(|mut blob| blob.indexed = fate.is_ok());
            fates.push((item, fate));
        }
        self.store.purge_garbage(&replaced);
        Ok(fates)
    }

    /// Gives up the largest entries until the org is within its share of the disk.
    fn shed_for_the_disk(&mut self) -> Result<Vec<(Item, Fate)>, StoreError> {
        let mut shed = Vec::new();
        let mut spare =
            if self.entries.is_empty() { 0 } else { self.store.room_beside(&self.run.org, self.bytes, 0)? };
        if spare < 0 {
            self.entries.sort_by_key(|entry| entry.item.bytes());
        }
        while let Some(Added { item, .. }) = self.entries.pop_if(|_| spare < 0) {
            spare += item.bytes().cast_signed();
            shed.push((item, Err(self.store.no_room(0))));
        }
        Ok(shed)
    }

    /// Enters the entries in the index. Returns the fate of each, and the blobs that they replace.
    fn record(&self, index: &Connection) -> Result<(Vec<Fate>, Vec<BlobId>), StoreError> {
        let held = index::enter_run(index, &index::run_name(&self.run))?;
        let mut recorder = Recorder { store: self.store, index, held, previous: "", replaced: Vec::new() };
        let mut fates = self.entries.iter().map(|entry| recorder.enter(entry)).collect::<Result<Vec<_>, _>>()?;
        // A later entry may have replaced something larger.
        for (entry, fate) in self.entries.iter().zip(&mut fates).filter(|(_, fate)| fate.is_err()) {
            *fate = recorder.enter(entry)?;
        }
        index::set_holding(index, recorder.held)?;
        Ok((fates, recorder.replaced))
    }
}

struct Recorder<'a> {
    store: &'a Store,
    index: &'a Connection,
    held: Holding,
    /// The last path that was entered. Nothing is in the way of its folders.
    previous: &'a str,
    replaced: Vec<BlobId>,
}

impl<'a> Recorder<'a> {
    /// An entry that is refused changes nothing.
    fn enter(&mut self, entry: &'a Added) -> rusqlite::Result<Fate> {
        let (index, item, path) = (self.index, &entry.item, entry.item.path().as_str());
        let is_strong = entry.replaces == Replaces::AllInTheWay;
        let mut in_the_way = vec![(path, Span::at(path), entry.replaces != Replaces::NoFile)];
        in_the_way.extend((!item.is_folder()).then(|| (path, Span::under(path), is_strong)));
        for folder in new_folders(self.previous, path) {
            if index::find(index, self.held.id, folder)?.is_some_and(|found| !found.item.is_folder()) {
                in_the_way.push((folder, Span::at(folder), is_strong));
            }
        }
        let (mut files, mut bytes, mut taken) = (self.held.files + 1, self.held.bytes + item.bytes(), Vec::new());
        for (place, span, may_replace_files) in in_the_way {
            let found = index::tally(index, self.held.id, &span)?;
            if entry.staged_for.is_some() && found.staged < found.entries {
                return Ok(Err(StoreError::Clash(format!(
                    "`{place}` is stored for good; stage it under another path"
                ))));
            }
            if found.files > 0 && !may_replace_files {
                return Ok(Err(if entry.replaces == Replaces::NoFile {
                    StoreError::Clash(format!("it is a symlink that leads outside, so the stored `{place}` stays"))
                } else {
                    StoreError::file_and_folder(place)
                }));
            }
            (files, bytes) = (files - found.entries, bytes - found.bytes);
            taken.extend((found.entries > 0).then_some(span));
        }
        // A run that is over a lowered limit may still shrink.
        let grown = |now: u64, before: u64| if now > before { now } else { 0 };
        if let Err(full) = self.store.check_limits(grown(files, self.held.files), grown(bytes, self.held.bytes)) {
            return Ok(Err(full));
        }
        for span in taken {
            self.replaced.extend(index::discard(index, &mut self.held, &span)?);
        }
        let row = (
            self.held.id,
            path,
            entry.blob.as_ref().map(|blob| blob.id),
            item.bytes().cast_signed(),
            item.file().map(|file| file.hash.as_str()),
            item.file().is_some_and(|file| file.executable),
            item.target(),
            item.attributes().mode,
            item.attributes().modified_ns.map(|time| time.0),
            entry.staged_for.as_ref().map(OpId::as_str),
        );
        index.run("INSERT INTO artifacts VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", row)?;
        (self.held.files, self.held.bytes, self.previous) = (files, bytes, path);
        Ok(Ok(()))
    }
}
