//! The SQLite index: which run holds which blob under which path, and when each run was last used.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::ensure;
use parking_lot::{Mutex, MutexGuard};
use rusqlite::types::Type;
use rusqlite::{Connection, OptionalExtension, Params, Row};

use super::StoreError;
use super::blobs::BlobId;
use crate::controls::{Layer, without};
use crate::wire::{Artifact, RunKey};

const FORMAT_VERSION: i64 = 1;
/// Disk space that is held back, so that a full disk still has room to record a deletion.
const RESERVE_BYTES: i64 = 1 << 20;

/// A run without a name is deleted, and so is a state last used at 0: only their files remain to be removed.
const SCHEMA: &str = "
    CREATE TABLE runs (id INTEGER PRIMARY KEY AUTOINCREMENT, name TEXT UNIQUE, used_ms INTEGER NOT NULL,
                       files INTEGER NOT NULL DEFAULT 0, bytes INTEGER NOT NULL DEFAULT 0) STRICT;
    CREATE INDEX runs_by_use ON runs (used_ms);
    CREATE TABLE artifacts (run INTEGER NOT NULL, path TEXT NOT NULL, blob INTEGER NOT NULL UNIQUE,
                            bytes INTEGER NOT NULL, hash TEXT NOT NULL, executable INTEGER NOT NULL,
                            PRIMARY KEY (run, path)) STRICT, WITHOUT ROWID;
    CREATE TABLE garbage (blob INTEGER PRIMARY KEY) STRICT;
    CREATE TABLE states (name TEXT PRIMARY KEY, used_ms INTEGER NOT NULL,
                         max_bytes INTEGER NOT NULL, max_files INTEGER NOT NULL) STRICT, WITHOUT ROWID;
    CREATE INDEX states_by_use ON states (used_ms);
    CREATE TABLE totals (runs INTEGER NOT NULL, files INTEGER NOT NULL, bytes INTEGER NOT NULL) STRICT;
    INSERT INTO totals VALUES (0, 0, 0);
    CREATE TRIGGER keep_totals AFTER UPDATE OF files, bytes ON runs BEGIN
        UPDATE totals SET runs = runs + (new.files > 0) - (old.files > 0),
                          files = files + new.files - old.files, bytes = bytes + new.bytes - old.bytes;
    END;";

/// What a transaction is worth.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Write {
    /// On disk before it returns.
    Addition,
    /// The same, and it may use up the reserve.
    Removal,
    /// A power cut may undo it.
    Upkeep,
}

/// Three connections, so that a look-up waits neither for a commit's sync nor for a long read.
pub struct Index {
    writer: Mutex<Connection>,
    reader: Mutex<Connection>,
    bulk_reader: Mutex<Connection>,
    reserve: PathBuf,
}

impl Index {
    pub fn open(dir: &Path) -> anyhow::Result<Self> {
        let connect = || -> rusqlite::Result<Connection> {
            let connection = Connection::open(dir.join("index.sqlite"))?;
            connection.execute_batch(
                "PRAGMA journal_mode = WAL; PRAGMA journal_size_limit = 8388608;
                 PRAGMA cache_size = -1024; PRAGMA temp_store = MEMORY;",
            )?;
            connection.set_prepared_statement_cache_capacity(32);
            Ok(connection)
        };
        let reserve = dir.join("reserve");
        // SQLite needs a little room to open.
        fs::remove_file(&reserve).ok();
        let writer = connect()?;
        match writer.pragma_query_value(None, "user_version", |row| row.get::<_, i64>(0))? {
            0 => writer.execute_batch(&format!("BEGIN; {SCHEMA} PRAGMA user_version = {FORMAT_VERSION}; COMMIT;"))?,
            found => ensure!(found == FORMAT_VERSION, "its format is {found}, and this release reads {FORMAT_VERSION}"),
        }
        Ok(Self { writer: Mutex::new(writer), reader: connect()?.into(), bulk_reader: connect()?.into(), reserve })
    }

    pub fn read(&self) -> MutexGuard<'_, Connection> {
        self.reader.lock()
    }

    pub fn read_many(&self) -> MutexGuard<'_, Connection> {
        self.bulk_reader.lock()
    }

    /// Runs `change` in one transaction.
    pub fn write<T>(
        &self,
        kind: Write,
        change: impl Fn(&Connection) -> Result<T, StoreError>,
    ) -> Result<T, StoreError> {
        let mut connection = self.writer.lock();
        connection.pragma_update(None, "synchronous", if kind == Write::Upkeep { "NORMAL" } else { "FULL" })?;
        let attempt = |connection: &mut Connection| {
            let transaction = connection.transaction_with_behavior(rusqlite::TransactionBehavior::Immediate)?;
            let value = change(&transaction)?;
            transaction.commit()?;
            Ok(value)
        };
        match attempt(&mut connection) {
            Err(StoreError::Full(_)) if kind == Write::Removal && self.spend_reserve() => attempt(&mut connection),
            outcome => outcome,
        }
    }

    fn spend_reserve(&self) -> bool {
        File::create(&self.reserve).is_ok()
    }

    /// Holds the reserve back again, if the disk has room.
    pub fn restore_reserve(&self) {
        if let Ok(file) = File::options().create(true).append(true).open(&self.reserve)
            && file.metadata().is_ok_and(|held| held.len() < RESERVE_BYTES as u64)
        {
            nix::fcntl::posix_fallocate(&file, 0, RESERVE_BYTES).ok();
        }
    }
}

/// Statements that are compiled once.
pub trait Queries {
    fn run(&self, sql: &str, params: impl Params) -> rusqlite::Result<usize>;
    fn one<T>(&self, sql: &str, params: impl Params, read: Read<T>) -> rusqlite::Result<Option<T>>;
    fn all<T>(&self, sql: &str, params: impl Params, read: Read<T>) -> rusqlite::Result<Vec<T>>;
}

type Read<T> = fn(&Row) -> rusqlite::Result<T>;

impl Queries for Connection {
    fn run(&self, sql: &str, params: impl Params) -> rusqlite::Result<usize> {
        self.prepare_cached(sql)?.execute(params)
    }

    fn one<T>(&self, sql: &str, params: impl Params, read: Read<T>) -> rusqlite::Result<Option<T>> {
        self.prepare_cached(sql)?.query_row(params, read).optional()
    }

    fn all<T>(&self, sql: &str, params: impl Params, read: Read<T>) -> rusqlite::Result<Vec<T>> {
        self.prepare_cached(sql)?.query_map(params, read)?.collect()
    }
}

pub fn integer(row: &Row) -> rusqlite::Result<i64> {
    row.get(0)
}

pub fn count(row: &Row, column: usize) -> rusqlite::Result<u64> {
    row.get(column).map(i64::cast_unsigned)
}

pub fn run_name(run: &RunKey) -> String {
    if without(Layer::Store) { "shared".to_owned() } else { format!("{}/{}", run.org, run.run) }
}

/// What a run holds.
#[derive(Clone, Copy, Default)]
pub struct Holding {
    pub id: i64,
    pub files: u64,
    pub bytes: u64,
}

pub fn holding(index: &Connection, run: &RunKey) -> rusqlite::Result<Option<Holding>> {
    index.one("SELECT id, files, bytes FROM runs WHERE name = ?", [run_name(run)], |row| {
        Ok(Holding { id: row.get(0)?, files: count(row, 1)?, bytes: count(row, 2)? })
    })
}

pub fn set_holding(index: &Connection, held: Holding) -> rusqlite::Result<usize> {
    let params = (held.id, held.files.cast_signed(), held.bytes.cast_signed(), super::now_ms());
    index.run("UPDATE runs SET files = ?2, bytes = ?3, used_ms = ?4 WHERE id = ?1", params)
}

pub struct Stored {
    pub blob: BlobId,
    pub artifact: Artifact,
}

pub fn find(index: &Connection, run: i64, path: &str) -> rusqlite::Result<Option<Stored>> {
    let sql = "SELECT blob, path, bytes, hash, executable FROM artifacts WHERE run = ? AND path = ?";
    index.one(sql, (run, path), stored)
}

/// The first `most` artifacts whose paths lie strictly between two strings, in order.
pub fn between(index: &Connection, run: i64, bounds: [&str; 2], most: i64) -> rusqlite::Result<Vec<Stored>> {
    let sql = "SELECT blob, path, bytes, hash, executable FROM artifacts
               WHERE run = ? AND path > ? AND path < ? ORDER BY path LIMIT ?";
    index.all(sql, (run, bounds[0], bounds[1], most), stored)
}

/// The strings between which all that is in a folder lies: `0` follows `/`.
pub fn folder_bounds(folder: &str) -> [String; 2] {
    [format!("{folder}/"), format!("{folder}0")]
}

pub fn stored(row: &Row) -> rusqlite::Result<Stored> {
    let damaged = |column| move |rule| rusqlite::Error::FromSqlConversionFailure(column, Type::Text, Box::new(rule));
    let artifact = Artifact {
        path: row.get::<_, String>(1)?.try_into().map_err(damaged(1))?,
        bytes: count(row, 2)?,
        hash: row.get::<_, String>(3)?.try_into().map_err(damaged(3))?,
        executable: row.get(4)?,
        attributes: Default::default(),
    };
    Ok(Stored { blob: row.get(0)?, artifact })
}
