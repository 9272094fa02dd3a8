//! Bearer tokens. Each has 256 random bits, so a plain hash is enough to store it.

use std::path::Path;

use anyhow::{anyhow, ensure};
use base64::Engine as _;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use config::files;
use http::{HeaderMap, header};
use protocol::wire::{Digest, OrgId};
use serde::{Deserialize, Serialize};
use subtle::ConstantTimeEq;

const TOKENS_VERSION: u32 = 1;

pub fn generate() -> anyhow::Result<String> {
    let mut bytes = [0; 32];
    getrandom::fill(&mut bytes).map_err(|error| anyhow!("no random bytes: {error}"))?;
    Ok(format!("sbx_{}", URL_SAFE_NO_PAD.encode(bytes)))
}

/// The hash of a request's bearer token.
pub fn presented(headers: &HeaderMap) -> Option<Digest> {
    let (scheme, token) = headers.get(header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| Digest::of(token.trim()))
}

pub fn same(known: &Digest, presented: &Digest) -> bool {
    known.as_str().as_bytes().ct_eq(presented.as_str().as_bytes()).into()
}

fn read_lines(path: &Path) -> anyhow::Result<Vec<String>> {
    let text = files::read_text(path)?;
    let lines = text.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#'));
    let lines: Vec<String> = lines.map(str::to_owned).collect();
    ensure!(!lines.is_empty(), "{} holds no token", path.display());
    let is_plain = lines.iter().flat_map(|line| line.bytes()).all(|byte| byte.is_ascii_graphic());
    ensure!(is_plain, "{}: a token is one word of printable ASCII", path.display());
    Ok(lines)
}

/// The token to present: the file's first.
pub fn read_token(path: &Path) -> anyhow::Result<String> {
    Ok(read_lines(path)?.swap_remove(0))
}

/// The hashes of the tokens that a worker accepts. Each line is a token or its hash.
pub fn read_accepted(path: &Path) -> anyhow::Result<Vec<Digest>> {
    let hash = |line: &String| if line.starts_with("sha256:") { line.parse() } else { Ok(Digest::of(line)) };
    let hashes = read_lines(path)?.iter().map(hash).collect::<Result<_, _>>();
    hashes.map_err(|rule| anyhow!("{}: a hash {rule}", path.display()))
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Holder {
    Org(OrgId),
    /// Reads `/metrics` and health's details, and nothing of any org's.
    Operator,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Token {
    /// Names the token in the ledger, and in `token revoke`.
    pub id: String,
    pub holder: Holder,
    pub hash: Digest,
    pub label: String,
    pub created_at: String,
}

/// A gateway's tokens, in the order of their hashes.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Tokens {
    schema_version: u32,
    tokens: Vec<Token>,
}

impl Default for Tokens {
    fn default() -> Self {
        Self { schema_version: TOKENS_VERSION, tokens: Vec::new() }
    }
}

fn id_of(hash: &Digest) -> &str {
    &hash.as_str()["sha256:".len()..][..16]
}

impl Tokens {
    pub fn load(path: &Path) -> anyhow::Result<Self> {
        let mut loaded: Self =
            if files::is_absent(path) { Self::default() } else { files::read_json(path, TOKENS_VERSION)? };
        loaded.tokens.sort_by(|one, other| one.hash.cmp(&other.hash));
        Ok(loaded)
    }

    pub fn all(&self) -> &[Token] {
        &self.tokens
    }

    /// The search goes by the id, which is no secret; the whole hash is then compared in constant time.
    pub fn find(&self, presented: &Digest) -> Option<&Token> {
        let at = self.tokens.binary_search_by(|token| id_of(&token.hash).cmp(id_of(presented))).ok()?;
        Some(&self.tokens[at]).filter(|token| same(&token.hash, presented))
    }

    /// Adds a token to the file, and returns its id and the token itself, which is kept nowhere.
    pub fn issue(path: &Path, holder: Holder, label: String) -> anyhow::Result<(String, String)> {
        let (_lock, secret) = (files::lock(path)?, generate()?);
        let (mut all, hash) = (Self::load(path)?, Digest::of(&secret));
        let id = id_of(&hash).to_owned();
        all.tokens.push(Token { id: id.clone(), holder, hash, label, created_at: files::now() });
        files::replace_json(path, &all).map(|()| (id, secret))
    }

    pub fn revoke(path: &Path, id: &str) -> anyhow::Result<()> {
        let _lock = files::lock(path)?;
        let mut all = Self::load(path)?;
        ensure!(all.tokens.iter().any(|token| token.id == id), "no token has that id; `token list` shows the ids");
        all.tokens.retain(|token| token.id != id);
        files::replace_json(path, &all)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_is_found_by_its_secret_alone_until_it_is_revoked() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("tokens.json");
        let issued: Vec<_> = (0..5).map(|_| Tokens::issue(&path, Holder::Operator, String::new()).unwrap()).collect();
        Tokens::revoke(&path, &issued[0].0).unwrap();
        let (tokens, stored) = (Tokens::load(&path).unwrap(), files::read_text(&path).unwrap());
        assert!(tokens.find(&Digest::of(&issued[0].1)).is_none());
        for (id, secret) in &issued[1..] {
            let found = tokens.find(&Digest::of(secret)).unwrap();
            assert_eq!(&found.id, id);
            assert!(!stored.contains(secret));
            assert!(tokens.find(&Digest::of(found.hash.as_str())).is_none());
        }
    }

    #[test]
    fn a_workers_file_holds_tokens_or_hashes_as_people_save_them() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, format!("\u{feff}# old and new\r\n\r\n one \r\n{}\r\n", Digest::of("two"))).unwrap();
        assert_eq!(read_accepted(file.path()).unwrap(), [Digest::of("one"), Digest::of("two")]);
        std::fs::write(&file, "\n").unwrap();
        assert!(read_accepted(file.path()).unwrap_err().to_string().ends_with("holds no token"));
    }
}
