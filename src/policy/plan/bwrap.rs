//! bubblewrap's command line, with symbols for the paths that differ between operations.

use std::fmt;

use super::mounts::{Layout, PROBE_MOUNT, Source};
use crate::Root;

pub const HOSTNAME: &str = "sandbox";

/// The descriptors that bubblewrap is started with, after the three standard ones.
pub mod descriptor {
    pub const GATE: usize = 3;
    pub const INIT: usize = 4;
    pub const SECCOMP: usize = 6;
    /// One for each of the plan's files.
    pub const FIRST_FILE: usize = 7;
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Word {
    Text(String),
    /// The runtime's generated `/etc` on the host.
    Etc,
    /// The sandbox's generated `/sys` on the host.
    Machine,
    /// The host folder of one of the operation's roots.
    Root(Root),
    /// Where the sandbox's own root is.
    OwnRoot,
    /// The host folder that becomes `/.sandbox`.
    Tool,
}

impl fmt::Display for Word {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Text(text) => formatter.write_str(text),
            Self::Etc => formatter.write_str("<etc>"),
            Self::Machine => formatter.write_str("<machine>"),
            Self::OwnRoot => formatter.write_str("<root>"),
            Self::Tool => formatter.write_str("<tool>"),
            Self::Root(root) => write!(formatter, "<{}>", root.name()),
        }
    }
}

impl From<&str> for Word {
    fn from(text: &str) -> Self {
        Self::Text(text.to_owned())
    }
}

/// Each is required. `--unshare-all` would go on without a user or cgroup namespace.
const ISOLATION: [&str; 11] = [
    "--unshare-user",
    "--unshare-pid",
    "--unshare-ipc",
    "--unshare-uts",
    "--unshare-cgroup",
    "--unshare-net",
    "--disable-userns",
    "--die-with-parent",
    "--new-session",
    "--as-pid-1",
    "--clearenv",
];

pub fn argv(layout: &Layout) -> Vec<Word> {
    let mut argv = Vec::new();
    let text = |argv: &mut Vec<Word>, words: &[&str]| argv.extend(words.iter().copied().map(Word::from));
    let ([uid, gid], is_bare) = (layout.root.ids().map(|id| id.to_string()), !layout.root.is_own());
    text(&mut argv, &["bwrap"]);
    text(&mut argv, &ISOLATION);
    text(&mut argv, &["--cap-drop", "ALL", "--uid", &uid, "--gid", &gid, "--hostname", HOSTNAME]);
    text(&mut argv, &["--seccomp", &descriptor::SECCOMP.to_string()]);
    for folder in layout.folders.iter().filter(|_| is_bare) {
        text(&mut argv, &["--dir", folder]);
    }
    for mount in &layout.mounts {
        let bind = Word::from(if mount.writable { "--bind" } else { "--ro-bind" });
        match &mount.source {
            Source::Host(path) => argv.extend([bind, path.as_str().into()]),
            Source::Etc => argv.extend([bind, Word::Etc]),
            Source::Machine => argv.extend([bind, Word::Machine]),
            Source::Root(root) => argv.extend([bind, Word::Root(*root)]),
            Source::OwnRoot => argv.extend([bind, Word::OwnRoot]),
            Source::Tool => argv.extend([bind, Word::Tool]),
            Source::Proc => text(&mut argv, &["--proc"]),
            Source::Sysctls | Source::Alias(_) | Source::Shown => continue,
            Source::Devices => text(&mut argv, &["--dev"]),
            Source::Memory { max_bytes } => text(&mut argv, &["--size", &max_bytes.to_string(), "--tmpfs"]),
        }
        text(&mut argv, &[&mount.target]);
    }
    for (path, target) in layout.symlinks.iter().filter(|_| is_bare) {
        text(&mut argv, &["--symlink", target, path]);
    }
    for (index, path) in layout.probe_copies.iter().enumerate() {
        text(&mut argv, &["--perms", "0555", "--file", &(descriptor::FIRST_FILE + index).to_string(), path]);
    }
    let around_probe = (!layout.probe_copies.is_empty()).then_some(PROBE_MOUNT);
    for filled in ["/dev"].into_iter().chain(if is_bare { Some("/") } else { around_probe }) {
        text(&mut argv, &["--remount-ro", filled]);
    }
    text(&mut argv, &["--chdir", "/"]);
    text(&mut argv, &["--", &format!("/proc/self/fd/{}", descriptor::INIT)]);
    argv
}
