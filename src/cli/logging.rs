//! Where a service's log goes: the journal under systemd, and stderr elsewhere.

use std::os::unix::fs::MetadataExt;

use tracing::level_filters::LevelFilter;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;

/// `error`, `warn`, `info` (the default), `debug` or `trace`.
const LEVEL_VARIABLE: &str = "SANDBOX_SUPERVISOR_LOG";

pub fn start() {
    let level = std::env::var(LEVEL_VARIABLE).ok().and_then(|level| level.parse().ok());
    let journal = stderr_is_the_journal().then(|| tracing_journald::layer().ok()).flatten();
    let stderr =
        journal.is_none().then(|| tracing_subscriber::fmt::layer().with_target(false).with_writer(std::io::stderr));
    tracing_subscriber::registry().with(level.unwrap_or(LevelFilter::INFO)).with(journal).with(stderr).init();
}

/// The variable alone is not enough: a child with another stderr inherits it.
fn stderr_is_the_journal() -> bool {
    let stderr = std::fs::metadata("/proc/self/fd/2").map(|stream| format!("{}:{}", stream.dev(), stream.ino()));
    stderr.is_ok_and(|stderr| std::env::var("JOURNAL_STREAM").is_ok_and(|journal| journal == stderr))
}
