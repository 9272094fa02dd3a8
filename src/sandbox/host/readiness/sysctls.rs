//! The kernel's settings by which a payload could stop the host, or reach a handler that runs as root.
//!
//! They can change at any time, so every dispatch reads them. `nixos/module/assertions.nix` refuses the same values.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::LazyLock;

use protocol::wire::Check;

const NAME: &str = "kernelSettings";

/// A detail and its fix.
type Finding = (String, String);

struct Hazard {
    check: &'static str,
    sysctl: &'static str,
    is_unsafe: fn(&str) -> bool,
    effect: &'static str,
    /// `None` means to set it to 0.
    fix: Option<&'static str>,
}

const fn unless_zero(sysctl: &'static str, effect: &'static str) -> Hazard {
    Hazard { check: NAME, sysctl, is_unsafe: |value| value != "0", effect, fix: None }
}

/// A payload can set off each of these.
const FATAL: [Hazard; 6] = [
    unless_zero("vm.panic_on_oom", "a payload that runs out of memory can panic the host"),
    unless_zero("kernel.hung_task_panic", "a payload that waits on its throttled disk can panic the host"),
    unless_zero("kernel.panic_on_warn", "a payload that provokes a kernel warning panics the host"),
    unless_zero("kernel.warn_limit", "a payload that provokes kernel warnings panics the host"),
    Hazard {
        is_unsafe: |value| value == "2",
        ..unless_zero("vm.overcommit_memory", "a payload can reserve all of the host's memory without using any")
    },
    // A pipe or a file heeds the core limit of 1. A socket heeds none.
    Hazard {
        check: "coreLimit",
        sysctl: "kernel.core_pattern",
        is_unsafe: |pattern| pattern.starts_with('@'),
        effect: "a socket would get every payload's dump",
        fix: Some(
            "set the sysctl kernel.core_pattern to a file name or a pipe. systemd 262 sets the socket at each boot: run \
             `systemctl stop systemd-coredumpd && systemctl mask systemd-coredumpd systemd-coredump-register`",
        ),
    },
];

/// These take a fault of the kernel's, which load makes more likely.
const RISKY: [Hazard; 2] = [
    unless_zero("kernel.softlockup_panic", "a long stall in the kernel panics the host"),
    unless_zero("kernel.panic_on_rcu_stall", "a long stall in the kernel panics the host"),
];

/// Kept open, which makes a look cost a microsecond. A kernel without a setting has no such hazard.
static FATAL_FILES: LazyLock<Vec<Option<File>>> = LazyLock::new(|| FATAL.iter().map(Hazard::open).collect());

impl Hazard {
    fn open(&self) -> Option<File> {
        File::open(format!("/proc/sys/{}", self.sysctl.replace('.', "/"))).ok()
    }

    /// `None` unless `file` holds an unsafe value.
    fn found_in(&self, file: Option<&File>) -> Option<Finding> {
        let mut buffer = [0; 256];
        let length = file?.read_at(&mut buffer, 0).ok()?;
        let (value, Self { sysctl, effect, .. }) = (String::from_utf8_lossy(&buffer[..length]), self);
        let to_zero = || format!("run `sysctl -w {sysctl}=0`, and keep it so in /etc/sysctl.d");
        let explain =
            |value| (format!("{sysctl} is {value}, so {effect}"), self.fix.map_or_else(to_zero, str::to_owned));
        Some(value.trim()).filter(|value| (self.is_unsafe)(value)).map(explain)
    }
}

fn fatal() -> impl Iterator<Item = (&'static str, Finding)> {
    let hazards = FATAL.iter().zip(&*FATAL_FILES);
    hazards.filter_map(|(hazard, file)| Some((hazard.check, hazard.found_in(file.as_ref())?)))
}

/// The name of a check that would fail now. Cheap enough for every operation.
pub fn obstacle() -> Option<&'static str> {
    fatal().next().map(|(check, _)| check)
}

/// The check of that name, if a setting fails it.
pub(super) fn failure(name: &str) -> Option<Check> {
    let found = fatal().filter(|(check, _)| *check == name).map(|(_, finding)| finding);
    joined(found).map(|(detail, fix)| Check::failed(name, detail, fix))
}

pub fn check() -> Check {
    let risky = RISKY.iter().filter_map(|hazard| hazard.found_in(hazard.open().as_ref()));
    failure(NAME)
        .or_else(|| joined(risky).map(|(detail, fix)| Check::warning(NAME, detail, fix)))
        .unwrap_or_else(|| Check::passed(NAME, "none lets a payload stop the host"))
}

fn joined(findings: impl Iterator<Item = Finding>) -> Option<Finding> {
    findings.reduce(|all, one| (format!("{}; {}", all.0, one.0), format!("{}; {}", all.1, one.1)))
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    fn found(sysctl: &str, value: &str) -> Option<Finding> {
        let mut file = tempfile::tempfile().unwrap();
        writeln!(file, "{value}").unwrap();
        FATAL.iter().find(|hazard| hazard.sysctl == sysctl).unwrap().found_in(Some(&file))
    }

    #[test]
    fn the_defaults_of_distributions_pass() {
        for pattern in ["core", "|/usr/lib/systemd/systemd-coredump %P %u", "|/usr/share/apport/apport -p%p", ""] {
            assert_eq!(found("kernel.core_pattern", pattern), None);
        }
        assert_eq!(found("vm.overcommit_memory", "1"), None);
        for hazard in &FATAL {
            assert_eq!((found(hazard.sysctl, "0"), hazard.found_in(None)), (None, None));
        }
    }

    #[test]
    fn systemds_socket_has_a_fix_that_outlasts_a_boot() {
        let (detail, fix) = found("kernel.core_pattern", "@@/run/systemd/coredumpd/kernel").unwrap();
        assert!(detail.contains("a socket") && fix.contains("mask systemd-coredumpd systemd-coredump-register"));
    }
}
