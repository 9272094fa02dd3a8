//! The body of an import, for a thread that blocks: a line of JSON, and then each layer in frames.

use std::time::Duration;

use axum::body::BodyDataStream;
use bytes::{Buf, Bytes};
use futures_util::StreamExt;
use protocol::wire::{ApiError, IMAGE_DESCRIPTION_MAX_BYTES, ImageImport};
use tokio::sync::mpsc;

/// An importer may be waiting for a registry.
const STALL_PATIENCE: Duration = Duration::from_secs(120);
const PIECES_AHEAD: usize = 4;

type Piece = Result<Bytes, ApiError>;

pub struct Upload {
    pieces: mpsc::Receiver<Piece>,
    piece: Bytes,
    /// What is left of the current frame.
    frame_bytes: usize,
}

fn cut_short() -> ApiError {
    ApiError::invalid("body", "ended before its last layer did")
}

impl Upload {
    /// The future feeds it, and ends when the body does, or when it is dropped.
    pub fn of(body: &mut BodyDataStream) -> (Self, impl Future<Output = ()>) {
        let (sender, pieces) = mpsc::channel(PIECES_AHEAD);
        let feed = async move {
            loop {
                let piece = tokio::select! {
                    () = sender.closed() => return,
                    next = tokio::time::timeout(STALL_PATIENCE, body.next()) => match next {
                        Ok(None) => return,
                        Ok(Some(piece)) => piece.map_err(|_| cut_short()),
                        Err(_) => Err(ApiError::invalid("body", format!("stalled for {} s", STALL_PATIENCE.as_secs()))),
                    },
                };
                let is_last = piece.is_err();
                if sender.send(piece).await.is_err() || is_last {
                    return;
                }
            }
        };
        (Self { pieces, piece: Bytes::new(), frame_bytes: 0 }, feed)
    }

    /// A body that is all there, for tests and the fuzzer.
    pub fn in_pieces(body: &[u8], piece_bytes: usize) -> Self {
        let (sender, pieces) = mpsc::channel(body.len() + 1);
        body.chunks(piece_bytes).for_each(|piece| drop(sender.try_send(Ok(Bytes::copy_from_slice(piece)))));
        Self { pieces, piece: Bytes::new(), frame_bytes: 0 }
    }

    /// Says whether there is anything more.
    fn fill(&mut self) -> Result<bool, ApiError> {
        while self.piece.is_empty() {
            let Some(piece) = self.pieces.blocking_recv() else { return Ok(false) };
            self.piece = piece?;
        }
        Ok(true)
    }

    fn byte(&mut self) -> Result<u8, ApiError> {
        self.fill()?.then(|| self.piece.get_u8()).ok_or_else(cut_short)
    }

    pub fn description(&mut self) -> Result<ImageImport, ApiError> {
        let mut line = Vec::new();
        while line.len() < IMAGE_DESCRIPTION_MAX_BYTES && self.fill()? {
            match self.byte()? {
                b'\n' => return ImageImport::parse(&line),
                byte => line.push(byte),
            }
        }
        Err(ApiError::invalid("body", "must start with a line of JSON, of at most 256 KiB"))
    }

    /// The next bytes of the current layer, and none at its end.
    pub fn next_of_layer(&mut self) -> Result<Option<Bytes>, ApiError> {
        if self.frame_bytes == 0 {
            self.frame_bytes = u32::from_be_bytes([self.byte()?, self.byte()?, self.byte()?, self.byte()?]) as usize;
        }
        if self.frame_bytes == 0 {
            return Ok(None);
        }
        self.fill()?.then_some(()).ok_or_else(cut_short)?;
        let bytes = self.piece.split_to(self.piece.len().min(self.frame_bytes));
        self.frame_bytes -= bytes.len();
        Ok(Some(bytes))
    }

    pub fn finish(mut self) -> Result<(), ApiError> {
        if self.fill()? { Err(ApiError::invalid("body", "goes on after its last layer")) } else { Ok(()) }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn layer(upload: &mut Upload) -> Result<Vec<u8>, ApiError> {
        std::iter::from_fn(|| upload.next_of_layer().transpose()).collect::<Result<Vec<_>, _>>().map(|all| all.concat())
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1), failure_persistence: None, ..Default::default()
        })]

        #[test]
        fn a_layer_reads_the_same_however_it_arrives_and_never_whole_if_it_is_cut(
            frames in prop::collection::vec(prop::collection::vec(any::<u8>(), 1..40), 0..5),
            piece_bytes in 1..50_usize,
            cut in any::<prop::sample::Index>(),
        ) {
            let framed = |frame: &Vec<u8>| [&(frame.len() as u32).to_be_bytes()[..], frame].concat();
            let body: Vec<u8> = frames.iter().chain([&Vec::new()]).flat_map(framed).collect();
            let mut whole = Upload::in_pieces(&body, piece_bytes);
            prop_assert_eq!(layer(&mut whole).unwrap(), frames.concat());
            prop_assert!(whole.finish().is_ok());
            prop_assert!(layer(&mut Upload::in_pieces(&body[..cut.index(body.len())], piece_bytes)).is_err());
        }
    }
}
