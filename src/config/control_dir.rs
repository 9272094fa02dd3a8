//! Where the files of the control folder lie.

use std::path::PathBuf;

use crate::{Config, credential};

const WORKER_TOKEN: &str = "worker-token";

impl Config {
    pub fn tokens_file(&self) -> PathBuf {
        self.control_dir.join("tokens.json")
    }

    pub fn trusted_keys_file(&self) -> PathBuf {
        self.gateway.trusted_keys.clone().unwrap_or_else(|| self.control_dir.join("trusted-keys.pem"))
    }

    /// What `token worker` writes: the token, and its hash.
    pub fn own_worker_token_files(&self) -> [PathBuf; 2] {
        [self.control_dir.join(WORKER_TOKEN), self.control_dir.join(WORKER_TOKEN).with_extension("sha256")]
    }

    /// The token that a gateway presents to its workers.
    pub fn worker_token_file(&self) -> PathBuf {
        let passed = Some(credential(WORKER_TOKEN.as_ref())).filter(|path| path.is_absolute());
        let named = self.gateway.worker_token_file.as_deref().map(credential);
        let [own, _] = self.own_worker_token_files();
        named.or(passed).unwrap_or(own)
    }

    /// The tokens, or their hashes, that a worker accepts.
    pub fn accepted_tokens_file(&self) -> PathBuf {
        let [_, own] = self.own_worker_token_files();
        self.worker.token_file.as_deref().map_or(own, credential)
    }
}
