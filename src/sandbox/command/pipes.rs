//! The pipes, or the terminal, that become a payload's standard streams.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::unistd::{fchown, pipe2};
use protocol::wire::TerminalSize;
use sys::terminal;

use crate::Sandbox;

/// None of our ends blocks.
pub struct Pipes {
    pub stdin: File,
    pub output: [Option<File>; 2],
    pub terminal: Option<File>,
    pub theirs: [OwnedFd; 3],
}

impl Pipes {
    pub fn new(uid: Option<u32>) -> nix::Result<Self> {
        let (read, write) = pipe2(OFlag::O_CLOEXEC)?;
        let [(stdin, first), (stdout, second), (stderr, third)] =
            [share(write, read, uid)?, from_sandbox(uid)?, from_sandbox(uid)?];
        Ok(Self { stdin, output: [Some(stdout), Some(stderr)], terminal: None, theirs: [first, second, third] })
    }

    pub fn for_command(sandbox: &Sandbox, terminal: Option<TerminalSize>) -> io::Result<Self> {
        let uid = sandbox.resources.uid;
        let Some(TerminalSize { rows, columns }) = terminal else { return Ok(Self::new(uid)?) };
        // Both folders on the way are mounts, which no payload can replace.
        let master = sandbox.view.find("/dev/pts/ptmx", OFlag::O_RDWR | OFlag::O_NOCTTY | OFlag::O_NOFOLLOW)?;
        terminal::resize(master.as_fd(), rows, columns)?;
        let peer = terminal::open_peer(master.as_fd())?;
        let (master, peer) = share(master, peer, uid)?;
        Ok(Self {
            stdin: master.try_clone()?,
            output: [Some(master.try_clone()?), None],
            terminal: Some(master),
            theirs: [peer.try_clone()?, peer.try_clone()?, peer],
        })
    }
}

/// Our end, and the one that the sandbox writes to.
pub fn from_sandbox(uid: Option<u32>) -> nix::Result<(File, OwnedFd)> {
    let (read, write) = pipe2(OFlag::O_CLOEXEC)?;
    share(read, write, uid)
}

fn share(ours: OwnedFd, theirs: OwnedFd, uid: Option<u32>) -> nix::Result<(File, OwnedFd)> {
    fcntl(&ours, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
    // `>/dev/stderr` opens the pipe anew, which only its owner may.
    uid.map_or(Ok(()), |id| fchown(&theirs, Some(id.into()), Some(id.into())))?;
    Ok((ours.into(), theirs))
}
