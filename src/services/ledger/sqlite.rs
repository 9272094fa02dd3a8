//! The ledger in one SQLite file.

use std::fs::OpenOptions;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::ensure;
use protocol::wire::OrgId;
use rusqlite::types::ValueRef;
use rusqlite::{Connection, OpenFlags};

use super::database::{Cell, Database, LIVE_SCHEMA, Param, Row, schema};

const BUSY_TIMEOUT: Duration = Duration::from_secs(5);
const APPEND_ONLY: &str = "
    CREATE TRIGGER events_are_never_changed BEFORE UPDATE ON events
        BEGIN SELECT RAISE(ABORT, 'the ledger is append-only'); END;
    CREATE TRIGGER events_are_never_removed BEFORE DELETE ON events
        BEGIN SELECT RAISE(ABORT, 'the ledger is append-only'); END;";

pub struct Sqlite {
    connection: Connection,
    path: PathBuf,
    inode: u64,
}

impl Sqlite {
    pub fn open(path: &Path, create: bool) -> anyhow::Result<Self> {
        if create && !path.exists() {
            path.parent().map(std::fs::create_dir_all).transpose()?;
            OpenOptions::new().append(true).create(true).mode(0o600).open(path)?;
        }
        let inode = std::fs::metadata(path)?.ino();
        let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
        let connection = Connection::open_with_flags(path, flags)?;
        connection.busy_timeout(BUSY_TIMEOUT)?;
        connection.set_prepared_statement_cache_capacity(32);
        let mut database = Self { connection, path: path.to_owned(), inode };
        database.script("PRAGMA synchronous = FULL")?;
        if create {
            database.script("PRAGMA journal_mode = WAL; BEGIN IMMEDIATE")?;
            if database.query("SELECT name FROM sqlite_master LIMIT 1", &[])?.is_empty() {
                database.script(&(schema() + APPEND_ONLY))?;
            }
            database.script("COMMIT")?;
        }
        Ok(database)
    }
}

impl Database for Sqlite {
    fn query(&mut self, sql: &'static str, params: &[Param]) -> anyhow::Result<Vec<Row>> {
        // SQLite would take `$2` as a name, and number it by where it first stands.
        let mut statement = self.connection.prepare_cached(&sql.replace('$', "?"))?;
        let columns = statement.column_count();
        let params = params.iter().map(|param| match *param {
            Param::Int(number) => ValueRef::Integer(number),
            Param::Text(text) => ValueRef::Text(text.as_bytes()),
        });
        let cell = |row: &rusqlite::Row, column| match row.get_ref(column)? {
            ValueRef::Integer(number) => Ok(Cell::Int(number)),
            _ => row.get(column).map(Cell::Text),
        };
        let rows = statement.query_map(rusqlite::params_from_iter(params), |row| {
            (0..columns).map(|column| cell(row, column)).collect::<Result<_, _>>().map(Row)
        })?;
        Ok(rows.collect::<Result<_, _>>()?)
    }

    fn script(&mut self, sql: &str) -> anyhow::Result<()> {
        Ok(self.connection.execute_batch(sql)?)
    }

    fn add_live_schema(&mut self) -> anyhow::Result<()> {
        self.script("BEGIN IMMEDIATE")?;
        if self.query("SELECT name FROM sqlite_master WHERE name = 'sandboxes'", &[])?.is_empty() {
            self.script(LIVE_SCHEMA)?;
        }
        self.script("COMMIT")
    }

    fn begin(&mut self, _: &[&OrgId]) -> anyhow::Result<()> {
        // Writes to a deleted file would succeed, and be lost.
        let in_place = std::fs::metadata(&self.path).is_ok_and(|file| file.ino() == self.inode);
        ensure!(in_place, "{} was moved or removed", self.path.display());
        self.query("BEGIN IMMEDIATE", &[]).map(drop)
    }
}
