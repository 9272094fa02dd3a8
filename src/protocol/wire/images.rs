//! Images and snapshots: the stored roots that a sandbox can start from.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::dispatch::require;
use super::{ApiError, Digest, OrgId, RunId, check_id, checked_string, json};

pub const IMAGE_LAYERS_MAX: usize = 128;
/// The most bytes in the line of JSON that an import starts with.
pub const IMAGE_DESCRIPTION_MAX_BYTES: usize = 256 << 10;
const VARIABLE_MAX_BYTES: usize = 64 << 10;

fn check_image_name(text: &str) -> Result<(), &'static str> {
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"._-:/@+".contains(&byte);
    let starts_well = |part: &str| part.starts_with(|first: char| first.is_ascii_alphanumeric());
    if text.len() <= 255 && text.bytes().all(allowed) && text.split('/').all(starts_well) {
        Ok(())
    } else {
        Err("must be at most 255 letters, digits and `._-:/@+`, with a letter or digit first and after each slash")
    }
}

checked_string!(
    /// Names an image, such as `python:3.12`. No character of it needs escaping in a path.
    ImageName, check_image_name, "^[A-Za-z0-9][A-Za-z0-9._:/@+-]{0,254}$"
);
checked_string!(
    /// Names a snapshot. The supervisor chooses it.
    SnapshotId, check_id, "^[A-Za-z0-9][A-Za-z0-9._-]{0,127}$"
);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[cfg_attr(not(feature = "server"), non_exhaustive)]
pub struct Image {
    pub name: ImageName,
    /// What its importer called it, such as a registry's digest. Without one, `contentDigest`.
    pub digest: Digest,
    /// What the supervisor computed from the layers and the settings that it was sent.
    pub content_digest: Digest,
    /// Whether every org may use it.
    pub shared: bool,
    pub layers: u64,
    /// On disk, with the layers that other images have too.
    pub bytes: u64,
    /// RFC 3339.
    pub created_at: String,
    /// The worker's name, from a gateway.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub host: Option<String>,
}

/// An org's own images and the shared ones.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[cfg_attr(not(feature = "server"), non_exhaustive)]
pub struct ImageList {
    pub images: Vec<Image>,
    /// The hosts that did not answer a gateway, and whose images are missing.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unreachable_hosts: Vec<String>,
}

/// The query of an image's `PUT` and `DELETE`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[cfg_attr(not(feature = "server"), non_exhaustive)]
pub struct ImageOptions {
    /// Means the image that every org may use, and not the org's own.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub shared: Option<bool>,
}

/// The first line of an import. Each layer after the first `skip` follows as a plain tar in frames: a big-endian
/// 32-bit length and that many bytes. A length of 0 ends the layer.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
#[cfg_attr(not(feature = "server"), non_exhaustive)]
pub struct ImageImport {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub digest: Option<Digest>,
    /// The hash of each layer's tar, lowest first, or null where it is not known beforehand.
    pub layers: Vec<Option<Digest>>,
    /// How many leading layers are not sent, because the org has them.
    #[serde(default)]
    pub skip: usize,
    /// Each is `NAME=VALUE`.
    #[serde(default)]
    pub environment: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub working_dir: Option<String>,
    /// The default is root.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub user: Option<ImageUser>,
}

/// Whom an image's programs see themselves as.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ImageUser {
    pub uid: u32,
    pub gid: u32,
    pub home: String,
}

impl Default for ImageUser {
    fn default() -> Self {
        Self { uid: 0, gid: 0, home: "/root".to_owned() }
    }
}

fn check_layer_count(count: usize) -> Result<(), ApiError> {
    require((1..=IMAGE_LAYERS_MAX).contains(&count), "layers", &format!("must hold 1 to {IMAGE_LAYERS_MAX} layers"))
}

impl ImageImport {
    #[doc(hidden)]
    pub fn parse(line: &[u8]) -> Result<Self, ApiError> {
        let import: Self = json::typed(json::parse(line, json::REQUEST_VALUES_MAX)?, "")?;
        check_layer_count(import.layers.len())?;
        let are_named = import.layers.get(..import.skip).is_some_and(|skipped| skipped.iter().all(Option::is_some));
        require(are_named, "skip", "must count only layers whose hash is given")?;
        for (index, variable) in import.environment.iter().enumerate() {
            let is_variable = variable.find('=').is_some_and(|end| end > 0) && !variable.contains('\0');
            let rule = "must be NAME=VALUE, shorter than 64 KiB, with no NUL";
            require(is_variable && variable.len() < VARIABLE_MAX_BYTES, &format!("environment[{index}]"), rule)?;
        }
        let home = import.user.as_ref().map(|user| &user.home);
        for (field, folder) in [("workingDir", import.working_dir.as_ref()), ("user.home", home)] {
            let is_folder = |path: &String| path.starts_with('/') && path.len() <= 4000 && !path.contains('\0');
            require(folder.is_none_or(is_folder), field, "must be an absolute path of at most 4000 bytes")?;
        }
        let has_ids = import.user.as_ref().is_none_or(|user| user.uid.max(user.gid) <= i32::MAX.cast_unsigned());
        require(has_ids, "user", "must have a uid and a gid below 2147483648").map(|()| import)
    }
}

/// Asks which layers of an image need not be sent.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct LayerQuery {
    /// The hash of each layer's tar, lowest first.
    pub layers: Vec<Digest>,
}

impl LayerQuery {
    #[doc(hidden)]
    pub fn parse(body: &[u8]) -> Result<Self, ApiError> {
        let query: Self = json::typed(json::parse(body, json::REQUEST_VALUES_MAX)?, "")?;
        check_layer_count(query.layers.len().max(1)).map(|()| query)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[cfg_attr(not(feature = "server"), non_exhaustive)]
pub struct LayerAnswer {
    /// How many leading layers the org may already use.
    pub present: usize,
}

/// The files of a sandbox's root at one moment.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[cfg_attr(not(feature = "server"), non_exhaustive)]
pub struct Snapshot {
    pub id: SnapshotId,
    pub org_id: OrgId,
    /// Of its files and of all that it is built on.
    pub digest: Digest,
    /// What it is built on, unless that is a runtime.
    pub image: Option<ImageName>,
    /// Of the sandbox that it was taken from.
    pub profile: String,
    /// On disk, like `files`: without its image, and with the snapshots that it is built on.
    pub bytes: u64,
    pub files: u64,
    /// RFC 3339.
    pub created_at: String,
    /// The worker's name, from a gateway.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub host: Option<String>,
}

/// An org's snapshots, oldest first.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[cfg_attr(not(feature = "server"), non_exhaustive)]
pub struct SnapshotList {
    pub snapshots: Vec<Snapshot>,
    /// The hosts that did not answer a gateway, and whose snapshots are missing.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unreachable_hosts: Vec<String>,
}

/// Makes a run's state, which must be new or empty, a copy of another run's.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct StateCopy {
    pub from: RunId,
}

impl StateCopy {
    #[doc(hidden)]
    pub fn parse(body: &[u8]) -> Result<Self, ApiError> {
        json::typed(json::parse(body, json::REQUEST_VALUES_MAX)?, "")
    }
}
