//! A payload's standard input: a pipe that is fed as fast as it reads, or a stored file.

use std::borrow::Cow;
use std::fs::File;
use std::io::{ErrorKind, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use nix::fcntl::OFlag;
use nix::unistd::{UnlinkatFlags, unlinkat};

use super::observe::View;
use crate::policy::Root;
use crate::store::{Shown, Store};
use crate::wire::{Input, OpKey, RunKey};

const LINK_NAME: &str = ".stdin";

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

/// Opens an artifact through the sandbox's own, still empty, input mount. The descriptor then gives no more than an
/// input does: it cannot be written, changed or run, and names no path of the host.
pub fn open_stored(
    store: &Store,
    operation: &OpKey,
    input: &Input,
    input_root: BorrowedFd<'_>,
    view: &View,
) -> anyhow::Result<(OwnedFd, Shown)> {
    let run = &operation.run;
    // As an input, a folder would do too.
    store.open_artifact(&RunKey::new(run.org.clone(), input.run().unwrap_or(&run.run).clone()), input.path())?;
    let link = Input::placed(input.path().clone(), input.run().cloned(), Some(LINK_NAME.parse()?));
    let linked = store.link_inputs(operation, &[link], input_root, None)?.pop();
    let file = view.find(&format!("{}/{LINK_NAME}", Root::Input.path()), OFlag::O_NOFOLLOW)?;
    unlinkat(input_root, LINK_NAME, UnlinkatFlags::NoRemoveDir)?;
    let linked = linked.ok_or_else(|| anyhow::anyhow!("the artifact was not linked"))?;
    Ok((file, Shown { path: input.shown_as().clone(), ..linked }))
}
