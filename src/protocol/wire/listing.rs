//! The lists of stored runs and of operations.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{OpId, OpState, OrgId, Reason, RunId, Status};

/// The most runs in one page.
pub const RUNS_PAGE_MAX: usize = 1000;
/// The most failures in one list.
pub const FAILURES_LISTED_MAX: usize = 100;

/// The query of `GET /v1/sandbox/runs`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[cfg_attr(not(feature = "server"), non_exhaustive)]
pub struct RunListOptions {
    pub org: Option<OrgId>,
    /// The `next` of the page before.
    pub after: Option<String>,
    pub limit: Option<usize>,
}

impl RunListOptions {
    #[doc(hidden)]
    pub fn page_size(&self) -> Result<usize, super::ApiError> {
        match self.limit.unwrap_or(RUNS_PAGE_MAX) {
            size @ 1..=RUNS_PAGE_MAX => Ok(size),
            _ => Err(super::ApiError::invalid("limit", format!("must be from 1 to {RUNS_PAGE_MAX}"))),
        }
    }
}

/// `GET /v1/sandbox/runs`: the runs that hold files or a state, in the order of `ORG/RUN`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[cfg_attr(not(feature = "server"), non_exhaustive)]
pub struct RunList {
    pub runs: Vec<RunSummary>,
    /// The `after` of the following page, if there is one.
    pub next: Option<String>,
    /// The hosts that did not answer a gateway, and whose runs are missing.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unreachable_hosts: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[cfg_attr(not(feature = "server"), non_exhaustive)]
pub struct RunSummary {
    pub org_id: OrgId,
    pub run_id: RunId,
    /// Of artifacts and state together, like `files`.
    pub bytes: u64,
    pub files: u64,
    pub state_bytes: u64,
    /// RFC 3339, like `expiresAt`.
    pub last_used_at: String,
    /// When the first of its artifacts and its state goes, unless the run is used again.
    pub expires_at: Option<String>,
    /// The worker's name, from a gateway.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub host: Option<String>,
}

impl RunSummary {
    /// `ORG/RUN`.
    pub fn name(&self) -> String {
        format!("{}/{}", self.org_id, self.run_id)
    }
}

/// The query of `GET /v1/sandbox/ops`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[cfg_attr(not(feature = "server"), non_exhaustive)]
pub struct OpListOptions {
    pub org: Option<OrgId>,
}

/// `GET /v1/sandbox/ops`. Nothing in it is signed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[cfg_attr(not(feature = "server"), non_exhaustive)]
pub struct OpList {
    /// Those that are queued or running, oldest first.
    pub operations: Vec<OpSummary>,
    /// The latest that ended with another status than `ok`, newest first.
    pub failures: Vec<OpFailure>,
    /// The hosts that did not answer a gateway, and whose operations are missing.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unreachable_hosts: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[cfg_attr(not(feature = "server"), non_exhaustive)]
pub struct OpSummary {
    pub org_id: OrgId,
    pub run_id: RunId,
    pub id: OpId,
    pub state: OpState,
    /// Since it arrived.
    pub age_ms: u64,
    /// Null until its program has started, like `memoryBytes`.
    pub cpu_time_ms: Option<u64>,
    pub memory_bytes: Option<u64>,
    /// The worker's name, from a gateway.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub host: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[cfg_attr(not(feature = "server"), non_exhaustive)]
pub struct OpFailure {
    pub org_id: OrgId,
    pub run_id: RunId,
    pub id: OpId,
    pub op: String,
    pub status: Status,
    pub reason: Option<Reason>,
    /// Since it ended.
    pub age_ms: u64,
    /// The worker's name, from a gateway.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub host: Option<String>,
}
