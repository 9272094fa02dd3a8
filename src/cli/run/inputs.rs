//! Brings local files and standard input into a run, for one operation alone.

use std::fs::File;
use std::io::IsTerminal;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, ensure};
use client::{Files, Run, staged_path};
use protocol::wire::{ArtifactPath, Encoding, ExecArgs, Input, OpId};
use tokio::io::AsyncReadExt;

use crate::cli::artifact::name_of;
use crate::cli::progress::shown;
use crate::cli::service::note;

/// More than this goes through the store, so that neither memory nor the limit on a request bounds it.
const INLINE_STDIN_MAX_BYTES: u64 = 256 << 10;
const STDIN_PATIENCE: Duration = Duration::from_secs(3);

/// The service removes these files, also if this command is killed.
pub struct Staged {
    sources: Vec<(PathBuf, ArtifactPath)>,
    pub stored_anything: bool,
}

impl Staged {
    pub fn plan(paths: &[PathBuf]) -> anyhow::Result<Self> {
        let mut sources: Vec<(PathBuf, ArtifactPath)> = Vec::new();
        for source in paths {
            source.metadata().with_context(|| format!("cannot read {}", source.display()))?;
            let name = name_of(source)?;
            let is_new = sources.iter().all(|(_, earlier)| *earlier != name);
            ensure!(is_new, "two inputs would be /workspace/input/{name}; pass a folder that holds both");
            sources.push((source.clone(), name));
        }
        Ok(Self { sources, stored_anything: false })
    }

    pub async fn take_files(&mut self, run: &Run, op: &OpId, exec: &mut ExecArgs) -> anyhow::Result<()> {
        for (source, name) in &self.sources {
            let path = staged_path(op, &format!("input/{name}"))?;
            self.stored_anything = true;
            let sent = shown("sent", files(run, op), async |files| files.upload_path(source, &path).await).await?;
            sent.remarks.iter().for_each(note);
            exec.inputs.get_or_insert_default().push(Input::placed(path, None, Some(name.clone())));
        }
        Ok(())
    }

    /// An operation gets its input whole, so this reads to the end. A terminal counts as empty. A regular file goes
    /// through the store, so that the program can seek in it and map it.
    pub async fn take_stdin(&mut self, run: &Run, op: &OpId, exec: &mut ExecArgs) -> anyhow::Result<()> {
        if std::io::stdin().is_terminal() {
            return Ok(());
        }
        let is_file = File::from(std::io::stdin().as_fd().try_clone_to_owned()?).metadata()?.is_file();
        let (mut stdin, mut start) = (tokio::io::stdin().take(INLINE_STDIN_MAX_BYTES + 1), Vec::new());
        tokio::select! {
            read = stdin.read_to_end(&mut start) => read.context("cannot read standard input")?,
            never = explain_the_wait() => match never {},
        };
        if is_file || start.len() as u64 > INLINE_STDIN_MAX_BYTES {
            let (path, whole) = (staged_path(op, "stdin")?, std::io::Cursor::new(start).chain(stdin.into_inner()));
            self.stored_anything = true;
            let sent = shown("sent", files(run, op), async |files| files.upload(&path, whole, None, false).await).await;
            exec.stdin_from = Some(Input::Path(sent.context("cannot store standard input")?.path));
        } else if !start.is_empty() {
            let (text, encoding) = Encoding::encode(start);
            (exec.stdin, exec.stdin_encoding) = (Some(text), Some(encoding));
        }
        Ok(())
    }
}

fn files(run: &Run, op: &OpId) -> Files {
    run.files().staged_for(op.clone())
}

async fn explain_the_wait() -> std::convert::Infallible {
    tokio::time::sleep(STDIN_PATIENCE).await;
    if std::io::stderr().is_terminal() {
        note("waiting for the end of standard input; --no-stdin runs without it");
    }
    std::future::pending().await
}
