//! `selftest`: the hostile-code battery, through the running daemon.

use std::collections::BTreeMap;
use std::io::IsTerminal;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::ensure;
use client::{Client, nothing_listens};
use config::{Config, SOCKET_VARIABLE};
use protocol::wire::DEFAULT_PROFILE;
use services::selftest::{self, Finding, Group, Options, Report};

use super::service::{block_on, print, print_json};

#[derive(clap::Args)]
pub struct Args {
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
    /// The profile to test
    #[arg(long, value_name = "NAME", default_value = DEFAULT_PROFILE)]
    profile: String,
    /// Run only these groups, which never passes
    #[arg(long, value_name = "GROUP", value_delimiter = ',')]
    only: Vec<Group>,
    /// The daemon's socket [default: the configuration's]
    #[arg(long, value_name = "PATH", env = SOCKET_VARIABLE)]
    socket: Option<PathBuf>,
    /// The configuration file that names the socket
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

pub fn main(args: Args) -> anyhow::Result<ExitCode> {
    let socket = args.socket.map_or_else(|| anyhow::Ok(Config::load(args.config.as_deref())?.socket), Ok)?;
    let options = Options { profile: args.profile, only: args.only, ..Options::default() };
    let progress = |finding: &Finding| match args.json {
        false => drop(print(row(finding))),
        true if std::io::stderr().is_terminal() => eprint!("{}", row(finding)),
        true => {}
    };
    let report = block_on(async {
        let advice = "the battery tests a running daemon, so start `sandbox-supervisor serve`";
        ensure!(!nothing_listens(&socket).await, "no daemon listens on {}; {advice}", socket.display());
        // The verifier would refuse a control run's results before the probes could show anything.
        let builder = Client::builder().socket(socket).development(true).verify(!controls::any_layer_is_away());
        selftest::run(&builder.max_wait(Duration::ZERO).connect().await?, &options, progress).await
    })?;
    if args.json { print_json(&report) } else { print(summary(&report)) }?;
    Ok(if report.passed { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn row(finding: &Finding) -> String {
    let evidence = finding.evidence.replace(char::is_control, " ");
    format!("{:<13} {:<38} {:<17} {evidence}\n", finding.verdict.words(), finding.id, finding.layer.name())
}

fn summary(report: &Report) -> String {
    let mut counts = BTreeMap::new();
    for finding in &report.findings {
        *counts.entry(finding.verdict).or_insert(0) += 1;
    }
    let counts: Vec<_> =
        counts.iter().map(|(verdict, count)| format!("{count} {}", verdict.words().to_lowercase())).collect();
    let verdict = match report {
        Report { passed: true, .. } => "PASSED",
        Report { development: true, .. } => "NOT PASSED (a development daemon never passes)",
        _ => "NOT PASSED",
    };
    let Report { profile, kernel, supervisor_build_id: build, .. } = report;
    format!("\n{verdict}: {}\nprofile {profile}, Linux {kernel}, build {build}\n", counts.join(", "))
}
