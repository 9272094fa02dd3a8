//! The bodies of the routes other than a dispatch.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{
    ApiError, Artifact, Digest, Encoding, Network, Node, OpId, OperationResult, OrgId, RunId, SandboxPath, Skipped,
    Unenforced, UnhashedFile, json,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
#[cfg_attr(not(feature = "server"), non_exhaustive)]
pub enum Readiness {
    Go,
    NoGo,
}

impl Readiness {
    #[doc(hidden)]
    pub fn from_ready(ready: bool) -> Self {
        if ready { Self::Go } else { Self::NoGo }
    }

    pub fn as_str(self) -> &'static str {
        if self == Self::Go { "GO" } else { "NO_GO" }
    }
}

/// `GET /v1/sandbox/health`. A gateway shows a tenant `status` and `proxyOnly` alone.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[cfg_attr(not(feature = "server"), non_exhaustive)]
pub struct Health {
    pub status: Readiness,
    pub proxy_only: Readiness,
    #[serde(default)]
    pub checks: Vec<Check>,
    /// Whether the daemon serves in development mode, although it is NO_GO.
    #[serde(default)]
    pub development: bool,
    #[serde(default)]
    pub unenforced: Vec<Unenforced>,
    #[serde(default)]
    pub supervisor_version: Option<String>,
    #[serde(default)]
    pub supervisor_build_id: Option<Digest>,
    /// The hash of each asset in use, by the name of its pin.
    #[serde(default)]
    pub assets: BTreeMap<String, Digest>,
}

/// One primitive, proved by using it. A check that is `ok` and has a `fix` is a warning.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[cfg_attr(not(feature = "server"), non_exhaustive)]
pub struct Check {
    pub name: String,
    pub ok: bool,
    pub detail: String,
    pub fix: Option<String>,
}

impl Check {
    #[doc(hidden)]
    pub fn passed(name: &str, detail: impl Into<String>) -> Self {
        Self { name: name.to_owned(), ok: true, detail: detail.into(), fix: None }
    }

    #[doc(hidden)]
    pub fn warning(name: &str, detail: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { fix: Some(fix.into()), ..Self::passed(name, detail) }
    }

    #[doc(hidden)]
    pub fn failed(name: &str, detail: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { ok: false, ..Self::warning(name, detail, fix) }
    }
}

/// `GET /v1/sandbox/manifest`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[cfg_attr(not(feature = "server"), non_exhaustive)]
pub struct ManifestView {
    /// The manifest in force, as it was written.
    pub manifest: Value,
    pub hash: Digest,
    pub profiles: BTreeMap<String, ProfileView>,
}

/// `POST /v1/sandbox/reload`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[cfg_attr(not(feature = "server"), non_exhaustive)]
pub struct Reloaded {
    pub manifest_hash: Digest,
}

/// What one profile allows.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[cfg_attr(not(feature = "server"), non_exhaustive)]
pub struct ProfileView {
    pub description: String,
    /// Each approved executable, with folders expanded. `args.allowAll` allows them all.
    pub executables: Vec<SandboxPath>,
    /// The programs on `path` that only `args.allowAll` starts.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub other_programs: Vec<SandboxPath>,
    /// Folders where anything may be listed and run.
    pub executable_roots: Vec<SandboxPath>,
    /// The sandbox's `PATH`, to resolve a bare name against `executables`.
    pub path: Vec<SandboxPath>,
    /// The executable that `browser_action` starts.
    pub browser: Option<SandboxPath>,
    pub network: Vec<Network>,
    pub egress: Vec<String>,
    /// The profile's limits with defaults filled in, under the manifest's names.
    pub limits: Value,
}

/// `GET /v1/sandbox/keys`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[cfg_attr(not(feature = "server"), non_exhaustive)]
pub struct Keys {
    pub keys: Vec<PublicKey>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[cfg_attr(not(feature = "server"), non_exhaustive)]
pub struct PublicKey {
    pub key_id: Digest,
    pub algorithm: String,
    /// PEM.
    pub public_key: String,
    /// A retired key signs nothing new; what it signed still verifies.
    pub retired: bool,
}

/// The optional body of a cancel, which narrows the match.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
#[cfg_attr(not(feature = "server"), non_exhaustive)]
pub struct CancelScope {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub org_id: Option<OrgId>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub run_id: Option<RunId>,
}

impl CancelScope {
    /// Reads a cancel's body, which may be empty.
    #[doc(hidden)]
    pub fn parse(body: &[u8]) -> Result<Self, ApiError> {
        if body.trim_ascii().is_empty() {
            return Ok(Self::default());
        }
        json::typed(json::parse(body, json::REQUEST_VALUES_MAX)?, "")
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[cfg_attr(not(feature = "server"), non_exhaustive)]
pub enum CancelState {
    Cancelled,
    Finished,
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[cfg_attr(not(feature = "server"), non_exhaustive)]
pub struct CancelAnswer {
    pub id: OpId,
    pub state: CancelState,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[cfg_attr(not(feature = "server"), non_exhaustive)]
pub enum OpState {
    Queued,
    Running,
    /// A live sandbox, in a list of operations.
    Open,
    Finished,
}

/// `GET RUN/ops/{id}`. The result stays raw, because its signature covers keys that a reader may not know.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[cfg_attr(not(feature = "server"), non_exhaustive)]
pub struct OpStatus {
    pub id: OpId,
    pub state: OpState,
    #[schemars(with = "Option<OperationResult>")]
    pub result: Option<Value>,
}

/// `GET RUN/artifacts` and `GET RUN/state`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[cfg_attr(not(feature = "server"), non_exhaustive)]
pub struct ArtifactList {
    pub artifacts: Vec<Artifact>,
    /// A state's files, in place of `artifacts`, if the query said `hashes=false`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unhashed: Vec<UnhashedFile>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub nodes: Vec<Node>,
    /// The entries of a state that are not listed, such as sockets, and why.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub skipped: Vec<Skipped>,
}

/// `GET RUN/usage`: a run's artifacts, logs and state together.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[cfg_attr(not(feature = "server"), non_exhaustive)]
pub struct RunUsage {
    pub bytes: u64,
    pub files: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[cfg_attr(not(feature = "server"), non_exhaustive)]
pub enum Stream {
    Stdout,
    Stderr,
}

/// A piece of output, provisional until the result verifies.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[cfg_attr(not(feature = "server"), non_exhaustive)]
pub struct Chunk {
    pub stream: Stream,
    pub data: String,
    pub encoding: Encoding,
}

/// One line of a streamed answer: chunks, then one result or error.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(untagged)]
#[cfg_attr(not(feature = "server"), non_exhaustive)]
pub enum StreamLine {
    Chunk(Chunk),
    /// A gateway adds the result, if there is one and it verified.
    #[cfg_attr(not(feature = "server"), non_exhaustive)]
    Error {
        error: ApiError,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        #[schemars(with = "Option<OperationResult>")]
        result: Option<Value>,
    },
    #[cfg_attr(not(feature = "server"), non_exhaustive)]
    Result {
        #[schemars(with = "OperationResult")]
        result: Value,
    },
}
