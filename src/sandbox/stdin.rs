//! Feeds a payload's standard input as fast as it reads, and closes it at the end.

use std::fs::File;
use std::io::{self, BufRead, ErrorKind, Write};
use std::os::fd::{AsFd, BorrowedFd};

pub type Source<'a> = Box<dyn BufRead + 'a>;

pub struct Feed<'a>(Option<(File, Source<'a>)>);

impl<'a> Feed<'a> {
    pub fn new(pipe: File, source: Option<Source<'a>>) -> Self {
        Self(source.map(|source| (pipe, source)))
    }

    /// The pipe, while there is more to write.
    pub fn pipe(&self) -> Option<BorrowedFd<'_>> {
        self.0.as_ref().map(|(pipe, _)| pipe.as_fd())
    }

    /// Writes once. Only a failure to read the source is an error: a payload need not read its input.
    pub fn advance(&mut self) -> io::Result<()> {
        let Some((pipe, source)) = &mut self.0 else { return Ok(()) };
        match pipe.write(source.fill_buf()?) {
            Ok(written) => source.consume(written),
            Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
            Err(_) => *source = Box::new(io::empty()),
        }
        if source.fill_buf()?.is_empty() {
            self.0 = None;
        }
        Ok(())
    }
}
