//! What a run stores: files, and the folders and symlinks among them.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{ApiError, ArtifactPath, Digest, OpId, json};

/// Ten years.
const EXPIRY_MAX_SECONDS: u64 = 3650 * 86_400;

/// A stored file.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[cfg_attr(not(feature = "server"), non_exhaustive)]
pub struct Artifact {
    pub path: ArtifactPath,
    pub bytes: u64,
    pub hash: Digest,
    pub executable: bool,
    #[serde(flatten)]
    pub attributes: Attributes,
}

/// A file of a state that was listed without being read.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[cfg_attr(not(feature = "server"), non_exhaustive)]
pub struct UnhashedFile {
    pub path: ArtifactPath,
    pub bytes: u64,
    pub executable: bool,
    #[serde(flatten)]
    pub attributes: Attributes,
}

/// A stored folder or symlink.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[cfg_attr(not(feature = "server"), non_exhaustive)]
pub struct Node {
    pub path: ArtifactPath,
    pub kind: NodeKind,
    /// Where a symlink leads, escaped like a path. It is only text: the store never follows it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub target: Option<String>,
    #[serde(flatten)]
    pub attributes: Attributes,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[cfg_attr(not(feature = "server"), non_exhaustive)]
pub enum NodeKind {
    Folder,
    Symlink,
}

/// What is kept beside the content. Each is left out where it was never given.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[cfg_attr(not(feature = "server"), non_exhaustive)]
pub struct Attributes {
    /// The permission bits, up to 0o777.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mode: Option<u32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub modified_ns: Option<Nanoseconds>,
}

/// A time since 1970. It is written as a string of digits, because JSON readers would round the number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "String", into = "String")]
pub struct Nanoseconds(pub i64);

impl TryFrom<String> for Nanoseconds {
    type Error = std::num::ParseIntError;

    fn try_from(digits: String) -> Result<Self, Self::Error> {
        digits.parse().map(Self)
    }
}

impl From<Nanoseconds> for String {
    fn from(time: Nanoseconds) -> Self {
        time.0.to_string()
    }
}

/// The query of a `PUT` of an artifact or of a state's entry.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
#[cfg_attr(not(feature = "server"), non_exhaustive)]
pub struct UploadOptions {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub executable: Option<bool>,
    /// A regular file without it. A symlink's body is its target's bytes, and a folder has no body.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kind: Option<NodeKind>,
    /// The permission bits, in decimal. They take the place of `executable`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mode: Option<u32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub modified_ns: Option<Nanoseconds>,
    /// An artifact for this operation alone: it is not listed, and goes when the operation ends or never comes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub staged_for: Option<OpId>,
    /// From now on, the run expires this long after its last use.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub run_expire_seconds: Option<u64>,
}

/// The query of a listing.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[cfg_attr(not(feature = "server"), non_exhaustive)]
pub struct ListOptions {
    /// Lists only this entry, and all that is in it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub path: Option<ArtifactPath>,
    /// With `false`, a state's files are not read, and come in `unhashed`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hashes: Option<bool>,
}

/// The body of `PUT RUN/expiry`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[cfg_attr(not(feature = "server"), non_exhaustive)]
pub struct RunExpiry {
    /// How long the run lasts after its last use. With `null` it has no expiry of its own.
    #[serde(deserialize_with = "Option::deserialize")]
    pub seconds: Option<u64>,
}

impl RunExpiry {
    #[doc(hidden)]
    pub fn parse(body: &[u8]) -> Result<Self, ApiError> {
        let expiry: Self = json::typed(json::parse(body, json::REQUEST_VALUES_MAX)?, "")?;
        check_expiry("seconds", expiry.seconds).map(|()| expiry)
    }
}

#[doc(hidden)]
pub fn check_expiry(field: &str, seconds: Option<u64>) -> Result<(), ApiError> {
    match seconds {
        None | Some(1..=EXPIRY_MAX_SECONDS) => Ok(()),
        Some(_) => Err(ApiError::invalid(field, format!("must be from 1 to {EXPIRY_MAX_SECONDS}"))),
    }
}
