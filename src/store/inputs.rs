//! Shows artifacts to an operation, as hard links.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ffi::OsStr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use nix::errno::Errno;
use nix::sys::stat::{Mode, fchmod, mkdirat};
use rusqlite::Connection;

use super::blobs::BlobId;
use super::index::{self, Stored};
use super::{PAGE_ROWS, PATHS_MAX_BYTES, Store, StoreError, new_folders, no_artifact, split_name};
use crate::host::tree::{self, Modes};
use crate::wire::{ArtifactPath, Digest, Input, RunKey};

/// The files to link, by the path that the operation sees.
struct Shown {
    files: BTreeMap<ArtifactPath, (BlobId, Digest)>,
    files_left: u64,
    path_bytes: usize,
}

impl Shown {
    fn add(&mut self, input: &Input, stored: Stored) -> Result<(), StoreError> {
        let rest = &stored.artifact.path.as_str()[input.path().as_str().len()..];
        let path = ArtifactPath::try_from(format!("{}{rest}", input.shown_as()))
            .map_err(|rule| StoreError::Clash(format!("a path under `{}` {rule}", input.shown_as())))?;
        self.path_bytes += path.as_str().len();
        if self.files_left == 0 || self.path_bytes > PATHS_MAX_BYTES {
            return Err(too_many());
        }
        self.files_left -= 1;
        match self.files.entry(path) {
            Entry::Vacant(vacant) => drop(vacant.insert((stored.blob, stored.artifact.hash))),
            Entry::Occupied(taken) if taken.get().0 == stored.blob => {}
            Entry::Occupied(taken) => {
                return Err(StoreError::Clash(format!("two inputs are both `{}`; rename one with `as`", taken.key())));
            }
        }
        Ok(())
    }

    fn resolve(&mut self, index: &Connection, run: &RunKey, input: &Input) -> Result<(), StoreError> {
        let missing = || no_artifact(run, input.path());
        let held = index::holding(index, run)?.ok_or_else(missing)?;
        if let Some(file) = index::find(index, held.id, input.path().as_str())? {
            return self.add(input, file);
        }
        let ([mut after, before], files_left) = (index::folder_bounds(input.path().as_str()), self.files_left);
        loop {
            let page = index::between(index, held.id, [&after, &before], PAGE_ROWS)?;
            let Some(last) = page.last() else { break };
            after = last.artifact.path.to_string();
            page.into_iter().try_for_each(|file| self.add(input, file))?;
        }
        if self.files_left == files_left { Err(missing()) } else { Ok(()) }
    }
}

fn too_many() -> StoreError {
    StoreError::Full("the inputs name more files or folders than a run may hold (store.runMaxFiles)".into())
}

fn source_run(run: &RunKey, input: &Input) -> RunKey {
    RunKey::new(run.org.clone(), input.run().unwrap_or(&run.run).clone())
}

impl Store {
    /// Links the inputs into the empty folder `into`, as the store held them at one moment, and returns them sorted.
    /// It counts as a use of each run that is read.
    pub fn link_inputs(
        &self,
        run: &RunKey,
        inputs: &[Input],
        into: BorrowedFd,
    ) -> Result<Vec<(ArtifactPath, Digest)>, StoreError> {
        if inputs.is_empty() {
            return Ok(Vec::new());
        }
        inputs.iter().for_each(|input| self.touch(&source_run(run, input)));
        let _reading = self.readers.enter();
        let mut shown = Shown { files: BTreeMap::new(), files_left: self.limits.run_max_files, path_bytes: 0 };
        {
            let mut index = self.index.read_many();
            let snapshot = index.transaction()?;
            inputs.iter().try_for_each(|input| shown.resolve(&snapshot, &source_run(run, input), input))?;
        }
        let mut folders = Folders { top: into, left: self.limits.run_max_files.max(4000), previous: "", current: None };
        for (path, (blob, _)) in &shown.files {
            match self.blobs.link(*blob, folders.lead_to(path.as_str())?, split_name(path.as_str()).1) {
                Err(Errno::EMLINK) => return Err(too_many()),
                outcome => outcome?,
            }
        }
        Ok(shown.files.into_iter().map(|(path, (_, hash))| (path, hash)).collect())
    }
}

/// Makes the folders for paths that come in order, in which each folder's contents stand together.
struct Folders<'a> {
    top: BorrowedFd<'a>,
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
            let open = || tree::open_folder(self.top, OsStr::new(existing), Modes::Keep);
            self.current = (!existing.is_empty()).then(open).transpose()?;
        }
        for folder in missing {
            self.left = self.left.checked_sub(1).ok_or_else(too_many)?;
            let (name, mode) = (split_name(folder).1, Mode::from_bits_truncate(0o755));
            match mkdirat(self.here(), name, mode) {
                Err(Errno::EEXIST) => return Err(StoreError::file_and_folder(folder)),
                outcome => outcome?,
            }
            let made = tree::open_folder(self.here(), OsStr::new(name), Modes::Keep)?;
            fchmod(&made, mode)?;
            self.current = Some(made);
        }
        self.previous = path;
        Ok(self.here())
    }

    fn here(&self) -> BorrowedFd<'_> {
        self.current.as_ref().map_or(self.top, AsFd::as_fd)
    }
}
