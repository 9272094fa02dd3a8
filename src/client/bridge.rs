//! Bytes between async code and a thread that reads or writes, with a few pieces in flight.

use std::io::{self, BufWriter, Read, Write};

use bytes::{Buf, Bytes};
use futures_util::Stream;
use tokio::sync::mpsc;
use tokio::task::JoinHandle;

const PIECE_BYTES: usize = 256 << 10;
const PIECES_IN_FLIGHT: usize = 16;

pub type Piece = io::Result<Bytes>;

/// Blocks until a piece comes. It ends when the sender is dropped.
pub struct Reader {
    pieces: mpsc::Receiver<Piece>,
    unread: Bytes,
}

pub fn channel() -> (mpsc::Sender<Piece>, Reader) {
    let (sender, pieces) = mpsc::channel(PIECES_IN_FLIGHT);
    (sender, Reader { pieces, unread: Bytes::new() })
}

impl Read for Reader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.unread.is_empty() {
            let Some(piece) = self.pieces.blocking_recv() else { return Ok(0) };
            self.unread = piece?;
        }
        (&mut self.unread).reader().read(buffer)
    }
}

struct Writer<'a>(&'a mpsc::Sender<Piece>);

impl Write for Writer<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let sent = self.0.blocking_send(Ok(Bytes::copy_from_slice(bytes)));
        sent.map(|()| bytes.len()).map_err(|_| io::ErrorKind::BrokenPipe.into())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// What `job` writes on a thread of its own, and what it returns. Its failure is the stream's last piece.
pub fn produce<T: Send + 'static>(
    job: impl FnOnce(&mut dyn Write) -> io::Result<T> + Send + 'static,
) -> (impl Stream<Item = Piece> + Send + 'static, JoinHandle<Option<T>>) {
    let (sender, mut pieces) = mpsc::channel(PIECES_IN_FLIGHT);
    let thread = tokio::task::spawn_blocking(move || {
        let mut writer = BufWriter::with_capacity(PIECE_BYTES, Writer(&sender));
        let done = job(&mut writer).and_then(|value| writer.flush().map(|()| value));
        drop(writer.into_parts());
        done.map_err(|error| sender.blocking_send(Err(error))).ok()
    });
    (futures_util::stream::poll_fn(move |context| pieces.poll_recv(context)), thread)
}
