//! `close`: ends a live sandbox, and saves its outputs and its evidence.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;
use client::{Error, Outcome, Sandbox};
use protocol::wire::Status;

use super::Target;
use crate::cli::run::{exit, outputs, report};
use crate::cli::service::{Service, note, print_json};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    target: Target,
    /// Print the signed result
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    keeping: Keeping,
    #[command(flatten)]
    service: Service,
}

#[derive(clap::Args)]
pub struct Keeping {
    /// Save what it leaves in /workspace/output here
    #[arg(long, value_name = "DIR")]
    pub output: Option<PathBuf>,
    /// Save the opening, every receipt and the result here, one a line, for `verify`
    #[arg(long, value_name = "FILE")]
    evidence: Option<PathBuf>,
}

pub fn main(args: &Args) -> anyhow::Result<ExitCode> {
    super::act(async {
        let sandbox = args.target.attach(&args.service).await?;
        args.keeping.prepare()?;
        let outcome = sandbox.close().await.or_else(Error::into_outcome)?;
        if args.json {
            print_json(&outcome.raw)?;
        }
        args.keeping.keep(&sandbox, &outcome, false).await?;
        if args.keeping.output.is_none() && !outcome.artifacts.is_empty() {
            let (count, fetching) = (outcome.artifacts.len(), outputs::fetching(sandbox.stored()));
            note(format_args!("{count} output(s) stay in the run; `{fetching} PATH` fetches one"));
        }
        Ok(if outcome.status == Status::Ok { ExitCode::SUCCESS } else { exit::code_of(&outcome) })
    })
}

impl Keeping {
    /// A mistaken path shows while nothing is lost by it.
    pub fn prepare(&self) -> anyhow::Result<()> {
        if let Some(folder) = &self.output {
            std::fs::create_dir_all(folder).with_context(|| format!("cannot make {}", folder.display()))?;
        }
        if let Some(path) = &self.evidence {
            let file = File::options().append(true).create(true).open(path);
            file.with_context(|| format!("cannot write {}", path.display()))?;
        }
        Ok(())
    }

    /// Also says how it ended, unless that was by this command. `is_throwaway` says that the run ends with it.
    pub async fn keep(&self, sandbox: &Sandbox, outcome: &Outcome, is_throwaway: bool) -> anyhow::Result<()> {
        match outcome.extensions.get("live").and_then(|live| live["endedBy"].as_str()) {
            Some("idle") => note("the sandbox had ended, after its idle time"),
            Some("lifetime") => note("the sandbox had ended, at the end of its lifetime"),
            _ => {}
        }
        report::ending(outcome, &["timeoutMs was lowered"]);
        let mut written = Ok(());
        if let Some(path) = &self.evidence {
            let writing = async { write_chain(sandbox, outcome, File::create(path)?).await };
            written = writing.await.with_context(|| format!("cannot save the evidence in {}", path.display()));
        }
        if let Some(folder) = &self.output {
            outputs::save(sandbox.stored(), outcome, folder, is_throwaway).await?.iter().for_each(note);
        }
        written
    }
}

async fn write_chain(sandbox: &Sandbox, outcome: &Outcome, file: File) -> anyhow::Result<()> {
    let (mut file, mut receipts) = (BufWriter::new(file), sandbox.receipts(0).await?);
    writeln!(file, "{}", sandbox.opening().raw)?;
    while let Some((_, raw)) = receipts.next().await? {
        writeln!(file, "{raw}")?;
    }
    writeln!(file, "{}", outcome.raw)?;
    Ok(file.flush()?)
}
