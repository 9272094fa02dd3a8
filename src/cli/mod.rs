//! The command line. Each command has a module with its `Args` and a `main`.

mod logging;
mod proxy;
mod validate;
mod verify;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Runs hostile code in fresh sandboxes and returns signed evidence.
#[derive(Parser)]
#[command(name = "sandbox-supervisor", version, arg_required_else_help = true)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Serve the egress proxy, through which proxy-only operations reach the network
    Proxy(proxy::Args),
    /// Check a configuration and a manifest without serving
    Validate(validate::Args),
    /// Check a result against trusted keys, and say why if it fails
    Verify(verify::Args),
}

pub fn main() -> ExitCode {
    let outcome = match Cli::parse().command {
        Command::Proxy(args) => proxy::main(&args),
        Command::Validate(args) => validate::main(&args),
        Command::Verify(args) => verify::main(&args),
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("sandbox-supervisor: {error:#}");
        ExitCode::FAILURE
    })
}
