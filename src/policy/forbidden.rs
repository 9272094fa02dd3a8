//! What no sandbox is shown, whatever a manifest asks.

use protocol::wire::is_within;

/// Nothing at, under or around these is bound.
const TREES: [(&str, &str); 14] = [
    ("/home", "a home"),
    ("/root", "a home"),
    ("/var/home", "a home"),
    ("/boot", "the host's /boot"),
    ("/dev", "the host's /dev"),
    ("/etc", "the host's /etc (name single entries in `etc`)"),
    ("/proc", "the host's /proc"),
    ("/sys", "the host's /sys"),
    ("/run", "the host's /run"),
    ("/var/run", "the host's /run"),
    ("/var/lib/docker", "a container engine's folder"),
    ("/var/lib/containerd", "a container engine's folder"),
    ("/var/lib/kubelet", "a container engine's folder"),
    ("/nix/var", "the Nix daemon's folder"),
];

/// Nothing with one of these names in its path is bound.
const NAMES: [(&str, &str); 14] = [
    (".ssh", "a folder of SSH keys"),
    (".gnupg", "a folder of keys"),
    (".netrc", "a file of credentials"),
    (".aws", "a folder of cloud credentials"),
    (".azure", "a folder of cloud credentials"),
    (".oci", "a folder of cloud credentials"),
    (".config", "a folder that holds cloud credentials"),
    (".kube", "a folder of cloud credentials"),
    (".docker", "a folder of registry credentials"),
    ("docker.sock", "a container engine's socket"),
    ("containerd.sock", "a container engine's socket"),
    ("crio.sock", "a container engine's socket"),
    ("podman.sock", "a container engine's socket"),
    ("unix.socket", "a container engine's socket"),
];

const GENERATED_ETC: [&str; 5] = ["passwd", "group", "hosts", "nsswitch.conf", "resolv.conf"];
const SECRET_ETC: [&str; 11] = [
    "shadow",
    "gshadow",
    "sudoers",
    "sudoers.d",
    "ssh",
    "ssl/private",
    "machine-id",
    "credstore",
    "kubernetes",
    "docker",
    "sandbox-supervisor",
];

/// Whether one of two normal paths holds the other.
pub fn overlap(one: &str, other: &str) -> bool {
    one == "/" || other == "/" || is_within(one, other) || is_within(other, one)
}

/// What a host path would expose, if it must not be bound.
pub fn source(path: &str) -> Option<&'static str> {
    let tree = TREES.iter().find(|(tree, _)| overlap(path, tree));
    let name = || NAMES.iter().find(|(name, _)| path.split('/').any(|part| part == *name));
    tree.or_else(name).map(|(_, what)| *what)
}

/// The names that must not stand directly in a folder that is bound.
pub fn names() -> impl Iterator<Item = (&'static str, &'static str)> {
    NAMES.into_iter()
}

/// What an entry of the host's `/etc` would expose, if it must not be copied.
pub fn etc_entry(entry: &str) -> Option<&'static str> {
    let among = |list: &[&str]| list.iter().any(|listed| overlap(entry.trim_end_matches('-'), listed));
    let generated = among(&GENERATED_ETC).then_some("the host's copy of a generated file");
    generated.or(among(&SECRET_ETC).then_some("an entry that holds the host's secrets"))
}
