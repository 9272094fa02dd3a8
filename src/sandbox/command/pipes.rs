//! The pipes that become a payload's standard streams.

use std::fs::File;
use std::os::fd::OwnedFd;

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::unistd::{fchown, pipe2};

/// None of our ends blocks.
pub struct Pipes {
    pub stdin: File,
    pub output: [File; 2],
    pub theirs: [OwnedFd; 3],
}

impl Pipes {
    pub fn new(uid: Option<u32>) -> nix::Result<Self> {
        let (read, write) = pipe2(OFlag::O_CLOEXEC)?;
        let [(stdin, first), (stdout, second), (stderr, third)] =
            [share(write, read, uid)?, from_sandbox(uid)?, from_sandbox(uid)?];
        Ok(Self { stdin, output: [stdout, stderr], theirs: [first, second, third] })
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
