//! A live sandbox's ended commands, on the disk, so that memory does not grow with them. It lasts as long as the
//! sandbox, and a start sweeps what a crash left.

use std::collections::BTreeMap;
use std::fs::File;
use std::sync::Arc;

use protocol::wire::{Digest, OpId};
use rusqlite::{Connection, OptionalExtension};

use crate::journal;
use crate::result_budget::{Account, Charge};
use crate::spool::{Spool, SpoolFile, Written};

/// Beyond this, the oldest commands keep only their ids.
const KEPT_MAX_BYTES: u64 = 256 << 20;
const SCHEMA: &str = "
    PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; PRAGMA locking_mode = EXCLUSIVE; PRAGMA cache_size = 16;
    CREATE TABLE ids (id TEXT PRIMARY KEY, hash TEXT NOT NULL, seq INTEGER NOT NULL) WITHOUT ROWID;
    CREATE TABLE answers (seq INTEGER PRIMARY KEY, filed_bytes INTEGER NOT NULL, tail BLOB NOT NULL, receipt BLOB NOT NULL);";

pub struct Archive {
    database: Connection,
    own_file: Arc<SpoolFile>,
    /// The files of the longer answers, by `seq`.
    files: BTreeMap<i64, Arc<SpoolFile>>,
    kept_bytes: u64,
    /// The most that the database has held. It reuses that room.
    charged: (Charge, u64),
    stored_bytes: u64,
}

pub struct Archived {
    pub hash: String,
    /// `None` if it was piped, or has made room for later ones.
    pub answer: Option<Arc<Spool>>,
}

impl Archive {
    pub fn new(own_file: Arc<SpoolFile>, account: &Arc<Account>) -> rusqlite::Result<Self> {
        let (database, charged) = (Connection::open(&own_file.path)?, (Charge::new(account, 0), 0));
        let archive = Self { database, own_file, files: BTreeMap::new(), kept_bytes: 0, charged, stored_bytes: 0 };
        archive.database.execute_batch(SCHEMA).map(|()| archive)
    }

    pub fn add(&mut self, id: &OpId, hash: &Digest, seq: u64, answer: Option<&Spool>) -> anyhow::Result<()> {
        let (seq, transaction) = (seq.cast_signed(), self.database.transaction()?);
        transaction.prepare_cached("INSERT INTO ids VALUES (?, ?, ?)")?.execute((id.as_str(), hash.as_str(), seq))?;
        if let Some(spool) = answer {
            let Written { filed_bytes, tail, result } = &*spool.written();
            let (receipt, sql) = (result.as_deref().unwrap_or_default(), "INSERT INTO answers VALUES (?, ?, ?, ?)");
            transaction.prepare_cached(sql)?.execute((seq, filed_bytes.cast_signed(), tail, receipt))?;
            self.files.extend(spool.file().map(|file| (seq, Arc::clone(file))));
            self.stored_bytes += (tail.len() + receipt.len()) as u64;
            self.kept_bytes += filed_bytes + (tail.len() + receipt.len()) as u64;
        }
        let oldest = "DELETE FROM answers WHERE seq = (SELECT min(seq) FROM answers WHERE seq < ?)
                      RETURNING seq, filed_bytes, length(tail) + length(receipt)";
        while self.kept_bytes > KEPT_MAX_BYTES {
            let gone = transaction.prepare_cached(oldest)?.query_row([seq], |row| row.try_into()).optional()?;
            let Some::<(i64, i64, i64)>((old, filed_bytes, stored_bytes)) = gone else { break };
            self.files.remove(&old).iter().try_for_each(|file| journal::remove(&file.path))?;
            self.stored_bytes -= stored_bytes.cast_unsigned();
            self.kept_bytes -= (filed_bytes + stored_bytes).cast_unsigned();
        }
        let (charge, most_bytes) = &mut self.charged;
        charge.add(self.stored_bytes.saturating_sub(*most_bytes));
        *most_bytes = self.stored_bytes.max(*most_bytes);
        Ok(transaction.commit()?)
    }

    pub fn find(&self, id: &OpId) -> anyhow::Result<Option<Archived>> {
        let sql = "SELECT hash, seq, filed_bytes, tail, receipt FROM ids LEFT JOIN answers USING (seq) WHERE id = ?";
        let row = self.database.prepare_cached(sql)?.query_row([id.as_str()], |row| row.try_into()).optional()?;
        let Some::<(_, i64, Option<i64>, _, Option<Vec<u8>>)>((hash, seq, filed_bytes, tail, receipt)) = row else {
            return Ok(None);
        };
        let file = self.files.get(&seq).map(|named| File::open(&named.path).map(|file| (file, Arc::clone(named))));
        let (file, result) = (file.transpose()?, receipt.map(Into::into));
        let written =
            filed_bytes.zip(tail).map(|(bytes, tail)| Written { filed_bytes: bytes.cast_unsigned(), tail, result });
        Ok(Some(Archived { hash, answer: written.map(|written| Arc::new(Spool::finished(written, file))) }))
    }
}

impl Drop for Archive {
    fn drop(&mut self) {
        for file in self.files.values().chain([&self.own_file]) {
            if let Err(error) = journal::remove(&file.path) {
                tracing::error!(%error, "cannot remove {}", file.path.display());
            }
        }
    }
}
