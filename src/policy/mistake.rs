//! A mistake in a file that a person wrote, with its line and key.

use std::collections::BTreeMap;
use std::fmt;

use protocol::wire::{ApiError, json};
use serde::de::DeserializeOwned;
use serde_json::Value;
use serde_json::value::RawValue;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub struct Mistake {
    pub line: Option<usize>,
    pub key: String,
    pub rule: String,
}

impl Mistake {
    pub fn new(key: impl Into<String>, rule: impl Into<String>) -> Self {
        Self { line: None, key: key.into(), rule: rule.into() }
    }

    /// Adds the line at which the key, or the nearest thing around it, stands in a JSON document.
    pub fn located_in_json(self, document: &[u8]) -> Self {
        let document = json::without_bom(document);
        let line = serde_json::from_slice(document).ok().map(|root| {
            let offset = descend(root, &self.key).get().as_ptr().addr() - document.as_ptr().addr();
            line_at(document, offset)
        });
        Self { line, ..self }
    }
}

impl fmt::Display for Mistake {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(line) = self.line {
            write!(formatter, "line {line}: ")?;
        }
        if !self.key.is_empty() {
            write!(formatter, "{}: ", self.key)?;
        }
        formatter.write_str(&self.rule)
    }
}

impl From<ApiError> for Mistake {
    fn from(error: ApiError) -> Self {
        let field = error.field.unwrap_or_default();
        let rule = error.message.strip_prefix(&format!("{field}: ")).unwrap_or(&error.message);
        Self::new(if field == "body" { "" } else { &field }, rule)
    }
}

pub fn require(holds: bool, key: impl fmt::Display, rule: &str) -> Result<(), Mistake> {
    if holds { Ok(()) } else { Err(Mistake::new(key.to_string(), rule)) }
}

/// Reads a strict JSON file of this `version` as `completed` makes it, and also returns it as it was written.
pub fn read_json<T: DeserializeOwned>(
    document: &[u8],
    version: u32,
    completed: fn(&Value) -> Value,
) -> Result<(T, Value), Mistake> {
    let written = json::parse(document, usize::MAX)?;
    match json::check_version(&written, version).and_then(|()| json::typed(completed(&written), "")) {
        Ok(typed) => Ok((typed, written)),
        Err(error) => Err(Mistake::from(error).located_in_json(document)),
    }
}

pub fn line_at(document: &[u8], offset: usize) -> usize {
    1 + document.iter().take(offset).filter(|byte| **byte == b'\n').count()
}

/// Follows a path such as `profiles.default.egress[2]` as far as it exists. Keys may hold dots.
fn descend<'a>(mut node: &'a RawValue, mut path: &str) -> &'a RawValue {
    loop {
        path = path.strip_prefix('.').unwrap_or(path);
        let step = if let Some((index, rest)) = path.strip_prefix('[').and_then(|tail| tail.split_once(']')) {
            let items: Vec<&RawValue> = serde_json::from_str(node.get()).unwrap_or_default();
            index.parse().ok().and_then(|index: usize| Some((*items.get(index)?, rest)))
        } else {
            let members: BTreeMap<String, &RawValue> = serde_json::from_str(node.get()).unwrap_or_default();
            members.iter().rev().find_map(|(key, member)| {
                let rest = path.strip_prefix(key.as_str())?;
                (rest.is_empty() || rest.starts_with(['.', '['])).then_some((*member, rest))
            })
        };
        match step {
            Some(next) => (node, path) = next,
            None => return node,
        }
    }
}
