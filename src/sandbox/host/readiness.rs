//! The checks of kernel primitives that need no sandbox. Each uses the primitive, and names the usual cause.

pub mod sysctls;

use std::fs;

use nix::sys::resource::{Resource, getrlimit};
use policy::plan::seccomp::Arch;
use protocol::wire::Check;
use sys::kernel::{try_namespaces, try_seccomp};

use super::assets::Bwrap;

/// Each kind by its name under `/proc/PID/ns`, which is also its name in `user.max_*_namespaces`.
pub const NAMESPACES: [(&str, libc::c_int); 7] = [
    ("user", libc::CLONE_NEWUSER),
    ("mnt", libc::CLONE_NEWNS),
    ("pid", libc::CLONE_NEWPID),
    ("ipc", libc::CLONE_NEWIPC),
    ("uts", libc::CLONE_NEWUTS),
    ("cgroup", libc::CLONE_NEWCGROUP),
    ("net", libc::CLONE_NEWNET),
];

const APPARMOR: &str = "kernel.apparmor_restrict_unprivileged_userns";
const APPARMOR_PROFILE: &str = "/etc/apparmor.d/sandbox-supervisor";

fn sysctl(name: &str) -> Option<String> {
    fs::read_to_string(format!("/proc/sys/{}", name.replace('.', "/"))).ok().map(|value| value.trim().to_owned())
}

pub fn architecture() -> Check {
    match Arch::native() {
        Some(_) => Check::passed("architecture", std::env::consts::ARCH),
        None => Check::failed("architecture", "there is no seccomp filter for it", "use an x86_64 or aarch64 host"),
    }
}

pub fn namespaces(uid: Option<u32>) -> Check {
    let all = NAMESPACES.iter().fold(0, |flags, (_, flag)| flags | flag);
    let Err(error) = try_namespaces(uid, all) else {
        return Check::passed("namespaces", "made user, mount, pid, IPC, UTS, cgroup and network namespaces");
    };
    let refused = NAMESPACES.iter().find(|(_, flag)| try_namespaces(uid, libc::CLONE_NEWUSER | flag).is_err());
    let kind = refused.map_or("user", |(kind, _)| kind);
    let limit = format!("user.max_{kind}_namespaces");
    let fix = if error.kind() == std::io::ErrorKind::StorageFull {
        format!("raise the sysctl {limit}, which is {}", sysctl(&limit).unwrap_or_default())
    } else if sysctl("kernel.unprivileged_userns_clone").as_deref() == Some("0") {
        "set the sysctl kernel.unprivileged_userns_clone to 1".to_owned()
    } else {
        sandbox_fix()
    };
    Check::failed("namespaces", format!("cannot make a {kind} namespace: {error}"), fix)
}

/// What most often keeps bubblewrap from building a sandbox.
pub fn sandbox_fix() -> String {
    if sysctl(APPARMOR).as_deref() == Some("1") {
        return apparmor_fix();
    }
    let fix = if sysctl("vm.memfd_noexec").as_deref() == Some("2") {
        "set the sysctl vm.memfd_noexec to 1 or 0: the sandbox's first programs run from sealed memory files"
    } else {
        "run on a dedicated host, not in a container, and keep the unit free of RestrictNamespaces, ProcSubset, \
         RestrictSUIDSGID, ProtectHostname, ProtectKernelTunables, ProtectKernelLogs and ProtectControlGroups"
    };
    fix.to_owned()
}

/// The profile is for this binary, and bubblewrap inherits it. One for bubblewrap's path would not cover our own
/// check, nor a bubblewrap that is started by descriptor in another mount namespace.
fn apparmor_fix() -> String {
    let binary = std::env::current_exe().unwrap_or_default();
    format!(
        "AppArmor limits user namespaces. Write `abi <abi/4.0>, profile sandbox-supervisor {binary:?} \
         flags=(unconfined) {{ userns, }}` to {APPARMOR_PROFILE}, run `apparmor_parser -r {APPARMOR_PROFILE}` and start \
         the supervisor again. Or lift the limit for all: `sysctl -w {APPARMOR}=0`, and keep it so in /etc/sysctl.d"
    )
}

pub fn seccomp() -> Check {
    match try_seccomp() {
        Ok(()) => Check::passed("seccomp", "a filter was loaded and refused a call"),
        Err(error) => Check::failed("seccomp", error.to_string(), "use a kernel with CONFIG_SECCOMP_FILTER"),
    }
}

pub fn landlock(abi: Option<u32>, switched_on: bool) -> Check {
    match abi {
        _ if !switched_on => {
            Check::failed("landlock", "it is switched off in the configuration", "remove `landlock = false`")
        }
        Some(1) => Check::warning("landlock", "ABI 1 refuses every rename between folders", "use Linux 5.19 or later"),
        Some(abi) => Check::passed("landlock", format!("ABI {abi}")),
        None => Check::warning(
            "landlock",
            "kernel_unsupported: only argv[0] is checked against the allowlist, and not what it starts",
            "use a kernel with Landlock, and add `landlock` to its lsm= list",
        ),
    }
}

pub fn may_set_core_limit() -> bool {
    getrlimit(Resource::RLIMIT_CORE).is_ok_and(|(_, hard)| hard >= 1)
}

/// A piped `core_pattern` hands a dump to a root process unless the limit is exactly 1. A socket heeds no limit.
pub fn core_limit() -> Check {
    if let Some(socket) = sysctls::failure("coreLimit") {
        socket
    } else if may_set_core_limit() {
        Check::passed("coreLimit", "a payload's core limit can be set to 1, which stops even piped dumps")
    } else {
        Check::failed("coreLimit", "the daemon's hard core limit is 0", "raise it to 1 or more (LimitCORE=1)")
    }
}

pub fn bwrap_version(bwrap: &Bwrap) -> Check {
    let found = format!("{} is bubblewrap {}", bwrap.path, bwrap.version);
    if bwrap.is_at_least(12) {
        return Check::passed("bwrapVersion", found);
    }
    let detail = format!("{found}, which follows symlinks while it builds a sandbox");
    Check::failed("bwrapVersion", detail, "install bubblewrap 0.12.0 or later, as scripts/setup does")
}
