//! Notes each run's last use, and removes what has expired or was deleted.

use std::time::Duration;

use rusqlite::Connection;

use super::blobs::BlobId;
use super::index::{self, Queries, Write, integer};
use super::{PAGE_ROWS, Store, StoreError, now_ms};
use crate::wire::RunKey;

/// How soon a state that could not be removed is tried again.
const RETRY_MS: i64 = 10_000;

impl Store {
    /// A use this soon after the last is not written down, so everything is kept this much longer.
    fn slack_ms(&self) -> i64 {
        (self.limits.expire_seconds.min(self.limits.state_expire_seconds).min(600) * 100).cast_signed()
    }

    fn lifetime_ms(&self, seconds: u64) -> i64 {
        (seconds * 1000).cast_signed() + self.slack_ms()
    }

    /// Notes a use of a run, which puts off the expiry of its artifacts and its state.
    pub fn touch(&self, run: &RunKey) {
        let (name, now) = (index::run_name(run), now_ms());
        let note = || -> Result<(), StoreError> {
            let sql = "SELECT 1 FROM runs WHERE name = ?1 AND used_ms < ?2
                       UNION ALL SELECT 1 FROM states WHERE name = ?1 AND used_ms BETWEEN 1 AND ?2";
            if self.index.read().one(sql, (&name, now - self.slack_ms()), integer)?.is_none() {
                return Ok(());
            }
            self.index.write(Write::Upkeep, |index| {
                index.run("UPDATE runs SET used_ms = ?2 WHERE name = ?1", (&name, now))?;
                index.run("UPDATE states SET used_ms = ?2 WHERE name = ?1 AND used_ms > 0", (&name, now))?;
                Ok(())
            })
        };
        if let Err(error) = note() {
            tracing::warn!(%error, run = name, "cannot note a run's use");
        }
    }

    /// Removes the artifacts and states that have expired. Nothing, even if it is stored later, expires before the
    /// time that is returned.
    pub fn expire(&self) -> Result<Duration, StoreError> {
        let artifacts_ms = self.lifetime_ms(self.limits.expire_seconds);
        let state_ms = self.lifetime_ms(self.limits.state_expire_seconds);
        let sql = "UPDATE runs SET name = NULL, files = 0, bytes = 0 WHERE id IN
                   (SELECT id FROM runs WHERE used_ms <= ? AND name NOTNULL LIMIT ?)";
        let detach_page = |index: &Connection| Ok(index.run(sql, (now_ms() - artifacts_ms, PAGE_ROWS))?);
        while self.index.write(Write::Removal, detach_page)? > 0 {}
        self.purge();
        let all_removed = self.states.expire((now_ms() - state_ms).max(0))?;
        let wait_ms = |sql, lifetime_ms: i64| -> rusqlite::Result<i64> {
            let oldest = self.index.read().one(sql, [], integer)?;
            Ok(lifetime_ms - oldest.map_or(0, |used_ms| (now_ms() - used_ms).max(0)))
        };
        let artifacts = wait_ms("SELECT used_ms FROM runs WHERE name NOTNULL ORDER BY used_ms LIMIT 1", artifacts_ms)?;
        let state = wait_ms("SELECT used_ms FROM states WHERE used_ms > 0 ORDER BY used_ms LIMIT 1", state_ms)?;
        let retry = if all_removed { i64::MAX } else { RETRY_MS };
        Ok(Duration::from_millis(artifacts.min(state).min(retry).max(1).cast_unsigned()))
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
        let mut pages = blobs.chunks(PAGE_ROWS as usize);
        self.purged(pages.try_for_each(|page| self.remove_blobs(page, "DELETE FROM garbage WHERE blob = ?")));
    }

    pub(super) fn purge_runs(&self, deleted: &[i64]) {
        self.purged(deleted.iter().try_for_each(|run| {
            loop {
                let sql = "SELECT blob FROM artifacts WHERE run = ? LIMIT ?";
                let page = self.index.read().all(sql, [*run, PAGE_ROWS], integer)?;
                if page.is_empty() {
                    return self.forget(&[*run], "DELETE FROM runs WHERE id = ?");
                }
                self.remove_blobs(&page, "DELETE FROM artifacts WHERE blob = ?")?;
            }
        }));
    }

    fn purged(&self, outcome: Result<(), StoreError>) {
        if let Err(error) = outcome {
            tracing::warn!(%error, "cannot remove deleted artifacts yet");
        }
        self.index.restore_reserve();
    }

    /// A page at a time, so that other writers get their turn.
    fn remove_blobs(&self, page: &[BlobId], forget: &str) -> Result<(), StoreError> {
        self.readers.outlast();
        page.iter().try_for_each(|&blob| self.blobs.remove(blob))?;
        self.forget(page, forget)
    }

    fn forget(&self, ids: &[i64], sql: &str) -> Result<(), StoreError> {
        self.index.write(Write::Upkeep, |index| Ok(ids.iter().try_for_each(|id| index.run(sql, [id]).map(drop))?))
    }
}
