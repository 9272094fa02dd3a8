//! Notes each run's last use, and finds what has expired. Nothing does unless a caller or the operator asked for it.

use std::collections::HashMap;
use std::time::Duration;

use parking_lot::Mutex;
use protocol::wire::RunKey;
use rusqlite::Connection;

use super::index::{self, Queries, Write, integer};
use super::removal::{delete_artifacts, delete_run, delete_staged, delete_state};
use super::users::{Hold, Role};
use super::{PAGE_ROWS, Store, StoreError, now_ms};

/// How soon a state that could not be removed is tried again.
const RETRY_MS: i64 = 10_000;
/// How long files wait for the operation that they were staged for, and the longest pause between two sweeps.
const HOUR_SECONDS: u64 = 3600;
/// How long they wait in a run that stays in use.
const STAGED_MAX_MS: i64 = 86_400_000;

/// When a sweep first saw files staged, by the run's name and the operation's id.
pub(super) type StagedSince = Mutex<HashMap<(String, String), i64>>;

/// One cause for something to expire.
struct Rule {
    /// Which rows of `runs` it is about.
    condition: &'static str,
    /// The column that its time counts from.
    clock: &'static str,
    lifetime_ms: i64,
    delete: fn(&Connection, &str) -> rusqlite::Result<()>,
}

impl Store {
    /// A use this soon after the last is not written down, so everything is kept this much longer.
    fn slack_ms(&self) -> i64 {
        let lifetimes = [self.limits.expire_seconds, self.limits.state_expire_seconds];
        (lifetimes.into_iter().flatten().fold(600, u64::min) * 100).cast_signed()
    }

    fn rules(&self) -> Vec<Rule> {
        let after_use = |seconds: Option<u64>, condition, delete| {
            let lifetime_ms = (seconds? * 1000).cast_signed() + self.slack_ms();
            Some(Rule { condition, clock: "used_ms", lifetime_ms, delete })
        };
        let has_state = "name IN (SELECT name FROM states WHERE NOT is_deleted)";
        let has_staged = "id IN (SELECT run FROM artifacts WHERE staged_for NOTNULL)";
        let is_void = "files = 0 AND expire_seconds ISNULL AND name NOT IN (SELECT name FROM states)";
        let rules = [
            Some(Rule { condition: "due_ms NOTNULL", clock: "due_ms", lifetime_ms: 0, delete: delete_run }),
            after_use(self.limits.expire_seconds, "files > 0", delete_artifacts),
            after_use(self.limits.state_expire_seconds, has_state, delete_state),
            after_use(Some(HOUR_SECONDS), has_staged, |index, name| delete_staged(index, name, None).map(drop)),
            after_use(Some(HOUR_SECONDS), is_void, delete_run),
        ];
        rules.into_iter().flatten().collect()
    }

    /// Enters an operation that is to be queued. While the hold lasts, its run is neither deleted nor expires.
    pub fn hold_run(&self, run: &RunKey) -> Result<Hold, StoreError> {
        self.users.enter(&index::run_name(run), Role::Operation)
    }

    /// An operation's first use of its run. It comes wholly after a deletion that had already begun.
    pub fn begin(&self, hold: &Hold, run: &RunKey, expire_seconds: Option<u64>) {
        hold.outlast(Role::Removal);
        self.touch(run);
        if let Some(Err(error)) = expire_seconds.map(|seconds| self.set_expiry(run, Some(seconds))) {
            tracing::warn!(%error, run = hold.name, "cannot note a run's expiry");
        }
    }

    /// Notes a use of a run, which puts off the expiry of its artifacts and its state.
    pub fn touch(&self, run: &RunKey) {
        let name = index::run_name(run);
        let note = || -> Result<(), StoreError> {
            let sql = "SELECT 1 FROM runs WHERE name = ?1 AND ?2 - used_ms > min(?3, ifnull(expire_seconds * 100, ?3))";
            if self.index.read().one(sql, (&name, now_ms(), self.slack_ms()), integer)?.is_none() {
                return Ok(());
            }
            self.index.write(Write::Upkeep, |index| Ok(note_use(index, &name)?))
        };
        if let Err(error) = note() {
            tracing::warn!(%error, run = name, "cannot note a run's use");
        }
    }

    /// From now on the run expires this long after its last use, or by the operator's rules alone.
    pub fn set_expiry(&self, run: &RunKey, seconds: Option<u64>) -> Result<(), StoreError> {
        let (name, wanted) = (index::run_name(run), seconds.map(u64::cast_signed));
        let sql = "SELECT expire_seconds FROM runs WHERE name = ? AND expire_seconds NOTNULL";
        let before = self.index.read().one(sql, [&name], integer)?;
        if before == wanted {
            return Ok(());
        }
        // A first expiry that a power cut undoes loses nothing, so a run's first operation waits for no sync.
        // A change must get through even on a full disk.
        self.index.write(if before.is_none() { Write::Upkeep } else { Write::Removal }, |index| {
            let sql = "INSERT INTO runs (name, used_ms, expire_seconds) VALUES (?1, ?2, ?3)
                       ON CONFLICT (name) DO UPDATE SET used_ms = ?2, expire_seconds = ?3";
            Ok(index.run(sql, (&name, now_ms(), wanted))?)
        })?;
        if seconds.is_some_and(|seconds| seconds < HOUR_SECONDS) {
            self.expires_sooner.notify_one();
        }
        Ok(())
    }

    /// Removes all that has expired. Until the time that is returned, or `expires_sooner`, nothing else does.
    pub fn expire(&self) -> Result<Duration, StoreError> {
        let mut wait_ms = (HOUR_SECONDS * 1000).cast_signed();
        for rule in self.rules() {
            wait_ms = wait_ms.min(self.apply(&rule)?);
        }
        self.delete_abandoned(now_ms())?;
        self.purge();
        if !self.states.purge()? {
            wait_ms = wait_ms.min(RETRY_MS);
        }
        Ok(Duration::from_millis(wait_ms.max(1).cast_unsigned()))
    }

    /// Staged files are not listed, so nobody else would free a busy run of those whose operation never came.
    pub(super) fn delete_abandoned(&self, now_ms: i64) -> Result<(), StoreError> {
        let sql = "SELECT DISTINCT name, staged_for FROM artifacts INDEXED BY staged_artifacts JOIN runs ON run = id
                   WHERE staged_for NOTNULL AND name NOTNULL";
        let staged: Vec<(String, String)> = self.index.read_many().all(sql, [], |row| row.try_into())?;
        let mut since = self.staged_since.lock();
        let before = std::mem::take(&mut *since);
        for key in staged {
            let first_seen = before.get(&key).copied().unwrap_or(now_ms);
            if now_ms - first_seen < STAGED_MAX_MS {
                since.insert(key, first_seen);
            } else {
                self.index.write(Write::Removal, |index| Ok(delete_staged(index, &key.0, Some(&key.1))?))?;
            }
        }
        Ok(())
    }

    /// Returns how long the rule has nothing more to do, even for what is stored later.
    fn apply(&self, Rule { condition, clock, lifetime_ms, delete }: &Rule) -> Result<i64, StoreError> {
        let (runs, due) = (format!("FROM runs WHERE name NOTNULL AND {condition}"), now_ms() - lifetime_ms);
        let due_runs = format!("SELECT name {runs} AND {clock} <= ? LIMIT ?");
        let is_still_due = format!("SELECT 1 {runs} AND {clock} <= ? AND name = ?");
        loop {
            let names: Vec<String> = self.index.read_many().all(&due_runs, [due, PAGE_ROWS], |row| row.get(0))?;
            if names.is_empty() {
                break;
            }
            let holds: Vec<_> = names.iter().map(|name| self.users.enter(name, Role::Removal)).collect();
            self.index.write(Write::Removal, |index| {
                for (name, hold) in names.iter().zip(&holds) {
                    if hold.is_err() {
                        note_use(index, name)?;
                    } else if index.one(&is_still_due, (due, name), integer)?.is_some() {
                        delete(index, name)?;
                    }
                }
                Ok(())
            })?;
        }
        let first = self.index.read_many().one(&format!("SELECT {clock} {runs} ORDER BY 1 LIMIT 1"), [], integer)?;
        let of_later_runs = Some(*lifetime_ms).filter(|lifetime| *lifetime > 0).unwrap_or(i64::MAX);
        Ok(first.map_or(of_later_runs, |since| (since - now_ms() + lifetime_ms).min(of_later_runs)))
    }
}

fn note_use(index: &Connection, name: &str) -> rusqlite::Result<()> {
    index.run("UPDATE runs SET used_ms = ? WHERE name = ?", (now_ms(), name)).map(drop)
}
