//! `runs` and `ps`: what is stored, and what is running.

use std::cmp::Reverse;
use std::process::ExitCode;
use std::time::{Duration, SystemTime};

use anyhow::ensure;
use protocol::wire::{OpList, OpState, OrgId, RunSummary};

use super::service::{Files, Service, block_on, print, print_json};
use super::units::size;

#[derive(clap::Args)]
pub struct Args {
    /// Only this org [default: all, or at a gateway the token's]
    #[arg(long)]
    org: Option<OrgId>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    service: Service,
}

pub fn runs(args: &Args) -> anyhow::Result<ExitCode> {
    let list = block_on(async { Ok(args.service.connect(Files::Lasting).await?.runs(args.org.as_ref()).await?) })?;
    if args.json { print_json(&list) } else { print(runs_table(list.runs)) }?;
    conclude(&list.unreachable_hosts)
}

pub fn ps(args: &Args) -> anyhow::Result<ExitCode> {
    let list =
        block_on(async { Ok(args.service.connect(Files::Throwaway).await?.operations(args.org.as_ref()).await?) })?;
    if args.json { print_json(&list) } else { print(operations_table(&list)) }?;
    conclude(&list.unreachable_hosts)
}

pub fn conclude(unreachable: &[String]) -> anyhow::Result<ExitCode> {
    ensure!(unreachable.is_empty(), "the list is incomplete: the hosts {unreachable:?} did not answer");
    Ok(ExitCode::SUCCESS)
}

/// The largest first, since the list is mostly read to make room.
fn runs_table(mut runs: Vec<RunSummary>) -> String {
    runs.sort_by_key(|run| Reverse(run.bytes));
    let rows = runs.into_iter().map(|run| {
        [
            run.org_id.to_string(),
            run.run_id.to_string(),
            size(run.bytes),
            size(run.state_bytes),
            run.files.to_string(),
            from_now(&run.last_used_at),
            run.expires_at.as_deref().map_or("never".to_owned(), from_now),
            run.host.unwrap_or_default(),
        ]
    });
    table(["ORG", "RUN", "SIZE", "STATE", "FILES", "LAST USE", "EXPIRES", "HOST"], rows)
}

fn operations_table(list: &OpList) -> String {
    let live = list.operations.iter().map(|operation| {
        // An open sandbox's id is shown as `exec` and `close` take it.
        let (id, state) = match operation.state {
            OpState::Open => (format!("{}/{}", operation.run_id, operation.id), "open"),
            OpState::Queued => (operation.id.to_string(), "queued"),
            _ => (operation.id.to_string(), "running"),
        };
        [
            operation.org_id.to_string(),
            operation.run_id.to_string(),
            id,
            state.to_owned(),
            span(Duration::from_millis(operation.age_ms)),
            operation.cpu_time_ms.map_or("-".to_owned(), |ms| format!("{:.1}s", ms as f64 / 1000.0)),
            operation.memory_bytes.map_or("-".to_owned(), size),
            operation.host.clone().unwrap_or_default(),
        ]
    });
    let failed = list.failures.iter().map(|failure| {
        [
            failure.org_id.to_string(),
            failure.run_id.to_string(),
            failure.id.to_string(),
            failure.status.as_str().to_owned(),
            failure.reason.as_ref().map_or("-".to_owned(), ToString::to_string),
            format!("{} ago", span(Duration::from_millis(failure.age_ms))),
            failure.host.clone().unwrap_or_default(),
        ]
    });
    let mut text = table(["ORG", "RUN", "ID", "STATE", "AGE", "CPU", "MEMORY", "HOST"], live);
    if !list.failures.is_empty() {
        text += "\nRecent failures:\n";
        text += &table(["ORG", "RUN", "ID", "STATUS", "REASON", "ENDED", "HOST"], failed);
    }
    text
}

pub fn from_now(time: &str) -> String {
    match humantime::parse_rfc3339(time).map(|time| SystemTime::now().duration_since(time)) {
        Ok(Ok(past)) => format!("{} ago", span(past)),
        Ok(Err(ahead)) => format!("in {}", span(ahead.duration())),
        Err(_) => time.to_owned(),
    }
}

/// In the largest unit that it holds twice.
fn span(duration: Duration) -> String {
    let seconds = duration.as_secs();
    let unit = [(86_400, 'd'), (3600, 'h'), (60, 'm')].into_iter().find(|(length, _)| seconds >= 2 * length);
    let (length, name) = unit.unwrap_or((1, 's'));
    format!("{}{name}", seconds / length)
}

/// The last column is left out where no row fills it. A server's text cannot steer the terminal.
pub fn table<const COLUMNS: usize>(titles: [&str; COLUMNS], rows: impl Iterator<Item = [String; COLUMNS]>) -> String {
    let mut rows: Vec<_> = rows.collect();
    let shown = COLUMNS - usize::from(rows.iter().all(|row| row[COLUMNS - 1].is_empty()));
    rows.insert(0, titles.map(str::to_owned));
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0).min(128);
    let widths: Vec<_> = (0..shown).map(width).collect();
    let line = |row: &[String; COLUMNS]| {
        let cells: String = row.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}  ")).collect();
        cells.trim_end().replace(char::is_control, "\u{fffd}") + "\n"
    };
    rows.iter().map(line).collect()
}
