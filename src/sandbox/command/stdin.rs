//! A payload's standard input, fed as fast as it reads.

use std::borrow::Cow;
use std::fs::File;
use std::io::{ErrorKind, Write};
use std::os::fd::{AsFd, BorrowedFd};

use protocol::wire::{Digest, Hasher};
use tokio::sync::oneshot;

use super::CommandHandle;

/// More input for a running command.
pub(super) struct Piece {
    pub bytes: Vec<u8>,
    pub is_last: bool,
    pub taken: oneshot::Sender<()>,
}

pub(super) struct Feed<'a> {
    /// Closed at the end.
    pipe: Option<File>,
    is_terminal: bool,
    bytes: Cow<'a, [u8]>,
    written: usize,
    is_last: bool,
    taken: Option<oneshot::Sender<()>>,
    is_in_a_line: bool,
    /// Only where more may follow, or a receipt wants it.
    fed: Option<(u64, Hasher)>,
}

impl<'a> Feed<'a> {
    pub fn new(pipe: Option<File>, bytes: Cow<'a, [u8]>, stays_open: bool, is_terminal: bool) -> Self {
        let (pipe, is_last) = (pipe.filter(|_| stays_open || !bytes.is_empty()), !stays_open);
        let fed = stays_open.then(Default::default);
        Self { pipe, is_terminal, bytes, written: 0, is_last, taken: None, is_in_a_line: false, fed }
    }

    pub fn hashed(self) -> Self {
        Self { fed: Some(Default::default()), ..self }
    }

    /// The pipe, while there is more to write.
    pub fn pipe(&self) -> Option<BorrowedFd<'_>> {
        self.pipe.as_ref().filter(|_| self.written < self.bytes.len() || self.is_last).map(AsFd::as_fd)
    }

    /// Takes what the caller has sent, unless the last piece is still being written.
    pub fn refill(&mut self, handle: &CommandHandle) {
        if self.pipe().is_some() {
            return;
        }
        // Without a pipe the piece is dropped, which tells its sender.
        if let Some(Piece { bytes, is_last, taken }) = handle.take_piece().filter(|_| self.pipe.is_some()) {
            (self.bytes, self.written, self.is_last, self.taken) = (bytes.into(), 0, is_last, Some(taken));
            self.advance();
        }
    }

    /// Writes once. A payload need not read its input.
    pub fn advance(&mut self) {
        let Some(pipe) = &mut self.pipe else { return };
        let rest = &self.bytes[self.written..];
        // On a terminal, Ctrl-D ends a line that has been begun, and then the input.
        let ends_terminal = rest.is_empty() && self.is_last && self.is_terminal;
        match pipe.write(if ends_terminal { &[4, 4][usize::from(!self.is_in_a_line)..] } else { rest }) {
            Ok(_) if ends_terminal => (self.is_last, self.is_in_a_line) = (false, false),
            Ok(count) => {
                self.is_in_a_line = rest[..count].last().map_or(self.is_in_a_line, |last| !b"\r\n".contains(last));
                self.written += count;
                if let Some((total, hasher)) = &mut self.fed {
                    *total += count as u64;
                    hasher.update(&rest[..count]);
                }
            }
            Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => return,
            Err(_) => return self.give_up_if(true),
        }
        if self.written == self.bytes.len() && !(self.is_last && self.is_terminal) {
            self.pipe.take_if(|_| self.is_last);
            (self.bytes, self.written) = (Cow::default(), 0);
            let _ = self.taken.take().map(|taken| taken.send(()));
        }
    }

    pub fn give_up_if(&mut self, is_unread: bool) {
        if is_unread {
            (self.pipe, self.taken) = (None, None);
        }
    }

    /// How much the program was fed, and its hash.
    pub fn finish(self) -> Option<(u64, Digest)> {
        self.fed.map(|(total, hasher)| (total, hasher.finish()))
    }
}
