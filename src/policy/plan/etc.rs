//! The generated files of a sandbox's `/etc`.

use super::bwrap::HOSTNAME;
use super::mounts::TMP;
use crate::SANDBOX_ID;

/// The script that `NODE_OPTIONS` names under proxy-only.
pub const NODE_PROXY: &str = "node-proxy.cjs";
/// The one of `files` that a runtime may take from the host instead.
pub const GIT_CONFIG: &str = "gitconfig";
/// Links that are made unless the runtime took the host's file. Programs read the zone's name from the link.
pub const DEFAULT_LINKS: [(&str, &str); 2] =
    [("localtime", "/usr/share/zoneinfo/Etc/UTC"), ("mtab", "../proc/self/mounts")];
/// Likewise, files of one line.
pub const DEFAULT_LINES: [(&str, &str); 2] = [("hostname", HOSTNAME), ("timezone", "Etc/UTC")];

/// Each file's name and content. `nobody` owns whatever belongs to a host user, as the sandbox sees it.
pub fn files() -> [(&'static str, String); 6] {
    let (id, home) = (SANDBOX_ID, TMP);
    let users = format!(
        "root:x:0:0:root:/nonexistent:/bin/false\n\
         sandbox:x:{id}:{id}:sandbox:{home}:/bin/sh\n\
         nobody:x:65534:65534:nobody:/nonexistent:/bin/false\n"
    );
    [
        ("passwd", users),
        (NODE_PROXY, include_str!("node_proxy.cjs").to_owned()),
        // Inputs belong to another user, and git would refuse a repository among them.
        (GIT_CONFIG, "[safe]\n\tdirectory = *\n".to_owned()),
        ("group", format!("root:x:0:\nsandbox:x:{id}:\nnogroup:x:65534:\n")),
        ("hosts", format!("127.0.0.1 localhost\n127.0.0.1 {HOSTNAME}\n::1 localhost ip6-localhost\n")),
        ("nsswitch.conf", "passwd: files\ngroup: files\nhosts: files\nprotocols: files\nservices: files\n".to_owned()),
    ]
}
