//! Brings local files and standard input into a run, for one operation alone.

use std::io::Read;
use std::os::fd::AsFd;
use std::path::PathBuf;

use anyhow::{Context, ensure};
use client::{Files, Run, staged_path};
use nix::poll::{PollFd, PollFlags, poll};
use protocol::wire::{ArtifactPath, Input, OpId};

use crate::cli::artifact::name_of;
use crate::cli::progress::shown;
use crate::cli::service::note;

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

    pub async fn take_files(&mut self, run: &Run, op: &OpId) -> anyhow::Result<Vec<Input>> {
        let mut inputs = Vec::new();
        for (source, name) in &self.sources {
            let path = staged_path(op, &format!("input/{name}"))?;
            self.stored_anything = true;
            let sent = shown("sent", files(run, op), async |files| files.upload_path(source, &path).await).await?;
            sent.remarks.iter().for_each(note);
            inputs.push(Input::placed(path, None, Some(name.clone())));
        }
        Ok(inputs)
    }

    /// A regular file goes through the store, so that the program can seek in it and map it.
    pub async fn take_stdin(&mut self, run: &Run, op: &OpId) -> anyhow::Result<Input> {
        let (path, stdin) = (staged_path(op, "stdin")?, tokio::io::stdin());
        self.stored_anything = true;
        let sent = shown("sent", files(run, op), async |files| files.upload(&path, stdin, None, false).await).await;
        Ok(Input::Path(sent.context("cannot store standard input")?.path))
    }
}

fn files(run: &Run, op: &OpId) -> Files {
    run.files().staged_for(op.clone())
}

/// All of standard input, if its writer is done within `patience_ms`. A pipe's size bounds it.
pub fn finished_stdin(patience_ms: u16) -> anyhow::Result<Option<Vec<u8>>> {
    let (stdin, mut bytes) = (std::io::stdin(), Vec::new());
    let mut watched = [PollFd::new(stdin.as_fd(), PollFlags::empty())];
    let _ = poll(&mut watched, patience_ms);
    if !watched[0].revents().is_some_and(|events| events.contains(PollFlags::POLLHUP)) {
        return Ok(None);
    }
    stdin.lock().read_to_end(&mut bytes).context("cannot read standard input")?;
    Ok(Some(bytes))
}
