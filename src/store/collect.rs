//! Copies the files, folders and symlinks of a hostile folder into a batch.

use std::collections::BTreeMap;
use std::io;
use std::ops::Bound;
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStringExt;

use controls::{Layer, without};
use nix::fcntl::{AtFlags, readlinkat};
use nix::sys::stat::fstatat;
use protocol::wire::{ArtifactPath, Attributes, LOGS_FOLDER, SkipReason, escape_name};
use sys::tree::{self, Entry, Kind, Modes, Visitor};

use super::index::Span;
use super::item::attributes_of;
use super::skipped::Why;
use super::{Batch, Content, Replaces, Store, StoreError, Upload, new_folders};

const DEPTH_MAX: usize = 128;

#[derive(Clone, Copy, Debug)]
pub struct Collect<'a> {
    /// The folder of the store that the entries go to. Only with one may they land under `.logs`.
    pub prefix: Option<&'a str>,
    /// The files and folders to take, if not all.
    pub only: Option<&'a [ArtifactPath]>,
    /// Caps the sum of the files' lengths, which holes and hard links can raise above any quota.
    pub max_bytes: u64,
    /// Takes the files' contents alone, and stores each as a plain upload would.
    pub as_uploads: bool,
}

impl Batch<'_> {
    /// Adds what lies under `dir`, where nothing may be writing, and notes what is left out.
    pub fn collect(&mut self, dir: BorrowedFd, what: Collect) -> Result<(), StoreError> {
        if what.only.is_some_and(<[_]>::is_empty) {
            return Ok(());
        }
        let wanted = what.only.map(|only| only.iter().map(|path| (path.as_str(), false)).collect());
        let bytes_left = if without(Layer::Collection) { u64::MAX } else { what.max_bytes };
        let mut collector = Collector { batch: self, what, wanted, bytes_left };
        tree::walk(dir, Modes::Override, &mut collector)?;
        for (path, _) in collector.wanted.into_iter().flatten().filter(|(_, seen)| !seen) {
            collector.batch.skipped.note(path, (SkipReason::Missing, "the program made no such file or folder".into()));
        }
        Ok(())
    }
}

struct Collector<'a, 'store> {
    batch: &'a mut Batch<'store>,
    what: Collect<'a>,
    /// Each path that was asked for, and whether it was seen.
    wanted: Option<BTreeMap<&'a str, bool>>,
    bytes_left: u64,
}

impl Collector<'_, '_> {
    /// Whether a path is asked for, or lies in a folder that is.
    fn wants(&mut self, path: &str) -> bool {
        let Some(wanted) = &mut self.wanted else { return true };
        wanted.get_mut(path).map(|seen| *seen = true).is_some()
            || new_folders("", path).any(|folder| wanted.contains_key(folder))
    }

    fn wants_some_of(&self, folder: &str) -> bool {
        let Span { from, before } = Span::under(folder);
        let inside = (Bound::Included(&*from), Bound::Excluded(&*before));
        self.wanted.as_ref().is_some_and(|wanted| wanted.range::<str, _>(inside).next().is_some())
    }

    fn add_file(&mut self, entry: &Entry, path: &ArtifactPath) -> Result<(), StoreError> {
        let (file, stat) = tree::open_file(entry.parent, entry.name, Modes::Override)?;
        let len = stat.st_size.cast_unsigned();
        let Some(bytes_left) = self.bytes_left.checked_sub(len) else {
            let why = format!("its {len} bytes would take the files past {} bytes in all", self.what.max_bytes);
            self.batch.skipped.note(path.as_str(), (SkipReason::TooLarge, why));
            return Ok(());
        };
        self.bytes_left = bytes_left;
        let (attributes, replaces) = if self.what.as_uploads {
            (Attributes::default(), Replaces::SamePath)
        } else {
            (attributes_of(&stat), Replaces::AllInTheWay)
        };
        let make =
            |store: &Store| Ok(Upload { attributes, ..Upload::new(path.clone(), store.stage_copy(&file, len)?) });
        self.batch.offer(path, len, replaces, make)
    }

    fn add_node(&mut self, entry: &Entry, path: &ArtifactPath) -> Result<(), StoreError> {
        let attributes = attributes_of(&fstatat(entry.parent, entry.name, AtFlags::AT_SYMLINK_NOFOLLOW)?);
        let (content, replaces) = if entry.kind == Kind::Folder {
            (Content::Folder, Replaces::AllInTheWay)
        } else {
            let target = readlinkat(entry.parent, entry.name)?.into_vec();
            // `ln -s ../input/data .` must not cost the run its `data`.
            let replaces = if leads_outside(&target, entry.depth) { Replaces::NoFile } else { Replaces::AllInTheWay };
            (Content::Symlink(target), replaces)
        };
        self.batch.offer(path, 0, replaces, |_| Ok(Upload { attributes, ..Upload::new(path.clone(), content) }))
    }
}

/// Whether a link's text leaves the tree in which it is `depth` folders deep.
fn leads_outside(target: &[u8], depth: usize) -> bool {
    let step = |depth: usize, name: &[u8]| match name {
        b".." => depth.checked_sub(1),
        b"" | b"." => Some(depth),
        _ => Some(depth + 1),
    };
    target.starts_with(b"/") || target.split(|byte| *byte == b'/').try_fold(depth, step).is_none()
}

impl Visitor for Collector<'_, '_> {
    type Error = StoreError;

    fn visit(&mut self, entry: &Entry) -> Result<bool, StoreError> {
        let name = escape_name(entry.path);
        if !self.wants(&name) {
            return Ok(self.wants_some_of(&name));
        }
        let name = self.what.prefix.map(|prefix| format!("{prefix}/{name}")).unwrap_or(name);
        match artifact_path(entry, &name) {
            Err(why) => self.batch.skipped.note(&name, why),
            Ok(path) if self.what.prefix.is_none() && path.is_within(LOGS_FOLDER) => {
                self.batch.skipped.note(&name, (SkipReason::BadPath, "the name is reserved for logs".into()));
            }
            Ok(path) if entry.kind == Kind::File => self.add_file(entry, &path)?,
            Ok(_) if self.what.as_uploads => return Ok(true),
            Ok(path) => return self.add_node(entry, &path).map(|()| true),
        }
        Ok(false)
    }

    fn leave(&mut self, _: &Entry, entered: io::Result<()>) -> Result<(), StoreError> {
        Ok(entered?)
    }
}

/// The path under which an entry can be shown to a caller, or why it cannot.
pub(super) fn artifact_path(entry: &Entry, path: &str) -> Result<ArtifactPath, Why> {
    match entry.kind {
        Kind::Special => Err((SkipReason::NotRegular, "it is not a regular file".into())),
        Kind::Folder if entry.depth >= DEPTH_MAX => {
            Err((SkipReason::BadPath, format!("it is more than {DEPTH_MAX} folders deep")))
        }
        _ => path.parse().map_err(|rule| (SkipReason::BadPath, format!("its path {rule}"))),
    }
}
