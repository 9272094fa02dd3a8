//! The hosts' public keys that a gateway believes.

use std::path::Path;

use anyhow::{Context, ensure};
use config::files;
use protocol::verify::TrustedKeys;
use protocol::wire::Digest;

pub fn read_keys(path: &Path) -> anyhow::Result<TrustedKeys> {
    TrustedKeys::from_pem(files::read_text(path)?).with_context(|| path.display().to_string())
}

pub fn read_or_none(path: &Path) -> anyhow::Result<TrustedKeys> {
    if files::is_absent(path) { Ok(TrustedKeys::default()) } else { read_keys(path) }
}

/// Adds the keys that the file lacks, keeps its comments, and returns the ids of the new ones.
pub fn add(path: &Path, keys: &TrustedKeys) -> anyhow::Result<Vec<Digest>> {
    let _lock = files::lock(path)?;
    let known = read_or_none(path)?;
    let (ids, pems): (Vec<Digest>, String) =
        keys.iter().filter(|(id, _)| !known.contains(id)).map(|(id, pem)| (id.clone(), pem)).unzip();
    if !ids.is_empty() {
        let before = if files::is_absent(path) { String::new() } else { files::read_text(path)? + "\n" };
        files::replace(path, (before + &pems).as_bytes(), files::PUBLIC)?;
    }
    Ok(ids)
}

pub fn remove(path: &Path, id: &Digest) -> anyhow::Result<()> {
    let _lock = files::lock(path)?;
    let known = read_or_none(path)?;
    ensure!(known.contains(id), "{id} is not trusted; `trust list` shows the keys that are");
    let rest: String = known.iter().filter(|(other, _)| *other != id).map(|(_, pem)| pem).collect();
    if rest.is_empty() {
        return std::fs::remove_file(path).with_context(|| format!("cannot remove {}", path.display()));
    }
    files::replace(path, rest.as_bytes(), files::PUBLIC)
}
