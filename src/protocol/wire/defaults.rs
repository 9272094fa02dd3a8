//! The limits that a version 1 manifest may leave out. Every verifier assumes them, so they never change.

use serde_json::{Map, Value};

pub fn default_limits() -> Map<String, Value> {
    serde_json::from_str(include_str!("../../../policy/limit-defaults.json")).expect("the defaults are an object")
}

/// `manifest` with every limit of every profile. What has the wrong shape is left for its reader to name.
pub fn with_default_limits(manifest: &Value) -> Value {
    let mut manifest = manifest.clone();
    let profiles = manifest.get_mut("profiles").and_then(Value::as_object_mut).into_iter().flat_map(Map::values_mut);
    for profile in profiles.filter_map(Value::as_object_mut) {
        if let Value::Object(limits) = profile.entry("limits").or_insert(Map::new().into()) {
            *limits = default_limits().into_iter().chain(std::mem::take(limits)).collect();
        }
    }
    manifest
}
