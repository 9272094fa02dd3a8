//! A program's output for a model: its start and its end, and where the rest can be read.

use std::collections::VecDeque;

use client::{Files, fresh_name};
use protocol::wire::OVERFLOW_FOLDER;
use tokio::sync::Mutex;

use super::content::TEXT_MAX_BYTES;
use super::workplace::OUTPUT;

/// For the starts of all parts together. Their ends get as much.
const START_MAX_BYTES: usize = TEXT_MAX_BYTES / 2;
/// More would fill the run.
const KEPT_MAX: usize = 4;

/// The artifacts that hold what was cut lately.
#[derive(Default)]
pub struct CutOutput(Mutex<VecDeque<String>>);

impl CutOutput {
    /// Each part has a title, which it keeps.
    pub async fn excerpts(&self, files: &Files, parts: Vec<(&'static str, Vec<u8>)>) -> Vec<(&'static str, String)> {
        let (mut room, mut split) = (START_MAX_BYTES, Vec::new());
        for (title, mut start) in parts {
            let rest = start.split_off(start.len().min(room));
            room -= start.len();
            split.push((title, start, rest));
        }
        let end_max = START_MAX_BYTES / split.iter().filter(|(.., rest)| !rest.is_empty()).count().max(1);
        let mut excerpts = Vec::new();
        for (title, mut text, rest) in split {
            if rest.len() <= end_max {
                text.extend(rest);
            } else {
                text.extend(["\n[… cut …]\n".as_bytes(), rest[rest.len() - end_max..].trim_ascii_end()].concat());
                text.extend(self.keep(files, title, rest).await.into_bytes());
            }
            excerpts.push((title, String::from_utf8_lossy(&text).into_owned()));
        }
        excerpts
    }

    /// Says how to read it.
    async fn keep(&self, files: &Files, title: &str, rest: Vec<u8>) -> String {
        let (path, length) = (format!("{OVERFLOW_FOLDER}/{}", fresh_name(title)), rest.len());
        let mut kept = self.0.lock().await;
        if kept.len() == KEPT_MAX
            && let Some(oldest) = kept.pop_front()
        {
            let _ = files.delete(oldest).await;
        }
        if let Err(error) = files.write(&path, rest).await {
            return format!("\n[what was cut could not be kept: {error}]");
        }
        kept.push_back(path.clone());
        format!("\n[for the next few calls, read_file gives the {length} bytes from the cut on: {OUTPUT}/{path}]")
    }
}
