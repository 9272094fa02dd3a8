//! How an operation ended: what the ledger keeps of it, and what the caller is told.

use serde_json::Value;

use super::clearance::Clearance;
use super::upstream::{Refusal, sanitised};
use crate::ledger::{EventType, Outcome};
use crate::policy::admission::Verdict;
use crate::verify::{self, Expected, Rejection};
use crate::wire::{ApiError, ErrorBody, ErrorCode, Status};

/// The result of an `ok`, or an error that carries any other result that verified.
pub type Answer = Result<Value, Box<ErrorBody>>;

pub fn refused(error: impl Into<ApiError>) -> Answer {
    Err(Box::new(error.into().into()))
}

pub struct Conclusion {
    pub outcome: Outcome,
    pub answer: Answer,
}

impl Conclusion {
    fn without_result(kind: EventType, error: ApiError, reason: Option<&str>, dispatched: bool) -> Self {
        let (code, reason) = (Some(error.code.clone()), reason.map(str::to_owned));
        Self { outcome: Outcome { kind, code, reason, dispatched, evidence: None }, answer: refused(error) }
    }

    /// Verifies a worker's result.
    pub fn of(raw: Value, expected: Expected<'_>, clearance: &Clearance) -> Self {
        let result = match clearance.verify(&raw, expected) {
            Ok(result) => result,
            Err(rejection) => return rejection.into(),
        };
        let kind = EventType::of(result.status);
        let code = match result.status {
            Status::Ok => None,
            Status::Denied => Some(ErrorCode::Denied),
            Status::Timeout => Some(ErrorCode::Timeout),
            Status::Cancelled => Some(ErrorCode::Cancelled),
            Status::Error => Some(ErrorCode::OperationFailed),
        };
        let reason = result.reason.as_ref().map(|reason| sanitised(reason.as_str()));
        let evidence = Some(verify::signed_part(&raw));
        let answer = match code.clone() {
            None => Ok(raw),
            Some(code) => {
                let parts: Vec<String> =
                    reason.iter().cloned().chain(result.message.as_deref().map(sanitised)).collect();
                Err(Box::new(ErrorBody { error: ApiError::new(code, parts.join(": ")), result: Some(raw) }))
            }
        };
        Self { outcome: Outcome { kind, code, reason, dispatched: true, evidence }, answer }
    }
}

/// The gateway's own denial, which no host has signed.
impl From<Verdict> for Conclusion {
    fn from(verdict: Verdict) -> Self {
        let error = ApiError::new(ErrorCode::Denied, verdict.to_string());
        Self::without_result(EventType::Blocked, error, Some(verdict.reason.as_str()), false)
    }
}

impl From<Refusal> for Conclusion {
    fn from(refusal: Refusal) -> Self {
        Self::without_result(EventType::Failed, refusal.error, None, refusal.dispatched)
    }
}

/// The ledger gets the rule's name alone, since the details may quote the worker.
impl From<Rejection> for Conclusion {
    fn from(rejection: Rejection) -> Self {
        let error = bad_evidence(&rejection.to_string());
        Self::without_result(EventType::Failed, error, Some(rejection.rule.as_str()), true)
    }
}

pub fn bad_evidence(why: &str) -> ApiError {
    ApiError::new(ErrorCode::BadEvidence, format!("the worker's result does not verify: {}", sanitised(why)))
}

/// The error for an operation whose recorded end stands in the way of another.
pub fn as_recorded(outcome: &Outcome) -> ApiError {
    match (&outcome.evidence, &outcome.code) {
        (None, Some(code)) => ApiError::new(code.clone(), "this operation has already failed; see the run's events"),
        _ => bad_evidence("it is not the one that the ledger recorded"),
    }
}
