//! Moves files and folders between this machine and a run.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio_util::io::InspectReader;

use super::progress::Meter;
use super::service::note;
use crate::client::{Download, Files, fresh_name};
use crate::wire::{Artifact, ArtifactPath};

/// Enough to hide the wait for each file's sync.
pub const FILES_AT_ONCE: usize = 8;

/// A file of this machine, and its path in the run.
pub struct Upload {
    source: PathBuf,
    pub path: ArtifactPath,
    /// Unknown for a pipe, and for a file of `/proc`, which claims to be empty.
    length: Option<u64>,
    pub executable: bool,
}

/// The last part of a path, which `.` has too.
pub fn name_of(source: &Path) -> anyhow::Result<ArtifactPath> {
    let resolved = || Some(source.canonicalize().ok()?.file_name()?.to_owned());
    let name = source.file_name().map(ToOwned::to_owned).or_else(resolved).unwrap_or_default();
    path_for(source, "", &name)
}

fn path_for(source: &Path, folder: &str, name: &std::ffi::OsStr) -> anyhow::Result<ArtifactPath> {
    let name = name.to_str().ok_or_else(|| anyhow!("{source:?}: the name must be valid UTF-8"))?;
    format!("{folder}{name}").parse().with_context(|| format!("the name of {source:?}"))
}

/// The file `source`, or each file beneath that folder.
pub fn plan(source: &Path, path: ArtifactPath) -> anyhow::Result<Vec<Upload>> {
    let (mut uploads, mut empty, mut pending) = (Vec::new(), Vec::new(), vec![(source.to_owned(), path)]);
    while let Some((next, path)) = pending.pop() {
        let unreadable = || format!("cannot read {}", next.display());
        let named = next == source;
        // Within a folder a link is not followed: it could lead a secret into the sandbox.
        let found = if named { next.metadata() } else { next.symlink_metadata() }.with_context(unreadable)?;
        if found.is_dir() {
            let before = pending.len();
            for entry in fs::read_dir(&next).with_context(unreadable)? {
                let entry = entry.with_context(unreadable)?;
                pending.push((entry.path(), path_for(&entry.path(), &format!("{path}/"), &entry.file_name())?));
            }
            empty.extend((pending.len() == before).then_some(next));
        } else if found.is_file() || named {
            let length = Some(found.len()).filter(|&length| length > 0 && found.is_file());
            let executable = found.is_file() && found.permissions().mode() & 0o100 != 0;
            uploads.push(Upload { source: next, path, length, executable });
        } else {
            note(format_args!("{} is left out: it is not a regular file", next.display()));
        }
    }
    ensure!(!uploads.is_empty(), "{} holds no file", source.display());
    if let Some(first) = empty.iter().min() {
        note(format_args!(
            "{} empty folder(s), such as {}, are left out: only files are stored",
            empty.len(),
            first.display()
        ));
    }
    Ok(uploads)
}

pub async fn upload(files: &Files, uploads: &[Upload]) -> anyhow::Result<Vec<Artifact>> {
    let meter = &Meter::default();
    let total = uploads.iter().filter_map(|upload| upload.length).reduce(u64::saturating_add);
    let each = stream::iter(uploads).map(|upload| async move {
        let file = tokio::fs::File::open(&upload.source).await;
        let file = file.with_context(|| format!("cannot read {}", upload.source.display()))?;
        let stored = files.upload(&upload.path, metered(file, meter), upload.length, upload.executable).await;
        stored.with_context(|| format!("cannot store {}", upload.source.display()))
    });
    meter.show_during("sent", total, each.buffered(FILES_AT_ONCE).try_collect()).await
}

pub async fn upload_stream(
    files: &Files,
    path: &ArtifactPath,
    reader: impl AsyncRead + Send + 'static,
    executable: bool,
) -> anyhow::Result<Artifact> {
    let meter = Meter::default();
    let stored = meter.show_during("sent", None, files.upload(path, metered(reader, &meter), None, executable)).await;
    stored.context("cannot store standard input")
}

fn metered<R: AsyncRead + Send>(reader: R, meter: &Meter) -> impl AsyncRead + Send + use<R> {
    let meter = meter.clone();
    InspectReader::new(reader, move |piece| meter.add(piece.len()))
}

/// Each file replaces its target only once it has arrived whole, with the hash that is listed for it. One that
/// fails does not stop the others.
pub async fn download(files: &Files, wanted: &[(&Artifact, PathBuf)]) -> anyhow::Result<()> {
    let meter = &Meter::default();
    let total = wanted.iter().map(|(artifact, _)| artifact.bytes).reduce(u64::saturating_add);
    let each = stream::iter(wanted).map(|(artifact, target)| async move {
        let saved = save(files, artifact, target, meter).await;
        saved.with_context(|| format!("cannot save {} as {}", artifact.path, target.display()))
    });
    let failures = each.buffer_unordered(FILES_AT_ONCE).filter_map(async |saved| saved.err()).collect::<Vec<_>>();
    let mut failures = meter.show_during("received", total, failures).await.into_iter();
    match (failures.next(), failures.len()) {
        (None, _) => Ok(()),
        (Some(first), 0) => Err(first),
        (Some(first), more) => Err(first.context(format!("{} files were not saved", more + 1))),
    }
}

struct Draft(PathBuf);

impl Drop for Draft {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

async fn save(files: &Files, artifact: &Artifact, target: &Path, meter: &Meter) -> anyhow::Result<()> {
    let download = files.download_output(artifact).await?;
    target.parent().map_or(Ok(()), fs::create_dir_all)?;
    let draft = Draft(target.with_file_name(fresh_name(".part")));
    let mode = if artifact.executable { 0o777 } else { 0o666 };
    let mut file = tokio::fs::OpenOptions::new().write(true).create_new(true).mode(mode).open(&draft.0).await?;
    copy(download, &mut file, meter).await?;
    Ok(fs::rename(&draft.0, target)?)
}

pub async fn copy(mut download: Download, to: &mut (impl AsyncWrite + Unpin), meter: &Meter) -> anyhow::Result<()> {
    while let Some(piece) = download.next().await? {
        to.write_all(&piece).await?;
        meter.add(piece.len());
    }
    Ok(to.flush().await?)
}
