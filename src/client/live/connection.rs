//! A byte stream to a port on a sandbox's loopback.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, DuplexStream, ReadBuf};
use tokio::sync::oneshot;

use super::input::{BATCH_BYTES, unless_ended};
use super::tool::{self, Verb};
use super::{Command, Sandbox};
use crate::Error;

/// How long the last bytes of a dropped connection have to get from the tool to the server.
const LINGER: Duration = Duration::from_secs(2);

/// Made by [`Sandbox::connect`]. `shutdown` ends the sending half alone, as on a socket.
pub struct Connection {
    stream: DuplexStream,
    failure: oneshot::Receiver<Error>,
}

impl Sandbox {
    /// Connects to a port on the sandbox's loopback, with any network. If nothing listens, that is an [`Error::Io`].
    pub async fn connect(&self, port: u16) -> Result<Connection, Error> {
        let mut verb = self.verb(Command::new(tool::argv(["connect", &port.to_string()])).open_stdin()).await?;
        let first = verb.announcement(b"connected\n").await?;
        let (stream, far_end) = tokio::io::duplex(BATCH_BYTES);
        let (report, failure) = oneshot::channel();
        tokio::spawn(relay(verb, first, far_end, report));
        Ok(Connection { stream, failure })
    }
}

async fn relay(mut verb: Verb, first: Vec<u8>, far_end: DuplexStream, mut report: oneshot::Sender<Error>) {
    let (input, (mut from_caller, mut to_caller)) = (verb.job.input(), tokio::io::split(far_end));
    let sending = async {
        unless_ended(input.feed(&mut from_caller, Some(0)).await.map(drop))?;
        report.closed().await;
        tokio::time::sleep(LINGER).await;
        Ok(())
    };
    let receiving = async {
        let mut next = Some(first);
        while let Some(piece) = next {
            // A caller that has gone may still have bytes on their way out.
            let _ = to_caller.write_all(&piece).await;
            next = verb.next().await?;
        }
        Ok(())
    };
    let ended: Result<(), Error> = tokio::select! {
        ended = sending => ended,
        ended = receiving => ended,
    };
    // It is told before the stream ends, so that a broken connection never reads as a finished one.
    if let Err(error) = ended {
        let _ = report.send(error);
    }
}

impl AsyncRead for Connection {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let room = buffer.remaining();
        ready!(Pin::new(&mut self.stream).poll_read(context, buffer))?;
        let is_at_end = room > 0 && buffer.remaining() == room;
        Poll::Ready(match is_at_end.then(|| self.failure.try_recv()) {
            Some(Ok(Error::Io(error))) => Err(error),
            Some(Ok(error)) => Err(io::Error::new(io::ErrorKind::ConnectionAborted, error)),
            _ => Ok(()),
        })
    }
}

impl AsyncWrite for Connection {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
