//! The key that signs a root's results. Development mode has one of its own, which no production verifier trusts.

use std::path::{Path, PathBuf};

use anyhow::anyhow;
use config::files::{PUBLIC, SECRET, is_absent, read_text, replace};
use ed25519_dalek::pkcs8::spki::der::pem::LineEnding;
use ed25519_dalek::pkcs8::{DecodePrivateKey, DecodePublicKey, EncodePrivateKey, EncodePublicKey};
use ed25519_dalek::{SigningKey, VerifyingKey};
use protocol::wire::{Digest, Keys, PublicKey, SIGNATURE_ALGORITHM};

const PEM_END: &str = "-----END PUBLIC KEY-----";

/// `NAME.key` is the private key, `NAME.pub` its public key, and `NAME.retired.pub` all earlier public keys.
pub struct KeyFiles {
    private: PathBuf,
    public: PathBuf,
    retired: PathBuf,
}

fn public_pem(key: &VerifyingKey) -> anyhow::Result<String> {
    key.to_public_key_pem(LineEnding::LF).map_err(|error| anyhow!("cannot encode a public key: {error}"))
}

fn read_if_there(path: &Path) -> anyhow::Result<Option<String>> {
    (!is_absent(path)).then(|| read_text(path)).transpose()
}

impl KeyFiles {
    pub fn new(root: &Path, development: bool) -> Self {
        let file = |ending| root.join(format!("{}.{ending}", if development { "development" } else { "evidence" }));
        Self { private: file("key"), public: file("pub"), retired: file("retired.pub") }
    }

    pub fn current(&self) -> anyhow::Result<Option<SigningKey>> {
        let parse = |pem: String| {
            SigningKey::from_pkcs8_pem(&pem).map_err(|error| anyhow!("{}: {error}", self.private.display()))
        };
        read_if_there(&self.private)?.map(parse).transpose()
    }

    pub fn load_or_create(&self) -> anyhow::Result<SigningKey> {
        let Some(key) = self.current()? else { return self.rotate() };
        self.publish(&key).map(|()| key)
    }

    /// Makes a new key, which a daemon takes up when it next starts. The old public key is kept as retired.
    pub fn rotate(&self) -> anyhow::Result<SigningKey> {
        if let Some(old) = self.current()? {
            let earlier = read_if_there(&self.retired)?.unwrap_or_default();
            replace(&self.retired, (earlier + &public_pem(&old.verifying_key())?).as_bytes(), PUBLIC)?;
        }
        let mut secret = [0; 32];
        getrandom::fill(&mut secret).map_err(|error| anyhow!("cannot get random bytes: {error}"))?;
        let key = SigningKey::from_bytes(&secret);
        let pem = key.to_pkcs8_pem(LineEnding::LF).map_err(|error| anyhow!("cannot encode the key: {error}"))?;
        replace(&self.private, pem.as_bytes(), SECRET)?;
        self.publish(&key).map(|()| key)
    }

    fn publish(&self, key: &SigningKey) -> anyhow::Result<()> {
        let pem = public_pem(&key.verifying_key())?;
        if read_if_there(&self.public)?.as_ref() == Some(&pem) {
            Ok(())
        } else {
            replace(&self.public, pem.as_bytes(), PUBLIC)
        }
    }

    /// The current public key first, and then the retired ones.
    pub fn list(&self, current: &VerifyingKey) -> anyhow::Result<Keys> {
        let mut keys = vec![*current];
        let retired = read_if_there(&self.retired)?.unwrap_or_default();
        for pem in retired.split_inclusive(PEM_END).map(str::trim).filter(|pem| !pem.is_empty()) {
            let key = VerifyingKey::from_public_key_pem(pem)
                .map_err(|error| anyhow!("{}: {error}", self.retired.display()))?;
            keys.extend((!keys.contains(&key)).then_some(key));
        }
        let describe = |key: &VerifyingKey| {
            let (key_id, algorithm) = (Digest::of(key), SIGNATURE_ALGORITHM.to_owned());
            Ok(PublicKey { key_id, algorithm, public_key: public_pem(key)?, retired: key != current })
        };
        Ok(Keys { keys: keys.iter().map(describe).collect::<anyhow::Result<_>>()? })
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn a_key_lasts_until_it_is_rotated_and_is_then_listed_as_retired() {
        let root = tempfile::tempdir().unwrap();
        let files = KeyFiles::new(root.path(), false);
        let first = files.load_or_create().unwrap();
        assert_eq!(files.load_or_create().unwrap(), first);
        assert_ne!(KeyFiles::new(root.path(), true).load_or_create().unwrap(), first);
        assert_eq!(fs::metadata(&files.private).unwrap().permissions().mode() & 0o777, 0o600);

        let second = files.rotate().unwrap().verifying_key();
        let listed: Vec<_> =
            files.list(&second).unwrap().keys.into_iter().map(|key| (key.key_id, key.retired)).collect();
        assert_eq!(listed, [(Digest::of(second), false), (Digest::of(first.verifying_key()), true)]);
        assert_eq!(fs::read_to_string(root.path().join("evidence.pub")).unwrap(), public_pem(&second).unwrap());
    }
}
