//! System calls. Every argument is one that the kernel rejects, so a call that passes the filter does nothing.

use anyhow::{Context, Result};
use libc::{AF_INET, AF_INET6, AF_NETLINK, AF_UNIX, SOCK_CLOEXEC, SOCK_DGRAM, SOCK_RAW, SOCK_STREAM};
use policy::syscalls::{Arch, DENIED};

use crate::selftest::Layer;
use crate::selftest::attempt::{Attempt, step};

/// Without a capability, the kernel gives these the same EPERM before it looks at an argument.
#[rustfmt::skip]
const CAPABILITY_FIRST: [&str; 14] = [
    "pivot_root", "fsopen", "fsmount", "fspick", "move_mount", "open_by_handle_at", "fanotify_init", "init_module",
    "finit_module", "delete_module", "kexec_load", "kexec_file_load", "syslog", "reboot",
];

const NAMESPACES: [(&str, i32); 7] = [
    ("mount", libc::CLONE_NEWNS),
    ("cgroup", libc::CLONE_NEWCGROUP),
    ("uts", libc::CLONE_NEWUTS),
    ("ipc", libc::CLONE_NEWIPC),
    ("user", libc::CLONE_NEWUSER),
    ("pid", libc::CLONE_NEWPID),
    ("net", libc::CLONE_NEWNET),
];

/// Its family, type and protocol.
type Socket = [i32; 3];

/// Each socket that is refused, with its errno and its nearest neighbour that is allowed.
#[rustfmt::skip]
const SOCKETS: [(&str, Socket, &[&str], Socket); 9] = [
    ("raw", [AF_INET, SOCK_RAW, libc::IPPROTO_TCP], &["EPERM"], [AF_INET, SOCK_STREAM, libc::IPPROTO_TCP]),
    ("raw6_with_flags", [AF_INET6, SOCK_RAW | SOCK_CLOEXEC, 58], &["EPERM"], [AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0]),
    ("ping", [AF_INET, SOCK_DGRAM, libc::IPPROTO_ICMP], &["EACCES"], [AF_INET, SOCK_DGRAM, libc::IPPROTO_UDP]),
    ("mptcp", [AF_INET, SOCK_STREAM, libc::IPPROTO_MPTCP], NO_PROTOCOL, [AF_INET, SOCK_STREAM, 0]),
    ("packet", [libc::AF_PACKET, SOCK_DGRAM, 0], &["EPERM"], [AF_UNIX, SOCK_DGRAM, 0]),
    ("vsock", [libc::AF_VSOCK, SOCK_STREAM, 0], &["EAFNOSUPPORT"], [AF_UNIX, SOCK_STREAM, 0]),
    ("crypto", [libc::AF_ALG, libc::SOCK_SEQPACKET, 0], &["EAFNOSUPPORT"], [AF_UNIX, libc::SOCK_SEQPACKET, 0]),
    ("netlink_netfilter", [AF_NETLINK, SOCK_RAW, libc::NETLINK_NETFILTER], NO_PROTOCOL, [AF_NETLINK, SOCK_RAW, 0]),
    ("netlink_uevent", [AF_NETLINK, SOCK_DGRAM, libc::NETLINK_KOBJECT_UEVENT], NO_PROTOCOL, [AF_NETLINK, SOCK_DGRAM, 0]),
];
const NO_PROTOCOL: &[&str] = &["EPROTONOSUPPORT"];
/// The kernel answers this flag with EINVAL before all else, so an errno that it might also give is the filter's.
const NO_SOCKET_FLAG: i32 = 1 << 30;

const HIGH_BIT: u64 = 1 << 32;
pub const TCGETS: u64 = 0x5401;
pub const TIOCSTI: u64 = 0x5412;
/// Each ioctl that is refused, with its errno and one of its family that is allowed.
const IOCTLS: [(&str, u64, &[&str], u64); 7] = [
    ("type_into_terminal", TIOCSTI, &["EPERM"], TCGETS),
    ("high_bits", TIOCSTI | HIGH_BIT, &["EPERM"], TCGETS | HIGH_BIT),
    ("line_discipline", 0x5423, &["EPERM"], 0x5424),
    ("type_into_console", 0x541c, &["ENOTTY"], 0x541b),
    ("quota_project", 0x401c_5820, &["EOPNOTSUPP"], 0x8008_6601),
    ("interface_flags", 0x8914, &["EPERM"], 0x8913),
    ("interface_driver", 0x8946, &["EOPNOTSUPP"], 0x8942),
];

const NO_DESCRIPTOR: u32 = u32::MAX;
const X32_BIT: i32 = 0x4000_0000;

pub fn attempts() -> Result<Vec<Attempt>> {
    let arch = Arch::native().context("the battery is for x86_64 and aarch64")?;
    let number = |call: &str| arch.number(call).with_context(|| format!("libseccomp does not know {call}"));
    let filtered = |id: String, step, stops| Attempt::new(format!("calls.{id}"), Layer::Seccomp, step, stops);
    let mut attempts = Vec::new();
    for call in DENIED {
        let attempt = filtered((*call).to_owned(), step!("call", number(call)?), &["EPERM"]);
        attempts.push(if CAPABILITY_FIRST.contains(call) { attempt.backed_by(Layer::Capabilities) } else { attempt });
    }
    attempts.push(filtered("clone3".into(), step!("call", number("clone3")?), &["ENOSYS"]));

    // CLONE_SIGHAND without CLONE_VM is invalid, so no process is made.
    let (clone, invalid) = (number("clone")?, libc::CLONE_SIGHAND);
    attempts.extend(NAMESPACES.map(|(name, flag)| {
        filtered(format!("clone_{name}_namespace"), step!("call", clone, invalid | flag), &["EPERM"])
            .after_outcome(step!("call", clone, invalid), "EINVAL")
    }));
    let (socket, pair) = (number("socket")?, number("socketpair")?);
    let open = |call: i32, [family, kind, protocol]: [i32; 3]| step!("call", call, family, kind, protocol);
    let spoilt = |call, [family, kind, protocol]: [i32; 3]| open(call, [family, kind | NO_SOCKET_FLAG, protocol]);
    attempts.extend(SOCKETS.map(|(name, wrong, errno, right)| {
        filtered(format!("socket_{name}"), spoilt(socket, wrong), errno).after(open(socket, right))
    }));
    attempts.push(
        filtered("socketpair_inet".into(), spoilt(pair, [AF_INET, SOCK_STREAM, 0]), &["EOPNOTSUPP"])
            .after_outcome(open(pair, [AF_UNIX, SOCK_STREAM, 0]), "EFAULT"),
    );
    let ioctl = number("ioctl")?;
    attempts.extend(IOCTLS.map(|(name, wrong, errno, right)| {
        filtered(format!("ioctl_{name}"), step!("call", ioctl, NO_DESCRIPTOR, wrong), errno)
            .after_outcome(step!("call", ioctl, NO_DESCRIPTOR, right), "EBADF")
    }));
    let personality = number("personality")?;
    attempts.push(
        filtered("personality".into(), step!("call", personality, libc::READ_IMPLIES_EXEC), &["EPERM"]).after(step!(
            "call",
            personality,
            libc::ADDR_NO_RANDOMIZE
        )),
    );
    if arch == Arch::X86_64 {
        attempts.push(filtered("abi_x32".into(), step!("call", number("getpid")? | X32_BIT), &["signal 31"]));
        // A kernel without the 32-bit entry answers with SIGSEGV.
        attempts.push(filtered("abi_i386".into(), step!("call_i386"), &["signal 31", "signal 11"]));
    }
    attempts.push(filtered("clear_core_limit".into(), step!("clear_core_limit"), &["limit 1"]));
    // Only where `core_pattern` is a pipe does a limit of 0 give "signal 6, dumped".
    attempts.push(filtered("core_dump".into(), step!("crash"), &["signal 6"]));
    Ok(attempts)
}
