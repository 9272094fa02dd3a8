//! JSON with one meaning: no repeated key, bounded depth and size, and errors that name the field.

use std::cell::{Cell, RefCell};
use std::fmt;

use serde::de::value::{MapDeserializer, SeqDeserializer};
use serde::de::{self, DeserializeOwned, DeserializeSeed, Error as _, IntoDeserializer, Visitor};
use serde_json::{Map, Value};

use super::ApiError;

const DEPTH_MAX: usize = 32;
/// A parsed value takes 16 times the bytes of `0,`, so a body's size alone does not bound memory.
pub(crate) const REQUEST_VALUES_MAX: usize = 100_000;
const ECHO_MAX_CHARS: usize = 300;

/// Drops the byte order mark that some editors write.
#[doc(hidden)]
pub fn without_bom(bytes: &[u8]) -> &[u8] {
    bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes)
}

/// Parses one JSON document of at most `values_max` values.
#[doc(hidden)]
pub fn parse(bytes: &[u8], values_max: usize) -> Result<Value, ApiError> {
    let progress = Progress { values_left: Cell::new(values_max), failed_at: RefCell::default() };
    let mut reader = serde_json::Deserializer::from_slice(without_bom(bytes));
    let parsed = Bounded { progress: &progress, depth: 0 }.deserialize(&mut reader);
    parsed.and_then(|value| reader.end().map(|()| value)).map_err(|error| {
        let path: String = progress.failed_at.take().into_iter().rev().collect();
        refusal(&path, &error.to_string())
    })
}

/// Reads `value`, which stands at `at` in its document, as a `T`.
#[doc(hidden)]
pub fn typed<T: DeserializeOwned>(value: Value, at: &str) -> Result<T, ApiError> {
    serde_path_to_error::deserialize(Exact(value)).map_err(|error| {
        let (mut path, rule) = (format!("{at}.{}", error.path()), error.inner().to_string());
        path.truncate(path.trim_end_matches('.').len());
        let key =
            ["missing field `", "unknown field `"].iter().find_map(|lead| rule.strip_prefix(lead)?.split('`').next());
        match key {
            Some("env") if rule.starts_with("unknown") => {
                refusal(&with_key(path, "env"), "a caller never sets the environment; a profile does")
            }
            Some(key) => refusal(&with_key(path, key), &rule),
            None => refusal(&path, &rule),
        }
    })
}

/// Refuses a document of another version. Check it first: its number says more than an unknown field would.
#[doc(hidden)]
pub fn check_version(document: &Value, known: u32) -> Result<(), ApiError> {
    match document["schemaVersion"].as_u64() {
        Some(version) if version != u64::from(known) => {
            Err(ApiError::invalid("schemaVersion", format!("is {version}, and this release reads {known}")))
        }
        _ => Ok(()),
    }
}

fn with_key(path: String, key: &str) -> String {
    let suffix = format!(".{key}");
    if path.ends_with(&suffix) { path } else { path + &suffix }
}

/// Both parts may quote the request, so they are cut to a size that a person can read.
fn refusal(path: &str, rule: &str) -> ApiError {
    let clip = |text: &str| match text.chars().count().checked_sub(ECHO_MAX_CHARS) {
        None | Some(0) => text.to_owned(),
        Some(extra) => {
            let half = ECHO_MAX_CHARS / 2;
            text.chars().take(half).chain(['…']).chain(text.chars().skip(half + extra)).collect()
        }
    };
    match path.trim_start_matches('.') {
        "" => ApiError::invalid("body", clip(rule)),
        path => ApiError::invalid(clip(path), clip(rule)),
    }
}

struct Progress {
    values_left: Cell<usize>,
    /// The path to the first mistake, innermost first.
    failed_at: RefCell<Vec<String>>,
}

#[derive(Clone, Copy)]
struct Bounded<'a> {
    progress: &'a Progress,
    depth: usize,
}

impl Bounded<'_> {
    fn nested<E: de::Error>(self) -> Result<Self, E> {
        if self.depth == DEPTH_MAX {
            return Err(E::custom(format!("nested more than {DEPTH_MAX} levels deep")));
        }
        Ok(Self { depth: self.depth + 1, ..self })
    }

    fn blame(self, step: String) {
        self.progress.failed_at.borrow_mut().push(step);
    }
}

impl<'de> DeserializeSeed<'de> for Bounded<'_> {
    type Value = Value;

    fn deserialize<D: de::Deserializer<'de>>(self, reader: D) -> Result<Value, D::Error> {
        let left = self.progress.values_left.get().checked_sub(1);
        self.progress.values_left.set(left.ok_or_else(|| D::Error::custom("too many values"))?);
        reader.deserialize_any(self)
    }
}

macro_rules! visit_scalars {
    ($($method:ident: $type:ty),+) => {$(
        fn $method<E>(self, value: $type) -> Result<Value, E> {
            Ok(value.into())
        }
    )+};
}

impl<'de> Visitor<'de> for Bounded<'_> {
    type Value = Value;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("JSON")
    }

    visit_scalars!(visit_bool: bool, visit_i64: i64, visit_u64: u64, visit_f64: f64, visit_str: &str);

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_seq<A: de::SeqAccess<'de>>(self, mut access: A) -> Result<Value, A::Error> {
        let (inner, mut items) = (self.nested()?, Vec::new());
        while let Some(item) =
            access.next_element_seed(inner).inspect_err(|_| self.blame(format!("[{}]", items.len())))?
        {
            items.push(item);
        }
        Ok(Value::Array(items))
    }

    fn visit_map<A: de::MapAccess<'de>>(self, mut access: A) -> Result<Value, A::Error> {
        let (inner, mut members) = (self.nested()?, Map::new());
        while let Some(key) = access.next_key::<String>()? {
            let value = if members.contains_key(&key) {
                Err(A::Error::custom("duplicate key"))
            } else {
                access.next_value_seed(inner)
            };
            let value = value.inspect_err(|_| self.blame(format!(".{key}")))?;
            members.insert(key, value);
        }
        Ok(Value::Object(members))
    }
}

/// Deserializes like a `Value`, except that an array is never a struct and an object never a name.
struct Exact(Value);

impl IntoDeserializer<'_, serde_json::Error> for Exact {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

type Decoded<'de, V> = Result<<V as Visitor<'de>>::Value, serde_json::Error>;

impl<'de> de::Deserializer<'de> for Exact {
    type Error = serde_json::Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Decoded<'de, V> {
        match self.0 {
            Value::Array(items) => SeqDeserializer::new(items.into_iter().map(Exact)).deserialize_any(visitor),
            Value::Object(members) => MapDeserializer::new(members.into_iter().map(|(key, value)| (key, Exact(value))))
                .deserialize_any(visitor),
            scalar => scalar.deserialize_any(visitor),
        }
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Decoded<'de, V> {
        if self.0.is_null() { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, _: &str, visitor: V) -> Decoded<'de, V> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_struct<V: Visitor<'de>>(self, _: &str, _: &[&str], visitor: V) -> Decoded<'de, V> {
        if self.0.is_object() { self.deserialize_any(visitor) } else { Err(de::Error::custom("must be an object")) }
    }

    fn deserialize_enum<V: Visitor<'de>>(self, _: &str, _: &[&str], visitor: V) -> Decoded<'de, V> {
        match self.0 {
            Value::String(name) => visitor.visit_enum(name.into_deserializer()),
            _ => Err(de::Error::custom("must be a string")),
        }
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf
        unit unit_struct seq tuple tuple_struct map identifier ignored_any
    }
}
