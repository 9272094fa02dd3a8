//! The little that the ledger needs of a database, so that its SQL is written once.

use std::fmt;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use anyhow::{Context, bail};
use protocol::wire::OrgId;

use super::postgres::Postgres;
use super::postgres_server::Server;
use super::sqlite::Sqlite;

pub const LEDGER_VERSION: i64 = 1;

#[derive(Clone, Copy, Debug)]
pub enum Param<'a> {
    Int(i64),
    Text(&'a str),
}

#[derive(Clone, Debug)]
pub enum Cell {
    Int(i64),
    Text(String),
}

/// A time as a column holds it.
pub fn micros(time: SystemTime) -> i64 {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_micros() as i64
}

pub fn time_of(micros: i64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_micros(micros.max(0).unsigned_abs())
}

pub struct Row(pub Vec<Cell>);

impl Row {
    pub fn int(&self, column: usize) -> anyhow::Result<i64> {
        match self.0.get(column) {
            Some(Cell::Int(number)) => Ok(*number),
            _ => bail!("column {column} of a row is not a number"),
        }
    }

    pub fn text(&self, column: usize) -> anyhow::Result<&str> {
        match self.0.get(column) {
            Some(Cell::Text(text)) => Ok(text),
            _ => bail!("column {column} of a row is not text"),
        }
    }
}

pub trait Database {
    /// Runs one statement, whose parameters are `$1`, `$2` and so on.
    fn query(&mut self, sql: &'static str, params: &[Param]) -> anyhow::Result<Vec<Row>>;
    /// Runs statements that have no parameters.
    fn script(&mut self, sql: &str) -> anyhow::Result<()>;
    /// Starts a transaction in which no other process writes for these orgs.
    fn begin(&mut self, orgs: &[&OrgId]) -> anyhow::Result<()>;
    /// Runs [`LIVE_SCHEMA`], unless that was done before.
    fn add_live_schema(&mut self) -> anyhow::Result<()>;
}

/// Where a ledger is kept.
#[derive(Clone)]
pub enum Location {
    Sqlite(PathBuf),
    Postgres(Box<Server>),
}

impl Location {
    /// With `create`, a ledger is made where there is none.
    pub fn connect(&self, create: bool) -> anyhow::Result<Box<dyn Database>> {
        let connect = || {
            let mut database: Box<dyn Database> = match self {
                Self::Sqlite(path) => Box::new(Sqlite::open(path, create)?),
                Self::Postgres(server) => Box::new(Postgres::connect(server, create)?),
            };
            let rows = database.query("SELECT version FROM ledger_format", &[]).context("it holds no ledger")?;
            match rows.first().context("it has no version")?.int(0)? {
                LEDGER_VERSION if create => database.add_live_schema().map(|()| database),
                LEDGER_VERSION => Ok(database),
                other => bail!("it has version {other}, and this build reads version {LEDGER_VERSION}"),
            }
        };
        connect().with_context(|| format!("cannot open the ledger at {self}"))
    }
}

impl fmt::Display for Location {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Sqlite(path) => path.display().fmt(formatter),
            Self::Postgres(server) => server.fmt(formatter),
        }
    }
}

/// The tables. `events` is the ledger proper; `runs` and `stores` are the gateways' shared working state.
pub fn schema() -> String {
    format!(
        "CREATE TABLE ledger_format (version BIGINT NOT NULL);
         INSERT INTO ledger_format VALUES ({LEDGER_VERSION});
         CREATE TABLE events (
             org TEXT NOT NULL, seq BIGINT NOT NULL, run TEXT NOT NULL, op_id TEXT NOT NULL,
             hash TEXT NOT NULL, body TEXT NOT NULL, PRIMARY KEY (org, seq));
         CREATE INDEX events_by_run ON events (org, run, seq);
         CREATE INDEX events_by_op ON events (org, op_id, run, seq);
         CREATE TABLE runs (
             org TEXT NOT NULL, run TEXT NOT NULL, host TEXT NOT NULL,
             bytes BIGINT NOT NULL DEFAULT 0, measured_us BIGINT NOT NULL DEFAULT 0, PRIMARY KEY (org, run));
         CREATE INDEX runs_with_files ON runs (org, measured_us) WHERE bytes > 0;
         CREATE TABLE stores (org TEXT PRIMARY KEY, bytes BIGINT NOT NULL);"
    )
}

/// More working state. It is added to any ledger that lacks the table `sandboxes`, and changes nothing that is there.
pub const LIVE_SCHEMA: &str = "
    CREATE TABLE sandboxes (
        org TEXT NOT NULL, run TEXT NOT NULL, id TEXT NOT NULL, host TEXT NOT NULL, open_until_us BIGINT NOT NULL,
        unbroken BIGINT NOT NULL DEFAULT 0, highest BIGINT NOT NULL DEFAULT 0, PRIMARY KEY (org, run, id));
    CREATE INDEX open_sandboxes ON sandboxes (org, open_until_us) WHERE open_until_us > 0;
    CREATE TABLE holdings (
        org TEXT NOT NULL, kind TEXT NOT NULL, name TEXT NOT NULL, host TEXT NOT NULL,
        bytes BIGINT NOT NULL, seen_us BIGINT NOT NULL, PRIMARY KEY (org, kind, name, host));
    CREATE TABLE loose_runs (
        org TEXT NOT NULL, run TEXT NOT NULL, staged_for TEXT NOT NULL DEFAULT '',
        expire_seconds BIGINT NOT NULL DEFAULT 0, lease_us BIGINT NOT NULL DEFAULT 0, PRIMARY KEY (org, run));
    CREATE TABLE manifests (hash TEXT PRIMARY KEY, body TEXT NOT NULL, in_force_us BIGINT NOT NULL);";
