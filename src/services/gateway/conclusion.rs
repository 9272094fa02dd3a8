//! How an operation ended: what the ledger keeps of it, and what the caller is told.

use policy::admission::Verdict;
use protocol::verify::{self, Expected, Rejection, Rule};
use protocol::wire::{ApiError, ErrorBody, ErrorCode, OperationResult, Status};
use serde_json::Value;

use super::clearance::Clearance;
use super::upstream::{NoResult, sanitised};
use crate::ledger::{EventType, Outcome, Subject};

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
        let outcome = outcome_of(&result, &raw);
        let answer = match outcome.code.clone() {
            None => Ok(raw),
            Some(code) => {
                let parts: Vec<String> =
                    outcome.reason.iter().cloned().chain(result.message.as_deref().map(sanitised)).collect();
                Err(Box::new(ErrorBody { error: ApiError::new(code, parts.join(": ")), result: Some(raw) }))
            }
        };
        Self { outcome, answer }
    }

    /// Verifies all that the ledger keeps of a result, against all that the ledger has of its dispatch.
    pub fn of_signed_part(raw: &Value, subject: &Subject, clearance: &Clearance) -> Result<Outcome, Rejection> {
        let result = clearance.verify_signed_part(&verify::signed_part(raw))?;
        check_subject(&result, subject).map(|()| outcome_of(&result, raw))
    }

    pub fn broke(&self, rule: Rule) -> bool {
        self.outcome.code == Some(ErrorCode::BadEvidence) && self.outcome.reason.as_deref() == Some(rule.as_str())
    }
}

/// Holds a record to all that the ledger has of its dispatch.
pub fn check_subject(result: &OperationResult, subject: &Subject) -> Result<(), Rejection> {
    let answered = (&result.org_id, &result.run_id, &result.id, &result.op, &result.profile, &result.dispatch_hash);
    if answered
        == (&subject.org_id, &subject.run_id, &subject.id, &subject.op, &subject.profile, &subject.dispatch_hash)
    {
        return Ok(());
    }
    Err(Rejection {
        rule: Rule::Dispatch,
        field: "dispatchHash".to_owned(),
        detail: "is not this dispatch's".to_owned(),
    })
}

pub fn outcome_of(result: &OperationResult, raw: &Value) -> Outcome {
    let code = match result.status {
        Status::Ok => None,
        Status::Denied => Some(ErrorCode::Denied),
        Status::Timeout => Some(ErrorCode::Timeout),
        Status::Cancelled => Some(ErrorCode::Cancelled),
        Status::Error => Some(ErrorCode::OperationFailed),
    };
    let reason = result.reason.as_ref().map(|reason| sanitised(reason.as_str()));
    let evidence = Some(verify::signed_part(raw));
    Outcome { kind: EventType::of(result.status), code, reason, dispatched: true, evidence }
}

/// The gateway's own denial, which no host has signed.
impl From<Verdict> for Conclusion {
    fn from(verdict: Verdict) -> Self {
        let error = ApiError::new(ErrorCode::Denied, verdict.to_string());
        Self::without_result(EventType::Blocked, error, Some(verdict.reason.as_str()), false)
    }
}

impl From<NoResult> for Conclusion {
    fn from(refusal: NoResult) -> Self {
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
