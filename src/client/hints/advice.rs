//! `advice.json`: where a program is looked up, and what hints say. The Python and TypeScript packages carry it too.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::LazyLock;

use serde::Deserialize;

pub static ADVICE: LazyLock<Advice> =
    LazyLock::new(|| serde_json::from_str(include_str!("advice.json")).expect("advice.json has this shape"));

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Advice {
    pub lookup: Lookup,
    /// How many refused hosts, or partial outputs, are named.
    pub named_max: usize,
    signs: BTreeMap<String, Vec<String>>,
    /// By its name in `limitsHit`: the reason that it may be, what happened, and the key to raise.
    pub limits: BTreeMap<String, [String; 3]>,
    /// Each limit that a dispatch can ask for, its unit, and the step that it is rounded down to.
    pub asked: Vec<(String, String, u64)>,
    pub egress: BTreeMap<String, String>,
    texts: BTreeMap<String, String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Lookup {
    /// A path that starts with the first is tried under the second: habit writes /bin/sh for /usr/bin/sh.
    pub prefixes: Vec<(String, String)>,
    /// Where a bare name is taken to be when the profile is unknown.
    pub bare_folder: String,
    pub cwd: String,
}

/// The text `name`, with a value in place of each `%s`.
pub fn say(name: &str, values: &[&dyn Display]) -> String {
    let values = values.iter().map(ToString::to_string).chain([String::new()]);
    ADVICE.texts[name].split("%s").zip(values).flat_map(|(text, value)| [text.to_owned(), value]).collect()
}

pub fn shows(signs: &str, text: &str) -> bool {
    ADVICE.signs[signs].iter().any(|sign| text.contains(sign))
}
