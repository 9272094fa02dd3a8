//! The rest of a stream that passed its cap, which `onOutputCap: "store"` leaves in the run.

use protocol::wire::{
    ApiError, Artifact, Dispatch, Encoding, ErrorCode, OVERFLOW_FOLDER, OnOutputCap, OperationResult, Stream,
};

use super::{Download, Error, Files};

/// The artifacts that continue a result's streams.
#[doc(hidden)]
pub fn overflow_of(result: &OperationResult) -> Vec<(Stream, Artifact)> {
    let stored = |(stream, name)| {
        let path = format!("{OVERFLOW_FOLDER}/{}/{name}", result.id);
        Some((stream, result.artifacts.iter().find(|file| file.path.as_str() == path)?.clone()))
    };
    [(Stream::Stdout, "stdout"), (Stream::Stderr, "stderr")].into_iter().filter_map(stored).collect()
}

pub(super) struct Overflow {
    files: Files,
    parts: Vec<(Stream, Artifact)>,
    fetched: usize,
    download: Option<Download>,
}

impl Overflow {
    /// Takes its entries out of the result's `artifacts`.
    pub fn take(files: Files, sent: &Dispatch, result: &mut OperationResult) -> Self {
        let asked = sent.operation.exec().and_then(|args| args.on_output_cap) == Some(OnOutputCap::Store);
        let parts = if asked { overflow_of(result) } else { Vec::new() };
        result.artifacts.retain(|file| parts.iter().all(|(_, part)| part != file));
        Self { files, parts, fetched: 0, download: None }
    }

    /// Only when all of it has arrived is it removed from the run. Dropping the future loses nothing.
    pub async fn next(&mut self) -> Result<Option<(Stream, Vec<u8>)>, Error> {
        while let Some((stream, part)) = self.parts.get(self.fetched) {
            let download = match &mut self.download {
                Some(download) => download,
                None => self.download.insert(self.files.download_output(part).await.map_err(fetched_before)?),
            };
            if let Some(piece) = download.next().await? {
                return Ok(Some((*stream, piece.into())));
            }
            (self.fetched, self.download) = (self.fetched + 1, None);
        }
        for (_, part) in &self.parts {
            // The caller has the output, which matters more than the room that it takes.
            let _ = self.files.delete(&part.path).await;
        }
        Ok(None)
    }

    /// Makes an inline result's streams whole.
    pub async fn append_to(mut self, result: &mut OperationResult) -> Result<(), Error> {
        if self.parts.is_empty() {
            return Ok(());
        }
        let [mut stdout, mut stderr] = [result.stdout_data(), result.stderr_data()].map(|data| data.map(Vec::from));
        while let Some((stream, piece)) = self.next().await? {
            if stream == Stream::Stdout { &mut stdout } else { &mut stderr }.get_or_insert_default().extend(piece);
        }
        let encoded = |bytes: Option<Vec<u8>>| match bytes.map(Encoding::encode) {
            Some((text, encoding)) => (Some(text), encoding),
            None => (None, Encoding::Utf8),
        };
        (result.stdout, result.stdout_encoding) = encoded(stdout);
        (result.stderr, result.stderr_encoding) = encoded(stderr);
        Ok(())
    }
}

fn fetched_before(error: Error) -> Error {
    if error.code() != Some(&ErrorCode::NotFound) {
        return error;
    }
    let message = "the operation ran, but the rest of its output has been fetched or deleted since";
    Error::Refused(ApiError::new(ErrorCode::ResultExpired, message))
}
