//! Deletes in two steps: the index first, and then the files that it no longer names.

use protocol::wire::{ArtifactPath, OpKey, RunKey};
use rusqlite::Connection;

use super::blobs::BlobId;
use super::index::{self, Queries, Span, Write, integer};
use super::users::Role;
use super::{PAGE_ROWS, Store, StoreError, no_artifact};

pub fn delete_run(index: &Connection, name: &str) -> rusqlite::Result<()> {
    delete_state(index, name)?;
    index.run("UPDATE runs SET name = NULL, files = 0, bytes = 0 WHERE name = ?", [name]).map(drop)
}

pub fn delete_state(index: &Connection, name: &str) -> rusqlite::Result<()> {
    index.run("UPDATE states SET is_deleted = 1 WHERE name = ?", [name]).map(drop)
}

/// The run goes on in a new row, with its last use and its expiry.
pub fn delete_artifacts(index: &Connection, name: &str) -> rusqlite::Result<()> {
    let old =
        index.all("UPDATE runs SET name = NULL, files = 0, bytes = 0 WHERE name = ? RETURNING id", [name], integer)?;
    let sql =
        "INSERT INTO runs (name, used_ms, expire_seconds) SELECT ?, used_ms, expire_seconds FROM runs WHERE id = ?";
    old.iter().try_for_each(|id| index.run(sql, (name, id)).map(drop))
}

/// Deletes what is staged for one operation, or for any, and returns its blobs.
pub fn delete_staged(index: &Connection, name: &str, operation: Option<&str>) -> rusqlite::Result<Vec<BlobId>> {
    let (mut held, mut blobs) = (index::holding(index, name)?.unwrap_or_default(), Vec::new());
    let sql = "SELECT path FROM artifacts INDEXED BY staged_artifacts
               WHERE run = ? AND staged_for NOTNULL AND staged_for = ifnull(?, staged_for)";
    for path in index.all(sql, (held.id, operation), |row| row.get::<_, String>(0))? {
        blobs.extend(index::discard(index, &mut held, &Span::at(&path))?);
    }
    index::set_holding(index, held).map(|_| blobs)
}

impl Store {
    /// Removes a file or a node. What lies in a folder stays.
    pub fn remove_artifact(&self, run: &RunKey, path: &ArtifactPath) -> Result<(), StoreError> {
        self.touch(run);
        let blobs = self.index.write(Write::Removal, |index| {
            let mut held = index::holding(index, &index::run_name(run))?.unwrap_or_default();
            index::find(index, held.id, path.as_str())?.ok_or_else(|| no_artifact(run, path))?;
            let blobs = index::discard(index, &mut held, &Span::at(path.as_str()))?;
            index::set_holding(index, held)?;
            Ok(blobs)
        })?;
        self.purge_garbage(&blobs);
        Ok(())
    }

    /// Removes what was staged for an operation. If that fails, it expires in an hour.
    pub fn remove_staged(&self, operation: &OpKey) {
        let (name, id) = (index::run_name(&operation.run), operation.id.as_str());
        let remove = || -> Result<(), StoreError> {
            let sql = "SELECT 1 FROM runs JOIN artifacts INDEXED BY staged_artifacts ON run = id
                       WHERE name = ? AND staged_for = ?";
            if self.index.read().one(sql, (&name, id), integer)?.is_some() {
                self.purge_garbage(
                    &self.index.write(Write::Removal, |index| Ok(delete_staged(index, &name, Some(id))?))?,
                );
            }
            Ok(())
        };
        if let Err(error) = remove() {
            tracing::warn!(%error, run = name, id, "cannot remove an operation's staged files yet");
        }
    }

    /// Removes all that a run holds, and its expiry. Nothing goes while one of its operations is queued or running.
    pub fn remove_run(&self, run: &RunKey) -> Result<(), StoreError> {
        let name = index::run_name(run);
        let hold = self.users.enter(&name, Role::Removal)?;
        let sql = "SELECT 1 FROM runs WHERE name = ?1 AND files > 0 UNION ALL SELECT 1 FROM states WHERE name = ?1";
        let is_empty = self.index.read().one(sql, [&name], integer)?.is_none();
        // A run that only had an expiry, as after most single commands, goes without a sync.
        let sql = "DELETE FROM runs WHERE name = ?1 AND files = 0 AND name NOT IN (SELECT name FROM states)";
        if is_empty && self.index.write(Write::Upkeep, |index| Ok(index.run(sql, [&name])?)).is_ok() {
            return Ok(());
        }
        let deleted = self.index.write(Write::Removal, |index| {
            let held = index::holding(index, &name)?;
            delete_run(index, &name)?;
            Ok(held)
        })?;
        drop(hold);
        let removed = self.states.finish_removal(&name);
        self.purge_runs(deleted.map(|held| held.id).as_slice());
        removed
    }

    /// Removes the blobs of every replaced or deleted artifact, also those whose removal failed before.
    pub(super) fn purge(&self) {
        let listed = |sql| {
            let ids = self.index.read().all(sql, [], integer);
            ids.inspect_err(|error| tracing::error!(%error, "cannot read the index")).unwrap_or_default()
        };
        self.purge_garbage(&listed("SELECT blob FROM garbage"));
        self.purge_runs(&listed("SELECT id FROM runs WHERE name ISNULL"));
    }

    pub(super) fn purge_garbage(&self, blobs: &[BlobId]) {
        self.purged(blobs.chunks(PAGE_ROWS as usize).try_for_each(|page| {
            self.remove_blobs(page.iter().copied())?;
            let forget = |index: &Connection, blob| index.run("DELETE FROM garbage WHERE blob = ?", [blob]).map(drop);
            self.index.write(Write::Upkeep, |index| Ok(page.iter().try_for_each(|blob| forget(index, *blob))?))
        }));
    }

    /// A page at a time, so that other writers get their turn.
    fn purge_runs(&self, deleted: &[i64]) {
        self.purged(deleted.iter().try_for_each(|&run| {
            loop {
                let sql = "SELECT path, blob FROM artifacts WHERE run = ? ORDER BY path LIMIT ?";
                let page: Vec<(String, Option<BlobId>)> =
                    self.index.read().all(sql, [run, PAGE_ROWS], |row| row.try_into())?;
                let Some((last, _)) = page.last() else {
                    let forget = |index: &Connection| Ok(index.run("DELETE FROM runs WHERE id = ?", [run])?);
                    return self.index.write(Write::Upkeep, forget).map(drop);
                };
                self.remove_blobs(page.iter().filter_map(|(_, blob)| *blob))?;
                let sql = "DELETE FROM artifacts WHERE run = ? AND path <= ?";
                self.index.write(Write::Upkeep, |index| Ok(index.run(sql, (run, last))?))?;
            }
        }));
    }

    fn purged(&self, outcome: Result<(), StoreError>) {
        if let Err(error) = outcome {
            tracing::warn!(%error, "cannot remove deleted artifacts yet");
        }
        self.index.restore_reserve();
    }

    fn remove_blobs(&self, mut blobs: impl Iterator<Item = BlobId>) -> nix::Result<()> {
        self.readers.outlast();
        blobs.try_for_each(|blob| self.blobs.remove(blob))
    }
}
