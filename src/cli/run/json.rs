//! `--run-json`: one dispatch from standard input, and its result on standard output.

use std::io::Read;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Context;
use client::Error;
use config::Config;
use protocol::wire::{BODY_MAX_BYTES, Dispatch, ErrorBody, OperationResult, Status, Submitted};

use super::exit;
use super::watch::{Signals, cancelling_at_signal};
use crate::cli::service::{Files, Service, block_on, print_json};

#[derive(clap::Args)]
#[command(after_help = "Exit code: 0 for the status ok, whatever the program's own; otherwise as for `run`.")]
pub struct Args {
    #[command(flatten)]
    service: Service,
}

pub fn main(args: &Args) -> anyhow::Result<ExitCode> {
    let run = || {
        let mut body = Vec::new();
        std::io::stdin()
            .take(BODY_MAX_BYTES as u64 + 1)
            .read_to_end(&mut body)
            .context("cannot read standard input")?;
        let submitted = Dispatch::parse(&body).map_err(Error::Refused)?;
        match args.service.unserved_config()? {
            Some(config) => run_here(config, submitted),
            None => block_on(send(args, body, &submitted.dispatch)),
        }
    };
    run().or_else(|error| {
        if let Some(Error::Refused(refusal)) = error.downcast_ref() {
            print_json(&ErrorBody::from(refusal.clone()))?;
        }
        Ok(exit::after_error(&error))
    })
}

/// With no daemon, this process is the supervisor for the one dispatch.
fn run_here(config: Config, submitted: Submitted) -> anyhow::Result<ExitCode> {
    let json = daemon::run_one(config, submitted)?.map_err(Error::Refused)?;
    let result: OperationResult = serde_json::from_slice(&json)?;
    print_json(&result)?;
    Ok(exit_code(&result))
}

fn exit_code(result: &OperationResult) -> ExitCode {
    if result.status == Status::Ok { ExitCode::SUCCESS } else { exit::code_of(result) }
}

async fn send(args: &Args, body: Vec<u8>, dispatch: &Dispatch) -> anyhow::Result<ExitCode> {
    let mut signals = Signals::listen()?;
    let client = args.service.builder(Files::Throwaway).await?.max_wait(Duration::ZERO).connect().await?;
    let running = async { Ok(client.dispatch_json(body).await.or_else(Error::into_outcome)?) };
    let outcome = cancelling_at_signal(&client, dispatch, running, &mut signals).await?;
    print_json(&outcome.raw)?;
    Ok(exit_code(&outcome))
}
