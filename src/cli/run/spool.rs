//! Holds output back for a slow reader, such as a pager, so that neither the program nor a service waits for it.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use protocol::wire::Stream;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use crate::cli::console::RawMode;

/// More than this waits in a temporary file.
const HELD_MAX_BYTES: usize = 4 << 20;

enum Piece {
    Held(Vec<u8>),
    Filed { file: Arc<File>, offset: u64, length: usize },
}

pub struct Spool {
    pieces: mpsc::Sender<(Stream, Piece)>,
    held_bytes: Arc<AtomicUsize>,
    file: Option<Arc<File>>,
    filed_bytes: u64,
    writer: JoinHandle<io::Result<()>>,
    /// Says that nobody reads any more.
    pub broken: CancellationToken,
    /// Lasts until all is written, since a terminal's output has been through one terminal already.
    pub raw_mode: Option<RawMode>,
}

impl Spool {
    pub fn start() -> Self {
        let ((pieces, waiting), held_bytes, broken) = (mpsc::channel(), Arc::default(), CancellationToken::new());
        let (held, failed) = (Arc::clone(&held_bytes), broken.clone());
        let writer = tokio::task::spawn_blocking(move || pass_on(waiting, &held).inspect_err(|_| failed.cancel()));
        Self { pieces, held_bytes, file: None, filed_bytes: 0, writer, broken, raw_mode: None }
    }

    pub fn push(&mut self, stream: Stream, bytes: Vec<u8>) {
        if self.broken.is_cancelled() {
            return;
        }
        let is_behind = self.held_bytes.load(Ordering::Relaxed) >= HELD_MAX_BYTES;
        // With no room on disk, memory is better than a loss. The profile's limits bound it.
        let piece = is_behind.then(|| self.file(&bytes).ok()).flatten().unwrap_or_else(|| {
            self.held_bytes.fetch_add(bytes.len(), Ordering::Relaxed);
            Piece::Held(bytes)
        });
        let _ = self.pieces.send((stream, piece));
    }

    /// Returns when all has been read.
    pub async fn drain(self) -> io::Result<()> {
        drop(self.pieces);
        self.writer.await?
    }

    fn file(&mut self, bytes: &[u8]) -> io::Result<Piece> {
        let file = match &self.file {
            Some(file) => file.clone(),
            None => self.file.insert(Arc::new(tempfile::tempfile()?)).clone(),
        };
        let offset = self.filed_bytes;
        file.write_all_at(bytes, offset)?;
        self.filed_bytes += bytes.len() as u64;
        Ok(Piece::Filed { file, offset, length: bytes.len() })
    }
}

fn pass_on(pieces: mpsc::Receiver<(Stream, Piece)>, held_bytes: &AtomicUsize) -> io::Result<()> {
    for (stream, piece) in pieces {
        let bytes = match piece {
            Piece::Held(bytes) => {
                held_bytes.fetch_sub(bytes.len(), Ordering::Relaxed);
                bytes
            }
            Piece::Filed { file, offset, length } => {
                let mut bytes = vec![0; length];
                file.read_exact_at(&mut bytes, offset)?;
                bytes
            }
        };
        write_all(stream, &bytes)?;
    }
    Ok(())
}

/// A parent may have left the pipe non-blocking.
pub fn write_all(stream: Stream, mut bytes: &[u8]) -> io::Result<()> {
    let (stdout, stderr) = (io::stdout(), io::stderr());
    let to = if stream == Stream::Stdout { stdout.as_fd() } else { stderr.as_fd() };
    while !bytes.is_empty() {
        match nix::unistd::write(to, bytes) {
            Ok(written) => bytes = &bytes[written..],
            Err(Errno::EAGAIN | Errno::EINTR) => {
                let _ = poll(&mut [PollFd::new(to, PollFlags::POLLOUT)], PollTimeout::NONE);
            }
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}
