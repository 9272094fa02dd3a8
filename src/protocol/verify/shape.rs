//! Every field is there with its type, and no closed object has another.

use serde_json::{Value, json};

use super::{Rejection, Rule};
use crate::wire::{OperationResult, SCHEMA_VERSION, json};

pub fn read(raw: &Value) -> Result<OperationResult, Rejection> {
    json::check_version(raw, SCHEMA_VERSION).map_err(Rejection::malformed)?;
    let result: OperationResult = json::typed(raw.clone(), "").map_err(Rejection::malformed)?;
    // serde reads a missing field as `None`, but here `null` is a claim and must be written.
    match first_missing(&json!(result), raw) {
        Some(path) => Err(Rule::Shape.broken(path.trim_start_matches('.'), "is missing")),
        None => Ok(result),
    }
}

pub fn read_signed_part(part: &Value) -> Result<OperationResult, Rejection> {
    let mut whole = part.as_object().cloned().ok_or_else(|| Rule::Shape.broken("result", "must be an object"))?;
    let absent = ["stdout", "stderr", "message", "payload"].map(|field| (field, Value::Null));
    for (field, nothing) in absent.into_iter().chain([("artifacts", json!([])), ("egress", json!([]))]) {
        let earlier = whole.insert(field.to_owned(), nothing);
        Rule::Shape.require(earlier.is_none(), field, "is not a field of the signed part")?;
    }
    read(&Value::Object(whole))
}

/// The path of a key that `complete` has and `raw` lacks.
fn first_missing(complete: &Value, raw: &Value) -> Option<String> {
    match complete {
        Value::Object(members) => members.iter().find_map(|(key, member)| match raw.get(key) {
            Some(found) => first_missing(member, found).map(|rest| format!(".{key}{rest}")),
            None => Some(format!(".{key}")),
        }),
        Value::Array(items) => items
            .iter()
            .enumerate()
            .find_map(|(index, item)| first_missing(item, &raw[index]).map(|rest| format!("[{index}]{rest}"))),
        _ => None,
    }
}
