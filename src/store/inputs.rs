//! Shows artifacts to an operation: files as hard links, among their folders and symlinks.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use nix::errno::Errno;
use nix::sys::stat::{UtimensatFlags, fchmod, futimens, mkdirat, utimensat};
use nix::unistd::{fchown, symlinkat};
use protocol::wire::{ArtifactPath, Digest, Input, OpKey, RunKey, escape_name, unescape_name};
use rusqlite::Connection;
use serde::Serialize;
use sys::tree::{self, Modes};

use super::index::{self, Span, Stored};
use super::item::{on_disk, permissions, time};
use super::pins::Pinned;
use super::{Item, PATHS_MAX_BYTES, Store, StoreError, new_folders, no_artifact, split_name};

/// A file or a symlink that an operation was shown, as `inputsHash` covers it.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Shown {
    pub path: ArtifactPath,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hash: Option<Digest>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub target: Option<String>,
}

/// What to make, by the one spelling of each path. A folder's ends in a slash, so it comes right before its contents.
struct Plan<'a> {
    operation: &'a OpKey,
    entries: BTreeMap<String, Stored>,
    entries_left: u64,
    text_bytes: usize,
}

impl Plan<'_> {
    fn add(&mut self, input: &Input, mut stored: Stored) -> Result<(), StoreError> {
        let rest = &stored.item.path().as_str()[input.path().as_str().len()..];
        *stored.item.path_mut() = ArtifactPath::try_from(format!("{}{rest}", input.shown_as()))
            .map_err(|rule| StoreError::Clash(format!("a path under `{}` {rule}", input.shown_as())))?;
        self.text_bytes += stored.item.text_bytes();
        if self.entries_left == 0 || self.text_bytes > PATHS_MAX_BYTES {
            return Err(too_many());
        }
        self.entries_left -= 1;
        let spelling = escape_name(&unescape_name(stored.item.path().as_str()));
        match self.entries.entry(spelling + if stored.item.is_folder() { "/" } else { "" }) {
            Entry::Vacant(vacant) => drop(vacant.insert(stored)),
            Entry::Occupied(taken)
                if (taken.get().blob, taken.get().item.target()) == (stored.blob, stored.item.target()) => {}
            Entry::Occupied(taken) => {
                return Err(StoreError::Clash(format!("two inputs are both `{}`; rename one with `as`", taken.key())));
            }
        }
        Ok(())
    }

    fn resolve(&mut self, index: &Connection, input: &Input) -> Result<(), StoreError> {
        let (run, entries_left) = (source_run(&self.operation.run, input), self.entries_left);
        let missing = || no_artifact(&run, input.path());
        let held = index::holding(index, &index::run_name(&run))?.ok_or_else(missing)?;
        for mut span in [Span::at(input.path().as_str()), Span::under(input.path().as_str())] {
            loop {
                let page = index::page(index, held.id, &span, Some(&self.operation.id))?;
                let Some(last) = page.last() else { break };
                span.skip_past(last.item.path().as_str());
                page.into_iter().try_for_each(|stored| self.add(input, stored))?;
            }
        }
        if self.entries_left == entries_left { Err(missing()) } else { Ok(()) }
    }
}

fn too_many() -> StoreError {
    StoreError::Full("the inputs name more files or folders than a run may hold (store.runMaxFiles)".into())
}

fn source_run(run: &RunKey, input: &Input) -> RunKey {
    RunKey::new(run.org.clone(), input.run().unwrap_or(&run.run).clone())
}

impl Store {
    /// Makes the inputs in the empty folder `into`, as the store held them at one moment. It counts as a use of each
    /// run that is read. The folders go to `owner`, because git distrusts another user's repository.
    pub fn link_inputs(
        &self,
        operation: &OpKey,
        inputs: &[Input],
        into: BorrowedFd,
        owner: Option<u32>,
    ) -> Result<Vec<Shown>, StoreError> {
        if inputs.is_empty() {
            return Ok(Vec::new());
        }
        inputs.iter().for_each(|input| self.touch(&source_run(&operation.run, input)));
        let _reading = self.readers.enter();
        let most = self.limits.run_max_files;
        let mut plan = Plan { operation, entries: BTreeMap::new(), entries_left: most, text_bytes: 0 };
        {
            let mut index = self.index.read_many();
            let snapshot = index.transaction()?;
            inputs.iter().try_for_each(|input| plan.resolve(&snapshot, input))?;
        }
        let files = plan.entries.values().filter_map(|stored| Some((Pinned::Input(stored.blob?), stored.item.bytes())));
        self.pins.pin_inputs(operation, files.collect());
        let mut folders = Folders { top: into, owner, left: most.max(4000), previous: "", current: None };
        folders.give_away(into)?;
        for (path, Stored { blob, item }) in &plan.entries {
            let (parent, name) = (folders.lead_to(path)?, on_disk(split_name(path).1));
            if let Some(blob) = blob {
                let linked = self.blobs.link(*blob, parent, &name);
                linked.map_err(|errno| if errno == Errno::EMLINK { too_many() } else { errno.into() })?;
            } else if let Some(target) = item.target() {
                let modified = time(item.attributes().modified_ns);
                symlinkat(&*on_disk(target), parent, &*name)?;
                utimensat(parent, &*name, &modified, &modified, UtimensatFlags::NoFollowSymlink)?;
            }
        }
        // Only now, because each entry changes its folder's time, and a mode may forbid it.
        for (path, Stored { item, .. }) in plan.entries.iter().filter(|(_, stored)| stored.item.is_folder()) {
            let (folder, modified) =
                (tree::open_folder(into, &on_disk(path), Modes::Keep)?, time(item.attributes().modified_ns));
            item.attributes().mode.map_or(Ok(()), |mode| fchmod(&folder, permissions(mode | 0o500)))?;
            futimens(&folder, &modified, &modified)?;
        }
        let shown =
            plan.entries.into_values().filter(|stored| !stored.item.is_folder()).map(|stored| match stored.item {
                Item::File(file) => Shown { path: file.path, hash: Some(file.hash), target: None },
                Item::Node(link) => Shown { path: link.path, hash: None, target: link.target },
            });
        Ok(shown.collect())
    }
}

/// Makes the folders for paths that come in order, in which each folder's contents stand together.
struct Folders<'a> {
    top: BorrowedFd<'a>,
    owner: Option<u32>,
    left: u64,
    previous: &'a str,
    /// The folder of `previous`, unless that is the top.
    current: Option<OwnedFd>,
}

impl<'a> Folders<'a> {
    fn lead_to(&mut self, path: &'a str) -> Result<BorrowedFd<'_>, StoreError> {
        let mut missing = new_folders(self.previous, path).peekable();
        let existing = split_name(missing.peek().unwrap_or(&path)).0;
        if existing != split_name(self.previous).0 {
            let open = || tree::open_folder(self.top, &on_disk(existing), Modes::Keep);
            self.current = (!existing.is_empty()).then(open).transpose()?;
        }
        for folder in missing {
            self.left = self.left.checked_sub(1).ok_or_else(too_many)?;
            let (name, mode) = (on_disk(split_name(folder).1), permissions(0o755));
            match mkdirat(self.here(), &*name, mode) {
                Err(Errno::EEXIST) => return Err(StoreError::file_and_folder(folder)),
                outcome => outcome?,
            }
            let made = tree::open_folder(self.here(), &name, Modes::Keep)?;
            fchmod(&made, mode)?;
            self.give_away(made.as_fd())?;
            self.current = Some(made);
        }
        self.previous = path;
        Ok(self.here())
    }

    fn give_away(&self, folder: BorrowedFd) -> nix::Result<()> {
        self.owner.map_or(Ok(()), |id| fchown(folder, Some(id.into()), Some(id.into())))
    }

    fn here(&self) -> BorrowedFd<'_> {
        self.current.as_ref().map_or(self.top, AsFd::as_fd)
    }
}
