//! `run`: runs a program in a sandbox, and acts like it.

mod exit;
mod inputs;
pub mod json;
mod outputs;
mod report;
mod spool;
mod watch;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Context;
use client::{Allow, Error, Outcome, Run, normal_path};
use protocol::wire::{
    ArtifactPath, Dispatch, ExecArgs, Input, LimitHit, Network, OnOutputCap, OpId, Operation, OrgId, RequestedLimits,
    RunId, RunKey, SandboxPath, Status,
};

pub use self::exit::SANDBOX_FAULT;
use self::inputs::Staged;
use self::spool::Spool;
pub(super) use self::watch::{Signalled, Signals};
use super::service::{DEFAULT_ORG, DEFAULT_RUN, Files, Service, block_on, note, print_json};
use super::units::{parse_bytes, parse_duration, parse_milliseconds};

const EXIT_CODES: &str = "Exit code: the program's own, or 124 for a timeout, 125 for a fault of the sandbox, 126 for a \
                          denial, 127 for a missing program and 128+n for a signal.";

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
    /// Save what it leaves in /workspace/output here, also after a timeout or a kill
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
    /// Remove the run once it has been unused for this long [default: never, or 1d for a new one]
    #[arg(long, value_name = "TIME", value_parser = parse_milliseconds)]
    expire: Option<u64>,
    /// How long to wait for a turn at a busy service; 0 does not wait [default: no bound]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    max_wait: Option<Duration>,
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
    /// Keep only the start and the end of output that passes the stream's cap
    #[arg(long)]
    truncate: bool,
}

fn parse_cwd(text: &str) -> Result<SandboxPath, protocol::wire::Invalid> {
    normal_path("/workspace", text).parse()
}

pub fn main(args: &Args) -> anyhow::Result<ExitCode> {
    Ok(block_on(run(args)).unwrap_or_else(|error| exit::after_error(&error)))
}

/// An operation that has ended, with its outputs seen to.
struct Ended {
    outcome: Outcome,
    /// What to say about the outputs.
    saved: anyhow::Result<Vec<String>>,
    /// How the hints begin that would only repeat or contradict this command.
    told: Vec<&'static str>,
}

/// All that needs the service comes first, so that a reader may take any time.
async fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let (mut signals, mut spool) = (Signals::listen()?, Spool::start());
    let ended = operate(args, &mut signals, &mut spool).await;
    let drained = watch::drain(spool, &mut signals).await;
    // A note would go to the same reader, and wait for it.
    if let Some(signal) = signals.received().filter(|_| drained.is_err() && streams_are_one()) {
        return Ok(exit::by_signal(signal));
    }
    let Ended { outcome, saved, told } = ended?;
    if args.json {
        print_json(&outcome.raw)?;
    }
    if drained.is_ok() || outcome.status != Status::Cancelled {
        report::ending(args, &outcome, &told);
    }
    saved?.iter().for_each(note);
    drained?;
    Ok(signals.received().map_or_else(|| exit::code_of(&outcome), exit::by_signal))
}

async fn operate(args: &Args, signals: &mut Signals, spool: &mut Spool) -> anyhow::Result<Ended> {
    let mut staged = Staged::plan(&args.input)?;
    if let Some(folder) = &args.output {
        std::fs::create_dir_all(folder).with_context(|| format!("cannot make {}", folder.display()))?;
    }
    let named = args.run.clone().or_else(|| args.state.then_some(DEFAULT_RUN)?.parse().ok());
    let is_named = named.is_some();
    let run = open(args, named).await?;
    let mut told = Vec::new();
    if signals.unless(report::lowered_timeout(args, &run)).await? {
        told.push("timeoutMs was lowered");
    }
    let prepared = signals.unless(prepare(args, &run, &mut staged)).await;
    if prepared.is_err() && staged.stored_anything && !is_named {
        let _ = run.delete().await;
    }
    let (client, dispatch) = (run.client(), prepared?);
    let running = async {
        if !args.json {
            return watch::relay(client, &dispatch, spool).await;
        }
        Ok(client.dispatch_json(serde_json::to_vec(&dispatch)?).await.or_else(Error::into_outcome)?)
    };
    let outcome = watch::cancelling_at_signal(client, &dispatch, running, signals).await;
    let outcome = outcome.map_err(|error| outputs::after_break(&run, error))?;
    let has_outputs = !outcome.artifacts.is_empty() || !outcome.nodes().is_empty();
    let is_throwaway = client.is_private() && !is_named;
    // A printed result names its run and its files, so they stay until they expire.
    let is_kept = is_named || (args.json && has_outputs && !is_throwaway);
    let saved = match &args.output {
        Some(folder) => signals.unless(outputs::save(&run, &outcome, folder, is_throwaway)).await,
        None => Ok(outputs::whereabouts(&run, &outcome, is_kept)),
    };
    let was_used = has_outputs || staged.stored_anything || outcome.limits_hit.contains(&LimitHit::Stdio);
    if !is_kept && saved.is_ok() {
        told.push("partial outputs are kept");
        if was_used {
            let _ = run.delete().await;
        }
    }
    Ok(Ended { outcome, saved, told })
}

async fn open(args: &Args, named: Option<RunId>) -> anyhow::Result<Run> {
    let builder = args.service.builder(if named.is_some() { Files::Lasting } else { Files::Throwaway }).await?;
    let client = builder.max_wait(args.max_wait.unwrap_or(Duration::MAX)).connect().await?;
    let run = match named {
        Some(name) => client.for_run(RunKey::new(args.org.clone(), name)),
        None => client.new_run(args.org.as_str())?,
    };
    Ok(args.expire.into_iter().fold(run, |run, after| run.expiring(Some(Duration::from_millis(after)))))
}

/// As after `2>&1`, or on a terminal.
fn streams_are_one() -> bool {
    let [stdout, stderr] = [nix::sys::stat::fstat(std::io::stdout()), nix::sys::stat::fstat(std::io::stderr())];
    stdout.ok().zip(stderr.ok()).is_some_and(|(out, err)| (out.st_dev, out.st_ino) == (err.st_dev, err.st_ino))
}

/// Names are resolved first, so that a mistake shows before anything is uploaded.
async fn prepare(args: &Args, run: &Run, staged: &mut Staged) -> anyhow::Result<Dispatch> {
    let Limits { timeout, cpu_time, memory, stack, pids, truncate } = args.limits;
    let limits =
        RequestedLimits { memory_max_bytes: memory, pids_max: pids, cpu_time_ms: cpu_time, stack_bytes: stack };
    let inputs: Vec<_> = args.artifact.iter().cloned().map(Input::Path).collect();
    let exec = ExecArgs {
        inputs: Some(inputs).filter(|inputs| !inputs.is_empty()),
        cwd: args.cwd.clone(),
        profile: args.profile.clone(),
        limits: Some(limits).filter(|limits| *limits != RequestedLimits::default()),
        on_output_cap: truncate.then_some(OnOutputCap::Truncate),
        egress: Some(args.egress.clone()).filter(|egress| !egress.is_empty()),
        state: args.state.then_some(true),
        merge_streams: (!args.json && streams_are_one()).then_some(true),
        ..ExecArgs::new(&args.argv)
    };
    let allow = if args.allow_all { Allow::All } else { Allow::Programs };
    let mut dispatch = run.prepare(exec, &allow(args.allow.clone())).await?;
    if let Some(id) = &args.id {
        (dispatch.id, dispatch.correlation_id) = (id.clone(), id.as_str().parse()?);
    }
    dispatch.timeout_ms = timeout;
    dispatch.network = if args.network == "off" { Network::Off } else { Network::ProxyOnly };
    if let Operation::ExecArgv(exec) = &mut dispatch.operation {
        staged.take_files(run, &dispatch.id, exec).await?;
        if !args.no_stdin {
            staged.take_stdin(run, &dispatch.id, exec).await?;
        }
    }
    Ok(dispatch)
}
