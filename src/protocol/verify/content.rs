//! The six unsigned fields, and streamed output, match their signed hashes.

use std::collections::BTreeMap;

use serde_json::Value;

use super::{Expected, Rejection, Rule};
use crate::wire::{ArtifactPath, DETAIL_FIELDS, Digest, Encoding, Hasher, OperationResult, Stream};

/// Hashes streamed output as it arrives.
#[derive(Clone, Debug, Default)]
pub struct Received {
    stdout: Hasher,
    stderr: Hasher,
}

impl Received {
    /// Takes a chunk's decoded bytes.
    pub fn update(&mut self, stream: Stream, bytes: &[u8]) {
        match stream {
            Stream::Stdout => self.stdout.update(bytes),
            Stream::Stderr => self.stderr.update(bytes),
        }
    }

    pub fn finish(self) -> ReceivedHashes {
        ReceivedHashes { stdout: self.stdout.finish(), stderr: self.stderr.finish() }
    }
}

/// The hashes of all that arrived as a stream. The default says that nothing did.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ReceivedHashes {
    pub(super) stdout: Digest,
    pub(super) stderr: Digest,
}

impl Default for ReceivedHashes {
    fn default() -> Self {
        Received::default().finish()
    }
}

/// One of the two streams: what the result says of it, and what the caller knows.
struct Output<'a> {
    field: &'static str,
    inline: Option<&'a str>,
    encoding: Encoding,
    hash: &'a Digest,
    redirected_to: Option<&'a ArtifactPath>,
    received: Option<&'a Digest>,
}

pub fn check(raw: &Value, result: &OperationResult, expected: Expected<'_>) -> Result<(), Rejection> {
    let details: BTreeMap<_, _> = DETAIL_FIELDS.iter().map(|&field| (field, &raw[field])).collect();
    let detail = "is not the hash of message, payload, artifacts and egress";
    Rule::Content.require(Digest::of_json(&details) == result.details_hash, "detailsHash", detail)?;
    let args = expected.dispatch.and_then(|submitted| submitted.dispatch.operation.exec());
    let stdout = Output {
        field: "stdout",
        inline: result.stdout.as_deref(),
        encoding: result.stdout_encoding,
        hash: &result.stdout_hash,
        redirected_to: args.and_then(|args| args.stdout_to.as_ref()),
        received: expected.received.map(|received| &received.stdout),
    };
    let stderr = Output {
        field: "stderr",
        inline: result.stderr.as_deref(),
        encoding: result.stderr_encoding,
        hash: &result.stderr_hash,
        redirected_to: args.and_then(|args| args.stderr_to.as_ref()),
        received: expected.received.map(|received| &received.stderr),
    };
    [stdout, stderr].iter().try_for_each(|output| output.check(result, expected.dispatch.is_some()))
}

impl Output<'_> {
    fn check(&self, result: &OperationResult, knows_dispatch: bool) -> Result<(), Rejection> {
        let require = |holds, detail: &str| Rule::Content.require(holds, self.field, detail);
        let nothing = Digest::of([]);
        let none_arrived = self.received.is_none_or(|received| *received == nothing);
        if !none_arrived {
            require(self.received == Some(self.hash), "what was streamed does not match its signed hash")?;
        }
        if let Some(text) = self.inline {
            let matches = self.encoding.decode(text).is_some_and(|bytes| Digest::of(bytes) == *self.hash);
            return require(matches, "does not match its signed hash");
        }
        // The field itself is not signed, so `null` needs a signed reason, or anyone on the way could drop output.
        if let Some(path) = self.redirected_to {
            let stored = result.artifacts.iter().find(|artifact| artifact.path == *path);
            require(stored.is_none_or(|stored| stored.hash == *self.hash), "its artifact has another hash")
        } else if *self.hash == nothing {
            Ok(())
        } else if result.was_streamed() {
            let complete = self.received.is_none_or(|received| received == self.hash);
            require(complete, "was streamed, but is not in this answer")
        } else {
            let stored = !knows_dispatch && result.artifacts.iter().any(|artifact| artifact.hash == *self.hash);
            require(stored, "is null, although it was neither streamed nor sent to an artifact")
        }
    }
}
