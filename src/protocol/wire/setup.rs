//! What a dispatch asks of its sandbox, whether that takes one command or many.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{ArtifactPath, Input, Operation, RequestedLimits, RunId, SandboxPath};

/// Another run's state, or a snapshot, shown read-only. It names one of the two.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SharedMount {
    /// A run of the same org.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub state: Option<RunId>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub snapshot: Option<String>,
    /// The folder of the snapshot to show. The default is its whole root.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub path: Option<SandboxPath>,
    pub at: SandboxPath,
}

/// The arguments that `exec_argv` and `open_sandbox` share. Any other operation has the default.
#[derive(Clone, Copy, Debug, Default)]
#[cfg_attr(not(feature = "server"), non_exhaustive)]
pub struct Setup<'a> {
    pub limits: RequestedLimits,
    pub inputs: &'a [Input],
    pub outputs: Option<&'a [ArtifactPath]>,
    pub egress: Option<&'a [String]>,
    pub state: bool,
    pub allow_all: bool,
    pub image: Option<&'a str>,
    pub snapshot: Option<&'a str>,
    pub read_only_root: bool,
    pub mounts: &'a [SharedMount],
}

macro_rules! setup_of {
    ($args:ident) => {
        Setup {
            limits: $args.limits.unwrap_or_default(),
            inputs: $args.inputs.as_deref().unwrap_or_default(),
            outputs: $args.outputs.as_deref(),
            egress: $args.egress.as_deref(),
            state: $args.state == Some(true),
            allow_all: $args.allow_all == Some(true),
            image: $args.image.as_deref(),
            snapshot: $args.snapshot.as_deref(),
            read_only_root: $args.read_only_root == Some(true),
            mounts: $args.mounts.as_deref().unwrap_or_default(),
        }
    };
}

impl Operation {
    pub fn setup(&self) -> Setup<'_> {
        match self {
            Self::ExecArgv(args) => setup_of!(args),
            Self::OpenSandbox(args) => setup_of!(args),
            _ => Setup::default(),
        }
    }
}
