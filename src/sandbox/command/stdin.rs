//! A payload's standard input, fed as fast as it reads.

use std::borrow::Cow;
use std::fs::File;
use std::io::{ErrorKind, Write};
use std::os::fd::{AsFd, BorrowedFd};

pub struct Feed<'a> {
    /// Closed at the end.
    pipe: Option<File>,
    bytes: Cow<'a, [u8]>,
    fed: usize,
}

impl<'a> Feed<'a> {
    pub fn new(pipe: File, bytes: Cow<'a, [u8]>) -> Self {
        Self { pipe: (!bytes.is_empty()).then_some(pipe), bytes, fed: 0 }
    }

    /// The pipe, while there is more to write.
    pub fn pipe(&self) -> Option<BorrowedFd<'_>> {
        self.pipe.as_ref().map(AsFd::as_fd)
    }

    /// Writes once. A payload need not read its input.
    pub fn advance(&mut self) {
        let Some(pipe) = &mut self.pipe else { return };
        self.fed = match pipe.write(&self.bytes[self.fed..]) {
            Ok(written) => self.fed + written,
            Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => self.fed,
            Err(_) => self.bytes.len(),
        };
        self.pipe.take_if(|_| self.fed == self.bytes.len());
    }
}
