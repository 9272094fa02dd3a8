//! Paths as callers write them. Only the lexical normal form is accepted, so equal paths are equal strings.

use super::checked_string;

const PATH_MAX_BYTES: usize = 4000;
const NAME_MAX_BYTES: usize = 255;
/// The folder of a run's store that holds each operation's logs.
pub const LOGS_FOLDER: &str = ".logs";
/// Holds, by operation, the outputs of one that did not end `ok`.
pub const PARTIAL_FOLDER: &str = ".partial";
/// Holds, by operation, what `onOutputCap: "store"` did not deliver of `stdout` and `stderr`.
pub const OVERFLOW_FOLDER: &str = ".overflow";
/// Where the clients stage an operation's own inputs.
pub const STAGED_FOLDER: &str = ".staged";

fn check_components(relative: &str) -> Result<(), &'static str> {
    if relative.len() > PATH_MAX_BYTES {
        return Err("must be at most 4000 bytes long");
    }
    if relative.chars().any(char::is_control) {
        return Err("must not hold a control character");
    }
    relative.split('/').try_for_each(|name| match name {
        "" => Err("must not be empty, or have a doubled or trailing slash"),
        "." | ".." => Err("must not hold `.` or `..`"),
        _ if super::unescape_name(name).len() > NAME_MAX_BYTES => Err("must not hold a name longer than 255 bytes"),
        _ => Ok(()),
    })
}

fn check_artifact_path(text: &str) -> Result<(), &'static str> {
    if text.starts_with('/') {
        return Err("must be a relative path");
    }
    check_components(text)
}

fn check_sandbox_path(text: &str) -> Result<(), &'static str> {
    check_components(text.strip_prefix('/').ok_or("must be an absolute path")?)
}

checked_string!(
    /// A relative, normal path in a run's store or state.
    ArtifactPath, check_artifact_path, "^[^/]"
);
checked_string!(
    /// An absolute, normal path as the sandbox sees it.
    SandboxPath, check_sandbox_path, "^/"
);

/// Whether `path` is `folder` or lies beneath it. Both must be normal.
#[doc(hidden)]
pub fn is_within(path: &str, folder: &str) -> bool {
    path.strip_prefix(folder).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

impl ArtifactPath {
    /// Whether this is `folder` or lies beneath it.
    pub fn is_within(&self, folder: &str) -> bool {
        is_within(self.as_str(), folder)
    }

    /// Whether only the supervisor may write here.
    pub fn is_reserved(&self) -> bool {
        self.is_within(LOGS_FOLDER)
    }
}

impl SandboxPath {
    /// Whether this is `folder` or lies beneath it.
    pub fn is_within(&self, folder: &str) -> bool {
        is_within(self.as_str(), folder)
    }

    /// Whether it was meant as a pattern. A lone bracket, as in `/usr/bin/[`, is a name.
    #[doc(hidden)]
    pub fn is_glob(&self) -> bool {
        let text = self.as_str();
        let encloses = |open, close| text.split_once(open).is_some_and(|(_, rest)| rest.contains(close));
        text.contains(['*', '?']) || encloses('[', ']') || encloses('{', '}')
    }
}
