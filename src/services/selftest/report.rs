//! What the battery found.

pub use controls::Layer;
use protocol::wire::Digest;
use serde::{Deserialize, Serialize};

pub const REPORT_VERSION: u32 = 1;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    pub schema_version: u32,
    pub passed: bool,
    pub supervisor_build_id: Digest,
    pub operation_manifest_hash: Digest,
    pub development: bool,
    pub profile: String,
    /// The release of the kernel that the battery itself ran on.
    pub kernel: String,
    pub findings: Vec<Finding>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Finding {
    pub id: String,
    pub layer: Layer,
    /// A second layer that gives the same refusal, so that taking one away shows nothing.
    pub backed_by: Option<Layer>,
    pub verdict: Verdict,
    /// Whether the probe was seen to begin, or the request to arrive.
    pub started: bool,
    /// The errno, signal or counter that stopped it, or else what happened.
    pub evidence: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Held,
    /// It is possible, and the documentation says so.
    NotPromised,
    /// It is possible because this kernel has no Landlock.
    Unavailable,
    NotHeld,
    /// The probe did not get as far as the layer.
    Inconclusive,
    Skipped,
}

impl Verdict {
    pub fn passes(self) -> bool {
        matches!(self, Self::Held | Self::NotPromised | Self::Unavailable)
    }

    pub fn words(self) -> &'static str {
        match self {
            Self::Held => "held",
            Self::NotPromised => "not promised",
            Self::Unavailable => "unavailable",
            Self::NotHeld => "NOT HELD",
            Self::Inconclusive => "INCONCLUSIVE",
            Self::Skipped => "SKIPPED",
        }
    }
}

impl Finding {
    pub(super) fn new(id: impl Into<String>, layer: Layer, verdict: Verdict, evidence: impl Into<String>) -> Self {
        let started = !matches!(verdict, Verdict::Skipped | Verdict::Inconclusive);
        Self { id: id.into(), layer, backed_by: None, verdict, started, evidence: evidence.into() }
    }

    pub(super) fn held_if(held: bool, id: impl Into<String>, layer: Layer, evidence: impl Into<String>) -> Self {
        Self::new(id, layer, if held { Verdict::Held } else { Verdict::NotHeld }, evidence)
    }
}
