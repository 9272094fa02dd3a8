//! The records of a live sandbox: its opening, each command's receipt, and what its final result says of them.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;

use super::{ReceivedHashes, Rejection, Rule, TrustedKeys, keys, rules, shape};
use crate::wire::{Digest, OperationResult, Receipt, Status, json};

const OPERATION: &str = "open_sandbox";
const FIELD: &str = "extensions.live";

/// What the next record calls an opening or a receipt: the hash of the bytes that its signature signs.
pub fn link(raw: &Value) -> Digest {
    Digest::of(keys::signed_bytes(raw))
}

/// A verified opening, against which all later records of that sandbox are checked.
#[derive(Clone, Debug)]
pub struct Opening {
    pub result: OperationResult,
    pub link: Digest,
    /// The one that signed it. Another host's, however trusted, does not speak for this sandbox.
    key: TrustedKeys,
}

/// What the caller knows of one command. What it leaves out is not compared.
#[derive(Clone, Copy, Debug, Default)]
pub struct ExpectedCommand<'a> {
    pub id: Option<&'a str>,
    /// [`Digest::of_json`] of the request as it was sent.
    pub request_hash: Option<&'a Digest>,
    pub received: Option<&'a ReceivedHashes>,
    pub stdin_hash: Option<&'a Digest>,
}

/// A verified receipt, with the link by which the next one names it.
#[derive(Clone, Debug)]
#[cfg_attr(not(feature = "server"), non_exhaustive)]
pub struct Linked {
    pub receipt: Receipt,
    pub link: Digest,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Closed {
    receipts: u64,
    head: Digest,
    opening_link: Digest,
}

impl Opening {
    pub(super) fn new(raw: &Value, result: OperationResult, trusted: &TrustedKeys) -> Self {
        Self { key: trusted.only(&result.signature.key_id), link: link(raw), result }
    }

    pub fn verify_receipt(&self, raw: &Value, expected: ExpectedCommand<'_>) -> Result<Linked, Rejection> {
        let linked = self.check_receipt(raw, shape::read_receipt(raw)?, expected)?;
        let details: BTreeMap<_, _> = shape::RECEIPT_DETAILS.iter().map(|&field| (field, &raw[field])).collect();
        let holds = Digest::of_json(&details) == linked.receipt.details_hash;
        Rule::Content.require(holds, "detailsHash", "is not the hash of message and payload")?;
        Ok(linked)
    }

    /// Checks what [`signed_part`](super::signed_part) keeps of a receipt, which lacks `message` and `payload`.
    pub fn verify_receipt_signed_part(&self, part: &Value, expected: ExpectedCommand<'_>) -> Result<Linked, Rejection> {
        self.check_receipt(part, shape::read_signed_receipt(part)?, expected)
    }

    fn check_receipt(&self, raw: &Value, receipt: Receipt, expected: ExpectedCommand<'_>) -> Result<Linked, Rejection> {
        self.key.check(raw, &receipt.signature)?;
        rules::check_reason(receipt.status, receipt.reason.as_ref())?;
        all_of_this_sandbox([
            ("orgId", receipt.org_id == self.result.org_id),
            ("runId", receipt.run_id == self.result.run_id),
            ("sandboxId", receipt.sandbox_id == self.result.id),
            ("openingLink", receipt.opening_link == self.link),
        ])?;
        Rule::Chain.require(receipt.seq > 0, "seq", "must be at least 1")?;
        let differs = "is not this command's";
        Rule::Dispatch.require(expected.id.is_none_or(|id| id == receipt.id.as_str()), "id", differs)?;
        let same = |known: Option<&Digest>, signed| known.is_none_or(|known| known == signed);
        Rule::Dispatch.require(same(expected.request_hash, &receipt.request_hash), "requestHash", differs)?;
        for (field, known, signed) in [
            ("stdin", expected.stdin_hash, &receipt.stdin_hash),
            ("stdout", expected.received.map(|received| &received.stdout), &receipt.stdout_hash),
            ("stderr", expected.received.map(|received| &received.stderr), &receipt.stderr_hash),
        ] {
            Rule::Content.require(same(known, signed), field, "what was streamed does not match its signed hash")?;
        }
        Ok(Linked { receipt, link: link(raw) })
    }

    /// Holds a verified result to be this sandbox's. The answer is how many receipts it binds and the last record's
    /// link, or `None` if the daemon lost track of them, as in a crash.
    pub fn check_result(&self, result: &OperationResult) -> Result<Option<(u64, Digest)>, Rejection> {
        all_of_this_sandbox([
            ("id", result.id == self.result.id),
            ("orgId", result.org_id == self.result.org_id),
            ("runId", result.run_id == self.result.run_id),
            ("dispatchHash", result.dispatch_hash == self.result.dispatch_hash),
        ])?;
        let Some(closed) = closed(result)? else { return Ok(None) };
        all_of_this_sandbox([
            ("signature.keyId", self.key.contains(&result.signature.key_id)),
            ("extensions.live.openingLink", closed.opening_link == self.link),
        ])?;
        Ok(Some((closed.receipts, closed.head)))
    }
}

fn all_of_this_sandbox<const COUNT: usize>(fields: [(&str, bool); COUNT]) -> Result<(), Rejection> {
    fields.into_iter().try_for_each(|(field, same)| Rule::Live.require(same, field, "is not this sandbox's"))
}

fn require_state(live: Option<&Value>, state: &str) -> Result<(), Rejection> {
    let holds = live.is_some_and(|live| live["state"] == state);
    Rule::Live.require(holds, "extensions.live.state", format_args!("must be {state}"))
}

fn closed(result: &OperationResult) -> Result<Option<Closed>, Rejection> {
    let Some(live) = result.extensions.get("live") else { return Ok(None) };
    require_state(Some(live), "closed")?;
    json::typed(live.clone(), FIELD).map(Some).map_err(Rejection::malformed)
}

pub fn check_opening(result: &OperationResult) -> Result<(), Rejection> {
    Rule::Live.require(result.op == OPERATION, "op", format_args!("must be {OPERATION}"))?;
    require_state(result.extensions.get("live"), "open")?;
    Rule::Live.require(result.status == Status::Ok, "status", "must be ok in an opening")
}

/// An opening is no result: it says nothing of how the sandbox ended, or of what is left of it.
pub fn check_ended(result: &OperationResult) -> Result<(), Rejection> {
    let must_bind = result.op == OPERATION && result.status == Status::Ok;
    Rule::Live.require(closed(result)?.is_some() || !must_bind, FIELD, "must bind the sandbox's receipts")
}
