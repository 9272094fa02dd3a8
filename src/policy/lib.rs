//! What may run, and under which limits. Pure: nothing here touches the host.

pub mod admission;
pub mod egress;
pub mod forbidden;
pub mod limits;
pub mod manifest;
pub mod mistake;
pub mod plan;
#[cfg(test)]
mod properties;
pub mod syscalls;
mod validation;

/// The folder that holds an operation's roots, as the sandbox sees it.
pub const WORKSPACE: &str = "/workspace";
/// The uid and gid that a payload sees as its own, and that owns a run's state on disk.
pub const SANDBOX_ID: u32 = 65532;

/// One of the folders of `/workspace`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Root {
    Input,
    Output,
    Logs,
    Tmp,
    State,
}

impl Root {
    pub const ALL: [Self; 5] = [Self::Input, Self::Output, Self::Logs, Self::Tmp, Self::State];

    pub fn path(self) -> &'static str {
        match self {
            Self::Input => "/workspace/input",
            Self::Output => "/workspace/output",
            Self::Logs => "/workspace/logs",
            Self::Tmp => "/workspace/tmp",
            Self::State => "/workspace/state",
        }
    }

    pub fn name(self) -> &'static str {
        &self.path()[WORKSPACE.len() + 1..]
    }
}

#[cfg(test)]
mod tests;
#[cfg(test)]
mod verifier_tests;
