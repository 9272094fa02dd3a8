//! Brings local files and standard input into a run for one operation, and takes them out again.

use std::io::IsTerminal;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, ensure};
use futures_util::{StreamExt, stream};
use tokio::io::AsyncReadExt;

use crate::cli::service::note;
use crate::cli::transfer::{self, FILES_AT_ONCE, Upload};
use crate::client::{Run, fresh_name};
use crate::wire::{ArtifactPath, Encoding, ExecArgs, Input};

/// More than this goes through the store, so that neither memory nor the limit on a request bounds it.
const INLINE_STDIN_MAX_BYTES: u64 = 256 << 10;
const STDIN_PATIENCE: Duration = Duration::from_secs(3);

pub struct Staged {
    /// A folder of the run that nothing else uses, so no artifact is replaced.
    folder: String,
    inputs: Vec<Input>,
    uploads: Vec<Upload>,
    stored: Vec<ArtifactPath>,
}

impl Staged {
    pub fn plan(sources: &[PathBuf]) -> anyhow::Result<Self> {
        let mut staged = Self { folder: fresh_name(".staged"), inputs: vec![], uploads: vec![], stored: vec![] };
        for source in sources {
            let name = transfer::name_of(source)?;
            let is_new = staged.inputs.iter().all(|input| *input.shown_as() != name);
            ensure!(is_new, "two inputs would be /workspace/input/{name}; pass a folder that holds both");
            let path: ArtifactPath = format!("{}/input/{name}", staged.folder).parse()?;
            staged.uploads.extend(transfer::plan(source, path.clone())?);
            staged.inputs.push(Input::placed(path, None, Some(name)));
        }
        Ok(staged)
    }

    pub fn inputs(&self) -> impl Iterator<Item = Input> {
        self.inputs.iter().cloned()
    }

    pub async fn upload(&mut self, run: &Run) -> anyhow::Result<()> {
        self.stored.extend(self.uploads.iter().map(|upload| upload.path.clone()));
        transfer::upload(&run.files(), &self.uploads).await.map(drop)
    }

    /// An operation gets its input whole, so this reads to the end. A terminal counts as empty.
    pub async fn take_stdin(&mut self, run: &Run, exec: &mut ExecArgs) -> anyhow::Result<()> {
        if std::io::stdin().is_terminal() {
            return Ok(());
        }
        let (mut stdin, mut start) = (tokio::io::stdin().take(INLINE_STDIN_MAX_BYTES + 1), Vec::new());
        tokio::select! {
            read = stdin.read_to_end(&mut start) => read.context("cannot read standard input")?,
            never = explain_the_wait() => match never {},
        };
        if start.len() as u64 > INLINE_STDIN_MAX_BYTES {
            let path: ArtifactPath = format!("{}/stdin", self.folder).parse()?;
            self.stored.push(path.clone());
            let whole = std::io::Cursor::new(start).chain(stdin.into_inner());
            transfer::upload_stream(&run.files(), &path, whole, false).await?;
            exec.stdin_from = Some(Input::Path(path));
        } else if !start.is_empty() {
            let (text, encoding) = Encoding::encode(start);
            (exec.stdin, exec.stdin_encoding) = (Some(text), Some(encoding));
        }
        Ok(())
    }

    pub fn stored_anything(&self) -> bool {
        !self.stored.is_empty()
    }

    /// What cannot be removed expires with the run.
    pub async fn remove(&self, run: &Run) {
        let files = run.files();
        stream::iter(&self.stored).map(|path| files.delete(path)).buffer_unordered(FILES_AT_ONCE).count().await;
    }
}

async fn explain_the_wait() -> std::convert::Infallible {
    tokio::time::sleep(STDIN_PATIENCE).await;
    if std::io::stderr().is_terminal() {
        note("waiting for the end of standard input; --no-stdin runs without it");
    }
    std::future::pending().await
}
