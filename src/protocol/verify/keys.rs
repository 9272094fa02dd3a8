//! The public keys whose signatures count.

use std::collections::BTreeMap;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD as BASE64;
use ed25519_dalek::VerifyingKey;
use ed25519_dalek::pkcs8::spki::der::pem::LineEnding;
use ed25519_dalek::pkcs8::{DecodePublicKey, EncodePublicKey};
use serde_json::Value;

use super::{Rejection, Rule};
use crate::wire::{Digest, Keys, SIGNATURE_ALGORITHM, Signature, UNSIGNED_FIELDS, canonical_json};

const BEGIN: &str = "-----BEGIN PUBLIC KEY-----";
const END: &str = "-----END PUBLIC KEY-----";

/// Ed25519 public keys, by the hash of their 32 bytes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TrustedKeys(BTreeMap<Digest, VerifyingKey>);

/// What is wrong with a file of keys.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[cfg_attr(not(feature = "server"), non_exhaustive)]
pub enum KeyError {
    #[error("holds no `{BEGIN}` block; a host's key is evidence.pub in its root")]
    Empty,
    #[error("holds a private key; give the public one, evidence.pub")]
    Private,
    #[error("the key that begins on line {line} is not a whole Ed25519 public key")]
    #[cfg_attr(not(feature = "server"), non_exhaustive)]
    Malformed { line: usize },
}

impl TrustedKeys {
    /// Reads one or more PEM keys. Text around them, such as a comment, is ignored.
    pub fn from_pem(pem: impl AsRef<[u8]>) -> Result<Self, KeyError> {
        let text = String::from_utf8_lossy(pem.as_ref());
        if text.contains("PRIVATE KEY-----") {
            return Err(KeyError::Private);
        }
        let mut keys = Self::default();
        for (start, _) in text.match_indices(BEGIN) {
            let key = text[start + BEGIN.len()..].split_once(END).and_then(|(body, _)| decode(body));
            let key = key.ok_or_else(|| KeyError::Malformed { line: text[..start].matches('\n').count() + 1 })?;
            keys.0.insert(Digest::of(key.as_bytes()), key);
        }
        if keys.0.is_empty() { Err(KeyError::Empty) } else { Ok(keys) }
    }

    /// The keys that a service lists, retired ones included. Their ids are computed, not believed.
    pub fn from_listed(listed: &Keys) -> Result<Self, KeyError> {
        let usable = listed.keys.iter().filter(|key| key.algorithm == SIGNATURE_ALGORITHM);
        Self::from_pem(usable.map(|key| key.public_key.as_str()).collect::<Vec<_>>().join("\n"))
    }

    pub fn extend(&mut self, more: Self) {
        self.0.extend(more.0);
    }

    pub fn contains(&self, id: &Digest) -> bool {
        self.0.contains_key(id)
    }

    /// Each key's id and PEM.
    pub fn iter(&self) -> impl Iterator<Item = (&Digest, String)> {
        self.0.iter().map(|(id, key)| (id, key.to_public_key_pem(LineEnding::LF).expect("a key has a PEM form")))
    }

    pub fn to_pem(&self) -> String {
        self.iter().map(|(_, pem)| pem).collect()
    }

    pub(super) fn only(&self, id: &Digest) -> Self {
        Self(self.0.get(id).map(|key| (id.clone(), *key)).into_iter().collect())
    }

    pub(super) fn check(&self, raw: &Value, signature: &Signature) -> Result<(), Rejection> {
        Rule::Signature.require(
            signature.algorithm == SIGNATURE_ALGORITHM,
            "signature.algorithm",
            "must be ed25519",
        )?;
        let id = &signature.key_id;
        let untrusted = || Rule::Key.broken("signature.keyId", format_args!("{id} is not a trusted key"));
        let key = self.0.get(id).ok_or_else(untrusted)?;
        let value = BASE64.decode(&signature.value).ok();
        let value = value.and_then(|bytes| ed25519_dalek::Signature::from_slice(&bytes).ok());
        let holds = value.is_some_and(|value| key.verify_strict(&signed_bytes(raw), &value).is_ok());
        Rule::Signature.require(holds, "signature.value", "is not this key's signature of this result")
    }
}

pub(super) fn signed_bytes(raw: &Value) -> Vec<u8> {
    let members = raw.as_object().into_iter().flatten();
    let signed: BTreeMap<_, _> = members.filter(|(key, _)| !UNSIGNED_FIELDS.contains(&key.as_str())).collect();
    canonical_json(&signed)
}

fn decode(body: &str) -> Option<VerifyingKey> {
    let der = BASE64.decode(body.split_whitespace().collect::<String>()).ok()?;
    VerifyingKey::from_public_key_der(&der).ok().filter(|key| !key.is_weak())
}
