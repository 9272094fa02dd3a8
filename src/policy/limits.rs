//! A profile's limits, and how a dispatch narrows them.

use std::fmt;

use protocol::wire::{
    DEFAULT_STDIO_MAX_BYTES, DEFAULT_TIMEOUT_MS, Dispatch, MEMORY_MIN_BYTES, PIDS_MIN, STACK_MIN_BYTES, default_limits,
};
use serde::{Deserialize, Serialize};

use super::Root;
use super::mistake::{Mistake, require};

/// A multiple of every page size, so that a limit reads back as it was written.
pub const BYTE_LIMIT_STEP: u64 = 64 << 10;
const MIB: u64 = 1 << 20;
/// JSON readers lose digits above this.
const NUMBER_MAX: u64 = 1 << 53;
const TIMEOUT_MAX_MS: u64 = 7 * 24 * 3_600_000;

/// A cgroup's `cpu.max`, such as `50000 100000` for half a CPU. It is never unlimited.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct CpuMax {
    pub quota_us: u64,
    pub period_us: u64,
}

impl CpuMax {
    /// In thousandths of a CPU.
    pub fn millis(self) -> u64 {
        self.quota_us * 1000 / self.period_us
    }

    /// How many threads it can keep busy.
    pub fn cpus(self) -> u64 {
        self.quota_us.div_ceil(self.period_us)
    }
}

impl TryFrom<String> for CpuMax {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let numbers =
            text.split_once(' ').and_then(|(quota, period)| Some((quota.parse().ok()?, period.parse().ok()?)));
        match numbers {
            Some((quota_us @ 1000..=4_000_000_000, period_us @ 1000..=1_000_000)) => Ok(Self { quota_us, period_us }),
            _ => Err("must be a quota and a period in microseconds, each at least 1000, such as \"50000 100000\""),
        }
    }
}

impl fmt::Display for CpuMax {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} {}", self.quota_us, self.period_us)
    }
}

impl From<CpuMax> for String {
    fn from(value: CpuMax) -> Self {
        value.to_string()
    }
}

/// In a profile these are ceilings. After `narrowed` they are one operation's limits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct ProfileLimits {
    pub timeout_ms: u64,
    pub stdio_max_bytes: u64,
    pub stream_max_bytes: u64,
    pub pids_max: u64,
    pub memory_max_bytes: u64,
    pub cpu_max: CpuMax,
    pub cpu_time_ms: Option<u64>,
    pub stack_bytes: u64,
    pub open_files_max: u64,
    /// Each way, on the data disk.
    pub io_bytes_per_second: u64,
    pub io_ops_per_second: u64,
    /// Output, logs and tmp together.
    pub workspace_max_bytes: u64,
    pub workspace_output_max_bytes: u64,
    pub workspace_logs_max_bytes: u64,
    /// Files and folders in each of output, logs and tmp.
    pub workspace_max_files: u64,
    pub state_max_bytes: u64,
    pub state_max_files: u64,
    pub shm_max_bytes: u64,
}

impl Default for ProfileLimits {
    fn default() -> Self {
        serde_json::from_value(default_limits().into()).expect("the defaults name every limit")
    }
}

/// A project quota.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Quota {
    pub bytes: u64,
    pub files: u64,
}

impl ProfileLimits {
    /// The limits of one operation. What it asks for is clamped to the profile and rounded down to a step.
    pub fn narrowed(&self, dispatch: &Dispatch, streamed: bool) -> Self {
        let asked = dispatch.operation.setup().limits;
        let bytes = |asked: Option<u64>, ceiling: u64| {
            asked.map_or(ceiling, |asked| ceiling.min(asked - asked % BYTE_LIMIT_STEP))
        };
        let inline = dispatch.stdio_max_bytes.unwrap_or(DEFAULT_STDIO_MAX_BYTES).min(self.stdio_max_bytes);
        let cpu_time = [asked.cpu_time_ms.map(|asked| asked.min(NUMBER_MAX)), self.cpu_time_ms];
        Self {
            timeout_ms: dispatch.timeout_ms.unwrap_or(DEFAULT_TIMEOUT_MS).min(self.timeout_ms),
            stdio_max_bytes: if streamed { self.stream_max_bytes } else { inline },
            pids_max: asked.pids_max.unwrap_or(self.pids_max).min(self.pids_max),
            memory_max_bytes: bytes(asked.memory_max_bytes, self.memory_max_bytes),
            cpu_time_ms: cpu_time.into_iter().flatten().min(),
            stack_bytes: bytes(asked.stack_bytes, self.stack_bytes),
            ..*self
        }
    }

    /// The quota of a root. Input has none, because nothing can write to it.
    pub fn quota(&self, root: Root) -> Option<Quota> {
        let (output, logs) = (self.workspace_output_max_bytes, self.workspace_logs_max_bytes);
        let bytes = match root {
            Root::Input => return None,
            Root::State => return Some(Quota { bytes: self.state_max_bytes, files: self.state_max_files }),
            Root::Output => output,
            Root::Logs => logs,
            Root::Tmp => self.workspace_max_bytes - output - logs,
        };
        Some(Quota { bytes, files: self.workspace_max_files })
    }

    pub(super) fn validate(&self, at: &str) -> Result<(), Mistake> {
        let within = |key: &str, value: u64, least: u64, most: u64| {
            require(
                (least..=most).contains(&value),
                format_args!("{at}.{key}"),
                &format!("must be from {least} to {most}"),
            )
        };
        within("timeoutMs", self.timeout_ms, 1, TIMEOUT_MAX_MS)?;
        within("stdioMaxBytes", self.stdio_max_bytes, 1, 64 * MIB)?;
        within("streamMaxBytes", self.stream_max_bytes, 1, NUMBER_MAX)?;
        within("pidsMax", self.pids_max, PIDS_MIN, 4 * MIB)?;
        within("cpuTimeMs", self.cpu_time_ms.unwrap_or(1), 1, NUMBER_MAX)?;
        within("openFilesMax", self.open_files_max, 64, MIB)?;
        within("ioBytesPerSecond", self.io_bytes_per_second, BYTE_LIMIT_STEP, NUMBER_MAX)?;
        within("ioOpsPerSecond", self.io_ops_per_second, 2, i32::MAX as u64)?;
        within("workspaceMaxFiles", self.workspace_max_files, 2, i32::MAX as u64)?;
        within("stateMaxFiles", self.state_max_files, 2, i32::MAX as u64)?;
        for (key, value, least) in [
            ("memoryMaxBytes", self.memory_max_bytes, MEMORY_MIN_BYTES),
            ("stackBytes", self.stack_bytes, STACK_MIN_BYTES),
            ("workspaceMaxBytes", self.workspace_max_bytes, BYTE_LIMIT_STEP),
            ("workspaceOutputMaxBytes", self.workspace_output_max_bytes, BYTE_LIMIT_STEP),
            ("workspaceLogsMaxBytes", self.workspace_logs_max_bytes, BYTE_LIMIT_STEP),
            ("stateMaxBytes", self.state_max_bytes, BYTE_LIMIT_STEP),
            ("shmMaxBytes", self.shm_max_bytes, BYTE_LIMIT_STEP),
        ] {
            within(key, value, least, NUMBER_MAX)?;
            require(value % BYTE_LIMIT_STEP == 0, format_args!("{at}.{key}"), "must be a multiple of 65536")?;
        }
        require(
            self.workspace_max_bytes > self.workspace_output_max_bytes + self.workspace_logs_max_bytes,
            format_args!("{at}.workspaceMaxBytes"),
            "must exceed workspaceOutputMaxBytes plus workspaceLogsMaxBytes; the rest is for tmp",
        )
    }
}
