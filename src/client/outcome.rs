//! A result as a caller gets it.

use std::borrow::Cow;
use std::fmt;
use std::ops::Deref;

use serde_json::Value;

use super::Hint;
use crate::wire::OperationResult;

/// A result that has verified, unless the client was told not to verify. It dereferences to the result.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Outcome {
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
        match (&self.reason, self.exit_code, self.signal) {
            (Some(reason), ..) if reason.as_str() == self.status.as_str() => write!(formatter, "{reason}")?,
            (Some(reason), ..) => write!(formatter, "{} ({reason})", self.status.as_str())?,
            (None, Some(code), _) => write!(formatter, "exit code {code}")?,
            (None, None, Some(signal)) => write!(formatter, "killed by signal {signal}")?,
            (None, None, None) => formatter.write_str("ok")?,
        }
        self.message.iter().try_for_each(|message| write!(formatter, ": {message}"))?;
        self.hints.iter().try_for_each(|hint| write!(formatter, "\n{hint}"))
    }
}
