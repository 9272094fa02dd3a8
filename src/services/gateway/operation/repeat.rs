//! Answers an id that was dispatched before, from its host's copy. The dispatch itself is never sent again.

use axum::http::header;
use client::transport::whole;
use protocol::verify::{Expected, Rule};
use protocol::wire::{ApiError, ErrorCode, NDJSON, OpState};
use tokio::time::Instant;

use super::Job;
use super::relay::{Attempt, is_stream};
use crate::forwarding::ANSWER_TIMEOUT;
use crate::gateway::conclusion::{Answer, Conclusion, as_recorded};
use crate::gateway::reply::Reply;
use crate::gateway::tracking::is_in_transit;
use crate::gateway::upstream::NoResult;
use crate::ledger::Event;

impl Job {
    /// `None` means that it has not ended yet.
    pub(super) async fn repeat(
        &self,
        earlier: &Event,
        deadline: Instant,
        reply: &mut Reply,
    ) -> Result<Option<Answer>, ApiError> {
        if earlier.subject.dispatch_hash != self.submitted.hash {
            return Err(ApiError::new(ErrorCode::DuplicateId, "a different dispatch has this id in this run"));
        } else if earlier.outcome.evidence.is_none() && !earlier.outcome.is_open() {
            return Err(as_recorded(&earlier.outcome));
        } else if self.subject.is_sandbox() {
            return self.open_again(earlier).await;
        }
        let concluded = match self.gateway.copy_of(earlier).await? {
            Some((_, Some(raw))) => {
                let was_streamed = raw["extensions"]["streamed"] == true;
                let replayed = if was_streamed { self.replay(earlier, deadline, reply).await? } else { None };
                replayed.or_else(|| {
                    Some(Conclusion::of(raw, Expected::dispatch(&self.submitted), &self.clearance.for_earlier()))
                })
            }
            Some((OpState::Queued | OpState::Running, None)) if self.streamed => {
                self.replay(earlier, deadline, reply).await?
            }
            Some((OpState::Queued | OpState::Running, None)) => None,
            None if is_in_transit(earlier) => None,
            _ => Some(NoResult::expired().into()),
        };
        let Some(conclusion) = concluded else { return Ok(None) };
        // A host keeps results across a restart, so one under a manifest that the ledger never had is no forgery.
        if conclusion.broke(Rule::Manifest) {
            let message = "this operation was dispatched before, under another manifest than the gateway has now";
            return Err(ApiError::new(ErrorCode::ResultExpired, message));
        }
        self.record(conclusion, earlier.host.as_deref().unwrap_or_default()).await.map(Some)
    }

    /// Takes the output from its first byte, and then the result. `None` if the host offers no stream. A refusal here
    /// is about this request, not about the operation, and so is not recorded.
    async fn replay(
        &self,
        earlier: &Event,
        deadline: Instant,
        reply: &mut Reply,
    ) -> Result<Option<Conclusion>, NoResult> {
        let request = self.gateway.request_for_copy(earlier).header(header::ACCEPT, NDJSON);
        let response = self.gateway.workers.send(request, whole(""), ANSWER_TIMEOUT).await;
        let is_forgotten = |refusal: &NoResult| refusal.error.code == ErrorCode::NotFound;
        let response =
            response.map_err(|refusal| if is_forgotten(&refusal) { NoResult::expired() } else { refusal })?;
        if !is_stream(&response) {
            return Ok(None);
        }
        self.relay(response.into_body(), Attempt::Repeat, deadline, reply).await.map(Some)
    }
}
