//! Files that enter a run's store together or not at all.

use std::collections::BTreeMap;

use rusqlite::Connection;

use super::blobs::{BlobId, Pending, Staged};
use super::index::{self, Holding, Queries, Write, integer};
use super::{PATHS_MAX_BYTES, Store, StoreError, new_folders, now_ms};
use crate::controls::{Step, checkpoint};
use crate::wire::{Artifact, ArtifactPath, Digest, RunKey};

struct Added {
    blob: Pending,
    bytes: u64,
    hash: Digest,
    executable: bool,
}

/// Dropping a batch discards it.
pub struct Batch<'a> {
    pub(super) store: &'a Store,
    pub(super) run: RunKey,
    files: BTreeMap<ArtifactPath, Added>,
    bytes: u64,
    path_bytes: usize,
    failure: Option<StoreError>,
}

impl<'a> Batch<'a> {
    pub(super) fn new(store: &'a Store, run: RunKey) -> Self {
        Self { store, run, files: BTreeMap::new(), bytes: 0, path_bytes: 0, failure: None }
    }

    /// Adds a file, in place of an earlier one of that path. If it cannot be stored, `commit` says so.
    pub fn add(&mut self, path: ArtifactPath, file: Staged, executable: bool) {
        if let Err(error) = self.try_add(path, file, executable) {
            self.failure.get_or_insert(error);
        }
    }

    pub(super) fn try_add(&mut self, path: ArtifactPath, file: Staged, executable: bool) -> Result<(), StoreError> {
        let (bytes, path_bytes) = (file.len(), path.as_str().len());
        let (blob, hash, _) = file.seal(executable)?;
        match self.files.insert(path, Added { blob, bytes, hash, executable }) {
            Some(replaced) => self.bytes -= replaced.bytes,
            None => self.path_bytes += path_bytes,
        }
        self.bytes += bytes;
        Ok(())
    }

    /// Refuses one more file that could not be committed beside `held`, before it is copied.
    pub(super) fn check_room(&self, held: Holding, path: &ArtifactPath, bytes: u64) -> Result<(), StoreError> {
        if self.path_bytes + path.as_str().len() > PATHS_MAX_BYTES {
            return Err(StoreError::Full("the files' paths add up to more than 16 MiB; narrow `outputs`".into()));
        }
        self.store.check_limits(held.files + self.files.len() as u64 + 1, held.bytes + self.bytes + bytes)
    }

    /// Takes out the files at or under a path, and says whether there were any.
    pub fn withdraw(&mut self, path: &ArtifactPath) -> bool {
        let withdrawn = self.files.extract_if(.., |added, _| added.is_within(path.as_str()));
        withdrawn.map(|(_, file)| self.bytes -= file.bytes).count() > 0
    }

    /// Stores all the files, replacing those of the same paths, and returns them sorted by path once they are on disk.
    pub fn commit(self) -> Result<Vec<Artifact>, StoreError> {
        if let Some(error) = self.failure {
            return Err(error);
        }
        if self.files.is_empty() {
            return Ok(Vec::new());
        }
        self.store.check_disk(0)?;
        self.store.blobs.persist(&self.files.values().map(|file| file.blob.id).collect::<Vec<_>>())?;
        checkpoint(Step::Persist).map_err(std::io::Error::other)?;
        let replaced = self.store.index.write(Write::Addition, |index| self.record(index))?;
        let _ = checkpoint(Step::Index);
        let stored = self.files.into_iter().map(|(path, Added { mut blob, bytes, hash, executable })| {
            blob.indexed = true;
            Artifact { path, bytes, hash, executable, attributes: Default::default() }
        });
        let stored = stored.collect();
        self.store.purge_garbage(&replaced);
        Ok(stored)
    }

    /// Enters the files in the index, and returns the blobs that they replace.
    fn record(&self, index: &Connection) -> Result<Vec<BlobId>, StoreError> {
        let mut held = match index::holding(index, &self.run)? {
            Some(held) => held,
            None => {
                index.run("INSERT INTO runs (name, used_ms) VALUES (?, ?)", (index::run_name(&self.run), now_ms()))?;
                Holding { id: index.last_insert_rowid(), ..Holding::default() }
            }
        };
        let (mut previous, mut replaced) = ("", Vec::new());
        for (path, file) in &self.files {
            check_clash(index, held.id, previous, path.as_str())?;
            replaced.extend(discard(index, &mut held, path)?);
            let (bytes, hash) = (file.bytes.cast_signed(), file.hash.as_str());
            let row = (held.id, path.as_str(), file.blob.id, bytes, hash, file.executable);
            index.run("INSERT INTO artifacts VALUES (?, ?, ?, ?, ?, ?)", row)?;
            (held.files, held.bytes, previous) = (held.files + 1, held.bytes + file.bytes, path.as_str());
        }
        self.store.check_limits(held.files, held.bytes)?;
        index::set_holding(index, held)?;
        Ok(replaced)
    }
}

/// The folders that `path` shares with `previous` are known to be sound.
fn check_clash(index: &Connection, run: i64, previous: &str, path: &str) -> Result<(), StoreError> {
    for folder in new_folders(previous, path) {
        if index::find(index, run, folder)?.is_some() {
            return Err(StoreError::file_and_folder(folder));
        }
    }
    let [after, before] = index::folder_bounds(path);
    let sql = "SELECT 1 FROM artifacts WHERE run = ? AND path > ? AND path < ?";
    match index.one(sql, (run, after, before), integer)? {
        Some(_) => Err(StoreError::file_and_folder(path)),
        None => Ok(()),
    }
}

/// Turns an artifact into garbage, if there is one.
pub(super) fn discard(index: &Connection, held: &mut Holding, path: &ArtifactPath) -> rusqlite::Result<Option<BlobId>> {
    let Some(old) = index::find(index, held.id, path.as_str())? else { return Ok(None) };
    index.run("DELETE FROM artifacts WHERE blob = ?", [old.blob])?;
    index.run("INSERT INTO garbage VALUES (?)", [old.blob])?;
    held.files -= 1;
    held.bytes -= old.artifact.bytes;
    Ok(Some(old.blob))
}
