//! The exit code of `run`, in the manner of `timeout` and a shell.

use std::process::ExitCode;

use client::Error;
use protocol::wire::{ErrorCode, OperationResult, Reason, Receipt, Status};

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
    code_for(result.status, result.reason.as_ref(), result.exit_code, result.signal)
}

pub fn code_of_command(receipt: &Receipt) -> ExitCode {
    code_for(receipt.status, receipt.reason.as_ref(), receipt.exit_code, receipt.signal)
}

fn code_for(status: Status, reason: Option<&Reason>, exit_code: Option<i32>, signal: Option<i32>) -> ExitCode {
    let own = exit_code.map(|code| ExitCode::from(code as u8)).or(signal.map(by_signal));
    match (status, reason) {
        (Status::Ok, _) => own.unwrap_or(ExitCode::SUCCESS),
        (Status::Timeout, _) => TIMEOUT.into(),
        (Status::Denied, Some(Reason::ExecutableNotFound)) => NOT_FOUND.into(),
        (Status::Denied, _) => DENIED.into(),
        (Status::Cancelled, _) | (_, Some(Reason::MemoryLimitExceeded | Reason::OutputCapExceeded)) => {
            by_signal(libc::SIGKILL)
        }
        // The program saw the limit and failed in its own way.
        (_, Some(Reason::PidsLimitExceeded | Reason::WorkspaceQuotaExceeded)) if exit_code != Some(0) => {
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
        Some(Error::Denied(_)) => DENIED,
        Some(Error::ProgramNotFound { .. }) => NOT_FOUND,
        Some(Error::Refused(refusal)) if matches!(refusal.code, ErrorCode::Denied | ErrorCode::Forbidden) => DENIED,
        Some(Error::Refused(refusal)) if refusal.code == ErrorCode::Cancelled => 128 + libc::SIGKILL as u8,
        _ => SANDBOX_FAULT,
    })
}
