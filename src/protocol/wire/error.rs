//! The answer to anything that is not a well-formed, accepted request.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::open_set;

/// The rule that an id, a path or a hash broke.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Invalid(pub(super) &'static str);

open_set!(
    /// Why a request was refused.
    ErrorCode {
        InvalidRequest = "invalid_request",
        Unauthorized = "unauthorized",
        Forbidden = "forbidden",
        NotFound = "not_found",
        DuplicateId = "duplicate_id",
        AmbiguousId = "ambiguous_id",
        RunBusy = "run_busy",
        ResultExpired = "result_expired",
        TooLarge = "too_large",
        HostNotReady = "host_not_ready",
        AtCapacity = "at_capacity",
        StoreFull = "store_full",
        Internal = "internal",
        OrgLimit = "org_limit",
        Denied = "denied",
        Timeout = "timeout",
        Cancelled = "cancelled",
        OperationFailed = "operation_failed",
        BadEvidence = "bad_evidence",
        WorkerUnavailable = "worker_unavailable",
        CutoverMissing = "cutover_missing",
        LedgerUnavailable = "ledger_unavailable",
        RunHostUnavailable = "run_host_unavailable",
        SandboxEnded = "sandbox_ended",
        CommandEnded = "command_ended",
    }
);

impl ErrorCode {
    pub fn http_status(&self) -> u16 {
        match self {
            Self::InvalidRequest => 400,
            Self::Unauthorized => 401,
            Self::Forbidden | Self::Denied => 403,
            Self::NotFound => 404,
            Self::Timeout => 408,
            Self::DuplicateId | Self::AmbiguousId | Self::RunBusy | Self::Cancelled | Self::CommandEnded => 409,
            Self::ResultExpired | Self::SandboxEnded => 410,
            Self::TooLarge => 413,
            Self::OrgLimit => 429,
            Self::Internal | Self::Other(_) => 500,
            Self::OperationFailed | Self::BadEvidence | Self::WorkerUnavailable => 502,
            Self::HostNotReady
            | Self::AtCapacity
            | Self::CutoverMissing
            | Self::LedgerUnavailable
            | Self::RunHostUnavailable => 503,
            Self::StoreFull => 507,
        }
    }
}

/// A refusal: what kind, why, and which field of the request it concerns.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema, thiserror::Error)]
#[error("{message}")]
#[cfg_attr(not(feature = "server"), non_exhaustive)]
pub struct ApiError {
    pub code: ErrorCode,
    pub message: String,
    pub field: Option<String>,
    /// A limit that waiting does not lift, so the answer has no `Retry-After`.
    #[serde(skip)]
    #[doc(hidden)]
    pub is_lasting: bool,
}

impl ApiError {
    pub fn new(code: ErrorCode, message: impl Into<String>) -> Self {
        Self { code, message: message.into(), field: None, is_lasting: false }
    }

    /// An `invalid_request` that names the field and the rule.
    #[doc(hidden)]
    pub fn invalid(field: impl Into<String>, rule: impl std::fmt::Display) -> Self {
        let field = field.into();
        let message = format!("{field}: {rule}");
        Self { field: Some(field), ..Self::new(ErrorCode::InvalidRequest, message) }
    }
}

/// The body of a refusal. A gateway adds the result, if there is one and it verified.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[cfg_attr(not(feature = "server"), non_exhaustive)]
pub struct ErrorBody {
    pub error: ApiError,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<super::OperationResult>")]
    pub result: Option<serde_json::Value>,
}

impl From<ApiError> for ErrorBody {
    fn from(error: ApiError) -> Self {
        Self { error, result: None }
    }
}
