//! Takes a streamed answer from a worker at its caller's pace. The host keeps what has not been read yet.

use std::time::Duration;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD as BASE64;
use client::transport::{Body, Lines};
use http::{Response, header};
use protocol::verify::{self, Received};
use protocol::wire::{Chunk, Encoding, NDJSON, Stream};
use serde_json::{Value, json};
use tokio::time::{Instant, timeout, timeout_at};

use super::Job;
use crate::gateway::conclusion::{Conclusion, bad_evidence};
use crate::gateway::reply::Reply;
use crate::gateway::upstream::NoResult;

const LAST_BYTES_PATIENCE: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Attempt {
    /// It is followed to its end, which must be recorded, even if the caller leaves.
    First,
    Repeat,
}

pub fn is_stream(response: &Response<Body>) -> bool {
    response.headers().get(header::CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(NDJSON.as_bytes()))
}

impl Job {
    /// Passes output on as it comes, and keeps only its hashes to hold the result to. A caller that asked for no
    /// stream gets the output inside the result.
    pub(super) async fn relay(
        &self,
        body: Body,
        attempt: Attempt,
        mut deadline: Instant,
        reply: &mut Reply,
    ) -> Result<Conclusion, NoResult> {
        let broken = |why| NoResult { error: bad_evidence(why), dispatched: true };
        let mut room =
            self.gateway.authority.manifests.most(Some(&self.subject.profile), |limits| limits.stream_max_bytes);
        let mut lines = Lines::new(body, self.gateway.result_max_bytes());
        let (mut received, mut has_output, mut inline) = (Received::default(), false, [Vec::new(), Vec::new()]);
        if self.streamed {
            reply.start_stream();
        }
        let last = loop {
            if attempt == Attempt::Repeat && reply.is_abandoned() {
                return Err(NoResult::lost());
            }
            let line = timeout_at(deadline, lines.next()).await.map_err(|_| NoResult::lost())?;
            let line = line?.ok_or_else(NoResult::lost)?;
            let Ok(chunk) = serde_json::from_slice::<Chunk>(&line) else { break line };
            let bytes = chunk.encoding.decode(&chunk.data).ok_or_else(|| broken("a piece of output is not base64"))?;
            room = room.checked_sub(bytes.len() as u64).ok_or_else(|| broken("the output passes streamMaxBytes"))?;
            received.update(chunk.stream, &bytes);
            has_output = true;
            if !self.streamed {
                inline[usize::from(chunk.stream == Stream::Stderr)].extend_from_slice(&bytes);
                continue;
            }
            let offered = Instant::now();
            // Only what was understood goes on.
            reply.send_line(serde_json::to_vec(&chunk).unwrap_or_default()).await;
            // The deadline is the host's to meet, so the reader's time does not count.
            deadline += offered.elapsed();
        };
        // Reading the answer's end lets the connection be used again.
        tokio::spawn(timeout(LAST_BYTES_PATIENCE, async move { lines.next().await }));
        let mut last = verify::parse(&last).map_err(|_| broken("a line is not JSON"))?;
        if let Some(mut raw) = last.get_mut("result").map(Value::take).filter(|raw| !raw.is_null()) {
            return Ok(crate::forwarding::compute(inline.iter().map(Vec::len).sum(), || {
                put_inline(&mut raw, inline);
                self.conclude(raw, &received.finish(), attempt)
            }));
        }
        let error = last.get_mut("error").and_then(|error| serde_json::from_value(error.take()).ok());
        let refusal = NoResult::from_worker(&error.ok_or_else(|| broken("a line is neither output nor a result"))?);
        Err(if has_output && !refusal.dispatched { NoResult::lost() } else { refusal })
    }
}

/// The two fields are not signed, and their signed hashes are of the same bytes either way.
fn put_inline(raw: &mut Value, output: [Vec<u8>; 2]) {
    for (name, bytes) in ["stdout", "stderr"].into_iter().zip(output).filter(|(_, bytes)| !bytes.is_empty()) {
        let is_text = raw[format!("{name}Encoding")] == json!(Encoding::Utf8);
        if let Some(field) = raw.get_mut(name) {
            *field = if is_text { Encoding::encode(bytes).0 } else { BASE64.encode(bytes) }.into();
        }
    }
}
