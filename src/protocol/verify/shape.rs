//! Every field is there with its type, and no closed object has another.

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{Rejection, Rule};
use crate::wire::{OperationResult, Receipt, SCHEMA_VERSION, json};

/// The fields of a receipt that its `detailsHash` is taken over.
pub const RECEIPT_DETAILS: [&str; 2] = ["message", "payload"];

pub fn read<T: Serialize + DeserializeOwned>(raw: &Value) -> Result<T, Rejection> {
    json::check_version(raw, SCHEMA_VERSION).map_err(Rejection::malformed)?;
    let record: T = json::typed(raw.clone(), "").map_err(Rejection::malformed)?;
    // serde reads a missing field as `None`, but here `null` is a claim and must be written.
    match first_missing(&json!(record), raw) {
        Some(path) => Err(Rule::Shape.broken(path.trim_start_matches('.'), "is missing")),
        None => Ok(record),
    }
}

pub fn read_signed_part(part: &Value) -> Result<OperationResult, Rejection> {
    let absent = ["stdout", "stderr", "message", "payload"].map(|field| (field, Value::Null));
    read(&completed(part, absent.into_iter().chain([("artifacts", json!([])), ("egress", json!([]))]))?)
}

pub fn read_receipt(raw: &Value) -> Result<Receipt, Rejection> {
    Rule::Shape.require(raw["kind"] == "command", "kind", "must be command")?;
    // A receipt is an open object, and nothing would vouch for these.
    for field in ["stdout", "stderr", "artifacts", "egress"] {
        Rule::Shape.require(raw.get(field).is_none(), field, "is not a field of a receipt")?;
    }
    read(raw)
}

pub fn read_signed_receipt(part: &Value) -> Result<Receipt, Rejection> {
    read_receipt(&completed(part, RECEIPT_DETAILS.map(|field| (field, Value::Null)))?)
}

fn completed(part: &Value, absent: impl IntoIterator<Item = (&'static str, Value)>) -> Result<Value, Rejection> {
    let mut whole = part.as_object().cloned().ok_or_else(|| Rule::Shape.broken("result", "must be an object"))?;
    for (field, nothing) in absent {
        let earlier = whole.insert(field.to_owned(), nothing);
        Rule::Shape.require(earlier.is_none(), field, "is not a field of the signed part")?;
    }
    Ok(Value::Object(whole))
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
