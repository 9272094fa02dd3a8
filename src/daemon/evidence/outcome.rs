//! All that the supervisor learned of one operation.

use std::collections::BTreeSet;
use std::time::{Duration, SystemTime};

use policy::admission::Verdict;
use protocol::wire::{
    Artifact, Cleanup, Digest, EgressRecord, Landlock, LimitHit, Limits, Network, Observed, ProxyEvidence, Usage,
};
use sandbox::command::Delivered;
use serde_json::{Map, Value};

#[derive(Debug, Default)]
pub struct Outcome {
    /// `None` is `ok`.
    pub verdict: Option<Verdict>,
    pub launched: Option<Launched>,
    pub cleanup: Cleanup,
    pub exit_code: Option<i32>,
    pub signal: Option<i32>,
    pub usage: Option<Usage>,
    pub limits_hit: BTreeSet<LimitHit>,
    pub truncated: bool,
    /// Standard output, then standard error.
    pub output: [Delivered; 2],
    pub payload: Option<Map<String, Value>>,
    pub egress: Vec<EgressRecord>,
    pub artifacts: Vec<Artifact>,
    pub extensions: Map<String, Value>,
}

/// The facts that exist only once a sandbox has been given GO.
#[derive(Clone, Debug)]
pub struct Launched {
    pub profile_hash: Digest,
    pub seccomp_hash: Digest,
    pub inputs_hash: Digest,
    pub network: Network,
    pub proxy: Option<ProxyEvidence>,
    pub limits: Limits,
    pub landlock: Landlock,
    pub observed: Observed,
    pub at: SystemTime,
    pub duration: Duration,
}

impl Outcome {
    /// Adds an extension, unless it would be 0.
    pub fn count(&mut self, name: &str, count: u64) {
        self.extensions.extend((count > 0).then(|| (name.to_owned(), count.into())));
    }

    /// Of an operation whose end nobody saw, so that nothing is known to be gone.
    pub fn unobserved(verdict: Verdict) -> Self {
        Self { verdict: Some(verdict), ..Self::unfinished() }
    }

    /// Of a sandbox that is still there.
    pub fn unfinished() -> Self {
        let cleanup = Cleanup {
            process_tree_reaped: false,
            cgroup_killed: false,
            cgroup_removed: false,
            workspace_torn_down: false,
            quota_released: false,
        };
        Self { cleanup, ..Self::default() }
    }

    /// Of several verdicts, the one that stands first in the status table is kept.
    pub fn note(&mut self, verdict: Verdict) {
        if self.verdict.as_ref().is_none_or(|noted| verdict.reason < noted.reason) {
            self.verdict = Some(verdict);
        }
    }
}

impl From<Verdict> for Outcome {
    fn from(verdict: Verdict) -> Self {
        Self { verdict: Some(verdict), ..Self::default() }
    }
}
