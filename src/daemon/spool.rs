//! An operation's answer as it grows: the NDJSON lines of its streamed output, and then its result. Each reader goes
//! through it at its own pace, and none holds the program up.

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use futures_util::{Stream, stream};
use protocol::wire::{Chunk, CommandLine, Started};
use sandbox::command::{CommandHandle, Forward, Interruption};
use tokio::sync::watch;

use super::result_budget::{Account, Charge, ResultBudget};

pub const SPOOL_EXTENSION: &str = "output";
/// Lines stay in memory until they make this much, so most operations never need a file. Readers get as much at once.
const PIECE_BYTES: usize = 64 << 10;

/// The file that holds the earlier lines. It counts for its org until its last reader has gone.
pub struct SpoolFile {
    pub number: u64,
    pub path: PathBuf,
    charge: Charge,
}

impl SpoolFile {
    pub fn new(folder: &Path, number: u64, charge: Charge) -> Arc<Self> {
        Arc::new(Self { number, path: Self::path_in(folder, number), charge })
    }

    /// A name that no file has yet.
    pub fn fresh(folder: &Path, account: &Arc<Account>) -> io::Result<Arc<Self>> {
        let number = getrandom::u64().map_err(|error| io::Error::other(error.to_string()))?;
        Ok(Self::new(folder, number, Charge::new(account, 0)))
    }

    pub fn path_in(folder: &Path, number: u64) -> PathBuf {
        folder.join(format!("{number}.{SPOOL_EXTENSION}"))
    }
}

#[derive(Default)]
pub struct Written {
    pub filed_bytes: u64,
    /// The lines that follow those in the file.
    pub tail: Vec<u8>,
    pub result: Option<Bytes>,
}

impl Written {
    fn bytes(&self) -> u64 {
        self.filed_bytes + self.tail.len() as u64
    }
}

#[derive(Default)]
pub struct Spool {
    written: watch::Sender<Written>,
    file: OnceLock<(File, Arc<SpoolFile>)>,
    /// Why the disk took no more, if the operation was ended for that.
    refusal: OnceLock<String>,
}

impl Spool {
    pub fn finished(written: Written, file: Option<(File, Arc<SpoolFile>)>) -> Self {
        let file = file.map_or_else(OnceLock::new, OnceLock::from);
        Self { written: watch::Sender::new(written), file, refusal: OnceLock::new() }
    }

    pub fn written(&self) -> watch::Ref<'_, Written> {
        self.written.borrow()
    }

    pub fn file(&self) -> Option<&Arc<SpoolFile>> {
        self.file.get().map(|(_, file)| file)
    }

    pub fn refusal(&self) -> Option<&str> {
        self.refusal.get().map(String::as_str)
    }

    pub fn has_output(&self) -> bool {
        self.written().bytes() > 0
    }

    pub fn end(&self, result: Bytes) {
        self.written.send_modify(|written| written.result = Some(result));
    }

    pub async fn result(&self) -> Bytes {
        let mut changes = self.written.subscribe();
        let written = changes.wait_for(|written| written.result.is_some()).await;
        written.ok().and_then(|written| written.result.clone()).unwrap_or_default()
    }

    /// All the lines from the first, in pieces that may end anywhere. They end when the result is there.
    pub fn output(self: Arc<Self>) -> impl Stream<Item = io::Result<Bytes>> + Send + 'static {
        self.output_up_to(u64::MAX)
    }

    /// The lines that are there now.
    pub fn output_so_far(self: Arc<Self>) -> impl Stream<Item = io::Result<Bytes>> + Send + 'static {
        let end = self.written().bytes();
        self.output_up_to(end)
    }

    fn output_up_to(self: Arc<Self>, end: u64) -> impl Stream<Item = io::Result<Bytes>> + Send + 'static {
        stream::try_unfold((self, 0), move |(spool, offset)| async move {
            let mut piece = if offset < end { Arc::clone(&spool).piece_at(offset).await? } else { Vec::new() };
            piece.truncate((end - offset).try_into().unwrap_or(usize::MAX));
            let next = offset + piece.len() as u64;
            Ok((!piece.is_empty()).then(|| (piece.into(), (spool, next))))
        })
    }

    async fn piece_at(self: Arc<Self>, offset: u64) -> io::Result<Vec<u8>> {
        let mut changes = self.written.subscribe();
        let filed_bytes = {
            let has_news = |all: &Written| all.result.is_some() || all.bytes() > offset;
            let written = changes.wait_for(has_news).await.map_err(io::Error::other)?;
            if let Some(start) = offset.checked_sub(written.filed_bytes) {
                let rest = &written.tail[start as usize..];
                return Ok(rest[..rest.len().min(PIECE_BYTES)].to_vec());
            }
            written.filed_bytes
        };
        let read = move || -> io::Result<Vec<u8>> {
            let mut piece = vec![0; (filed_bytes - offset).min(PIECE_BYTES as u64) as usize];
            self.file.get().ok_or(io::ErrorKind::NotFound)?.0.read_exact_at(&mut piece, offset)?;
            // JSON has no NUL, and a block that a power cut lost has nothing else.
            if piece.contains(&0) { Err(io::ErrorKind::InvalidData.into()) } else { Ok(piece) }
        };
        tokio::task::spawn_blocking(read).await?
    }
}

/// The operation's end of a spool.
pub struct Writer {
    pub spool: Arc<Spool>,
    pub handle: Arc<CommandHandle>,
    pub budget: Arc<ResultBudget>,
    pub account: Arc<Account>,
}

impl Writer {
    /// Moves the lines that are in memory to the file.
    fn file_tail(&self) -> io::Result<()> {
        let written = self.spool.written();
        let bytes = written.tail.len() as u64;
        if !self.budget.allows(self.account.bytes() + bytes) {
            return Err(io::Error::other("the org's results of the last ten minutes fill its share of the disk"));
        }
        let (file, named) = match self.spool.file.get() {
            Some(made) => made,
            None => {
                let named = SpoolFile::fresh(&self.budget.folder, &self.account)?;
                let file = File::options().read(true).write(true).create_new(true).mode(0o600).open(&named.path)?;
                self.spool.file.get_or_init(|| (file, named))
            }
        };
        file.write_all_at(&written.tail, written.filed_bytes)?;
        named.charge.add(bytes);
        drop(written);
        self.spool.written.send_modify(|written| {
            written.filed_bytes += bytes;
            written.tail.clear();
        });
        Ok(())
    }

    /// If the disk takes no more, the operation is ended, and the little that it still writes stays in memory.
    pub fn write(&self, line: Vec<u8>) {
        let is_due = self.spool.written().tail.len() >= PIECE_BYTES;
        if is_due
            && let Err(error) = self.file_tail()
            && self.handle.interrupt(Interruption::Shutdown)
        {
            self.spool.refusal.get_or_init(|| error.to_string());
        }
        self.spool.written.send_modify(|written| written.tail.extend_from_slice(&line));
    }
}

impl Forward for Writer {
    fn send(&self, chunk: Chunk) {
        self.write(line_of(&chunk));
    }

    fn announce(&self, pid: u32) {
        self.write(started_line(pid));
    }
}

pub fn line_of(value: &impl serde::Serialize) -> Vec<u8> {
    let mut line = serde_json::to_vec(value).unwrap_or_default();
    line.push(b'\n');
    line
}

pub fn started_line(pid: u32) -> Vec<u8> {
    line_of(&CommandLine::Started { started: Started { pid } })
}
