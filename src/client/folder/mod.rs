//! Moves files and whole folders between this machine and a run, with modes, times, symlinks and name bytes.

pub(crate) mod archive;
mod download;
pub(crate) mod target;
mod upload;

use std::ffi::OsString;
use std::io;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use protocol::wire::{Artifact, Node, unescape_name};

use super::Error;

/// Enough to hide the wait for each file's sync.
const FILES_AT_ONCE: usize = 8;

/// What an upload or a download moved.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Transfer {
    pub artifacts: Vec<Artifact>,
    pub nodes: Vec<Node>,
    /// A sentence for each entry that was left out or put elsewhere, such as a socket or a link that leads out.
    pub remarks: Vec<String>,
}

pub(crate) fn local(escaped: &str) -> PathBuf {
    OsString::from_vec(unescape_name(escaped)).into()
}

/// Says which entry an error is about, and keeps its kind.
pub(crate) fn about(what: String, error: impl Into<Error>) -> Error {
    match error.into() {
        Error::Io(error) => io::Error::new(error.kind(), format!("{what}: {error}")).into(),
        Error::Refused(mut refusal) => {
            refusal.message = format!("{what}: {}", refusal.message);
            Error::Refused(refusal)
        }
        other => other,
    }
}

pub(crate) async fn blocking<T: Send + 'static>(job: impl FnOnce() -> io::Result<T> + Send + 'static) -> io::Result<T> {
    tokio::task::spawn_blocking(job).await?
}
