//! What differs between the operations: what each asks of the shell, and what its payload is.

use std::borrow::Cow;

use anyhow::{Context, bail};
use policy::Root;
use policy::admission::Admitted;
use protocol::wire::{ArtifactPath, Dispatch, Encoding, OnOutputCap, Operation, READ_MAX_BYTES, unescape_name};
use sandbox::Sandbox;
use sandbox::command::{Command, Forward, Output, Stdin, StreamFiles};
use sandbox::gate::Go;
use serde_json::{Map, Value, json};

use super::browser;
use super::collect::Stored;
use super::inputs::Inputs;
use crate::evidence::Outcome;

fn decoded(text: &str, encoding: Option<Encoding>) -> anyhow::Result<Cow<'_, [u8]>> {
    encoding.unwrap_or_default().decode(text).context("the content is not in its encoding")
}

/// One dispatch, in the terms of a sandbox.
pub fn command<'a>(
    dispatch: &'a Dispatch,
    admitted: &Admitted,
    inputs: &mut Inputs,
    sandbox: &Sandbox,
    forward: Option<Box<dyn Forward>>,
) -> anyhow::Result<Command<'a>> {
    let (handler, limits) = (admitted.kind.handler, &admitted.limits);
    let on_file =
        |root: Root, path: &ArtifactPath| Go::new(handler, vec![unescape_name(&format!("{}/{path}", root.path()))]);
    let in_output = |argv: Vec<String>| Go { cwd: Root::Output.path().to_owned(), ..Go::new(handler, argv) };
    let inline = |go, stdin, cap| Command {
        go,
        stdin,
        output: Output::new(cap, OnOutputCap::Kill, None),
        merges_streams: false,
        terminal: None,
    };
    Ok(match &dispatch.operation {
        Operation::ArtifactRead(args) => {
            let offset_bytes = args.offset.unwrap_or(0).min(inputs.read_bytes.unwrap_or(0));
            let length_bytes = args.length.unwrap_or(READ_MAX_BYTES);
            let go = Go { offset_bytes, length_bytes, ..on_file(Root::Input, &args.path) };
            inline(go, Stdin::Bytes(Cow::default()), READ_MAX_BYTES)
        }
        Operation::ArtifactWrite(args) => {
            inline(on_file(Root::Output, &args.path), Stdin::Bytes(decoded(&args.content, args.encoding)?), 0)
        }
        Operation::ExecArgv(args) => {
            let mut go = in_output(args.argv.clone());
            go.cwd = args.cwd.as_ref().map_or(sandbox.default_cwd(), |cwd| cwd.as_str()).to_owned();
            let given = decoded(args.stdin.as_deref().unwrap_or(""), args.stdin_encoding)?;
            let stdin = match inputs.stdin.take() {
                Some(file) => Stdin::File(file),
                None if args.keeps_stdin_open() => Stdin::Open(given),
                None => Stdin::Bytes(given),
            };
            let mut output = Output::new(limits.stdio_max_bytes, args.on_output_cap.unwrap_or_default(), forward);
            let folder = sandbox.resources.workspace.root(Root::Output)?.try_clone_to_owned()?;
            let files = StreamFiles::new(folder, limits.workspace_output_max_bytes);
            output.store_in(files, [args.stdout_to.is_some(), args.stderr_to.is_some()])?;
            Command { go, stdin, output, merges_streams: args.merge_streams == Some(true), terminal: args.terminal }
        }
        Operation::BrowserAction(args) => {
            let argv = browser::command_line(admitted.program.as_ref().context("no browser was admitted")?);
            let (script, output_max_bytes) = browser::script(&args.steps, limits);
            inline(in_output(argv), Stdin::Bytes(script.into()), output_max_bytes)
        }
        Operation::OpenSandbox(_) => inline(Go::new(handler, vec![handler.name()]), Stdin::Bytes(Cow::default()), 0),
        other => bail!("{} has no handler", other.name()),
    })
}

/// What an operation's payload is made from, besides its outcome.
pub struct Findings {
    pub stored: Stored,
    /// The whole size of the file that `artifact_read` was shown.
    pub input_bytes: Option<u64>,
}

/// Sets the payload of an operation that was given GO.
pub fn conclude(operation: &Operation, outcome: &mut Outcome, findings: &Findings) {
    let Stored { nodes, skipped } = &findings.stored;
    let payload = match operation {
        Operation::ExecArgv(_) | Operation::OpenSandbox(_) => json!({"skipped": []}),
        Operation::ArtifactRead(_) => {
            let [read, _] = std::mem::take(&mut outcome.output);
            json!({"content": read.inline, "encoding": read.encoding, "size": findings.input_bytes})
        }
        Operation::ArtifactWrite(args) => {
            json!({"path": args.path, "bytes": outcome.artifacts.first().map(|file| file.bytes)})
        }
        Operation::BrowserAction(args) => {
            browser::conclude(&args.steps, outcome);
            json!(outcome.payload)
        }
        _ => Value::Null,
    };
    let is_shown =
        outcome.verdict.is_none() || !matches!(operation, Operation::ArtifactRead(_) | Operation::ArtifactWrite(_));
    outcome.payload = serde_json::from_value::<Map<String, Value>>(payload).ok().filter(|_| is_shown);
    if let Some(payload) = &mut outcome.payload {
        payload.extend((!skipped.is_empty()).then(|| ("skipped".to_owned(), json!(skipped))));
        payload.extend((!nodes.is_empty()).then(|| ("nodes".to_owned(), json!(nodes))));
    }
}
