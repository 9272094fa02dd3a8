//! Brings a sandbox's receipts into the ledger, and only then to whoever asks for them.

use axum::extract::State;
use axum::http::{Method, Uri};
use axum::response::Response;
use client::transport::{Lines, whole};
use protocol::routes;
use protocol::verify::{self, ExpectedCommand};
use protocol::wire::{ApiError, BODY_MAX_BYTES, ErrorCode, Receipt, ReceiptOptions};
use serde_json::{Value, json};
use server::{Params, query};
use tokio::time::timeout;

use super::sandbox::{Sandbox, broken_chain};
use crate::forwarding::{self, ANSWER_TIMEOUT};
use crate::gateway::reply::Reply;
use crate::gateway::tenant::Tenant;
use crate::gateway::upstream::{NoResult, sanitised};
use crate::gateway::{Shared, internal};
use crate::ledger::sandboxes::{self, Progress, Refusal};
use crate::ledger::{EventType, Outcome};

/// A receipt repeats its command's argv.
pub(super) const LINE_MAX_BYTES: usize = 2 * BODY_MAX_BYTES;
/// The receipts that share a commit.
const BATCH_MAX_BYTES: usize = 256 << 10;

/// Why the ledger may lack some receipts.
pub(super) enum Shortfall {
    /// The host no longer has them.
    Gone,
    Failed(ApiError),
}

impl From<ApiError> for Shortfall {
    fn from(error: ApiError) -> Self {
        Self::Failed(error)
    }
}

/// A verified receipt's `seq`, and what the ledger keeps of it.
pub(super) fn entry_of(receipt: &Receipt, raw: &Value) -> (u64, Outcome) {
    let reason = receipt.reason.as_ref().map(|reason| sanitised(reason.as_str()));
    let evidence = Some(verify::signed_part(raw));
    (receipt.seq, Outcome { kind: EventType::Receipt, reason, evidence, ..Outcome::REQUESTED })
}

impl Sandbox {
    pub(super) async fn record_receipts(&self, entries: Vec<(u64, Outcome)>) -> Result<(), ApiError> {
        let subject = self.latest.subject.clone();
        let added =
            self.gateway.record(&self.key.run.org, move |ledger| sandboxes::add_receipts(ledger, &subject, &entries));
        match added.await? {
            Ok(()) => Ok(()),
            Err(Refusal::Forked) => Err(self.condemn(broken_chain("one contradicts those that came before")).await),
            Err(Refusal::Late) => Err(ApiError::new(
                ErrorCode::SandboxEnded,
                "the sandbox's end is recorded, and does not bind this receipt",
            )),
        }
    }

    async fn progress(&self) -> Result<Progress, ApiError> {
        let key = self.key.clone();
        Ok(self.gateway.ledger.read(move |ledger| sandboxes::progress(ledger, &key)).await?)
    }

    /// Fetches the receipts that the ledger lacks, unless it has `count` of them.
    pub(super) async fn catch_up(&self, count: Option<u64>) -> Result<(), Shortfall> {
        let unbroken = self.progress().await?.unbroken;
        if count.is_some_and(|count| count <= unbroken) {
            return Ok(());
        }
        match self.ask_receipts(unbroken).await {
            Ok(lines) => self.take_receipts(lines, unbroken, None).await.map(drop).map_err(Shortfall::Failed),
            Err(refusal) if refusal.is_gone() => Err(Shortfall::Gone),
            Err(refusal) => Err(Shortfall::Failed(refusal.into())),
        }
    }

    async fn ask_receipts(&self, after: u64) -> Result<Lines, NoResult> {
        let request = self.request(Method::GET, &format!("{}?after={after}", routes::RECEIPTS));
        let answer = self.gateway.workers.send(request, whole(""), ANSWER_TIMEOUT).await?;
        Ok(Lines::new(answer.into_body(), LINE_MAX_BYTES))
    }

    /// The list must go on from `last` without a gap. Returns the number that it got to.
    async fn take_receipts(
        &self,
        mut lines: Lines,
        mut last: u64,
        mut reader: Option<&mut Reply>,
    ) -> Result<u64, ApiError> {
        let mut has_ended = false;
        while !has_ended && reader.as_ref().is_none_or(|reader| !reader.is_abandoned()) {
            let (mut entries, mut whole_receipts, mut bytes) = (Vec::new(), Vec::new(), 0);
            while !has_ended && bytes < BATCH_MAX_BYTES {
                let line = timeout(ANSWER_TIMEOUT, lines.next()).await.map_err(|_| NoResult::lost())?;
                let Some(line) = line.map_err(NoResult::from)? else {
                    has_ended = true;
                    continue;
                };
                let opening = self.opening()?;
                let verified = forwarding::compute(line.len(), || {
                    let raw = verify::parse(&line)?;
                    let receipt = opening.verify_receipt(&raw, ExpectedCommand::default())?.receipt;
                    match receipt.seq.checked_sub(1) == Some(last) {
                        true => Ok((entry_of(&receipt, &raw), raw)),
                        false => Err(broken_chain(format!("number {} follows number {last}", receipt.seq))),
                    }
                });
                let (entry, raw) = match verified {
                    Ok(verified) => verified,
                    Err(rejection) => return Err(self.condemn(rejection).await),
                };
                (last, bytes) = (entry.0, bytes + line.len());
                entries.push(entry);
                whole_receipts.push(raw);
            }
            if !entries.is_empty() {
                self.record_receipts(entries).await?;
            }
            if let Some(reader) = reader.as_mut() {
                for raw in whole_receipts {
                    reader.send_line(raw.to_string().into()).await;
                }
            }
        }
        Ok(last)
    }
}

pub async fn list(State(gateway): Shared, tenant: Tenant, params: Params, uri: Uri) -> Result<Response, ApiError> {
    let (key, after) = (tenant.operation(&params)?, query::<ReceiptOptions>(&uri)?.after.unwrap_or(0));
    let lane = tenant.org.live.streams.enter().await?;
    let sandbox = Sandbox::for_tenant(&gateway, &tenant, &key).await?;
    let highest = sandbox.progress().await?.highest;
    let lines = sandbox.ask_receipts(after).await?;
    let (mut reply, response) = Reply::new();
    reply.start_stream();
    tokio::spawn(async move {
        let listed = sandbox.take_receipts(lines, after, Some(&mut reply)).await.and_then(|last| {
            let message = "the host no longer has every receipt; the run's events have their signed parts";
            if last < highest { Err(ApiError::new(ErrorCode::ResultExpired, message)) } else { Ok(()) }
        });
        if let Err(error) = listed {
            reply.send_line(json!({"error": error}).to_string().into()).await;
        }
        drop(lane);
    });
    response.await.map_err(|_| internal())
}
