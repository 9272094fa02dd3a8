//! What a path in a run stands for: a file, a folder or a symlink.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

use nix::sys::stat::{FileStat, Mode};
use nix::sys::time::TimeSpec;
use protocol::wire::{
    Artifact, ArtifactPath, Attributes, Nanoseconds, Node, NodeKind, OpId, escape_name, unescape_name,
};
use serde::Serialize;

use super::Staged;

const NANOSECONDS: i64 = 1_000_000_000;

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(untagged)]
pub enum Item {
    File(Artifact),
    Node(Node),
}

impl Item {
    pub fn path(&self) -> &ArtifactPath {
        let (Self::File(Artifact { path, .. }) | Self::Node(Node { path, .. })) = self;
        path
    }

    pub(super) fn path_mut(&mut self) -> &mut ArtifactPath {
        let (Self::File(Artifact { path, .. }) | Self::Node(Node { path, .. })) = self;
        path
    }

    pub(super) fn attributes(&self) -> Attributes {
        let (Self::File(Artifact { attributes, .. }) | Self::Node(Node { attributes, .. })) = self;
        *attributes
    }

    pub fn is_folder(&self) -> bool {
        matches!(self, Self::Node(Node { kind: NodeKind::Folder, .. }))
    }

    pub(super) fn file(&self) -> Option<&Artifact> {
        if let Self::File(file) = self { Some(file) } else { None }
    }

    pub(super) fn target(&self) -> Option<&str> {
        if let Self::Node(node) = self { node.target.as_deref() } else { None }
    }

    /// What counts against the run's limit.
    pub(super) fn bytes(&self) -> u64 {
        self.file().map_or(self.target().map_or(0, |target| target.len() as u64), |file| file.bytes)
    }

    /// What it adds to a list.
    pub(super) fn text_bytes(&self) -> usize {
        self.path().as_str().len() + self.target().map_or(0, str::len)
    }
}

pub enum Content {
    File(Staged),
    Folder,
    /// Where it leads.
    Symlink(Vec<u8>),
}

/// What a caller puts at a path.
pub struct Upload {
    pub path: ArtifactPath,
    pub content: Content,
    /// Counts only for a file that has no mode.
    pub executable: bool,
    pub attributes: Attributes,
    pub staged_for: Option<OpId>,
}

impl Upload {
    pub fn new(path: ArtifactPath, content: Content) -> Self {
        Self { path, content, executable: false, attributes: Attributes::default(), staged_for: None }
    }

    pub(super) fn mode(&self) -> u32 {
        let is_plain = !self.executable && matches!(self.content, Content::File(_));
        self.attributes.mode.unwrap_or(if is_plain { 0o644 } else { 0o755 })
    }
}

pub(super) fn folder_node(path: ArtifactPath, attributes: Attributes) -> Node {
    Node { path, kind: NodeKind::Folder, target: None, attributes }
}

/// A symlink has no mode.
pub(super) fn symlink_node(path: ArtifactPath, target: &[u8], attributes: Attributes) -> Node {
    let attributes = Attributes { mode: None, ..attributes };
    Node { path, kind: NodeKind::Symlink, target: Some(escape_name(target)), attributes }
}

/// The setuid, setgid and sticky bits are left behind.
pub(super) fn attributes_of(stat: &FileStat) -> Attributes {
    let modified = stat.st_mtime.saturating_mul(NANOSECONDS).saturating_add(stat.st_mtime_nsec);
    Attributes { mode: Some(stat.st_mode & 0o777), modified_ns: Some(Nanoseconds(modified)) }
}

pub(super) fn permissions(mode: u32) -> Mode {
    Mode::from_bits_truncate(mode & 0o777)
}

/// The time to give an entry. Without one, it keeps what it has.
pub(super) fn time(modified: Option<Nanoseconds>) -> TimeSpec {
    let exact = |Nanoseconds(ns)| TimeSpec::new(ns.div_euclid(NANOSECONDS), ns.rem_euclid(NANOSECONDS));
    modified.map_or(TimeSpec::UTIME_OMIT, exact)
}

/// A name, a path or a target as the filesystem has it.
pub(super) fn on_disk(text: &str) -> OsString {
    OsString::from_vec(unescape_name(text))
}
