//! A result as a caller gets it.

use std::borrow::Cow;
use std::fmt;
use std::ops::Deref;

use protocol::wire::{Artifact, Node, OperationResult, PARTIAL_FOLDER, Reason, Status};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::Hint;

/// A result that has verified, unless the client was told not to verify. It dereferences to the result.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Outcome {
    /// Its streams are whole, also where a part of them came through the store.
    pub result: OperationResult,
    /// As it arrived. Keep this one as evidence: the signature covers keys that `result` may not know.
    pub raw: Value,
    /// What stopped the program besides the `message`, and what to change.
    pub hints: Vec<Hint>,
}

impl Outcome {
    /// The inline standard output as text, with U+FFFD for what is not UTF-8.
    pub fn stdout_text(&self) -> String {
        lossy(self.stdout_data())
    }

    /// The inline standard error as text, with U+FFFD for what is not UTF-8.
    pub fn stderr_text(&self) -> String {
        lossy(self.stderr_data())
    }

    /// The entries of `artifacts` that were kept apart, as all outputs are after any status but `ok`.
    pub fn partial(&self) -> impl Iterator<Item = &Artifact> {
        let folder = self.partial_folder();
        self.artifacts.iter().filter(move |file| file.path.is_within(&folder))
    }

    /// The folders and symlinks among its outputs.
    pub fn nodes(&self) -> Vec<Node> {
        in_payload(self, "nodes")
    }

    pub(crate) fn partial_folder(&self) -> String {
        format!("{PARTIAL_FOLDER}/{}", self.id)
    }
}

/// The entries of a list in the payload, as far as this release understands them.
pub(super) fn in_payload<T: DeserializeOwned>(result: &OperationResult, key: &str) -> Vec<T> {
    let entries = result.payload.as_ref().and_then(|payload| payload.get(key)?.as_array());
    entries.into_iter().flatten().filter_map(|entry| T::deserialize(entry).ok()).collect()
}

fn lossy(bytes: Option<Cow<'_, [u8]>>) -> String {
    String::from_utf8_lossy(&bytes.unwrap_or_default()).into_owned()
}

impl Deref for Outcome {
    type Target = OperationResult;

    fn deref(&self) -> &OperationResult {
        &self.result
    }
}

/// How it ended, and then a line for each hint.
impl fmt::Display for Outcome {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_ending(formatter, self.status, self.reason.as_ref(), self.exit_code, self.signal)?;
        self.message.iter().try_for_each(|message| write!(formatter, ": {message}"))?;
        self.hints.iter().try_for_each(|hint| write!(formatter, "\n{hint}"))
    }
}

pub(super) fn write_ending(
    formatter: &mut fmt::Formatter<'_>,
    status: Status,
    reason: Option<&Reason>,
    exit_code: Option<i32>,
    signal: Option<i32>,
) -> fmt::Result {
    match (reason, exit_code, signal) {
        (Some(reason), ..) if reason.as_str() == status.as_str() => write!(formatter, "{reason}"),
        (Some(reason), ..) => write!(formatter, "{} ({reason})", status.as_str()),
        (None, Some(code), _) => write!(formatter, "exit code {code}"),
        (None, None, Some(signal)) => write!(formatter, "killed by signal {signal}"),
        (None, None, None) => formatter.write_str("ok"),
    }
}
