//! Why a result was not accepted.

use std::fmt;

use crate::wire::ApiError;

/// The kinds of rule, in the order in which they are checked.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(not(feature = "server"), non_exhaustive)]
pub enum Rule {
    /// A field is missing, mistyped, or unknown in a closed object.
    Shape,
    /// The key that signed is not a trusted one.
    Key,
    Signature,
    /// `status`, `reason` and `eventType` do not go together.
    Status,
    Backend,
    /// It answers another dispatch.
    Dispatch,
    Pin,
    Manifest,
    Network,
    Limits,
    Landlock,
    /// An `ok` does not show a confined process.
    Sandbox,
    /// An opening stands for a result or the reverse, or a record is another sandbox's.
    Live,
    Cleanup,
    /// Output or details differ from their signed hash.
    Content,
    /// A receipt is missing, or out of its place.
    Chain,
}

impl Rule {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Shape => "shape",
            Self::Key => "key",
            Self::Signature => "signature",
            Self::Status => "status",
            Self::Backend => "backend",
            Self::Dispatch => "dispatch",
            Self::Pin => "pin",
            Self::Manifest => "manifest",
            Self::Network => "network",
            Self::Limits => "limits",
            Self::Landlock => "landlock",
            Self::Sandbox => "sandbox",
            Self::Live => "live",
            Self::Cleanup => "cleanup",
            Self::Content => "content",
            Self::Chain => "chain",
        }
    }

    pub(super) fn broken(self, field: &str, detail: impl fmt::Display) -> Rejection {
        Rejection { rule: self, field: field.to_owned(), detail: detail.to_string() }
    }

    pub(super) fn require(self, holds: bool, field: &str, detail: impl fmt::Display) -> Result<(), Rejection> {
        if holds { Ok(()) } else { Err(self.broken(field, detail)) }
    }
}

/// The first rule that a result broke. Under [`Rule::Shape`], `field` and `detail` may quote the sender.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{field}: {detail}")]
#[cfg_attr(not(feature = "server"), non_exhaustive)]
pub struct Rejection {
    pub rule: Rule,
    /// Its path in the result, such as `limits.cpuMax`.
    pub field: String,
    pub detail: String,
}

impl Rejection {
    pub(super) fn malformed(error: ApiError) -> Self {
        let field = error.field.unwrap_or_default();
        let detail = error.message.strip_prefix(&format!("{field}: ")).unwrap_or(&error.message);
        let printable = |text: &str| text.replace(char::is_control, "\u{fffd}");
        Rule::Shape.broken(&printable(if field == "body" { "result" } else { &field }), printable(detail))
    }
}
