//! The generated files of a sandbox's `/etc`.

use super::bwrap::HOSTNAME;
use super::mounts::TMP;
use crate::SANDBOX_ID;

/// The script that `NODE_OPTIONS` names under proxy-only.
pub const NODE_PROXY: &str = "node-proxy.cjs";
pub(super) const NODE_PROXY_SCRIPT: &str = include_str!("node_proxy.cjs");
/// The one of `files` that a runtime may take from the host instead.
pub const GIT_CONFIG: &str = "gitconfig";
/// Links that are made unless the runtime took the host's file. Programs read the zone's name from the link.
pub const DEFAULT_LINKS: [(&str, &str); 2] =
    [("localtime", "/usr/share/zoneinfo/Etc/UTC"), ("mtab", "../proc/self/mounts")];
/// Likewise, files of one line.
pub const DEFAULT_LINES: [(&str, &str); 2] = [("hostname", HOSTNAME), ("timezone", "Etc/UTC")];

/// `nobody` owns whatever belongs to a host user, as the sandbox sees it.
pub(super) fn users(name: &str, home: &str) -> String {
    format!(
        "root:x:0:0:root:/nonexistent:/bin/false\n\
         {name}:x:{SANDBOX_ID}:{SANDBOX_ID}:{name}:{home}:/bin/sh\n\
         nobody:x:65534:65534:nobody:/nonexistent:/bin/false\n"
    )
}

pub(super) fn groups(name: &str) -> String {
    format!("root:x:0:\n{name}:x:{SANDBOX_ID}:\nnogroup:x:65534:\n")
}

pub(super) fn hosts() -> String {
    format!("127.0.0.1 localhost\n127.0.0.1 {HOSTNAME}\n::1 localhost ip6-localhost\n")
}

/// Each file's name and content.
pub fn files() -> [(&'static str, String); 6] {
    [
        ("passwd", users("sandbox", TMP)),
        (NODE_PROXY, NODE_PROXY_SCRIPT.to_owned()),
        // Inputs belong to another user, and git would refuse a repository among them.
        (GIT_CONFIG, "[safe]\n\tdirectory = *\n".to_owned()),
        ("group", groups("sandbox")),
        ("hosts", hosts()),
        ("nsswitch.conf", "passwd: files\ngroup: files\nhosts: files\nprotocols: files\nservices: files\n".to_owned()),
    ]
}
