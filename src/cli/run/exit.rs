//! The exit code of `run`, in the manner of `timeout` and a shell.

use std::process::ExitCode;

use client::Error;
use protocol::wire::{ErrorCode, OperationResult, Reason, Status};

use super::watch::Signalled;
use crate::cli::service::note;

const TIMEOUT: u8 = 124;
pub const SANDBOX_FAULT: u8 = 125;
const DENIED: u8 = 126;
const NOT_FOUND: u8 = 127;

pub fn by_signal(signal: i32) -> ExitCode {
    ExitCode::from(128u8.wrapping_add(signal as u8))
}

pub fn code_of(result: &OperationResult) -> ExitCode {
    let own = result.exit_code.map(|code| ExitCode::from(code as u8)).or(result.signal.map(by_signal));
    match (result.status, &result.reason) {
        (Status::Ok, _) => own.unwrap_or(ExitCode::SUCCESS),
        (Status::Timeout, _) => TIMEOUT.into(),
        (Status::Denied, Some(Reason::ExecutableNotFound)) => NOT_FOUND.into(),
        (Status::Denied, _) => DENIED.into(),
        (Status::Cancelled, _) | (_, Some(Reason::MemoryLimitExceeded | Reason::OutputCapExceeded)) => {
            by_signal(libc::SIGKILL)
        }
        // The program saw the limit and failed in its own way.
        (_, Some(Reason::PidsLimitExceeded | Reason::WorkspaceQuotaExceeded)) if result.exit_code != Some(0) => {
            own.unwrap_or(SANDBOX_FAULT.into())
        }
        _ => SANDBOX_FAULT.into(),
    }
}

/// Says what went wrong, unless it was a signal.
pub fn after_error(error: &anyhow::Error) -> ExitCode {
    if let Some(Signalled(signal)) = error.downcast_ref() {
        return by_signal(*signal);
    }
    note(format_args!("{error:#}"));
    ExitCode::from(match error.downcast_ref() {
        Some(Error::ProgramNotFound { .. }) => NOT_FOUND,
        Some(Error::Refused(refusal)) if matches!(refusal.code, ErrorCode::Denied | ErrorCode::Forbidden) => DENIED,
        Some(Error::Refused(refusal)) if refusal.code == ErrorCode::Cancelled => 128 + libc::SIGKILL as u8,
        _ => SANDBOX_FAULT,
    })
}
