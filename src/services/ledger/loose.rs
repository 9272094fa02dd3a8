//! The runs that have had nothing but uploads, and so may still move to the host of what their first operation needs.

use std::time::{Duration, SystemTime};

use protocol::wire::{OpId, RunKey};

use super::database::Param::{Int, Text};
use super::database::{Database, Param, micros};
use super::runs;

/// A move that is not renewed for this long is taken to have lost its gateway.
pub const LEASE: Duration = Duration::from_secs(60);
const STAGED_MAX: usize = 256;

/// What a host's lists do not show of a run, and a move must carry along.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Unlisted {
    /// The operations that it has staged files for.
    pub staged_for: Vec<OpId>,
    pub expire_seconds: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Loose {
    pub unlisted: Unlisted,
    /// When the lease of a move ends, which also names that move. 0 if there is none.
    lease_us: i64,
}

impl Loose {
    pub fn is_moving(&self) -> bool {
        self.lease_us > micros(SystemTime::now())
    }
}

fn params(run: &RunKey) -> [Param<'_>; 2] {
    [run.org.as_str(), run.run.as_str()].map(Text)
}

pub fn find(database: &mut dyn Database, run: &RunKey) -> anyhow::Result<Option<Loose>> {
    let sql = "SELECT staged_for, expire_seconds, lease_us FROM loose_runs WHERE org = $1 AND run = $2";
    let Some(row) = database.query(sql, &params(run))?.pop() else { return Ok(None) };
    let staged_for = row.text(0)?.split_whitespace().map(str::parse).collect::<Result<_, _>>()?;
    let expire_seconds = u64::try_from(row.int(1)?).ok().filter(|seconds| *seconds > 0);
    Ok(Some(Loose { unlisted: Unlisted { staged_for, expire_seconds }, lease_us: row.int(2)? }))
}

/// Places a new run for an upload.
pub fn place(database: &mut dyn Database, run: &RunKey, proposed: &str) -> anyhow::Result<()> {
    if runs::host_of(database, run)?.is_none() {
        runs::insert(database, run, proposed)?;
        database.query("INSERT INTO loose_runs (org, run) VALUES ($1, $2) ON CONFLICT DO NOTHING", &params(run))?;
    }
    Ok(())
}

pub fn update(database: &mut dyn Database, run: &RunKey, unlisted: &Unlisted) -> anyhow::Result<()> {
    if unlisted.staged_for.len() > STAGED_MAX {
        return fix(database, run);
    }
    let ([org, name], staged) =
        (params(run), unlisted.staged_for.iter().map(OpId::as_str).collect::<Vec<_>>().join(" "));
    let sql = "UPDATE loose_runs SET staged_for = $3, expire_seconds = $4 WHERE org = $1 AND run = $2";
    database.query(sql, &[org, name, Text(&staged), Int(unlisted.expire_seconds.unwrap_or(0) as i64)]).map(drop)
}

/// From now on the run stays where it is. A move in progress then fails to arrive.
pub fn fix(database: &mut dyn Database, run: &RunKey) -> anyhow::Result<()> {
    database.query("DELETE FROM loose_runs WHERE org = $1 AND run = $2", &params(run)).map(drop)
}

/// The right to move a run.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Move {
    pub run: RunKey,
    pub from: String,
    pub to: String,
    pub loose: Loose,
}

impl Move {
    fn set_lease(mut self, database: &mut dyn Database, lease_us: i64) -> anyhow::Result<Self> {
        let [org, run] = params(&self.run);
        database
            .query("UPDATE loose_runs SET lease_us = $3 WHERE org = $1 AND run = $2", &[org, run, Int(lease_us)])?;
        self.loose.lease_us = lease_us;
        Ok(self)
    }

    fn holds(&self, database: &mut dyn Database) -> anyhow::Result<bool> {
        Ok(find(database, &self.run)?.is_some_and(|now| now.is_moving() && now == self.loose))
    }

    pub(super) fn start(self, database: &mut dyn Database) -> anyhow::Result<Self> {
        self.set_lease(database, micros(SystemTime::now() + LEASE))
    }

    /// `None` if the right was lost.
    pub fn renew(self, database: &mut dyn Database) -> anyhow::Result<Option<Self>> {
        self.holds(database)?.then(|| self.start(database)).transpose()
    }

    /// Says whether the run is now on the other host.
    pub fn end(self, database: &mut dyn Database, is_copied: bool) -> anyhow::Result<bool> {
        if !self.holds(database)? {
            return Ok(false);
        }
        if is_copied {
            let [org, run] = params(&self.run);
            database.query("UPDATE runs SET host = $3 WHERE org = $1 AND run = $2", &[org, run, Text(&self.to)])?;
            return fix(database, &self.run).map(|()| true);
        }
        self.set_lease(database, 0).map(|_| false)
    }
}
