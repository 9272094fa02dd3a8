//! `--run-json`: one dispatch from standard input, and its verified result on standard output.

use std::io::Read;
use std::process::ExitCode;

use anyhow::Context;

use super::exit;
use super::watch::{Signals, cancelling_at_signal};
use crate::cli::service::{Files, Service, block_on, print_json};
use crate::client::Error;
use crate::wire::{BODY_MAX_BYTES, Dispatch, ErrorBody, Status};

#[derive(clap::Args)]
#[command(after_help = "Exit code: 0 for the status ok, whatever the program's own; otherwise as for `run`.")]
pub struct Args {
    #[command(flatten)]
    service: Service,
}

pub fn main(args: &Args) -> anyhow::Result<ExitCode> {
    block_on(run(args)).or_else(|error| {
        if let Some(Error::Refused(refusal)) = error.downcast_ref() {
            print_json(&ErrorBody::from(refusal.clone()))?;
        }
        Ok(exit::after_error(&error))
    })
}

async fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let mut body = Vec::new();
    std::io::stdin().take(BODY_MAX_BYTES as u64 + 1).read_to_end(&mut body).context("cannot read standard input")?;
    let dispatch = Dispatch::parse(&body).map_err(Error::Refused)?.dispatch;
    let mut signals = Signals::listen()?;
    let client = args.service.connect(Files::Throwaway).await?;
    let running = async { Ok(client.dispatch_json(body).await.or_else(Error::into_outcome)?) };
    let outcome = cancelling_at_signal(&client, &dispatch, running, &mut signals).await?;
    print_json(&outcome.raw)?;
    Ok(if outcome.status == Status::Ok { ExitCode::SUCCESS } else { exit::code_of(&outcome) })
}
