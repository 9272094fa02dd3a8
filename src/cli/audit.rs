//! `audit`: searches what is deployed for ways around the sandbox.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use services::release::audit::{self, DEFAULT_EXEMPTIONS, Exemption, Finding, Report};

use super::service::{print, print_json};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    scope: Scope,
    /// Print the report
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub struct Scope {
    /// The audit's exemptions [default: policy/audit-exemptions.json, if the current folder has it]
    #[arg(long, value_name = "FILE")]
    exemptions: Option<PathBuf>,
    /// What to audit: files or folders of sources, units, manifests, configuration and runbooks
    #[arg(required = true, value_name = "PATH")]
    pub paths: Vec<PathBuf>,
}

impl Scope {
    pub fn exemptions(&self) -> anyhow::Result<Vec<Exemption>> {
        let default = Some(Path::new(DEFAULT_EXEMPTIONS)).filter(|path| path.exists());
        self.exemptions.as_deref().or(default).map_or(Ok(Vec::new()), audit::read_exemptions)
    }

    pub fn audit(&self) -> anyhow::Result<Report> {
        audit::run(&self.paths, &self.exemptions()?)
    }
}

pub fn describe(report: &Report) -> String {
    let mut lines = String::new();
    for Finding { rule, why, path, line, text, exempt } in &report.findings {
        lines += &match exempt {
            Some(reason) => format!("{path}:{line}: exempt from {rule}: {reason}\n"),
            None => format!("{path}:{line}: {rule}: {why}\n    {text}\n"),
        };
    }
    let exempt = report.findings.iter().filter(|finding| finding.exempt.is_some()).count();
    let (verdict, found) = (if report.passed { "passed" } else { "FAILED" }, report.findings.len() - exempt);
    lines + &format!("audit {verdict}: {} files, {found} findings, {exempt} exempt\n", report.files)
}

pub fn main(args: &Args) -> anyhow::Result<ExitCode> {
    let report = args.scope.audit()?;
    if args.json { print_json(&report) } else { print(describe(&report)) }?;
    Ok(if report.passed { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
