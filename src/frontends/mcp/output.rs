//! A program's output for a model: its start and its end, and where the rest can be read.

use client::{Error, Files, Outcome, overflow_of};
use protocol::wire::{Artifact, Stream};

use super::content::TEXT_MAX_BYTES;

/// For the start of both streams together. Their ends get as much.
pub const START_MAX_BYTES: usize = TEXT_MAX_BYTES / 2;

/// Standard output and standard error. `prefix` is how the model names the run's artifacts.
pub async fn excerpts(files: &Files, outcome: &Outcome, prefix: &str) -> [String; 2] {
    let mut streams =
        [outcome.stdout_data(), outcome.stderr_data()].map(|start| start.unwrap_or_default().into_owned());
    let overflow = overflow_of(outcome);
    for (stream, rest) in &overflow {
        let text = &mut streams[usize::from(*stream == Stream::Stderr)];
        let end = end_of(files, rest, START_MAX_BYTES / overflow.len()).await.unwrap_or_default();
        if end.len() as u64 == rest.bytes {
            text.extend(end);
            continue;
        }
        let advice = format!(
            "\n[until output is cut again, read_file gives the {} bytes from the cut on: {prefix}{}]",
            rest.bytes, rest.path
        );
        text.extend(["\n[… cut …]\n".as_bytes(), end.trim_ascii_end(), advice.as_bytes()].concat());
    }
    streams.map(|bytes| String::from_utf8_lossy(&bytes).into_owned())
}

async fn end_of(files: &Files, file: &Artifact, max_bytes: usize) -> Result<Vec<u8>, Error> {
    let (mut download, mut end) = (files.download_output(file).await?, Vec::new());
    while let Some(piece) = download.next().await? {
        end.extend_from_slice(&piece);
        end.drain(..end.len().saturating_sub(max_bytes));
    }
    Ok(end)
}
