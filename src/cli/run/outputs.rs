//! Saves an operation's files on this machine, or says where they are, or that they are gone.

use std::path::Path;

use client::{Error, Outcome, Run, overflow_of};
use protocol::wire::{NodeKind, Stream};

use crate::cli::progress::shown;

/// Returns remarks for the user. `is_throwaway` says that the run ends with this command.
pub async fn save(run: &Run, outcome: &Outcome, folder: &Path, is_throwaway: bool) -> anyhow::Result<Vec<String>> {
    let error = match download(run, outcome, folder).await {
        Ok(remarks) => return Ok(remarks),
        Err(error) => error,
    };
    let whereabouts = if is_throwaway {
        rescue(run, outcome).await.unwrap_or_else(|error| format!("outputs are lost ({error:#})"))
    } else {
        format!("the outputs stay in the run; `{} PATH` fetches one", fetching(run))
    };
    Err(error.context(whereabouts))
}

/// For outputs that were not saved. `is_kept` says that the run outlasts this command.
pub fn whereabouts(run: &Run, outcome: &Outcome, is_kept: bool) -> Vec<String> {
    let overflow = overflow_of(outcome);
    let rests = overflow.iter().map(|(stream, file)| {
        let name = if *stream == Stream::Stdout { "stdout" } else { "stderr" };
        let place = match is_kept {
            true => format!("`{} {}` fetches them", fetching(run), file.path),
            false => "they were dropped, and --output DIR saves them".to_owned(),
        };
        format!("the result lacks the last {} bytes of {name}; {place}", file.bytes)
    });
    let links = outcome.nodes().iter().filter(|node| node.kind == NodeKind::Symlink).count();
    let count = outcome.artifacts.len() - overflow.len() + links;
    let dropped = format!("{count} file(s) that it wrote were dropped; --output DIR saves them");
    rests.chain((!is_kept && count > 0).then_some(dropped)).collect()
}

/// A program may finish although its answer was lost, and nothing else would tell the name of a new run.
pub fn after_break(run: &Run, error: anyhow::Error) -> anyhow::Error {
    match error.downcast_ref() {
        Some(Error::Transport(broken)) if broken.may_have_been_sent() && !run.client().is_private() => {
            error.context(format!("any outputs stay in the run, and `{} PATH` fetches one", fetching(run)))
        }
        _ => error,
    }
}

pub fn fetching(run: &Run) -> String {
    format!("artifact get --org {} --run {}", run.key().org, run.key().run)
}

async fn download(run: &Run, outcome: &Outcome, folder: &Path) -> anyhow::Result<Vec<String>> {
    let saved = shown("received", run.files(), async |files| files.download_outputs(outcome, folder).await).await?;
    let count = outcome.partial().count();
    let partial = (count > 0).then(|| format!("{count} partial output(s) were saved in {}", folder.display()));
    let rests = overflow_of(outcome).into_iter();
    let rests = rests.map(|(_, file)| format!("the output goes on in {}", folder.join(file.path.as_str()).display()));
    Ok(partial.into_iter().chain(rests).chain(saved.remarks).collect())
}

async fn rescue(run: &Run, outcome: &Outcome) -> anyhow::Result<String> {
    let folder = tempfile::TempDir::with_prefix("sandbox-outputs-")?;
    download(run, outcome, folder.path()).await?;
    Ok(format!("all outputs are in {}", folder.keep().display()))
}
