//! The commands for live sandboxes.

pub mod close;
pub mod exec;
pub mod forward;
pub mod open;
pub mod shell;

use std::process::ExitCode;

use anyhow::Context;
use client::Sandbox;
use protocol::wire::{ErrorCode, OrgId};

use super::run::exit;
use super::service::{DEFAULT_ORG, Files, Service, block_on};

/// A sandbox that another command or a client has opened.
#[derive(clap::Args)]
pub struct Target {
    /// The sandbox, as `open` and `ps` print it
    #[arg(value_name = "ID")]
    sandbox: String,
    /// The org; through a gateway, the token's
    #[arg(long, default_value = DEFAULT_ORG)]
    org: OrgId,
}

impl Target {
    async fn attach(&self, service: &Service) -> anyhow::Result<Sandbox> {
        let (id, org) = (&self.sandbox, &self.org);
        let client = service.connect(Files::Open).await.with_context(|| format!("cannot reach the sandbox {id}"))?;
        client.attach(org.as_str(), id).await.map_err(|error| match error.code() {
            Some(ErrorCode::NotFound) => anyhow::anyhow!("the org {org} has no sandbox {id}; `ps` lists the open ones"),
            _ => error.into(),
        })
    }
}

/// A failure gets one of the exit codes of `run`.
fn act(job: impl Future<Output = anyhow::Result<ExitCode>>) -> anyhow::Result<ExitCode> {
    Ok(block_on(job).unwrap_or_else(|error| exit::after_error(&error)))
}
