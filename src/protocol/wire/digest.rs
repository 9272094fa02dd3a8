//! Hashes, and the canonical JSON form that they are taken over.

use serde::Serialize;
use sha2::{Digest as _, Sha256};

use super::checked_string;

fn check_digest(text: &str) -> Result<(), &'static str> {
    let is_hex = |byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f');
    match text.strip_prefix("sha256:") {
        Some(hex) if hex.len() == 64 && hex.bytes().all(is_hex) => Ok(()),
        _ => Err("must be `sha256:` and 64 lowercase hex digits"),
    }
}

checked_string!(
    /// `sha256:` and 64 lowercase hex digits.
    Digest, check_digest, "^sha256:[0-9a-f]{64}$"
);

impl Digest {
    pub fn of(bytes: impl AsRef<[u8]>) -> Self {
        let mut hasher = Hasher::default();
        hasher.update(bytes.as_ref());
        hasher.finish()
    }

    /// The hash of a value's RFC 8785 form.
    pub fn of_json(value: &impl Serialize) -> Self {
        Self::of(canonical_json(value))
    }
}

/// A value in RFC 8785 form.
///
/// # Panics
/// If the value has no JSON form, such as a map whose keys are not strings.
pub fn canonical_json(value: &impl Serialize) -> Vec<u8> {
    serde_json_canonicalizer::to_vec(value).expect("the value has a JSON form")
}

/// Hashes bytes as they arrive.
#[derive(Clone, Debug, Default)]
#[doc(hidden)]
pub struct Hasher(Sha256);

impl Hasher {
    pub fn update(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
    }

    pub fn finish(self) -> Digest {
        Digest(format!("sha256:{:x}", self.0.finalize()))
    }
}

impl std::io::Write for Hasher {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.update(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}
