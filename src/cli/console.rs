//! This command's standard input and terminal, lent to a program in a sandbox.

use std::future::pending;
use std::io::{IsTerminal, stderr, stdin, stdout};
use std::os::fd::AsFd;
use std::time::Duration;

use anyhow::{Context, bail};
use client::{Error, Input};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::stat::{SFlag, fstat, stat};
use protocol::wire::ErrorCode;
use rustix::termios::{self, LocalModes, OptionalActions, Termios};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;

use super::service::note;

const PIECE_BYTES: usize = 64 << 10;
const PIECES_AHEAD: usize = 16;
/// A write may have failed only because the program was ending, which its own answer then shows.
const ENDING_PATIENCE: Duration = Duration::from_secs(1);
/// Ctrl-] three times. Every other key goes to the program, which may ignore it.
const WAY_OUT: &[u8] = b"\x1d\x1d\x1d";

/// What standard input is, to a program.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Source {
    Empty,
    File,
    Stream,
    /// All three streams are a terminal, so the program gets one too.
    Terminal,
}

impl Source {
    /// A terminal is left alone where its keys are another's: a pager's further down the pipe, or the shell's while
    /// this command is in the background.
    pub fn detect() -> Self {
        if stdin().is_terminal() {
            let is_behind = termios::tcgetpgrp(stdin())
                .is_ok_and(|group| group.as_raw_nonzero().get() != nix::unistd::getpgrp().as_raw());
            return match (is_behind || !stdout().is_terminal(), stderr().is_terminal()) {
                (true, _) => Self::Empty,
                (false, true) => Self::Terminal,
                (false, false) => Self::Stream,
            };
        }
        let Ok(found) = fstat(stdin()) else { return Self::Empty };
        match SFlag::from_bits_truncate(found.st_mode) & SFlag::S_IFMT {
            SFlag::S_IFREG => Self::File,
            SFlag::S_IFCHR if stat("/dev/null").is_ok_and(|null| null.st_rdev == found.st_rdev) => Self::Empty,
            _ => Self::Stream,
        }
    }
}

/// As after `2>&1`, or on a terminal.
pub fn streams_are_one() -> bool {
    let both = fstat(stdout()).ok().zip(fstat(stderr()).ok());
    both.is_some_and(|(out, err)| (out.st_dev, out.st_ino) == (err.st_dev, err.st_ino))
}

/// Rows and columns. A terminal that nobody has sized has none.
pub fn size() -> (u16, u16) {
    let size = termios::tcgetwinsize(stdout()).ok().map(|size| (size.ws_row, size.ws_col));
    size.filter(|&(rows, columns)| rows > 0 && columns > 0).unwrap_or((24, 80))
}

/// While this lives, the terminal passes every key and every byte as it is.
pub struct RawMode(Option<Termios>);

impl RawMode {
    pub fn enter() -> anyhow::Result<Self> {
        let before = termios::tcgetattr(stdin()).context("cannot read the terminal's settings")?;
        let mut raw = before.clone();
        raw.make_raw();
        // Another of these commands may have made it raw, and will put back what it was.
        if !before.local_modes.intersects(LocalModes::ICANON | LocalModes::ECHO | LocalModes::ISIG) {
            return Ok(Self(None));
        }
        termios::tcsetattr(stdin(), OptionalActions::Now, &raw).context("cannot set the terminal up")?;
        Ok(Self(Some(before)))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        if let Some(before) = &self.0 {
            let _ = termios::tcsetattr(stdin(), OptionalActions::Now, before);
        }
    }
}

/// Passes standard input on as it comes, and a terminal's size. It returns only if the program must be cancelled:
/// the user has asked for that, or it would go on with a part of its input.
pub async fn feed(input: &Input, source: Source) {
    if source == Source::Empty {
        return pending().await;
    }
    let fed = tokio::select! {
        fed = pass_on(input, source) => fed,
        followed = follow_size(input), if source == Source::Terminal => followed,
    };
    let Err(error) = fed else { return };
    match error.downcast_ref().and_then(Error::code) {
        Some(ErrorCode::CommandEnded | ErrorCode::SandboxEnded | ErrorCode::NotFound) => pending().await,
        _ => {
            tokio::time::sleep(ENDING_PATIENCE).await;
            note(format_args!("cannot pass standard input on: {error:#}"));
        }
    }
}

async fn pass_on(input: &Input, source: Source) -> anyhow::Result<()> {
    let (sender, mut pieces) = mpsc::channel(PIECES_AHEAD);
    std::thread::spawn(move || {
        while let Some(piece) = read_piece().transpose() {
            let has_failed = piece.is_err();
            if sender.blocking_send(piece).is_err() || has_failed {
                return;
            }
        }
    });
    let (mut ready, mut last_keys) = (Vec::new(), Vec::<u8>::new());
    while pieces.recv_many(&mut ready, PIECES_AHEAD).await > 0 {
        let bytes = ready.drain(..).collect::<nix::Result<Vec<_>>>()?.concat();
        if source == Source::Terminal {
            last_keys.extend(&bytes);
            last_keys.drain(..last_keys.len().saturating_sub(WAY_OUT.len()));
            if last_keys == WAY_OUT {
                return Ok(());
            }
        }
        input.write(bytes).await?;
    }
    // In raw mode no key ends the input, so the terminal is gone.
    if source == Source::Terminal {
        return Ok(());
    }
    input.close_stdin().await?;
    pending().await
}

/// A parent may have left standard input non-blocking.
fn read_piece() -> nix::Result<Option<Vec<u8>>> {
    let (stdin, mut piece) = (stdin(), vec![0; PIECE_BYTES]);
    loop {
        match nix::unistd::read(&stdin, &mut piece) {
            Ok(length) => {
                piece.truncate(length);
                return Ok((length > 0).then_some(piece));
            }
            Err(Errno::EAGAIN | Errno::EINTR) => {
                let _ = poll(&mut [PollFd::new(stdin.as_fd(), PollFlags::POLLIN)], PollTimeout::NONE);
            }
            Err(error) => return Err(error),
        }
    }
}

/// It begins with the present size, which may have changed since the program was asked for.
async fn follow_size(input: &Input) -> anyhow::Result<()> {
    let mut changes = signal(SignalKind::window_change())?;
    loop {
        let (rows, columns) = size();
        input.resize(rows, columns).await?;
        if changes.recv().await.is_none() {
            bail!("the terminal's size can no longer be followed");
        }
    }
}
