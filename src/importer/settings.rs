//! What is used of an image's configuration.

use anyhow::{Context, ensure};
use protocol::wire::Digest;
use serde::Deserialize;

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Settings {
    env: Option<Vec<String>>,
    working_dir: Option<String>,
    user: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Platform {
    os: String,
    architecture: String,
}

#[derive(Deserialize)]
struct Configuration {
    #[serde(flatten)]
    platform: Platform,
    config: Option<Settings>,
    rootfs: Root,
}

#[derive(Deserialize)]
struct Root {
    diff_ids: Option<Vec<Digest>>,
}

/// This machine's, by the name that images use.
pub fn architecture() -> &'static str {
    match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    }
}

impl Platform {
    pub fn runs_here(&self) -> bool {
        ["", "linux"].contains(&self.os.as_str()) && ["", architecture()].contains(&self.architecture.as_str())
    }
}

/// The settings, and the hash of each layer's tar.
pub fn read(document: &[u8]) -> anyhow::Result<(Settings, Vec<Digest>)> {
    let Configuration { platform, config, rootfs } =
        serde_json::from_slice(document).context("its configuration is not that of a container image")?;
    ensure!(
        platform.runs_here(),
        "it is for {}/{}, and this machine is linux/{}",
        platform.os,
        platform.architecture,
        architecture()
    );
    Ok((config.unwrap_or_default(), rootfs.diff_ids.unwrap_or_default()))
}

impl Settings {
    /// A bare name asks for the value of whoever starts the image, and a sandbox inherits none.
    pub fn environment(&self) -> Vec<String> {
        self.env.iter().flatten().filter(|variable| variable.contains('=')).cloned().collect()
    }

    pub fn working_dir(&self) -> Option<String> {
        self.working_dir.as_deref().filter(|folder| !folder.is_empty()).map(|folder| client::normal_path("/", folder))
    }

    pub fn user(&self) -> &str {
        self.user.as_deref().unwrap_or_default()
    }
}
