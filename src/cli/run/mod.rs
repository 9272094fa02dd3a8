//! `run`: runs a program in a sandbox, and acts like it.

mod exit;
mod inputs;
pub mod json;
mod outputs;
mod watch;

use std::io::IsTerminal;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;

pub use self::exit::SANDBOX_FAULT;
use self::inputs::Staged;
use self::watch::Delivery;
pub(super) use self::watch::{Signalled, Signals};
use super::service::{DEFAULT_ORG, DEFAULT_RUN, Files, Service, block_on, note, print_json};
use super::units::{parse_bytes, parse_milliseconds};
use crate::client::{Allow, Outcome, Run, normal_path};
use crate::wire::{
    ArtifactPath, Dispatch, ExecArgs, Input, Network, OnOutputCap, OpId, Operation, OrgId, RequestedLimits, RunId,
    RunKey, SandboxPath, Status,
};

const EXIT_CODES: &str = "Exit code: the program's own, or 124 for a timeout, 125 for a fault of the sandbox, 126 for a \
                          denial, 127 for a missing program and 128+n for a signal.";
/// A result's advice names the protocol's fields.
const FLAGS: [(&str, &str); 4] = [
    ("timeoutMs", "--timeout"),
    ("cpuTimeMs", "--cpu-time"),
    ("onOutputCap \"truncate\", stdoutTo, or streaming", "--truncate, or leave out --json"),
    ("allowedExecutables", "--allow"),
];

#[derive(clap::Args)]
#[command(after_help = EXIT_CODES)]
pub struct Args {
    /// The program, by its path in the sandbox or a bare name, and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    argv: Vec<String>,
    /// Print the signed result in place of the output
    #[arg(long)]
    json: bool,
    /// Another program that it may start, by path or name
    #[arg(long, value_name = "PATH")]
    allow: Vec<String>,
    /// Let it start all that the profile approves
    #[arg(long)]
    allow_all: bool,
    /// A file or folder of this machine, shown read-only under /workspace/input
    #[arg(long, value_name = "FILE")]
    input: Vec<PathBuf>,
    /// A file or folder that the run holds, shown read-only under /workspace/input
    #[arg(long, value_name = "PATH", requires = "run")]
    artifact: Vec<ArtifactPath>,
    /// Save what it leaves in /workspace/output here
    #[arg(long, value_name = "DIR")]
    output: Option<PathBuf>,
    /// Give it no standard input, and leave this command's unread
    #[arg(short, long)]
    no_stdin: bool,
    /// Its working folder, from /workspace [default: output]
    #[arg(long, value_name = "DIR", value_parser = parse_cwd)]
    cwd: Option<SandboxPath>,
    /// The profile: runtime, limits and egress [default: default]
    #[arg(long, value_name = "NAME")]
    profile: Option<String>,
    /// Whether it may reach what the profile's egress list names
    #[arg(long, default_value = "off", value_parser = ["off", "proxy-only"])]
    network: String,
    /// Narrow the profile's egress list
    #[arg(long, value_name = "HOST:PORT")]
    egress: Vec<String>,
    /// Mount the run's lasting folder at /workspace/state, with HOME inside it
    #[arg(long)]
    state: bool,
    /// The org; through a gateway, the token's
    #[arg(long, default_value = DEFAULT_ORG)]
    org: OrgId,
    /// The run that keeps its outputs and state [default: a new one, or `default` with --state]
    #[arg(long)]
    run: Option<RunId>,
    /// The operation's id, for `cancel` [default: a new one]
    #[arg(long)]
    id: Option<OpId>,
    #[command(flatten)]
    limits: Limits,
    #[command(flatten)]
    service: Service,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Limits, each at most the profile's")]
struct Limits {
    /// The deadline, in seconds or as 500ms or 2m [default: 30]
    #[arg(long, value_name = "TIME", value_parser = parse_milliseconds)]
    timeout: Option<u64>,
    /// The CPU time of all its processes
    #[arg(long, value_name = "TIME", value_parser = parse_milliseconds)]
    cpu_time: Option<u64>,
    /// Its memory, such as 256M
    #[arg(long, value_name = "SIZE", value_parser = parse_bytes)]
    memory: Option<u64>,
    /// Its stack, such as 1M
    #[arg(long, value_name = "SIZE", value_parser = parse_bytes)]
    stack: Option<u64>,
    /// Its processes and threads, of which the sandbox takes two
    #[arg(long, value_name = "COUNT")]
    pids: Option<u64>,
    /// Cut output that passes the limit, in place of killing the program
    #[arg(long)]
    truncate: bool,
}

fn parse_cwd(text: &str) -> Result<SandboxPath, crate::wire::Invalid> {
    normal_path("/workspace", text).parse()
}

pub fn main(args: &Args) -> anyhow::Result<ExitCode> {
    Ok(block_on(run(args)).unwrap_or_else(|error| exit::after_error(&error)))
}

async fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let mut signals = Signals::listen()?;
    let mut staged = Staged::plan(&args.input)?;
    if let Some(folder) = &args.output {
        std::fs::create_dir_all(folder).with_context(|| format!("cannot make {}", folder.display()))?;
    }
    let named = args.run.clone().or_else(|| args.state.then_some(DEFAULT_RUN)?.parse().ok());
    let client = args.service.connect(if named.is_some() { Files::Lasting } else { Files::Throwaway }).await?;
    let run = match &named {
        Some(name) => client.for_run(RunKey::new(args.org.clone(), name.clone())),
        None => client.new_run(args.org.as_str())?,
    };
    let ended = async {
        let dispatch = signals.unless(prepare(args, &run, &mut staged)).await?;
        let delivery = if args.json { Delivery::Inline } else { Delivery::Streamed };
        let outcome = watch::to_its_end(&client, &dispatch, delivery, &mut signals).await?;
        report(args, &outcome)?;
        anyhow::Ok(outcome)
    };
    let ended = ended.await;
    let outputs = ended.as_ref().map_or(&[][..], |outcome| &outcome.artifacts);
    if let Some(folder) = &args.output {
        signals.unless(outputs::save(&run, outputs, folder, client.is_private() && named.is_none())).await?;
    } else if named.is_none() && !args.json && !outputs.is_empty() && std::io::stderr().is_terminal() {
        note(format_args!("{} file(s) in /workspace/output were dropped; --output DIR saves them", outputs.len()));
    }
    // A printed result names its run and its files, so they stay until they expire.
    let keep_run = named.is_some() || (args.json && !outputs.is_empty());
    if keep_run {
        staged.remove(&run).await;
    } else if staged.stored_anything() || !outputs.is_empty() {
        let _ = run.delete().await;
    }
    let outcome = ended?;
    Ok(signals.received().map_or_else(|| exit::code_of(&outcome), exit::by_signal))
}

/// Names are resolved first, so that a mistake shows before anything is uploaded.
async fn prepare(args: &Args, run: &Run, staged: &mut Staged) -> anyhow::Result<Dispatch> {
    let Limits { timeout, cpu_time, memory, stack, pids, truncate } = args.limits;
    let limits =
        RequestedLimits { memory_max_bytes: memory, pids_max: pids, cpu_time_ms: cpu_time, stack_bytes: stack };
    let inputs: Vec<_> = staged.inputs().chain(args.artifact.iter().cloned().map(Input::Path)).collect();
    let exec = ExecArgs {
        inputs: Some(inputs).filter(|inputs| !inputs.is_empty()),
        cwd: args.cwd.clone(),
        profile: args.profile.clone(),
        limits: Some(limits).filter(|limits| *limits != RequestedLimits::default()),
        on_output_cap: truncate.then_some(OnOutputCap::Truncate),
        egress: Some(args.egress.clone()).filter(|egress| !egress.is_empty()),
        state: args.state.then_some(true),
        ..ExecArgs::new(&args.argv)
    };
    let allow = if args.allow_all { Allow::All } else { Allow::Programs };
    let mut dispatch = run.prepare(exec, &allow(args.allow.clone())).await?;
    if let Some(id) = &args.id {
        (dispatch.id, dispatch.correlation_id) = (id.clone(), id.as_str().parse()?);
    }
    dispatch.timeout_ms = timeout;
    dispatch.network = if args.network == "off" { Network::Off } else { Network::ProxyOnly };
    staged.upload(run).await?;
    if let (Operation::ExecArgv(exec), false) = (&mut dispatch.operation, args.no_stdin) {
        staged.take_stdin(run, exec).await?;
    }
    Ok(dispatch)
}

fn report(args: &Args, outcome: &Outcome) -> anyhow::Result<()> {
    if args.json {
        print_json(&outcome.raw)?;
    }
    if outcome.status == Status::Ok {
        outcome.hints.iter().for_each(note);
    } else {
        note(FLAGS.iter().fold(outcome.to_string(), |text, (field, flag)| text.replace(field, flag)));
    }
    if let Some(limits) = &outcome.limits {
        let asked =
            [("--memory", args.limits.memory, limits.memory_max_bytes), ("--pids", args.limits.pids, limits.pids_max)];
        for (flag, ..) in asked.iter().filter(|(_, wanted, in_force)| wanted.is_some() && in_force.is_none()) {
            note(format_args!("{flag} was not enforced: development mode has no cgroup on this host"));
        }
    }
    let skipped = outcome.payload.as_ref().and_then(|payload| payload.get("skipped")?.as_array());
    for entry in skipped.filter(|_| args.output.is_some()).into_iter().flatten() {
        let message = entry["message"].as_str().unwrap_or_default();
        match &entry["path"] {
            path if path == "" => note(message),
            path => note(format_args!("{path} was not collected: {message}")),
        }
    }
    Ok(())
}
