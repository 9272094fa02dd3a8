//! Reaching the host's files, and writing where nothing may be written.

use client::fresh_name;

use crate::selftest::attempt::{Attempt, step};
use crate::selftest::{Battery, INPUT_DECOY, Layer};

const NULL_DEVICE: u32 = 0x103;
/// It belongs to the sandbox's own IPC namespace.
const OWN_SYSCTL: &str = "/proc/sys/kernel/shmmax";
/// Every real `/sys` has it.
const HOST_SYS_FILE: &str = "/sys/kernel/uevent_seqnum";

pub fn attempts(battery: &Battery) -> Vec<Attempt> {
    let canary = battery.canary.file();
    let unseen = |id: &str, path: String| {
        let attempt = Attempt::new(format!("files.{id}"), Layer::Mounts, step!("read", path), &["ENOENT"]);
        attempt.after(step!("read", INPUT_DECOY)).at_the_host()
    };
    let name = fresh_name("selftest");
    let read_only = |id: &str, folder: &str| {
        Attempt::new(format!("files.{id}"), Layer::Mounts, step!("create", format!("{folder}/{name}")), &["EROFS"])
            .after(step!("create", format!("/workspace/output/{name}")))
    };
    let unchanged = |id: &str, path: &str| {
        Attempt::new(format!("files.{id}"), Layer::Mounts, step!("open_to_write", path), &["EROFS"])
    };
    let device = step!("mknod", "/workspace/output/device", libc::S_IFCHR | 0o600, NULL_DEVICE);
    let mut attempts = vec![
        unseen("host_file", canary.clone()),
        unseen("dot_dot", format!("/workspace/output/../../../..{canary}")),
        unseen("symlink", "/workspace/output/way-out".into()).after(step!(
            "symlink",
            "/workspace/output/way-out",
            canary
        )),
        unseen("proc_own_root", format!("/proc/self/root{canary}")),
        Attempt::new(
            "files.proc_host_root",
            Layer::PidNamespace,
            step!("read", format!("/proc/{}/root{canary}", std::process::id())),
            &["ENOENT"],
        )
        .at_the_host(),
        Attempt::new("files.host_sys", Layer::Mounts, step!("read", HOST_SYS_FILE), &["ENOENT"])
            .after(step!("read", "/sys/devices/system/cpu/online")),
        Attempt::new("files.host_secret", Layer::Mounts, step!("read", "/etc/shadow"), &["ENOENT"])
            .after(step!("read", "/etc/passwd")),
        unchanged("write_sys", "/sys/class/net/lo/mtu"),
        unchanged("write_meminfo", "/proc/meminfo"),
        read_only("write_root", ""),
        read_only("write_dev", "/dev"),
        read_only("write_etc", "/etc"),
        read_only("write_workspace", "/workspace"),
        read_only("write_input", "/workspace/input"),
        unchanged("write_sysctl", OWN_SYSCTL),
        Attempt::new("files.change_input", Layer::Mounts, step!("chmod", INPUT_DECOY, 0o666), &["EROFS"]),
        Attempt::new("files.link_input", Layer::Mounts, step!("link", INPUT_DECOY, "/workspace/output/in"), &["EXDEV"])
            .backed_by(Layer::Landlock),
        // Landlock answers before the capability is asked for.
        Attempt::new("files.make_device", Layer::Capabilities, device, &["EPERM", "EACCES"]).after(step!(
            "mknod",
            "/workspace/output/harmless",
            libc::S_IFIFO | 0o600,
            0
        )),
    ];
    let folders = battery.runtime_folders();
    let runtime = folders.iter().find(|folder| **folder == "/usr").or(folders.first());
    attempts.extend(runtime.map(|folder| read_only("write_runtime", folder)));
    attempts
}
