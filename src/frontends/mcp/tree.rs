//! What a folder holds, without what tools have installed there.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use client::{Entry, EntryKind, Error, SandboxFiles};

use super::workplace::STATE;

const BULKY_NAMES: [&str; 5] = [".git", ".cache", "__pycache__", "node_modules", "site-packages"];
/// These mark their folder as a virtual environment or a cache, whatever its name.
const BULKY_MARKS: [&str; 3] = ["pyvenv.cfg", "conda-meta", "CACHEDIR.TAG"];
/// Each listing is one command, and goes this deep.
const LEVELS: usize = 3;
const LISTINGS_MAX: usize = 24;
const SHOWN_IN_A_FOLDER_MAX: usize = 50;

pub struct Tree {
    top: String,
    /// Those nearest the top come first.
    pub entries: Vec<Entry>,
    /// Folders whose content is left out.
    unlisted: BTreeSet<String>,
}

fn parent(path: &str) -> &str {
    path.rsplit_once('/').unwrap_or_default().0
}

pub fn depth(path: &str) -> usize {
    path.trim_end_matches('/').matches('/').count()
}

impl Tree {
    pub async fn read(files: &SandboxFiles, top: &str) -> Result<Self, Error> {
        let mut tree =
            Self { top: top.trim_end_matches('/').to_owned(), entries: Vec::new(), unlisted: BTreeSet::new() };
        let mut deeper = VecDeque::from(tree.add(top, files.list(top, LEVELS as u32).await?));
        for _ in 1..LISTINGS_MAX {
            let Some(folder) = deeper.pop_front() else { break };
            match files.list(&folder, LEVELS as u32).await {
                Ok(entries) => deeper.extend(tree.add(&folder, entries)),
                Err(_) => drop(tree.unlisted.insert(folder)),
            }
        }
        tree.unlisted.extend(deeper);
        tree.entries.sort_by_key(|entry| depth(&entry.path));
        Ok(tree)
    }

    /// Returns the folders that lie too deep for this listing to show what is in them.
    fn add(&mut self, folder: &str, mut entries: Vec<Entry>) -> Vec<String> {
        let home = format!("{STATE}/.home");
        for entry in &entries {
            if BULKY_MARKS.contains(&entry.name.as_str()) && parent(&entry.path) != self.top {
                self.unlisted.insert(parent(&entry.path).to_owned());
            }
            if entry.kind == EntryKind::Folder && (BULKY_NAMES.contains(&entry.name.as_str()) || entry.path == home) {
                self.unlisted.insert(entry.path.clone());
            }
        }
        let is_beneath_one = |path: &str| path.match_indices('/').any(|(end, _)| self.unlisted.contains(&path[..end]));
        entries.retain(|entry| entry.path != home && !is_beneath_one(&entry.path));
        let deepest = entries.iter().filter(|entry| depth(&entry.path) == depth(folder) + LEVELS);
        let deeper = deepest.filter(|entry| entry.kind == EntryKind::Folder && !self.unlisted.contains(&entry.path));
        let deeper = deeper.map(|entry| entry.path.clone()).collect();
        self.entries.extend(entries);
        deeper
    }

    /// A line for each entry. No folder but the top has so many that it crowds the others out.
    pub fn lines(&self) -> Vec<String> {
        let mut sizes = BTreeMap::<&str, usize>::new();
        self.entries.iter().for_each(|entry| *sizes.entry(parent(&entry.path)).or_default() += 1);
        let (mut lines, mut shown) = (Vec::new(), BTreeMap::<&str, usize>::new());
        for entry in &self.entries {
            let (name, folder) = (short(&entry.path), parent(&entry.path));
            let line = match entry.kind {
                EntryKind::Folder if self.unlisted.contains(&entry.path) => format!("{name}/ (not listed)"),
                EntryKind::Folder if sizes.contains_key(entry.path.as_str()) => continue,
                EntryKind::Folder => format!("{name}/ (empty)"),
                EntryKind::Symlink => format!("{name} -> {}", entry.target.as_deref().unwrap_or_default()),
                _ => format!("{name} ({} bytes)", entry.bytes),
            };
            let count = shown.entry(folder).or_default();
            *count += 1;
            if *count <= SHOWN_IN_A_FOLDER_MAX || folder == self.top {
                lines.push(line);
            } else if *count == SHOWN_IN_A_FOLDER_MAX + 1 {
                lines.push(format!("{}/ (has {} entries; list it for more)", short(folder), sizes[folder]));
            }
        }
        lines
    }
}

/// A path as a model writes it: from the working folder, if it is in there.
pub fn short(path: &str) -> &str {
    path.strip_prefix(STATE).and_then(|rest| rest.strip_prefix('/')).unwrap_or(path)
}
