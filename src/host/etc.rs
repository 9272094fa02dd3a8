//! Builds a runtime's `/etc` once, from generated files and copies. One mount then serves for all its entries.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};

use crate::plan::etc::GIT_CONFIG;
use crate::policy::forbidden;
use crate::wire::{ArtifactPath, Digest, Hasher};

const COPIES_MAX_BYTES: u64 = 64 << 20;

/// Fills the new folder `into`, and returns a hash of all that it holds.
pub fn build(host_etc: &Path, entries: &[ArtifactPath], into: &Path) -> anyhow::Result<Digest> {
    let mut copier = Copier { into, hasher: Hasher::default(), bytes: 0 };
    fs::create_dir(into)?;
    let is_operators = |name: &str| name == GIT_CONFIG && entries.iter().any(|entry| entry.as_str() == name);
    for (name, content) in crate::plan::etc::files().into_iter().filter(|(name, _)| !is_operators(name)) {
        copier.write(Path::new(name), content.as_bytes())?;
    }
    for name in entries.iter().flat_map(|entry| matches(host_etc, entry.as_str())) {
        // An entry is often a link, and it is what the link leads to that gets copied.
        let Ok(real) = fs::canonicalize(host_etc.join(&name)) else { continue };
        let exposed = match real.strip_prefix(host_etc) {
            Ok(entry) if entry.as_os_str().is_empty() => Some("the host's /etc"),
            Ok(entry) => forbidden::etc_entry(&entry.to_string_lossy()),
            Err(_) => forbidden::source(&real.to_string_lossy()),
        };
        if let Some(what) = exposed.or_else(|| forbidden::etc_entry(&name.to_string_lossy())) {
            bail!("{} leads to {what}, which is never shown", name.display());
        }
        copier.copy(real, name.clone()).with_context(|| format!("cannot copy {}", name.display()))?;
    }
    Ok(copier.hasher.finish())
}

fn matches(host_etc: &Path, entry: &str) -> Vec<PathBuf> {
    let Some(stem) = entry.strip_suffix('*') else { return vec![entry.into()] };
    let (folder, start) = stem.rsplit_once('/').unwrap_or(("", stem));
    let names = sorted_names(&host_etc.join(folder)).into_iter();
    names.filter(|name| name.to_string_lossy().starts_with(start)).map(|name| Path::new(folder).join(name)).collect()
}

fn sorted_names(folder: &Path) -> Vec<PathBuf> {
    let mut names: Vec<PathBuf> =
        fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.file_name().into()).collect();
    names.sort();
    names
}

struct Copier<'a> {
    into: &'a Path,
    hasher: Hasher,
    bytes: u64,
}

impl Copier<'_> {
    fn record(&mut self, kind: &str, name: &Path, content: &[u8]) {
        self.hasher.update(format!("{kind} {name:?} {}\n", content.len()).as_bytes());
        self.hasher.update(content);
    }

    fn write(&mut self, name: &Path, content: &[u8]) -> anyhow::Result<()> {
        self.record("file", name, content);
        Ok(fs::write(self.into.join(name), content)?)
    }

    /// Copies what every user of the host may read. Links stay links, and so resolve inside the sandbox.
    fn copy(&mut self, source: PathBuf, name: PathBuf) -> anyhow::Result<()> {
        // An earlier entry may have brought this one, or a link in the place of one of its folders.
        let mut made = name.ancestors().filter_map(|part| self.into.join(part).symlink_metadata().ok());
        if self.into.join(&name).symlink_metadata().is_ok() || made.any(|part| part.is_symlink()) {
            return Ok(());
        }
        fs::create_dir_all(self.into.join(name.parent().unwrap_or(Path::new(""))))?;
        let mut ahead = vec![(source, name)];
        while let Some((source, name)) = ahead.pop() {
            let (metadata, target) = (source.symlink_metadata()?, self.into.join(&name));
            let is_public = metadata.permissions().mode() & 0o004 != 0;
            if metadata.is_symlink() {
                let link = fs::read_link(source)?;
                self.record("link", &name, link.as_os_str().as_encoded_bytes());
                symlink(link, target)?;
            } else if is_public && metadata.is_dir() {
                fs::create_dir(target)?;
                ahead.extend(sorted_names(&source).into_iter().map(|child| (source.join(&child), name.join(child))));
            } else if is_public && metadata.is_file() {
                self.bytes += metadata.len();
                ensure!(self.bytes <= COPIES_MAX_BYTES, "the entries hold more than 64 MiB");
                self.write(&name, &fs::read(source)?)?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_named_public_files_are_copied_and_a_link_to_a_secret_is_refused() {
        let folder = tempfile::tempdir().unwrap();
        let host = folder.path().canonicalize().unwrap().join("host");
        fs::create_dir_all(host.join("java-17")).unwrap();
        for (name, mode) in [("java-17/public", 0o644), ("java-17/private", 0o640), ("shadow", 0o644), ("other", 0o644)]
        {
            fs::write(host.join(name), name)
                .and_then(|()| fs::set_permissions(host.join(name), fs::Permissions::from_mode(mode)))
                .unwrap();
        }
        symlink("shadow", host.join("innocent")).unwrap();
        let build_with = |entry: &str, into: &str| build(&host, &[entry.parse().unwrap()], &folder.path().join(into));

        let hash = build_with("java-*", "first").unwrap();
        assert_eq!(sorted_names(&folder.path().join("first/java-17")), [Path::new("public")]);
        assert!(!folder.path().join("first/other").exists());
        assert_ne!(build_with("missing", "second").unwrap(), hash);
        for (entry, into) in [("innocent", "third"), ("sha*", "fourth")] {
            assert!(build_with(entry, into).unwrap_err().to_string().contains("never shown"));
        }
    }
}
