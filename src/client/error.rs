//! All that can go wrong, with a variant for each status but `ok`.

use protocol::verify::Rejection;
use protocol::wire::{ApiError, ErrorCode, Invalid, Status};

use super::{Completed, Outcome, TransportError};

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Policy refused the operation.
    #[error("{0}")]
    Denied(Box<Outcome>),
    /// Its deadline passed, or its CPU time ran out.
    #[error("{0}")]
    Timeout(Box<Outcome>),
    #[error("{0}")]
    Cancelled(Box<Outcome>),
    /// The status `error`: it hit a limit, or the sandbox failed.
    #[error("{0}")]
    Failed(Box<Outcome>),
    /// A live sandbox's command ended with any status but `ok`, or failed a `check`.
    #[error("{0}")]
    Command(Box<Completed>),
    /// The request was refused, and there is no result. A gateway's own denial is this, with the code `denied`.
    #[error("{} ({})", .0.message, .0.code)]
    Refused(ApiError),
    /// A result came, and must not be believed.
    #[error("the result does not verify: {0}")]
    Evidence(Rejection),
    #[error("{}", super::hints::advice::say("notFound", &[program, profile, profile]))]
    #[non_exhaustive]
    ProgramNotFound { program: String, profile: String },
    #[error(transparent)]
    Transport(#[from] TransportError),
    /// The answer is not one that the protocol allows.
    #[error("unexpected answer: {0}")]
    Protocol(String),
    /// An option, a key or a private daemon is unusable.
    #[error("{0}")]
    Setup(String),
    /// The caller's own reader or writer failed, or a file or a port in a live sandbox did.
    #[error(transparent)]
    Io(#[from] std::io::Error),
}

impl Error {
    /// The result, if the operation has one.
    pub fn outcome(&self) -> Option<&Outcome> {
        match self {
            Self::Denied(outcome) | Self::Timeout(outcome) | Self::Cancelled(outcome) | Self::Failed(outcome) => {
                Some(outcome)
            }
            _ => None,
        }
    }

    /// For a caller who wants a result of any status: `client.dispatch(&dispatch).await.or_else(Error::into_outcome)`.
    pub fn into_outcome(self) -> Result<Outcome, Self> {
        match self {
            Self::Denied(outcome) | Self::Timeout(outcome) | Self::Cancelled(outcome) | Self::Failed(outcome) => {
                Ok(*outcome)
            }
            other => Err(other),
        }
    }

    /// For a caller who wants a command's ending of any status, with its output.
    pub fn into_completed(self) -> Result<Completed, Self> {
        match self {
            Self::Command(completed) => Ok(*completed),
            other => Err(other),
        }
    }

    /// Why the request was refused, if it was.
    pub fn code(&self) -> Option<&ErrorCode> {
        match self {
            Self::Refused(refusal) => Some(&refusal.code),
            _ => None,
        }
    }

    pub(super) fn unless_ok(outcome: Outcome) -> Result<Outcome, Self> {
        let variant = match outcome.status {
            Status::Ok => return Ok(outcome),
            Status::Denied => Self::Denied,
            Status::Timeout => Self::Timeout,
            Status::Cancelled => Self::Cancelled,
            _ => Self::Failed,
        };
        Err(variant(Box::new(outcome)))
    }

    pub(super) fn invalid(field: &'static str) -> impl Fn(Invalid) -> Self {
        move |rule| Self::Refused(ApiError::invalid(field, rule))
    }
}
