//! The entries that a collection or a listing leaves out.

use protocol::wire::{SkipReason, Skipped};

const SKIPPED_MAX: usize = 100;
const PATH_MAX_BYTES: usize = 512;

/// Why an entry is left out, as a code and in words.
pub type Why = (SkipReason, String);

/// The first entries that were left out, and a count of the rest.
#[derive(Default)]
pub struct SkippedList {
    first: Vec<Skipped>,
    more: u64,
    shortage: Option<String>,
}

impl SkippedList {
    pub fn note(&mut self, path: &str, (reason, message): Why) {
        if reason == SkipReason::StoreFull && self.shortage.is_none() {
            self.shortage = Some(message.clone());
        }
        if self.first.len() == SKIPPED_MAX {
            self.more += 1;
        } else {
            self.first.push(Skipped::new(&path[..path.floor_char_boundary(PATH_MAX_BYTES)], reason, message));
        }
    }

    pub fn append(&mut self, other: Self) {
        other.first.into_iter().for_each(|entry| self.note(&entry.path, (entry.reason, entry.message)));
        self.more += other.more;
        self.shortage = self.shortage.take().or(other.shortage);
    }

    /// What the store lacked, if anything was left out for want of room.
    pub fn shortage(&self) -> Option<&str> {
        self.shortage.as_deref()
    }

    pub fn finish(mut self) -> Vec<Skipped> {
        self.first.sort_by(|one, other| one.path.cmp(&other.path));
        if self.more > 0 {
            self.first.push(Skipped::new("", SkipReason::More, format!("and {} more", self.more)));
        }
        self.first
    }
}
