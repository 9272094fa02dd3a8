//! Why the store refused or failed. The messages go to callers, so they name no host path.

use std::io;

use protocol::wire::{ApiError, ErrorCode};

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error("{0}")]
    NotFound(String),
    #[error("{0}")]
    Full(String),
    /// One name for two things.
    #[error("{0}")]
    Clash(String),
    #[error("{0}")]
    Busy(String),
    #[error("the store failed: {0}")]
    Io(io::Error),
}

impl StoreError {
    pub(super) fn file_and_folder(path: &str) -> Self {
        Self::Clash(format!("`{path}` would be both a file and a folder; remove or rename one of them"))
    }
}

impl From<io::Error> for StoreError {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => {
                Self::Full("the host's data disk is full; delete runs, which `sandbox-supervisor runs` lists".into())
            }
            io::ErrorKind::ArgumentListTooLong => {
                Self::Full("a file has too many extended attributes; at most 1 MiB of them is kept".into())
            }
            _ => Self::Io(error),
        }
    }
}

impl From<nix::Error> for StoreError {
    fn from(errno: nix::Error) -> Self {
        io::Error::from(errno).into()
    }
}

impl From<rusqlite::Error> for StoreError {
    fn from(error: rusqlite::Error) -> Self {
        match error.sqlite_error() {
            Some(cause) if cause.code == rusqlite::ErrorCode::DiskFull => nix::Error::ENOSPC.into(),
            // SQLite's own message may name the file.
            Some(cause) => Self::Io(io::Error::other(*cause)),
            None => Self::Io(io::Error::other(error)),
        }
    }
}

impl From<StoreError> for ApiError {
    fn from(error: StoreError) -> Self {
        let code = match error {
            StoreError::NotFound(_) => ErrorCode::NotFound,
            StoreError::Full(_) => ErrorCode::StoreFull,
            StoreError::Clash(rule) => return Self::invalid("path", rule),
            StoreError::Busy(_) => ErrorCode::RunBusy,
            StoreError::Io(_) => {
                tracing::error!(%error, "a request to the store failed");
                ErrorCode::Internal
            }
        };
        Self::new(code, error.to_string())
    }
}
