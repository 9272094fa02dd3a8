//! Relays a command's lines as they come, and holds its receipt to the request and to what was relayed.

use axum::extract::{Request, State};
use axum::http::{Method, Uri, header};
use axum::response::Response;
use client::transport::{Body, Lines, whole};
use protocol::routes;
use protocol::verify::{self, ExpectedCommand, Received, Rejection, Rule};
use protocol::wire::{
    ApiError, BODY_MAX_BYTES, CommandLine, CommandRequest, Digest, ErrorCode, FollowOptions, OpId, Receipt,
};
use serde_json::{Value, json};
use server::{Params, query, read_body, with_heartbeat};
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::timeout;

use super::receipts::{LINE_MAX_BYTES, entry_of};
use super::sandbox::Sandbox;
use crate::forwarding::{self, ANSWER_TIMEOUT, BODY_TIMEOUT, UPLOAD_TIMEOUT};
use crate::gateway::reply::Reply;
use crate::gateway::tenant::Tenant;
use crate::gateway::upstream::NoResult;
use crate::gateway::{Shared, internal};

const JSON: &str = "application/json";

struct Relay {
    sandbox: Sandbox,
    id: OpId,
    /// Only the gateway that passes a request on knows it.
    request_hash: Option<Digest>,
    /// The length and the hash of the input, if the request holds all of it.
    stdin: Option<(u64, Digest)>,
    is_piped: bool,
    /// The lines that the reader has had before.
    skip: u64,
}

pub async fn start(
    State(gateway): Shared,
    tenant: Tenant,
    params: Params,
    request: Request,
) -> Result<Response, ApiError> {
    let admitted = async {
        let (key, lanes) = (tenant.operation(&params)?, &tenant.org.live);
        // Many streams may be open, but only a few bodies are in memory.
        let held = (lanes.streams.enter().await?, lanes.arrivals.enter().await?);
        let sandbox = Sandbox::for_tenant(&gateway, &tenant, &key).await?;
        sandbox.opening()?;
        Ok::<_, ApiError>((sandbox, held))
    };
    let (sandbox, (lane, arrival)) = match admitted.await {
        Ok(admitted) => admitted,
        Err(error) => return Ok(forwarding::refuse(request, error)),
    };
    let body = read_body(request.into_body(), BODY_MAX_BYTES, BODY_TIMEOUT).await?;
    let relay = forwarding::compute(body.len(), || {
        let (command, hash) = CommandRequest::parse(&body)?;
        let (stdin, is_piped) = (whole_input(&command), command.piped == Some(true));
        Ok::<_, ApiError>(Relay { sandbox, id: command.id, request_hash: Some(hash), stdin, is_piped, skip: 0 })
    })?;
    let onward = relay.sandbox.request(Method::POST, routes::COMMANDS).header(header::CONTENT_TYPE, JSON);
    let answer = gateway
        .workers
        .send(onward, whole(server::holding(body, arrival)), UPLOAD_TIMEOUT)
        .await
        .map_err(of_a_command)?;
    relay.answer(answer.into_body(), lane).await
}

fn of_a_command(NoResult { error, .. }: NoResult) -> ApiError {
    let message = "the command has been run, and its output is not kept; the sandbox's receipts say how it ended";
    if error.code == ErrorCode::ResultExpired { ApiError::new(error.code, message) } else { error }
}

fn whole_input(command: &CommandRequest) -> Option<(u64, Digest)> {
    let bytes = command.stdin_encoding.unwrap_or_default().decode(command.stdin.as_deref().unwrap_or(""))?;
    (command.open_stdin != Some(true) && command.terminal.is_none()).then(|| (bytes.len() as u64, Digest::of(bytes)))
}

/// The host is asked for every line, since the receipt's hashes are of them all.
pub async fn follow(State(gateway): Shared, tenant: Tenant, params: Params, uri: Uri) -> Result<Response, ApiError> {
    let (key, id) = (tenant.operation(&params)?, params.get::<OpId>("command")?);
    let (skip, lane) = (query::<FollowOptions>(&uri)?.from.unwrap_or(0), tenant.org.live.streams.enter().await?);
    let sandbox = Sandbox::for_tenant(&gateway, &tenant, &key).await?;
    sandbox.opening()?;
    let request = sandbox.request(Method::GET, &routes::of_command(routes::COMMAND, &key, &id));
    let answer = gateway.workers.send(request, whole(""), ANSWER_TIMEOUT).await.map_err(of_a_command)?;
    Relay { sandbox, id, request_hash: None, stdin: None, is_piped: false, skip }.answer(answer.into_body(), lane).await
}

fn misshapen(detail: &str) -> Rejection {
    Rejection { rule: Rule::Content, field: "lines".to_owned(), detail: detail.to_owned() }
}

impl Relay {
    async fn answer(mut self, body: Body, lane: OwnedSemaphorePermit) -> Result<Response, ApiError> {
        let (mut reply, response) = Reply::new();
        reply.start_stream();
        tokio::spawn(async move {
            let mut lines = Lines::new(body, LINE_MAX_BYTES);
            match self.relay(&mut lines, &mut reply).await {
                Ok(Some(receipt)) => {
                    drop(lane);
                    self.send(&mut reply, json!({"receipt": receipt})).await;
                    drop(reply);
                    // Reading the answer's end lets the connection be used again.
                    let _ = timeout(BODY_TIMEOUT, lines.next()).await;
                }
                Ok(None) if self.is_piped => self.cancel().await,
                Ok(None) => {}
                Err(error) => reply.send_line(json!({"error": error}).to_string().into()).await,
            }
        });
        response.await.map(with_heartbeat).map_err(|_| internal())
    }

    async fn send(&mut self, reply: &mut Reply, line: impl serde::Serialize) {
        match self.skip.checked_sub(1) {
            Some(fewer) => self.skip = fewer,
            None => reply.send_line(serde_json::to_vec(&line).unwrap_or_default()).await,
        }
    }

    /// The receipt, once the ledger has it. `None` if the reader has left.
    async fn relay(&mut self, lines: &mut Lines, reply: &mut Reply) -> Result<Option<Value>, ApiError> {
        let (mut received, mut is_first) = (Received::default(), true);
        let verified = loop {
            let line = tokio::select! {
                biased;
                () = reply.abandoned() => return Ok(None),
                line = lines.next() => line.map_err(NoResult::from)?.ok_or_else(NoResult::lost)?,
            };
            let read = forwarding::compute(line.len(), || serde_json::from_slice::<CommandLine>(&line));
            match &read {
                Ok(CommandLine::Started { .. }) if is_first => {}
                Ok(CommandLine::Chunk(chunk)) => match chunk.encoding.decode(&chunk.data) {
                    Some(bytes) => received.update(chunk.stream, &bytes),
                    None => break Err(misshapen("a piece of output is not base64")),
                },
                Ok(CommandLine::Receipt { receipt }) => {
                    let opening = self.sandbox.opening()?;
                    let expected = ExpectedCommand {
                        id: Some(self.id.as_str()),
                        request_hash: self.request_hash.as_ref(),
                        received: Some(&received.finish()),
                        stdin_hash: None,
                    };
                    let linked = forwarding::compute(line.len(), || opening.verify_receipt(receipt, expected));
                    break linked
                        .and_then(|one| self.check_input(&one.receipt).map(|()| (one.receipt, receipt.clone())));
                }
                Ok(CommandLine::Error { error }) => return Err(NoResult::from_worker(error).into()),
                // A stream that is cut off in the middle of a line is no lie.
                Err(error) if error.is_eof() => return Err(NoResult::lost().into()),
                _ => break Err(verify::parse(&line).err().unwrap_or_else(|| misshapen("one is out of place"))),
            }
            is_first = false;
            // Only what was understood goes on.
            self.send(reply, read.ok()).await;
        };
        match verified {
            Ok((receipt, raw)) => {
                self.sandbox.record_receipts(vec![entry_of(&receipt, &raw)]).await.map(|()| Some(raw))
            }
            Err(rejection) => Err(self.sandbox.condemn(rejection).await),
        }
    }

    /// A program may end before it has been fed all of its input.
    fn check_input(&self, receipt: &Receipt) -> Result<(), Rejection> {
        let was_fed = |(bytes, hash): &(u64, Digest)| receipt.stdin_bytes < *bytes || receipt.stdin_hash == *hash;
        if self.stdin.as_ref().is_none_or(was_fed) {
            return Ok(());
        }
        Err(Rejection { field: "stdinHash".to_owned(), ..misshapen("is not the hash of the request's stdin") })
    }

    /// Its host would notice that the reader has left only some heartbeats later.
    async fn cancel(&self) {
        let route = routes::of_command(routes::COMMAND_CONTROL, &self.sandbox.key, &self.id);
        let request = self.sandbox.request(Method::POST, &route).header(header::CONTENT_TYPE, JSON);
        let _ = self.sandbox.gateway.workers.exchange(request, whole(r#"{"cancel":true}"#), ANSWER_TIMEOUT).await;
    }
}
