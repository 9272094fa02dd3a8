//! Lists a run's state, or a part of it. Its contents are hostile, and the daemon may be root.

use std::collections::HashMap;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;

use nix::fcntl::{AtFlags, readlinkat};
use nix::sys::stat::fstatat;
use protocol::wire::{
    Artifact, ArtifactPath, Digest, ListOptions, Node, RunKey, SkipReason, Skipped, UnhashedFile, escape_name,
};
use sys::tree::{self, Entry, Kind, Modes, Visitor};

use super::collect::artifact_path;
use super::item::{attributes_of, folder_node, symlink_node};
use super::skipped::Why;
use super::state_files::{describe, hash, holes, locate};
use super::{PATHS_MAX_BYTES, SkippedList, Store, StoreError, split_name};

const ENTRIES_MAX: usize = 250_000;

/// A state's entries, each kind in order of path.
#[derive(Default)]
pub struct StateList {
    pub artifacts: Vec<Artifact>,
    pub unhashed: Vec<UnhashedFile>,
    pub nodes: Vec<Node>,
    pub skipped: Vec<Skipped>,
}

impl Store {
    /// Nothing outside `options.path` is looked at.
    pub fn list_state(&self, run: &RunKey, options: &ListOptions) -> Result<StateList, StoreError> {
        let lease = self.states.take_turn(run)?;
        let wants_hashes = options.hashes != Some(false);
        let mut lister = Lister { wants_hashes, holes_left: lease.quota()?.bytes, ..Lister::default() };
        match &options.path {
            None => match lease.open_folder() {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                top => tree::walk(top?.as_fd(), Modes::Keep, &mut lister)?,
            },
            Some(path) => match locate(&lease, path) {
                Err(StoreError::NotFound(_)) => {}
                found => {
                    let (parent, name, kind) = found?;
                    let entry = Entry { parent: parent.as_fd(), name: &name, path: name.as_bytes(), depth: 0, kind };
                    lister.visit_with_contents(&entry, path)?;
                }
            },
        }
        let Lister { mut list, skipped, .. } = lister;
        list.artifacts.sort_unstable_by(|one, other| one.path.cmp(&other.path));
        list.unhashed.sort_unstable_by(|one, other| one.path.cmp(&other.path));
        list.nodes.sort_unstable_by(|one, other| one.path.cmp(&other.path));
        Ok(StateList { skipped: skipped.finish(), ..list })
    }
}

/// Reads each inode once, and no more holes than the quota has bytes, so the quota bounds its work.
#[derive(Default)]
struct Lister {
    /// Where the walk starts: nothing, or a folder and a slash.
    prefix: String,
    wants_hashes: bool,
    list: StateList,
    skipped: SkippedList,
    linked: HashMap<u64, Digest>,
    holes_left: u64,
    entries: usize,
    text_bytes: usize,
}

impl Lister {
    fn visit_with_contents(&mut self, entry: &Entry, path: &ArtifactPath) -> io::Result<()> {
        let name = split_name(path.as_str()).1;
        self.prefix = path.as_str().strip_suffix(name).unwrap_or_default().to_owned();
        if self.visit(entry)? && entry.kind == Kind::Folder {
            self.prefix = format!("{path}/");
            let folder = tree::open_folder(entry.parent, entry.name, Modes::Keep);
            if let Err(error) = folder.and_then(|folder| tree::walk(folder.as_fd(), Modes::Keep, self)) {
                self.skipped.note(path.as_str(), unreadable(error));
            }
        }
        Ok(())
    }

    fn path_of(&self, entry: &Entry) -> String {
        format!("{}{}", self.prefix, escape_name(entry.path))
    }

    fn add(&mut self, entry: &Entry, path: ArtifactPath) -> Result<(), Why> {
        (self.entries, self.text_bytes) = (self.entries + 1, self.text_bytes + path.as_str().len());
        if self.text_bytes > PATHS_MAX_BYTES || self.entries > ENTRIES_MAX {
            return Err((SkipReason::TooLarge, "the list is full".into()));
        }
        if entry.kind == Kind::File && self.wants_hashes {
            return self.add_hashed(entry, path);
        }
        let stat = fstatat(entry.parent, entry.name, AtFlags::AT_SYMLINK_NOFOLLOW).map_err(unreadable)?;
        let attributes = attributes_of(&stat);
        match entry.kind {
            Kind::Folder => self.list.nodes.push(folder_node(path, attributes)),
            Kind::Symlink => {
                let target = readlinkat(entry.parent, entry.name).map_err(unreadable)?;
                self.text_bytes += target.len();
                self.list.nodes.push(symlink_node(path, target.as_bytes(), attributes));
            }
            _ => {
                let (bytes, executable) = (stat.st_size.cast_unsigned(), stat.st_mode & 0o111 != 0);
                self.list.unhashed.push(UnhashedFile { path, bytes, executable, attributes });
            }
        }
        Ok(())
    }

    fn add_hashed(&mut self, entry: &Entry, path: ArtifactPath) -> Result<(), Why> {
        let (file, stat) = tree::open_file(entry.parent, entry.name, Modes::Keep).map_err(unreadable)?;
        let digest = match self.linked.get(&stat.st_ino) {
            Some(known) => known.clone(),
            None => {
                let too_sparse = || (SkipReason::TooLarge, "it is sparse, and too long to hash".into());
                self.holes_left = self.holes_left.checked_sub(holes(&stat)).ok_or_else(too_sparse)?;
                hash(&file, &stat).map_err(unreadable)?
            }
        };
        if stat.st_nlink > 1 {
            self.linked.insert(stat.st_ino, digest.clone());
        }
        self.list.artifacts.push(describe(path, &stat, digest));
        Ok(())
    }
}

fn unreadable(error: impl Into<io::Error>) -> Why {
    (SkipReason::Unreadable, format!("it cannot be read: {}", error.into().kind()))
}

impl Visitor for Lister {
    type Error = io::Error;

    fn visit(&mut self, entry: &Entry) -> io::Result<bool> {
        let name = self.path_of(entry);
        let added = artifact_path(entry, &name).and_then(|path| self.add(entry, path));
        Ok(added.map_err(|why| self.skipped.note(&name, why)).is_ok())
    }

    fn leave(&mut self, folder: &Entry, entered: io::Result<()>) -> io::Result<()> {
        if let Err(error) = entered {
            self.skipped.note(&self.path_of(folder), unreadable(error));
        }
        Ok(())
    }
}
