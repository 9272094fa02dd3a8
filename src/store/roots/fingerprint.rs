//! The digest of a tree: its names, contents, modes, times, links and attributes, in any order of listing.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStrExt;

use nix::fcntl::readlinkat;
use nix::sys::stat::FileStat;
use protocol::wire::{Digest, Hasher, RunUsage};
use sys::tree::{Entry, Kind};

use super::source::{self, Attributes, Reader, each_extent, is_linked};
use crate::StoreError;

/// No quota counts hard links, and each name takes memory here.
const NAMES_MAX: u64 = 2_000_000;

/// Also says how much a copy would hold.
pub fn fingerprint(tree: BorrowedFd<'_>) -> Result<(Digest, RunUsage), StoreError> {
    let mut printer = Printer::default();
    let read = source::read(tree, &mut printer);
    if printer.usage.files > NAMES_MAX {
        return Err(StoreError::Full(format!("a snapshot takes at most {NAMES_MAX} new or changed names")));
    }
    read?;
    Ok((printer.close_level(0), printer.usage))
}

#[derive(Default)]
struct Printer {
    /// For each depth, the digests of the entries so far of the folder that the walk is in.
    levels: Vec<Vec<Digest>>,
    /// The content of each file with several names, which is read once.
    linked: HashMap<u64, Digest>,
    usage: RunUsage,
}

/// Each part comes with its length, so that no two lists of parts read the same.
fn digest_of<'a>(parts: impl IntoIterator<Item = &'a [u8]>) -> Digest {
    let mut hasher = Hasher::default();
    for part in parts {
        hasher.update(&(part.len() as u64).to_le_bytes());
        hasher.update(part);
    }
    hasher.finish()
}

fn parts_of(attributes: &Attributes) -> impl Iterator<Item = &[u8]> {
    attributes.iter().flat_map(|(name, value)| [name.as_bytes(), value])
}

fn content_of(file: &File, attributes: &Attributes) -> io::Result<Digest> {
    let mut hasher = Hasher::default();
    each_extent(file, |offset, data| {
        hasher.update([offset, data.limit()].map(u64::to_le_bytes).as_flattened());
        io::copy(data, &mut hasher).map(drop)
    })?;
    Ok(digest_of(parts_of(attributes).chain([hasher.finish().as_str().as_bytes()])))
}

impl Printer {
    fn count(&mut self) -> io::Result<()> {
        self.usage.files += 1;
        if self.usage.files > NAMES_MAX { Err(io::ErrorKind::QuotaExceeded.into()) } else { Ok(()) }
    }

    fn add(&mut self, entry: &Entry, description: &str, content: &Digest) {
        self.levels.resize_with(self.levels.len().max(entry.depth + 1), Vec::new);
        let parts = [entry.name.as_bytes(), description.as_bytes(), content.as_str().as_bytes()];
        self.levels[entry.depth].push(digest_of(parts));
    }

    fn close_level(&mut self, depth: usize) -> Digest {
        let mut entries = self.levels.get_mut(depth).map(std::mem::take).unwrap_or_default();
        entries.sort();
        digest_of(entries.iter().map(|digest| digest.as_str().as_bytes()))
    }
}

fn describe(stat: &FileStat) -> String {
    format!("{:o} {}.{}", stat.st_mode, stat.st_mtime, stat.st_mtime_nsec)
}

impl Reader for Printer {
    fn folder(&mut self, entry: &Entry, attributes: &Attributes) -> io::Result<()> {
        self.count()?;
        self.usage.bytes += parts_of(attributes).map(|part| part.len() as u64).sum::<u64>();
        self.add(entry, "attributes", &digest_of(parts_of(attributes)));
        Ok(())
    }

    fn folder_end(&mut self, entry: &Entry, stat: &FileStat) -> io::Result<()> {
        let content = self.close_level(entry.depth + 1);
        self.add(entry, &describe(stat), &content);
        Ok(())
    }

    fn leaf(&mut self, entry: &Entry, stat: &FileStat, file: Option<(&File, &Attributes)>) -> io::Result<()> {
        let known = self.linked.get(&stat.st_ino).cloned();
        self.count()?;
        self.usage.bytes += if known.is_none() { stat.st_blocks.cast_unsigned() * 512 } else { 0 };
        let content = match (known, file) {
            (Some(known), _) => known,
            (None, Some((file, attributes))) => content_of(file, attributes)?,
            (None, None) if entry.kind == Kind::Symlink => Digest::of(readlinkat(entry.parent, entry.name)?.as_bytes()),
            (None, None) => Digest::of(""),
        };
        let names = if is_linked(stat) { stat.st_nlink } else { 1 };
        self.add(entry, &format!("{} {} {names}", describe(stat), stat.st_size), &content);
        self.linked.extend(is_linked(stat).then_some((stat.st_ino, content)));
        Ok(())
    }
}
