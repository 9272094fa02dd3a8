//! The supervisor's ends of a running command's streams.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, ppoll};
use protocol::wire::{Digest, TerminalSize};
use sys::terminal;

use super::output::{Finished, Output};
use super::stdin::Feed;
use super::{Pipes, Stdin};

const PIECE_BYTES: usize = 64 << 10;
/// More than a pipe can hold, so reading ends even if a process goes on writing.
const LAST_READS_MAX: usize = 32;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Ready {
    Stdin,
    Output(usize),
}

pub(super) struct Streams<'a> {
    /// Each is dropped at its end.
    pub pipes: [Option<File>; 2],
    pub stdin: Feed<'a>,
    pub output: Output,
    terminal: Option<File>,
}

/// Waits until one of `sources` needs attention, and returns the events of those that do.
pub(super) fn wait<'a, E>(
    sources: impl IntoIterator<Item = (E, Option<BorrowedFd<'a>>, PollFlags)>,
    patience: Duration,
) -> nix::Result<Vec<E>> {
    let (events, mut polled): (Vec<_>, Vec<_>) =
        sources.into_iter().filter_map(|(event, fd, flags)| Some((event, PollFd::new(fd?, flags)))).unzip();
    match ppoll(&mut polled, Some(patience.into()), None) {
        Ok(_) | Err(Errno::EINTR) => {}
        Err(errno) => return Err(errno),
    }
    Ok(events.into_iter().zip(polled).filter(|(_, fd)| fd.any().unwrap_or(true)).map(|(event, _)| event).collect())
}

/// `None` at the end of the stream, and empty if nothing is there yet.
pub(super) fn read_piece<'b>(mut pipe: &File, piece: &'b mut Vec<u8>) -> io::Result<Option<&'b [u8]>> {
    piece.resize(PIECE_BYTES, 0);
    match pipe.read(piece) {
        Ok(length) => Ok((length > 0).then(|| &piece[..length])),
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(Some(&[])),
        // A terminal that nothing holds any more.
        Err(error) if error.raw_os_error() == Some(libc::EIO) => Ok(None),
        Err(error) => Err(error),
    }
}

impl<'a> Streams<'a> {
    /// Also returns the program's ends. If there are none, the streams are closed, and can still be finished.
    pub fn new(
        pipes: io::Result<Pipes>,
        stdin: Stdin<'a>,
        output: Output,
        merges: bool,
    ) -> (Self, io::Result<[OwnedFd; 3]>) {
        let (ours, pipes, terminal, theirs) = match pipes {
            Ok(Pipes { stdin, output, terminal, theirs }) => (Some(stdin), output, terminal, Ok(theirs)),
            Err(error) => (None, [None, None], None, Err(error)),
        };
        let feed = |bytes, stays_open| Feed::new(ours, bytes, stays_open, terminal.is_some());
        let (file, stdin) = match stdin {
            Stdin::Bytes(bytes) => (None, feed(bytes, false)),
            Stdin::Open(bytes) => (None, feed(bytes, true)),
            Stdin::File(file) => (Some(file), feed(Default::default(), false)),
        };
        let theirs = theirs.and_then(|[first, second, third]| {
            let third = if merges { second.try_clone()? } else { third };
            Ok([file.unwrap_or(first), second, third])
        });
        (Self { pipes, stdin, output, terminal }, theirs)
    }

    pub fn sources(&self) -> [(Ready, Option<BorrowedFd<'_>>, PollFlags); 3] {
        let has_room = !self.output.is_held_up();
        let output = |index: usize| self.pipes[index].as_ref().filter(|_| has_room).map(AsFd::as_fd);
        // A terminal that was hung up is always ready, and only reading it shows that.
        let input = self.stdin.pipe().filter(|_| has_room || self.terminal.is_none());
        [
            (Ready::Stdin, input, PollFlags::POLLOUT),
            (Ready::Output(0), output(0), PollFlags::POLLIN),
            (Ready::Output(1), output(1), PollFlags::POLLIN),
        ]
    }

    pub fn are_closed(&self) -> bool {
        self.pipes.iter().all(Option::is_none)
    }

    /// Says whether there was output.
    pub fn serve(&mut self, ready: Ready, piece: &mut Vec<u8>) -> io::Result<bool> {
        let Ready::Output(index) = ready else {
            self.stdin.advance();
            // A terminal that nobody holds is always ready, and takes nothing.
            self.stdin.give_up_if(self.terminal.is_some() && self.are_closed());
            return Ok(false);
        };
        let Some(pipe) = &self.pipes[index] else { return Ok(false) };
        match read_piece(pipe, piece)? {
            None => self.pipes[index] = None,
            Some([]) => {}
            Some(bytes) => return self.output.push(index, bytes).map(|()| true),
        }
        Ok(false)
    }

    /// Nothing happens without a terminal.
    pub fn resize(&self, TerminalSize { rows, columns }: TerminalSize) {
        let _ = self.terminal.as_ref().map(|master| terminal::resize(master.as_fd(), rows, columns));
    }

    /// Says whether there is a terminal, with a key for this signal.
    pub fn signal_foreground(&self, signal: i32) -> bool {
        self.terminal.as_ref().is_some_and(|master| terminal::signal_foreground(master.as_fd(), signal).is_ok())
    }

    /// Takes what is in the pipes now.
    pub fn drain(&mut self, piece: &mut Vec<u8>) -> io::Result<()> {
        for index in 0..2 {
            for _ in 0..LAST_READS_MAX {
                if !self.serve(Ready::Output(index), piece)? {
                    break;
                }
            }
        }
        Ok(())
    }

    /// Also returns what the program was fed, and the pipes that something still writes to.
    pub fn finish(self) -> (Finished, Option<(u64, Digest)>, [Option<File>; 2]) {
        (self.output.finish(), self.stdin.finish(), self.pipes)
    }
}
