//! Files that are replaced whole, and followed without a restart.

use std::fs::{DirBuilder, File, Permissions};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::Context;
use parking_lot::Mutex;
use protocol::wire::json;
use serde::Serialize;
use serde::de::DeserializeOwned;

pub const PUBLIC: u32 = 0o644;
pub const SECRET: u32 = 0o600;
/// File times move in ticks, so a second change this soon after the first may leave them as they are.
const TICK: Duration = Duration::from_millis(50);

pub fn read_text(path: &Path) -> anyhow::Result<String> {
    let text = std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

/// Reads a file of this `version`.
pub fn read_json<T: DeserializeOwned>(path: &Path, version: u32) -> anyhow::Result<T> {
    from_json(&read_text(path)?, version).with_context(|| path.display().to_string())
}

pub fn from_json<T: DeserializeOwned>(text: &str, version: u32) -> anyhow::Result<T> {
    json::check_version(&serde_json::from_str(text)?, version)?;
    Ok(serde_json::from_str(text)?)
}

/// Whether the path is certainly not there. One that cannot be looked at is left for the read to report.
pub fn is_absent(path: &Path) -> bool {
    std::fs::metadata(path).is_err_and(|error| error.kind() == ErrorKind::NotFound)
}

/// Makes the path's folder so that the services can enter it, whatever the umask.
fn make_folder_of(path: &Path) -> std::io::Result<&Path> {
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    if is_absent(folder) {
        make_folder_of(folder)?;
        DirBuilder::new().recursive(true).mode(0o755).create(folder)?;
        std::fs::set_permissions(folder, Permissions::from_mode(0o755))?;
    }
    Ok(folder)
}

/// A reader sees the old file or the new one, also after a crash.
pub fn replace(path: &Path, content: &[u8], mode: u32) -> anyhow::Result<()> {
    let write = || -> std::io::Result<()> {
        let folder = make_folder_of(path)?;
        let draft = folder.join(format!(".tmp{:016x}", getrandom::u64().map_err(std::io::Error::other)?));
        let mut file = File::options().write(true).create_new(true).mode(SECRET).open(&draft)?;
        file.write_all(content)
            .and_then(|()| file.set_permissions(Permissions::from_mode(mode)))
            .and_then(|()| file.sync_all())
            .and_then(|()| std::fs::rename(&draft, path))
            .inspect_err(|_| drop(std::fs::remove_file(&draft)))?;
        File::open(folder)?.sync_all()
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

pub fn replace_json(path: &Path, value: &impl Serialize) -> anyhow::Result<()> {
    replace(path, (serde_json::to_string_pretty(value)? + "\n").as_bytes(), PUBLIC)
}

/// Keeps other commands from changing the file until the result is dropped.
pub fn lock(path: &Path) -> anyhow::Result<File> {
    let lock = || -> std::io::Result<File> {
        let folder = File::open(make_folder_of(path)?)?;
        folder.lock().map(|()| folder)
    };
    lock().with_context(|| format!("cannot lock the folder of {}", path.display()))
}

pub fn now() -> String {
    humantime::format_rfc3339_seconds(SystemTime::now()).to_string()
}

/// An inode and the time of its last change.
type Stamp = Option<(u64, SystemTime)>;

/// What a file or a folder says now. If it is missing or damaged that is the default, which must allow nothing.
pub struct Watched<T> {
    path: PathBuf,
    load: fn(&Path) -> anyhow::Result<T>,
    cached: Mutex<Option<(Stamp, Arc<T>)>>,
}

impl<T: Default> Watched<T> {
    /// Fails if the file is there and cannot be used, so that a mistake shows at the start.
    pub fn new(path: PathBuf, load: fn(&Path) -> anyhow::Result<T>) -> anyhow::Result<Self> {
        if !is_absent(&path) {
            load(&path)?;
        }
        Ok(Self { path, load, cached: Mutex::new(None) })
    }

    pub fn get(&self) -> Arc<T> {
        let stamp = std::fs::metadata(&self.path).ok().map(|file| {
            (file.ino(), UNIX_EPOCH + Duration::new(file.ctime().unsigned_abs(), file.ctime_nsec() as u32))
        });
        let mut cached = self.cached.lock();
        if let Some((_, value)) = cached.as_ref().filter(|(seen, _)| *seen == stamp) {
            return value.clone();
        }
        let is_fresh = stamp.is_some_and(|(_, changed)| changed.elapsed().is_ok_and(|age| age < TICK));
        let loaded = stamp.and_then(|_| (self.load)(&self.path).inspect_err(|error| tracing::error!("{error:#}")).ok());
        // A failure may be passing, such as a lack of descriptors, so it is not remembered.
        let is_settled = !is_fresh && loaded.is_some() == stamp.is_some();
        let value = Arc::new(loaded.unwrap_or_default());
        *cached = is_settled.then(|| (stamp, value.clone()));
        value
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_watched_file_follows_every_change_and_fails_closed() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("new/number.json");
        let watched = Watched::<u32>::new(path.clone(), |path| read_json(path, 1)).unwrap();
        assert_eq!(*watched.get(), 0);
        for (content, expected) in [("1", 1), ("\u{feff}2\r\n", 2), ("three", 0), ("4", 4)] {
            replace(&path, content.as_bytes(), PUBLIC).unwrap();
            assert_eq!(*watched.get(), expected);
        }
        std::fs::remove_file(&path).unwrap();
        assert_eq!(*watched.get(), 0);
    }
}
