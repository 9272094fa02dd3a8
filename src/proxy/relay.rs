//! Moves bytes from one socket to another through a pipe, so that they never enter the proxy's memory.
//! Only those that it must encrypt or decrypt do.

use std::io::{self, PipeReader, PipeWriter};
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use nix::fcntl::{FcntlArg, SpliceFFlags, fcntl};
use parking_lot::Mutex;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader, Interest};
use tokio::net::TcpStream;
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::time::Instant;

const PIPE_BYTES: usize = 1 << 20;
const SPARE_PIPES_MAX: usize = 16;

/// Empty pipes. A connection holds one only while it has bytes on the way.
static SPARE_PIPES: Mutex<Vec<(PipeReader, PipeWriter)>> = Mutex::new(Vec::new());

pub type Source<'a> = BufReader<Box<dyn Incoming + 'a>>;
pub type Sink<'a> = Box<dyn Outgoing + 'a>;

/// One direction of a connection.
pub trait Half: Unpin + Send + Sync {
    /// `None` under TLS.
    fn socket(&self) -> Option<&TcpStream> {
        None
    }
}

impl Half for ReadHalf<'_> {
    fn socket(&self) -> Option<&TcpStream> {
        Some(self.as_ref())
    }
}

impl Half for WriteHalf<'_> {
    fn socket(&self) -> Option<&TcpStream> {
        Some(self.as_ref())
    }
}

impl<T: Send + Sync> Half for tokio::io::ReadHalf<T> {}
impl<T: Send + Sync> Half for tokio::io::WriteHalf<T> {}

pub trait Incoming: Half + AsyncRead {}
pub trait Outgoing: Half + AsyncWrite {}
impl<T: Half + AsyncRead> Incoming for T {}
impl<T: Half + AsyncWrite> Outgoing for T {}

pub fn ends<'a>((incoming, outgoing): (impl Incoming + 'a, impl Outgoing + 'a)) -> (Source<'a>, Sink<'a>) {
    (BufReader::new(Box::new(incoming)), Box::new(outgoing))
}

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

/// The way from one end to the other.
pub struct Leg<'a> {
    pub source: Source<'a>,
    pub sink: Sink<'a>,
    pub count: &'a AtomicU64,
    pub activity: &'a Activity,
}

impl Leg<'_> {
    pub async fn send(&mut self, bytes: &[u8]) -> Result<(), Broken> {
        write(&mut self.sink, bytes).await?;
        self.note(bytes.len());
        Ok(())
    }

    /// Passes on `limit` bytes, or fewer if the source ends. Returns how many.
    pub async fn pass(&mut self, limit: u64) -> Result<u64, Broken> {
        let mut passed = 0;
        while passed < limit {
            let most = (limit - passed).min(PIPE_BYTES as u64) as usize;
            let moved = match (self.source.buffer(), self.source.get_ref().socket(), self.sink.socket()) {
                ([], Some(source), Some(sink)) => self.pass_one_pipeful(source, sink, most).await?,
                _ => self.pass_one_bufferful(most).await?,
            };
            if moved == 0 {
                break;
            }
            passed += moved as u64;
        }
        Ok(passed)
    }

    async fn pass_one_bufferful(&mut self, limit: usize) -> Result<usize, Broken> {
        let buffered = self.source.fill_buf().await.or(Err(Broken::Source))?;
        let count = buffered.len().min(limit);
        write(&mut self.sink, &buffered[..count]).await?;
        self.source.consume(count);
        self.note(count);
        Ok(count)
    }

    async fn pass_one_pipeful(&self, source: &TcpStream, sink: &TcpStream, limit: usize) -> Result<usize, Broken> {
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

async fn write(sink: &mut Sink<'_>, bytes: &[u8]) -> Result<(), Broken> {
    sink.write_all(bytes).await.or(Err(Broken::Sink))?;
    sink.flush().await.or(Err(Broken::Sink))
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
