//! `exec`: runs a program in a live sandbox, and acts like it.

use std::future::pending;
use std::io::ErrorKind;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Context;
use client::{Command, Completed, Error, Job, Sandbox, respell};
use protocol::wire::Status;

use super::Target;
use crate::cli::console::{self, RawMode, Source};
use crate::cli::run::watch::{CANCEL_PATIENCE, Signalled, Signals};
use crate::cli::run::{EXIT_CODES, exit, report, spool};
use crate::cli::service::{Service, note};
use crate::cli::setup::Variables;
use crate::cli::units::parse_milliseconds;

/// An image need not have bash.
const BEST_SHELL: [&str; 3] = ["sh", "-c", "command -v bash >/dev/null && exec bash; exec sh"];

#[derive(clap::Args)]
#[command(after_help = EXIT_CODES)]
pub struct Args {
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    program: Program,
    #[command(flatten)]
    variables: Variables,
    /// The deadline, in seconds or as 500ms or 2m [default: none]
    #[arg(long, value_name = "TIME", value_parser = parse_milliseconds)]
    timeout: Option<u64>,
    /// Save the signed receipt here
    #[arg(long, value_name = "FILE")]
    receipt: Option<PathBuf>,
    #[command(flatten)]
    service: Service,
}

#[derive(clap::Args)]
pub struct Program {
    /// The program, by its path in the sandbox or a bare name, and its arguments [default: a shell]
    #[arg(trailing_var_arg = true, value_name = "PROGRAM")]
    pub argv: Vec<String>,
    /// Its working folder [default: the home, or the image's]
    #[arg(long, value_name = "DIR")]
    cwd: Option<String>,
    /// Give it no standard input and no terminal, and leave this command's unread
    #[arg(short, long)]
    no_stdin: bool,
}

pub fn main(args: &Args) -> anyhow::Result<ExitCode> {
    super::act(async {
        let mut signals = Signals::listen()?;
        let sandbox = signals.unless(args.target.attach(&args.service)).await?;
        let create =
            |path: &PathBuf| std::fs::File::create(path).with_context(|| format!("cannot write {}", path.display()));
        let receipt = args.receipt.as_ref().map(create).transpose()?;
        let command = args.program.command(&sandbox);
        let command =
            args.variables.by_name().into_iter().fold(command, |command, (name, value)| command.env(name, value));
        let command = args.timeout.map(Duration::from_millis).into_iter().fold(command, Command::timeout);
        let completed = args.program.run(&sandbox, command, &mut signals).await?;
        if let Some(file) = receipt {
            serde_json::to_writer_pretty(file, &completed.raw).context("cannot save the receipt")?;
        }
        Ok(exit::code_of_command(&completed))
    })
}

impl Program {
    pub fn command(&self, sandbox: &Sandbox) -> Command {
        let has_image = sandbox.opening().extensions.get("root").is_some_and(|root| root["image"].is_object());
        let command = match (self.argv.is_empty(), has_image) {
            (false, _) => Command::new(&self.argv),
            (true, false) => Command::new(["bash"]),
            (true, true) => Command::new(BEST_SHELL),
        };
        self.cwd.iter().fold(command.no_timeout(), |command, folder| command.cwd(folder))
    }

    /// The command is piped: no amount of output is cut, and it ends with this process, however that ends.
    pub async fn run(&self, sandbox: &Sandbox, command: Command, signals: &mut Signals) -> anyhow::Result<Completed> {
        let source = if self.no_stdin { Source::Empty } else { Source::detect() };
        let (rows, columns) = console::size();
        let command = match source {
            Source::Terminal => command.terminal(rows, columns),
            _ if console::streams_are_one() => command.merge_streams(),
            _ => command,
        };
        let command = if source == Source::Empty { command.stdin(Vec::new()) } else { command };
        let mut job = signals.unless(async { Ok(sandbox.start(command.piped()).await?) }).await?;
        let (input, raw_mode) = (job.input(), (source == Source::Terminal).then(RawMode::enter).transpose()?);
        let feeding = async {
            console::feed(&input, source).await;
            input.cancel().await?;
            pending().await
        };
        let relayed = signals.unless(async {
            tokio::select! {
                relayed = relay(&mut job) => relayed,
                failed = feeding => failed,
            }
        });
        let relayed = relayed.await;
        drop(raw_mode);
        if let Err(error) = relayed {
            let ending = async {
                input.cancel().await?;
                while job.next().await?.is_some() {}
                anyhow::Ok(())
            };
            let _ = signals.unless(async { tokio::time::timeout(CANCEL_PATIENCE, ending).await? }).await;
            return Err(error);
        }
        let completed = job.wait().await.or_else(Error::into_completed)?;
        if completed.status == Status::Ok {
            completed.hints.iter().for_each(|hint| note(respell(&hint.to_string(), &report::FLAGS)));
        } else {
            note(respell(&completed.to_string(), &report::FLAGS));
        }
        Ok(completed)
    }
}

async fn relay(job: &mut Job) -> anyhow::Result<()> {
    while let Some((stream, bytes)) = job.next().await? {
        match tokio::task::spawn_blocking(move || spool::write_all(stream, &bytes)).await? {
            Err(error) if error.kind() == ErrorKind::BrokenPipe => return Err(Signalled(libc::SIGPIPE).into()),
            written => written.context("cannot pass the output on")?,
        }
    }
    Ok(())
}
