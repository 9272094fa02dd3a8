//! An `ok` ran on the root, and with the mounts, that its dispatch asked for.

use serde_json::{Value, json};

use super::{Rejection, Rule};
use crate::wire::{Dispatch, OperationResult, SharedMount};

pub fn check(result: &OperationResult, sent: &Dispatch) -> Result<(), Rejection> {
    let setup = sent.operation.setup();
    let shown = |name| result.extensions.get(name).unwrap_or(&Value::Null);
    let root = shown("root");
    // A snapshot brings the image that it was built on.
    let image_fits = setup.snapshot.is_some() || root["image"]["name"] == json!(setup.image);
    let mounts = shown("mounts").as_array().map_or(&[][..], Vec::as_slice);
    let is_shown = |(asked, shown): (&SharedMount, &Value)| {
        let asked = json!(asked);
        ["state", "snapshot", "path", "at"].iter().all(|key| asked[key] == shown[key])
    };
    let mounts_fit = mounts.len() == setup.mounts.len() && setup.mounts.iter().zip(mounts).all(is_shown);
    [
        ("extensions.root.image", image_fits),
        ("extensions.root.snapshot", root["snapshot"]["id"] == json!(setup.snapshot)),
        ("extensions.root.writable", !setup.read_only_root || root["writable"] != true),
        ("extensions.mounts", mounts_fit),
    ]
    .into_iter()
    .try_for_each(|(field, same)| Rule::Dispatch.require(same, field, "is not this dispatch's"))
}
