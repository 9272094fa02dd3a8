//! The machine that a sandbox seems to be: a small `/sys`, and the files of `/proc` that tell CPUs and memory.
//!
//! Programs size their pools and buffers by these. The host's figures would take them past the operation's limits.

use std::collections::BTreeMap;

use crate::limits::ProfileLimits;

pub const SYS: &str = "/sys";
/// Each generated file that is also mounted in `/proc`, and where.
pub const COVERS: [(&str, &str); 3] = [
    ("/sys/sandbox/cpuinfo", "/proc/cpuinfo"),
    ("/sys/sandbox/meminfo", "/proc/meminfo"),
    ("/sys/sandbox/stat", "/proc/stat"),
];
pub const CPU_FOLDER: &str = "devices/system/cpu";
const PERIOD_US: u64 = 100_000;
/// Lines of `/proc/meminfo` that programs expect to find.
const UNUSED_MEMORY: &str = "Buffers Cached SwapCached Active Inactive Active(anon) Inactive(anon) Active(file) \
    Inactive(file) SwapTotal SwapFree Dirty Writeback AnonPages Mapped Shmem Slab SReclaimable SUnreclaim Committed_AS";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Size {
    pub cpus: u64,
    pub memory_bytes: u64,
    pub tasks: u64,
}

impl Size {
    /// A pool of one worker for each CPU, with their helper threads, must fit the task limit.
    pub fn new(limits: &ProfileLimits, host_cpus: u64) -> Self {
        let cpus = limits.cpu_max.cpus().min(limits.pids_max / 4).min(host_cpus).max(1);
        Self { cpus, memory_bytes: limits.memory_max_bytes, tasks: limits.pids_max }
    }

    /// `RLIMIT_RSS`. Linux ignores it, but `sort` fills it with its buffer, and its files need memory too.
    pub fn resident_bytes(self) -> u64 {
        self.memory_bytes / 2
    }
}

/// What is shown of the host as it is.
#[derive(Debug, Default)]
pub struct Hardware {
    pub cpus: u64,
    /// The first processor's lines of `/proc/cpuinfo`.
    pub processor: String,
    /// The numbers that `getcpu` may return. Allocators index their tables by them.
    pub possible: String,
    /// For each cache of the first processor, its attributes.
    pub caches: Vec<Vec<(&'static str, String)>>,
    pub boot_time: u64,
}

/// Each file's content, by its path in `/sys`.
pub fn files(size: Size, hardware: &Hardware) -> BTreeMap<String, String> {
    let Size { cpus, memory_bytes, tasks } = size;
    let all = if cpus == 1 { "0".to_owned() } else { format!("0-{}", cpus - 1) };
    let mut files = BTreeMap::new();
    let mut add = |folder: &str, entries: &[(&str, &str)]| {
        files.extend(entries.iter().map(|(name, text)| (format!("{folder}/{name}"), format!("{text}\n"))));
    };
    add("sandbox", &[("cpuinfo", &cpuinfo(cpus, hardware)), ("stat", &stat(cpus, hardware))]);
    add("sandbox", &[("meminfo", &meminfo(memory_bytes))]);
    add("class/net/lo", &[("address", "00:00:00:00:00:00"), ("mtu", "65536"), ("operstate", "unknown")]);
    add(
        "fs/cgroup",
        &[
            ("cgroup.controllers", "cpu memory pids"),
            ("cpu.max", &format!("{} {PERIOD_US}", cpus * PERIOD_US)),
            ("cpu.weight", "100"),
            ("memory.high", "max"),
            ("memory.max", &memory_bytes.to_string()),
            ("pids.max", &tasks.to_string()),
        ],
    );
    add(CPU_FOLDER, &[("online", &all), ("present", &all), ("possible", &hardware.possible)]);
    for cpu in 0..cpus {
        let (number, alone) = (cpu.to_string(), mask(cpu..cpu + 1));
        add(
            &format!("{CPU_FOLDER}/cpu{cpu}/topology"),
            &[
                ("core_id", &number),
                ("core_siblings", &mask(0..cpus)),
                ("core_siblings_list", &all),
                ("physical_package_id", "0"),
                ("thread_siblings", &alone),
                ("thread_siblings_list", &number),
            ],
        );
        for (index, cache) in hardware.caches.iter().enumerate() {
            let attributes = cache.iter().map(|(name, value)| (*name, value.as_str()));
            let attributes: Vec<_> = attributes.chain([("shared_cpu_map", alone.as_str())]).collect();
            add(&format!("{CPU_FOLDER}/cpu{cpu}/cache/index{index}"), &attributes);
        }
    }
    files
}

/// A set of CPUs as the kernel writes it: words of 32 bits, the highest first.
fn mask(cpus: std::ops::Range<u64>) -> String {
    let word = |index: u64| (0..32).filter(|bit| cpus.contains(&(index * 32 + bit))).map(|bit| 1 << bit).sum::<u32>();
    (0..cpus.end.div_ceil(32)).rev().map(|index| format!("{:08x}", word(index))).collect::<Vec<_>>().join(",")
}

/// One socket, whose cores have one thread each.
fn cpuinfo(cpus: u64, hardware: &Hardware) -> String {
    let line = |cpu: u64, line: &str| {
        let name = line.split(':').next().unwrap_or_default();
        match name.trim_end() {
            "processor" | "core id" | "apicid" | "initial apicid" => format!("{name}: {cpu}\n"),
            "siblings" | "cpu cores" => format!("{name}: {cpus}\n"),
            "physical id" => format!("{name}: 0\n"),
            _ => format!("{line}\n"),
        }
    };
    let processor = |cpu| hardware.processor.lines().map(|text| line(cpu, text)).collect::<String>();
    (0..cpus).map(processor).collect::<Vec<_>>().join("\n")
}

fn stat(cpus: u64, hardware: &Hardware) -> String {
    // One idle tick each, because programs divide by the sum.
    let each: String = (0..cpus).map(|cpu| format!("cpu{cpu} 0 0 0 1 0 0 0 0 0 0\n")).collect();
    format!(
        "cpu  0 0 0 {cpus} 0 0 0 0 0 0\n{each}intr 0\nctxt 0\nbtime {}\nprocesses 0\nprocs_running 1\n\
         procs_blocked 0\nsoftirq 0",
        hardware.boot_time
    )
}

fn meminfo(bytes: u64) -> String {
    let whole = ["MemTotal", "MemFree", "MemAvailable"].map(|name| (name, bytes >> 10));
    let unused = UNUSED_MEMORY.split(' ').map(|name| (name, 0));
    let lines = whole.into_iter().chain(unused).chain([("CommitLimit", bytes >> 10)]);
    lines.map(|(name, kib)| format!("{:<16}{kib:>8} kB", format!("{name}:"))).collect::<Vec<_>>().join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_large_host_is_shown_at_the_operations_size() {
        let hardware = Hardware {
            processor: "processor\t: 0\nmodel name\t: X\ncpu cores\t: 32".into(),
            possible: "0-63".into(),
            ..Hardware::default()
        };
        let limits = ProfileLimits { cpu_max: "150000 100000".to_owned().try_into().unwrap(), ..Default::default() };
        let files = files(Size::new(&limits, 64), &hardware);
        assert_eq!(files["devices/system/cpu/online"], "0-1\n");
        assert_eq!(files["devices/system/cpu/possible"], "0-63\n");
        assert!(files["sandbox/cpuinfo"].ends_with("\n\nprocessor\t: 1\nmodel name\t: X\ncpu cores\t: 2\n\n"));
        assert!(files["sandbox/meminfo"].starts_with("MemTotal:         524288 kB\n"));
        assert_eq!(Size::new(&limits, 1).cpus, 1);
        assert_eq!(Size::new(&ProfileLimits { pids_max: 3, ..limits }, 64).cpus, 1);
        assert_eq!(mask(0..33), "00000001,ffffffff");
    }
}
