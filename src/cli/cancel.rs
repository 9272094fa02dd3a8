//! `cancel`: ends a queued or running operation.

use std::process::ExitCode;

use protocol::wire::{CancelAnswer, CancelScope, CancelState, OpId, OrgId, RunId};

use super::service::{Files, Service, block_on, print, print_json};

#[derive(clap::Args)]
pub struct Args {
    /// The operation's id
    id: OpId,
    /// Only in this org
    #[arg(long)]
    org: Option<OrgId>,
    /// Only in this run
    #[arg(long)]
    run: Option<RunId>,
    /// Print the answer as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    service: Service,
}

pub fn main(args: Args) -> anyhow::Result<ExitCode> {
    let scope = CancelScope { org_id: args.org, run_id: args.run };
    let state =
        block_on(async { Ok(args.service.connect(Files::Throwaway).await?.cancel_within(&args.id, &scope).await?) })?;
    match state {
        _ if args.json => print_json(&CancelAnswer { id: args.id, state }),
        CancelState::Cancelled => print("cancelled\n"),
        CancelState::Finished => print("finished\n"),
        CancelState::Unknown => print("unknown\n"),
    }?;
    Ok(if state == CancelState::Unknown { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}
