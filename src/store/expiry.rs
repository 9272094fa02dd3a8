//! Notes each run's last use, and removes what has expired or was deleted.

use std::time::Duration;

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
    pub fn expire(&self) -> Result<Option<Duration>, StoreError> {
        let artifacts_ms = self.lifetime_ms(self.limits.expire_seconds);
        let state_ms = self.lifetime_ms(self.limits.state_expire_seconds);
        let sql = "UPDATE runs SET name = NULL, files = 0, bytes = 0 WHERE id IN
                   (SELECT id FROM runs WHERE used_ms <= ? AND name NOTNULL LIMIT ?)";
        while self.index.write(Write::Removal, |index| Ok(index.run(sql, (now_ms() - artifacts_ms, PAGE_ROWS))?))? > 0 {
            self.purge();
        }
        self.purge();
        let all_removed = self.states.expire((now_ms() - state_ms).max(0))?;
        let wait_ms = |sql, lifetime_ms: i64| -> rusqlite::Result<i64> {
            let oldest = self.index.read().one(sql, [], integer)?;
            Ok(lifetime_ms - oldest.map_or(0, |used_ms| (now_ms() - used_ms).max(0)))
        };
        let artifacts = wait_ms("SELECT used_ms FROM runs WHERE name NOTNULL ORDER BY used_ms LIMIT 1", artifacts_ms)?;
        let state = wait_ms("SELECT used_ms FROM states WHERE used_ms > 0 ORDER BY used_ms LIMIT 1", state_ms)?;
        let retry = if all_removed { i64::MAX } else { RETRY_MS };
        Ok(Some(Duration::from_millis(artifacts.min(state).min(retry).max(1).cast_unsigned())))
    }

    /// Removes the blobs of replaced and deleted artifacts. What fails here is tried again the next time.
    pub(super) fn purge(&self) {
        if let Err(error) = self.purge_garbage().and_then(|()| self.purge_runs()) {
            tracing::warn!(%error, "cannot remove deleted artifacts yet");
        }
        self.index.restore_reserve();
    }

    fn purge_garbage(&self) -> Result<(), StoreError> {
        self.purge_blobs("SELECT blob FROM garbage LIMIT ?", "DELETE FROM garbage WHERE blob = ?")
    }

    fn purge_runs(&self) -> Result<(), StoreError> {
        if self.index.read().one("SELECT 1 FROM runs WHERE name ISNULL", [], integer)?.is_none() {
            return Ok(());
        }
        let select = "SELECT blob FROM runs CROSS JOIN artifacts ON run = id WHERE name ISNULL LIMIT ?";
        self.purge_blobs(select, "DELETE FROM artifacts WHERE blob = ?")?;
        let sql = "DELETE FROM runs WHERE name ISNULL AND NOT EXISTS (SELECT 1 FROM artifacts WHERE run = id)";
        self.index.write(Write::Upkeep, |index| Ok(index.run(sql, []).map(drop)?))
    }

    /// A page at a time, so that other writers get their turn.
    fn purge_blobs(&self, select: &str, forget: &str) -> Result<(), StoreError> {
        loop {
            let blobs = self.index.read().all(select, [PAGE_ROWS], integer)?;
            if blobs.is_empty() {
                return Ok(());
            }
            drop(self.blobs_in_use.write());
            blobs.iter().try_for_each(|&blob| self.blobs.remove(blob))?;
            self.index.write(Write::Upkeep, |index| {
                Ok(blobs.iter().try_for_each(|blob| index.run(forget, [blob]).map(drop))?)
            })?;
        }
    }
}
