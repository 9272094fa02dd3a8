//! What `build.rs` recorded and embedded.

pub const VERSION: &str = env!("CARGO_PKG_VERSION");
/// A hash of the sources, the lock file, the policy and the embedded programs.
pub const BUILD_ID: &str = env!("BUILD_ID");
/// The bubblewrap that a packaged build was made with, and its hash.
pub const BWRAP_PATH: Option<&str> = option_env!("RECORDED_BWRAP_PATH");
pub const BWRAP_HASH: Option<&str> = option_env!("RECORDED_BWRAP_HASH");

pub static SANDBOX_INIT: &[u8] = include_bytes!(concat!(env!("ZIG_PROGRAMS"), "/sandbox-init"));
pub static CAPABILITY_SHELL: &[u8] = include_bytes!(concat!(env!("ZIG_PROGRAMS"), "/capability-shell"));
pub static PROBE: &[u8] = include_bytes!(concat!(env!("ZIG_PROGRAMS"), "/probe"));
pub static TOOL: &[u8] = include_bytes!(concat!(env!("ZIG_PROGRAMS"), "/tool"));

pub fn build_id() -> protocol::wire::Digest {
    BUILD_ID.parse().expect("build.rs writes a hash")
}
