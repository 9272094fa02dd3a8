//! The part of an operation's way that differs for a live sandbox, whose answer is its opening.

use std::time::Duration;

use axum::http::{Method, header};
use bytes::Bytes;
use client::transport::whole;
use protocol::routes;
use protocol::verify::Expected;
use protocol::wire::{ApiError, ErrorCode, SandboxStatus};
use serde_json::json;

use super::Job;
use crate::forwarding::ANSWER_TIMEOUT;
use crate::gateway::clearance::Clearance;
use crate::gateway::conclusion::Answer;
use crate::gateway::live::Sandbox;
use crate::gateway::tracking::is_in_transit;
use crate::gateway::upstream::{NoResult, read_json, refusal_in};
use crate::ledger::Event;

fn is_pending(status: &SandboxStatus) -> bool {
    status.opening.is_none() && status.result.is_none()
}

impl Job {
    pub(super) async fn open(&self, body: Bytes, host: &str) -> Result<Answer, ApiError> {
        let (workers, run) = (&self.gateway.workers, self.subject.key().run);
        let request = workers.request_at(Method::POST, routes::SANDBOXES, &run, Some(host));
        let request = self.clearance.guard(request.header(header::CONTENT_TYPE, "application/json"));
        let patience = Duration::from_secs(self.gateway.config.queue_seconds) + ANSWER_TIMEOUT;
        let asked = async {
            let answer = workers.exchange(request, whole(body), patience).await?;
            if answer.status().is_success() {
                return read_json(answer, self.gateway.result_max_bytes()).await;
            }
            let is_lasting = !answer.headers().contains_key(header::RETRY_AFTER);
            let mut refusal = refusal_in(answer).await;
            refusal.error.is_lasting = is_lasting;
            if is_lasting && refusal.error.code == ErrorCode::AtCapacity {
                "the host has all the sandboxes open that it may (live.max)".clone_into(&mut refusal.error.message);
            }
            Err(refusal)
        };
        match asked.await {
            Ok(status) if !is_pending(&status) => self.take(self.sandbox(self.clearance.clone()).await?, status).await,
            other => self.record(other.err().unwrap_or_else(NoResult::lost).into(), host).await,
        }
    }

    /// `None` means that it has not opened yet.
    pub(super) async fn open_again(&self, earlier: &Event) -> Result<Option<Answer>, ApiError> {
        let sandbox = self.sandbox(self.clearance.for_earlier()).await?;
        match sandbox.ask_status().await {
            Ok(status) if is_pending(&status) => Ok(None),
            Ok(status) => self.take(sandbox, status).await.map(Some),
            Err(refusal) if refusal.is_gone() && is_in_transit(earlier) => Ok(None),
            Err(refusal) if refusal.is_gone() => match self.gateway.copy_of(earlier).await? {
                Some((_, Some(raw))) => {
                    self.take(sandbox, SandboxStatus { result: Some(raw), ..SandboxStatus::default() }).await.map(Some)
                }
                Some((_, None)) if earlier.outcome.evidence.is_none() && earlier.outcome.code.is_none() => Ok(None),
                _ => Err(NoResult::expired().into()),
            },
            Err(refusal) => Err(refusal.into()),
        }
    }

    async fn sandbox(&self, clearance: Clearance) -> Result<Sandbox, ApiError> {
        Sandbox::find(&self.gateway, &self.subject.key(), clearance).await
    }

    async fn take(&self, mut sandbox: Sandbox, status: SandboxStatus) -> Result<Answer, ApiError> {
        Ok(Ok(json!(sandbox.take_status(status, Expected::dispatch(&self.submitted)).await?)))
    }
}
