//! The SQLite index: which run holds which blob under which path, and when each run was last used.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use controls::{Layer, without};
use parking_lot::{Mutex, MutexGuard};
use protocol::wire::{Artifact, Attributes, Nanoseconds, Node, NodeKind, OpId, RunKey};
use rusqlite::types::Type;
use rusqlite::{Connection, OptionalExtension, Params, Row};

use super::blobs::BlobId;
use super::{Item, PAGE_ROWS, StoreError, format, now_ms};

/// Disk space that is held back, so that a full disk still has room to record a deletion.
const RESERVE_BYTES: i64 = 1 << 20;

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
            connection.set_prepared_statement_cache_capacity(64);
            Ok(connection)
        };
        let reserve = dir.join("reserve");
        // SQLite needs a little room to open.
        fs::remove_file(&reserve).ok();
        let writer = connect()?;
        format::prepare(&writer)?;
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

pub fn holding(index: &Connection, name: &str) -> rusqlite::Result<Option<Holding>> {
    index.one("SELECT id, files, bytes FROM runs WHERE name = ?", [name], |row| {
        Ok(Holding { id: row.get(0)?, files: count(row, 1)?, bytes: count(row, 2)? })
    })
}

/// Notes a use of a run, which gets a row if it has none.
pub fn enter_run(index: &Connection, name: &str) -> rusqlite::Result<Holding> {
    let sql = "INSERT INTO runs (name, used_ms) VALUES (?1, ?2) ON CONFLICT (name) DO UPDATE SET used_ms = ?2";
    index.run(sql, (name, now_ms()))?;
    holding(index, name)?.ok_or(rusqlite::Error::QueryReturnedNoRows)
}

pub fn set_holding(index: &Connection, held: Holding) -> rusqlite::Result<usize> {
    let params = (held.id, held.files.cast_signed(), held.bytes.cast_signed());
    index.run("UPDATE runs SET files = ?2, bytes = ?3 WHERE id = ?1", params)
}

/// The paths from one string up to another.
pub struct Span {
    pub from: String,
    pub before: String,
}

impl Span {
    /// It ends at a name that is too long for any path.
    pub fn all() -> Self {
        Self { from: String::new(), before: char::MAX.to_string().repeat(64) }
    }

    /// One path alone. No path holds a control character.
    pub fn at(path: &str) -> Self {
        Self { from: path.to_owned(), before: format!("{path}\u{1}") }
    }

    /// All that is in a folder: `0` follows `/`.
    pub fn under(folder: &str) -> Self {
        Self { from: format!("{folder}/"), before: format!("{folder}0") }
    }

    pub fn skip_past(&mut self, path: &str) {
        self.from = Self::at(path).before;
    }
}

pub struct Stored {
    /// Only a file has one.
    pub blob: Option<BlobId>,
    pub item: Item,
}

const STORED: &str = "SELECT blob, path, bytes, hash, executable, target, mode, modified_ns FROM artifacts";

pub fn find(index: &Connection, run: i64, path: &str) -> rusqlite::Result<Option<Stored>> {
    index.one(&format!("{STORED} WHERE run = ? AND path = ?"), (run, path), stored)
}

/// The first entries of a span, in order. Of those that are staged, only the ones for `operation`.
pub fn page(index: &Connection, run: i64, span: &Span, operation: Option<&OpId>) -> rusqlite::Result<Vec<Stored>> {
    let sql = format!(
        "{STORED} WHERE run = ? AND path >= ? AND path < ? AND (staged_for ISNULL OR staged_for = ?)
         ORDER BY path LIMIT ?"
    );
    index.all(&sql, (run, &span.from, &span.before, operation.map(OpId::as_str), PAGE_ROWS), stored)
}

/// What lies in a span.
#[derive(Default)]
pub struct Tally {
    pub entries: u64,
    pub files: u64,
    pub staged: u64,
    pub bytes: u64,
}

pub fn tally(index: &Connection, run: i64, span: &Span) -> rusqlite::Result<Tally> {
    let sql = "SELECT count(*), count(blob), count(staged_for), ifnull(sum(bytes), 0) FROM artifacts
               WHERE run = ? AND path >= ? AND path < ?";
    let found = index.one(sql, (run, &span.from, &span.before), |row| {
        Ok(Tally { entries: count(row, 0)?, files: count(row, 1)?, staged: count(row, 2)?, bytes: count(row, 3)? })
    });
    found.map(Option::unwrap_or_default)
}

/// Takes a span out of a run, and returns the blobs that are garbage now.
pub fn discard(index: &Connection, held: &mut Holding, span: &Span) -> rusqlite::Result<Vec<BlobId>> {
    let sql = "DELETE FROM artifacts WHERE run = ? AND path >= ? AND path < ? RETURNING blob, bytes";
    let gone = index.all(sql, (held.id, &span.from, &span.before), |row| Ok((row.get(0)?, count(row, 1)?)))?;
    held.files -= gone.len() as u64;
    held.bytes -= gone.iter().map(|(_, bytes)| bytes).sum::<u64>();
    let blobs: Vec<BlobId> = gone.into_iter().filter_map(|(blob, _)| blob).collect();
    blobs.iter().try_for_each(|blob| index.run("INSERT INTO garbage VALUES (?)", [blob]).map(drop))?;
    Ok(blobs)
}

fn stored(row: &Row) -> rusqlite::Result<Stored> {
    let damaged = |column| move |rule| rusqlite::Error::FromSqlConversionFailure(column, Type::Text, Box::new(rule));
    let path = row.get::<_, String>(1)?.try_into().map_err(damaged(1))?;
    let attributes = Attributes { mode: row.get(6)?, modified_ns: row.get::<_, Option<i64>>(7)?.map(Nanoseconds) };
    let item = match (row.get::<_, Option<String>>(3)?, row.get::<_, Option<String>>(5)?) {
        (Some(hash), _) => {
            let hash = hash.try_into().map_err(damaged(3))?;
            Item::File(Artifact { path, bytes: count(row, 2)?, hash, executable: row.get(4)?, attributes })
        }
        (None, target) => {
            let kind = if target.is_some() { NodeKind::Symlink } else { NodeKind::Folder };
            Item::Node(Node { path, kind, target, attributes })
        }
    };
    Ok(Stored { blob: row.get(0)?, item })
}
