//! From this machine into a run. Within a folder no link is followed: it could lead a secret into the sandbox.

use std::cmp::Reverse;
use std::fs::{File, Metadata};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use futures_util::{StreamExt, TryStreamExt, stream};
use protocol::wire::{Artifact, ArtifactPath, Nanoseconds, Node, NodeKind, UploadOptions, escape_name};
use rustix::fs::{Mode, OFlags};
use walkdir::WalkDir;

use super::{FILES_AT_ONCE, Transfer, about, blocking};
use crate::{Error, Files, Step};

struct Entry {
    source: PathBuf,
    path: ArtifactPath,
    depth: usize,
    found: Metadata,
}

impl Files {
    /// Stores a file of this machine, or a folder as it is, at `path`. `source` itself may be a link to either.
    pub async fn upload_path(&self, source: impl AsRef<Path>, path: impl AsRef<str>) -> Result<Transfer, Error> {
        let (source, path) = (source.as_ref().to_owned(), path.as_ref().parse().map_err(Error::invalid("path"))?);
        let (entries, remarks) = blocking(move || walk(&source, &path)).await?;
        let (mut nodes, files): (Vec<_>, Vec<_>) = entries.into_iter().partition(|entry| entry.kind().is_some());
        self.report(Step::Planned(files.iter().map(|file| file.found.len()).sum()));
        let files: Vec<_> = files.iter().map(|file| self.store_file(file)).collect();
        let artifacts = stream::iter(files).buffered(FILES_AT_ONCE).try_collect().await?;
        let mut transfer = Transfer { artifacts, nodes: Vec::new(), remarks };
        // In a state, each new entry changes its folder's time, so a folder comes after all that is in it.
        nodes.sort_by_key(|node| Reverse(node.depth));
        let levels: Vec<_> = nodes.chunk_by(|left, right| left.depth == right.depth).collect();
        for level in levels {
            let level: Vec<_> = level.iter().map(|node| self.store_node(node)).collect();
            transfer.nodes.extend(stream::iter(level).buffered(FILES_AT_ONCE).try_collect::<Vec<_>>().await?);
        }
        transfer.artifacts.sort_by(|left, right| left.path.cmp(&right.path));
        transfer.nodes.sort_by(|left, right| left.path.cmp(&right.path));
        Ok(transfer)
    }

    async fn store_file(&self, entry: &Entry) -> Result<Artifact, Error> {
        let (source, follow) =
            (entry.source.clone(), if entry.depth == 0 { OFlags::empty() } else { OFlags::NOFOLLOW });
        let open = move || Ok(File::from(rustix::fs::open(source, OFlags::CLOEXEC | follow, Mode::empty())?));
        let file = blocking(open).await.map_err(|error| entry.failed("read", error))?;
        // A pipe has no length, and a file of /proc claims to be empty.
        let length = Some(entry.found.len()).filter(|&length| length > 0 && entry.found.is_file());
        let options = if entry.found.is_file() { entry.options() } else { UploadOptions::default() };
        let stored = self.upload_with(&entry.path, tokio::fs::File::from_std(file), length, options).await;
        stored.map_err(|error| entry.failed("store", error))
    }

    async fn store_node(&self, entry: &Entry) -> Result<Node, Error> {
        let target = if entry.found.is_symlink() { entry.source.read_link() } else { Ok(PathBuf::new()) };
        let target = target.map_err(|error| entry.failed("read", error))?.into_os_string().into_encoded_bytes();
        self.put_node(&entry.path, target, entry.options()).await.map_err(|error| entry.failed("store", error))
    }
}

impl Entry {
    fn kind(&self) -> Option<NodeKind> {
        self.found.is_dir().then_some(NodeKind::Folder).or(self.found.is_symlink().then_some(NodeKind::Symlink))
    }

    fn options(&self) -> UploadOptions {
        let modified = self.found.mtime().saturating_mul(1_000_000_000).saturating_add(self.found.mtime_nsec());
        let mut options = UploadOptions::default();
        options.kind = self.kind();
        options.mode = (!self.found.is_symlink()).then_some(self.found.mode() & 0o777);
        options.modified_ns = Some(Nanoseconds(modified));
        options
    }

    fn failed(&self, verb: &str, error: impl Into<Error>) -> Error {
        about(format!("cannot {verb} {}", self.source.display()), error)
    }
}

/// All that can be stored, and a remark for each entry that cannot.
fn walk(source: &Path, top: &ArtifactPath) -> io::Result<(Vec<Entry>, Vec<String>)> {
    let unreadable = |path: &Path, error: &io::Error| {
        io::Error::new(error.kind(), format!("cannot read {}: {error}", path.display()))
    };
    let found = source.metadata().map_err(|error| unreadable(source, &error))?;
    let beneath = found.is_dir().then(|| WalkDir::new(source).min_depth(1));
    let (mut entries, mut remarks) =
        (vec![Entry { source: source.into(), path: top.clone(), depth: 0, found }], vec![]);
    for next in beneath.into_iter().flatten() {
        let (found, next) = next.and_then(|next| Ok((next.metadata()?, next))).map_err(|error| {
            let path = error.path().unwrap_or(source).to_owned();
            unreadable(&path, &error.into_io_error().unwrap_or_else(|| io::ErrorKind::Other.into()))
        })?;
        if !(found.is_file() || found.is_dir() || found.is_symlink()) {
            remarks.push(format!("{} is left out: it is a FIFO, a socket or a device", next.path().display()));
            continue;
        }
        let relative = next.path().strip_prefix(source).map_err(io::Error::other)?;
        let path = format!("{top}/{}", escape_name(relative.as_os_str().as_bytes())).parse();
        let path = path.map_err(|rule| io::Error::other(format!("the path of {}: {rule}", next.path().display())))?;
        entries.push(Entry { depth: next.depth(), source: next.into_path(), path, found });
    }
    Ok((entries, remarks))
}
