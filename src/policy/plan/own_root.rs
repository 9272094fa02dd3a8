//! A root that one sandbox has to itself and may change, and the stored layers that it may start from.

use std::path::PathBuf;

use protocol::wire::{Digest, ImageName, ImageUser, SnapshotId};
use serde::{Deserialize, Serialize};

use super::etc;
use crate::SANDBOX_ID;

/// The supervisor's files in such a root. It is a mount, so that it cannot be moved aside.
pub const TOOL_FOLDER: &str = "/.sandbox";
pub const TOOL_PATH: &str = "/.sandbox/tool";
pub const USER: &str = "user";
pub const HOME: &str = "/home/user";
/// Each file that covers one of a runtime's `/etc`.
pub const COVERS: [(&str, &str); 2] = [("/.sandbox/passwd", "/etc/passwd"), ("/.sandbox/group", "/etc/group")];
/// An image with this folder has dpkg.
pub const DPKG_SETTINGS: &str = "etc/dpkg/dpkg.cfg.d";

/// What a sandbox's `/` is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum RootPlan {
    /// Read-only, with nothing but the runtime and the workspace.
    #[default]
    Bare,
    /// Its own, with the runtime mounted in it.
    OnRuntime,
    /// Its own, with no runtime. Its programs see themselves as this user.
    OnImage { uid: u32, gid: u32 },
}

impl RootPlan {
    pub fn is_own(self) -> bool {
        self != Self::Bare
    }

    pub fn is_image(self) -> bool {
        matches!(self, Self::OnImage { .. })
    }

    /// The uid and the gid that the sandbox sees as its own.
    pub fn ids(self) -> [u32; 2] {
        match self {
            Self::OnImage { uid, gid } => [uid, gid],
            Self::Bare | Self::OnRuntime => [SANDBOX_ID; 2],
        }
    }
}

/// An image or a snapshot, as a sandbox starts from it.
#[derive(Clone, Debug)]
pub struct Base {
    /// Holds each layer under its number.
    pub folder: PathBuf,
    /// Lowest first.
    pub layers: Vec<i64>,
    pub image: Option<ImageSettings>,
    pub snapshot: Option<(SnapshotId, Digest)>,
}

/// All of an image but its files.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ImageSettings {
    pub name: ImageName,
    pub digest: Digest,
    pub content_digest: Digest,
    /// How many of the lowest layers are its own.
    pub layers: usize,
    pub environment: Vec<String>,
    pub working_dir: Option<String>,
    pub user: ImageUser,
    pub has_dpkg: bool,
}

impl ImageSettings {
    pub fn variables(&self) -> impl Iterator<Item = (&str, &str)> {
        self.environment.iter().filter_map(|variable| variable.split_once('='))
    }

    /// The files that a sandbox gets in this image's `/etc`. Variables would not last through `sudo`.
    pub fn additions(&self) -> impl Iterator<Item = (String, String)> + use<> {
        let for_dpkg = [
            // apt would check that it has become its own user.
            ("/etc/apt/apt.conf.d/00sandbox", "APT::Sandbox::User \"root\";\n".to_owned()),
            // To sync a read-only file, dpkg would open it for writing.
            ("/etc/dpkg/dpkg.cfg.d/00sandbox", "force-unsafe-io\n".to_owned()),
        ];
        let files = self.has_dpkg.then_some(for_dpkg).into_iter().flatten().chain([("/etc/hosts", etc::hosts())]);
        files.map(|(path, content)| (path.to_owned(), content))
    }

    pub fn home(&self) -> &str {
        let named = self.variables().filter(|(name, value)| *name == "HOME" && value.starts_with('/')).last();
        named.map_or(&self.user.home, |(_, value)| value)
    }
}

impl Base {
    pub fn plan(&self) -> RootPlan {
        let on_image = |image: &ImageSettings| RootPlan::OnImage { uid: image.user.uid, gid: image.user.gid };
        self.image.as_ref().map_or(RootPlan::OnRuntime, on_image)
    }
}

/// The files beside the tool.
pub fn tool_files() -> [(&'static str, String); 3] {
    [
        ("passwd", etc::users(USER, HOME)),
        ("group", etc::groups(USER)),
        (etc::NODE_PROXY, etc::NODE_PROXY_SCRIPT.to_owned()),
    ]
}
