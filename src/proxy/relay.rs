//! Moves bytes from one socket to another through a pipe, so that they never enter the proxy's memory.

use std::io::{self, PipeReader, PipeWriter};
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use nix::fcntl::{FcntlArg, SpliceFFlags, fcntl};
use parking_lot::Mutex;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, Interest};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::time::Instant;

const PIPE_BYTES: usize = 1 << 20;
const SPARE_PIPES_MAX: usize = 16;

/// Empty pipes. A connection holds one only while it has bytes on the way.
static SPARE_PIPES: Mutex<Vec<(PipeReader, PipeWriter)>> = Mutex::new(Vec::new());

pub type Source<'a> = BufReader<ReadHalf<'a>>;

/// Which end of a leg failed.
#[derive(Debug, PartialEq, Eq)]
pub enum Broken {
    Source,
    Sink,
}

/// When a connection last carried a byte.
pub struct Activity(Mutex<Instant>);

impl Activity {
    pub fn starting_now() -> Self {
        Self(Mutex::new(Instant::now()))
    }

    pub async fn idle_for(&self, limit: Duration) {
        let deadline = || *self.0.lock() + limit;
        while Instant::now() < deadline() {
            tokio::time::sleep_until(deadline()).await;
        }
    }
}

/// One direction of a connection.
pub struct Leg<'a> {
    pub source: Source<'a>,
    pub sink: WriteHalf<'a>,
    pub count: &'a AtomicU64,
    pub activity: &'a Activity,
}

impl Leg<'_> {
    pub async fn send(&mut self, bytes: &[u8]) -> Result<(), Broken> {
        self.sink.write_all(bytes).await.or(Err(Broken::Sink))?;
        self.note(bytes.len());
        Ok(())
    }

    /// Passes on `limit` bytes, or fewer if the source ends. Returns how many.
    pub async fn pass(&mut self, limit: u64) -> Result<u64, Broken> {
        let buffered = (self.source.buffer().len() as u64).min(limit) as usize;
        self.sink.write_all(&self.source.buffer()[..buffered]).await.or(Err(Broken::Sink))?;
        self.source.consume(buffered);
        self.note(buffered);
        let mut passed = buffered as u64;
        while passed < limit {
            match self.pass_one_pipeful((limit - passed).min(PIPE_BYTES as u64) as usize).await? {
                0 => break,
                moved => passed += moved as u64,
            }
        }
        Ok(passed)
    }

    async fn pass_one_pipeful(&self, limit: usize) -> Result<usize, Broken> {
        let (source, sink) = (self.source.get_ref().as_ref(), self.sink.as_ref());
        let fill = || {
            let pipe = take_pipe()?;
            match splice(source, &pipe.1, limit) {
                Ok(filled) => Ok((pipe, filled)),
                Err(error) => {
                    return_pipe(pipe);
                    Err(error)
                }
            }
        };
        let (pipe, filled) = source.async_io(Interest::READABLE, fill).await.or(Err(Broken::Source))?;
        let mut left = filled;
        while left > 0 {
            let sent = sink.async_io(Interest::WRITABLE, || splice(&pipe.0, sink, left)).await.or(Err(Broken::Sink))?;
            self.note(sent);
            left -= sent;
        }
        return_pipe(pipe);
        Ok(filled)
    }

    fn note(&self, bytes: usize) {
        self.count.fetch_add(bytes as u64, Ordering::Relaxed);
        *self.activity.0.lock() = Instant::now();
    }
}

fn splice(from: impl AsFd, to: impl AsFd, limit: usize) -> io::Result<usize> {
    Ok(nix::fcntl::splice(from, None, to, None, limit, SpliceFFlags::SPLICE_F_NONBLOCK)?)
}

fn take_pipe() -> io::Result<(PipeReader, PipeWriter)> {
    if let Some(pipe) = SPARE_PIPES.lock().pop() {
        return Ok(pipe);
    }
    let pipe = io::pipe()?;
    // Past a user's share the kernel keeps pipes small, which is only slower.
    fcntl(&pipe.1, FcntlArg::F_SETPIPE_SZ(PIPE_BYTES as i32)).ok();
    Ok(pipe)
}

/// Only for an empty pipe: its next user may serve another operation.
fn return_pipe(pipe: (PipeReader, PipeWriter)) {
    let mut spare = SPARE_PIPES.lock();
    if spare.len() < SPARE_PIPES_MAX {
        spare.push(pipe);
    }
}

/// One line with its ending. `InvalidData` if it is longer than `max_bytes`.
pub async fn read_line(source: &mut Source<'_>, max_bytes: usize) -> io::Result<Vec<u8>> {
    let mut line = Vec::new();
    source.take(max_bytes as u64).read_until(b'\n', &mut line).await?;
    match line.last() {
        Some(b'\n') => Ok(line),
        _ if line.len() == max_bytes => Err(io::ErrorKind::InvalidData.into()),
        _ => Err(io::ErrorKind::UnexpectedEof.into()),
    }
}

/// Lines up to and including an empty one.
pub async fn read_head(source: &mut Source<'_>, max_bytes: usize) -> io::Result<Vec<u8>> {
    let mut head = Vec::new();
    loop {
        let line = read_line(source, max_bytes - head.len()).await?;
        head.extend_from_slice(&line);
        if line == b"\r\n" || line == b"\n" {
            return Ok(head);
        }
    }
}

/// Reads to the end and keeps nothing.
pub async fn discard(source: &mut Source<'_>) -> io::Result<u64> {
    tokio::io::copy_buf(source, &mut tokio::io::sink()).await
}
