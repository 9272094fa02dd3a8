//! The program inside every sandbox that sets variables, moves files, connects, and keeps shells and Pythons.

use std::collections::BTreeMap;
use std::io;

use protocol::wire::{ApiError, Stream, TOOL_PATH};
use serde::de::DeserializeOwned;

use super::{Command, Completed, Job, Sandbox};
use crate::Error;

/// Well below the kernel's bound on one argument.
const WORD_MAX_BYTES: usize = 100_000;
const LINE_MAX_BYTES: usize = 1 << 20;
const COMPLAINT_MAX_BYTES: usize = 8192;

pub fn argv<'a>(words: impl IntoIterator<Item = &'a str>) -> Vec<String> {
    [TOOL_PATH].into_iter().chain(words).map(str::to_owned).collect()
}

/// A text in pieces that each fit an argument.
pub fn words(mut text: &str) -> Vec<&str> {
    let mut words = Vec::new();
    while words.is_empty() || !text.is_empty() {
        let (word, rest) = text.split_at(text.floor_char_boundary(WORD_MAX_BYTES));
        words.push(word);
        text = rest;
    }
    words
}

pub fn assignments(env: &BTreeMap<String, String>) -> Result<Vec<String>, Error> {
    let assignment = |(name, value): (&String, &String)| {
        if name.is_empty() || name.contains(['=', '\0']) || value.contains('\0') {
            let rule = format!("{name:?} must be a name without `=`, and neither it nor its value may hold NUL");
            return Err(Error::Refused(ApiError::invalid("env", rule)));
        }
        Ok(format!("{name}={value}"))
    };
    env.iter().map(assignment).collect()
}

pub fn with_env(env: &BTreeMap<String, String>, program: Vec<String>) -> Result<Vec<String>, Error> {
    if env.is_empty() || program.is_empty() {
        return Ok(program);
    }
    Ok([argv(["env"]), assignments(env)?, vec!["--".to_owned()], program].concat())
}

/// The tool exits with Linux's errno, and other systems number only the first 34 alike.
fn kind_of(errno: i32) -> io::ErrorKind {
    match errno {
        39 => io::ErrorKind::DirectoryNotEmpty,
        104 => io::ErrorKind::ConnectionReset,
        111 => io::ErrorKind::ConnectionRefused,
        122 => io::ErrorKind::QuotaExceeded,
        _ => io::Error::from_raw_os_error(errno).kind(),
    }
}

/// One of the tool's verbs for files or ports, on its way.
pub(super) struct Verb {
    pub job: Job,
    complaint: Vec<u8>,
    lines: LineBuffer,
}

impl Verb {
    /// The next piece of its output. `None` says that it has succeeded.
    pub async fn next(&mut self) -> Result<Option<Vec<u8>>, Error> {
        loop {
            match self.job.next().await? {
                Some((Stream::Stdout, piece)) => return Ok(Some(piece)),
                Some((_, piece)) => self.note(&piece),
                None => return self.success().map(|_| None),
            }
        }
    }

    pub async fn next_json<T: DeserializeOwned>(&mut self) -> Result<Option<T>, Error> {
        loop {
            if let Some(line) = self.lines.next_line() {
                return serde_json::from_slice(line).map(Some).map_err(|error| Error::Protocol(error.to_string()));
            }
            if self.lines.unread() > LINE_MAX_BYTES {
                return Err(Error::Protocol("a line is too long".to_owned()));
            }
            let Some(piece) = self.next().await? else { return Ok(None) };
            self.lines.push(&piece);
        }
    }

    pub async fn finish(&mut self) -> Result<Completed, Error> {
        while self.next().await?.is_some() {}
        self.success()
    }

    /// Waits for this first line on standard error, and gives the output that overtook it.
    pub async fn announcement(&mut self, line: &[u8]) -> Result<Vec<u8>, Error> {
        while !self.complaint.starts_with(line) {
            match self.job.next().await? {
                Some((Stream::Stdout, piece)) => return Ok(piece),
                Some((_, piece)) => self.note(&piece),
                None => return self.success().map(|_| Vec::new()),
            }
        }
        self.complaint.drain(..line.len());
        Ok(Vec::new())
    }

    fn note(&mut self, piece: &[u8]) {
        self.complaint.extend_from_slice(piece);
        self.complaint.truncate(COMPLAINT_MAX_BYTES);
    }

    fn success(&self) -> Result<Completed, Error> {
        let completed = self.job.completed(Vec::new(), self.complaint.clone())?;
        match completed.exit_code {
            Some(errno @ 1..) => Err(io::Error::new(kind_of(errno), completed.stderr_text().trim_end()).into()),
            _ => completed.check(),
        }
    }
}

/// Cuts pieces of output into lines.
#[derive(Default)]
pub(super) struct LineBuffer {
    bytes: Vec<u8>,
    start: usize,
    /// No line ends between `start` and here.
    searched: usize,
}

impl LineBuffer {
    pub fn push(&mut self, piece: &[u8]) {
        self.bytes.drain(..self.start);
        (self.searched, self.start) = (self.searched - self.start, 0);
        self.bytes.extend_from_slice(piece);
    }

    pub fn next_line(&mut self) -> Option<&[u8]> {
        let end = self.bytes[self.searched..].iter().position(|&byte| byte == b'\n').map(|at| self.searched + at + 1);
        self.searched = end.unwrap_or(self.bytes.len());
        Some(&self.bytes[std::mem::replace(&mut self.start, end?)..self.searched])
    }

    fn unread(&self) -> usize {
        self.bytes.len() - self.start
    }
}

impl Sandbox {
    /// Its output has no bound, and dropping it ends it.
    pub(super) async fn verb(&self, command: Command) -> Result<Verb, Error> {
        Ok(Verb { job: self.send(command.piped()).await?, complaint: Vec::new(), lines: LineBuffer::default() })
    }

    /// A session's host starts once, under the sandbox's `env`.
    pub(super) async fn start_session(&self, start: Vec<String>) -> Result<(), Error> {
        let mut started = self.shared.sessions.lock().await;
        if !started.contains(&start) {
            let command = Command::new(with_env(self.env().await?, start.clone())?).waited_for();
            self.send(command).await?.wait().await?.check()?;
            started.insert(start);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn words_split_no_character_and_join_to_the_text() {
        let text = "a".to_owned() + &"€".repeat(WORD_MAX_BYTES);
        assert!(words(&text).iter().all(|word| word.len() <= WORD_MAX_BYTES));
        assert_eq!((words(&text).concat(), words("")), (text, vec![""]));
    }

    #[test]
    fn lines_come_whole_however_the_pieces_fall() {
        for size in 1..8 {
            let (mut buffer, mut lines) = (LineBuffer::default(), Vec::new());
            for piece in b"one\n\nthree\nrest".chunks(size) {
                buffer.push(piece);
                while let Some(line) = buffer.next_line() {
                    lines.push(String::from_utf8(line.to_vec()).unwrap());
                }
            }
            assert_eq!((lines.join("|").as_str(), buffer.unread()), ("one\n|\n|three\n", 4));
        }
    }
}
