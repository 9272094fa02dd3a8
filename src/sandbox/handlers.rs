//! What differs between the operations: what each asks of the shell, and what its payload is.

use std::borrow::Cow;
use std::os::fd::BorrowedFd;

use anyhow::{Context, bail};
use serde_json::{Map, Value, json};

use super::browser;
use super::collect::Stored;
use super::gate::Go;
use super::output::{Forward, Output};
use super::stream_files::StreamFiles;
use crate::evidence::Outcome;
use crate::plan::environment::Environment;
use crate::policy::Root;
use crate::policy::admission::Admitted;
use crate::store::Store;
use crate::wire::{
    ArtifactPath, Dispatch, Encoding, ExecArgs, Input, OnOutputCap, Operation, READ_MAX_BYTES, unescape_name,
};

/// One dispatch, in the terms of a sandbox.
pub struct Work<'a> {
    pub go: Go,
    pub inputs: Vec<Input>,
    pub stdin: Cow<'a, [u8]>,
    pub output: Output,
}

fn decoded(text: &str, encoding: Option<Encoding>) -> anyhow::Result<Cow<'_, [u8]>> {
    encoding.unwrap_or_default().decode(text).context("the content is not in its encoding")
}

impl<'a> Work<'a> {
    pub fn new(
        dispatch: &'a Dispatch,
        admitted: &Admitted,
        store: &Store,
        output_root: BorrowedFd<'_>,
        environment: Environment,
        forward: Option<Box<dyn Forward>>,
    ) -> anyhow::Result<Self> {
        let on_file = |root: Root, path: &ArtifactPath| Self {
            go: Go::new(admitted.kind.handler, vec![unescape_name(&format!("{}/{path}", root.path()))]),
            inputs: Vec::new(),
            stdin: Cow::default(),
            output: Output::new(READ_MAX_BYTES, OnOutputCap::Kill, None),
        };
        match &dispatch.operation {
            Operation::ArtifactRead(args) => {
                // As an input, a folder would do too.
                let (_, artifact) = store.open_artifact(&dispatch.run_key(), &args.path)?;
                let mut work =
                    Self { inputs: vec![Input::Path(args.path.clone())], ..on_file(Root::Input, &args.path) };
                work.go.offset_bytes = args.offset.unwrap_or(0).min(artifact.bytes);
                work.go.length_bytes = args.length.unwrap_or(READ_MAX_BYTES);
                Ok(work)
            }
            Operation::ArtifactWrite(args) => {
                Ok(Self { stdin: decoded(&args.content, args.encoding)?, ..on_file(Root::Output, &args.path) })
            }
            Operation::ExecArgv(args) => {
                let cwd = args.cwd.as_ref().map_or(Root::Output.path(), |cwd| cwd.as_str()).to_owned();
                let go = Go { cwd, environment, ..Go::new(admitted.kind.handler, args.argv.clone()) };
                Self::exec(go, args, admitted, output_root, forward)
            }
            Operation::BrowserAction(args) => {
                let argv = browser::command_line(admitted.program.as_ref().context("no browser was admitted")?);
                let go =
                    Go { cwd: Root::Output.path().to_owned(), environment, ..Go::new(admitted.kind.handler, argv) };
                let (script, output_max_bytes) = browser::script(&args.steps, &admitted.limits);
                let output = Output::new(output_max_bytes, OnOutputCap::Kill, None);
                Ok(Self { go, inputs: Vec::new(), stdin: script.into(), output })
            }
            other => bail!("{} has no handler", other.name()),
        }
    }

    fn exec(
        go: Go,
        args: &'a ExecArgs,
        Admitted { limits, .. }: &Admitted,
        output_root: BorrowedFd<'_>,
        forward: Option<Box<dyn Forward>>,
    ) -> anyhow::Result<Self> {
        let mut output = Output::new(limits.stdio_max_bytes, args.on_output_cap.unwrap_or_default(), forward);
        let files = StreamFiles::new(output_root.try_clone_to_owned()?, limits.workspace_output_max_bytes);
        output.store_in(files, [args.stdout_to.is_some(), args.stderr_to.is_some()])?;
        let stdin = decoded(args.stdin.as_deref().unwrap_or(""), args.stdin_encoding)?;
        Ok(Self { go, inputs: args.inputs.clone().unwrap_or_default(), stdin, output })
    }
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
        Operation::ExecArgv(_) => json!({"skipped": []}),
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
        outcome.verdict.is_none() || matches!(operation, Operation::ExecArgv(_) | Operation::BrowserAction(_));
    outcome.payload = serde_json::from_value::<Map<String, Value>>(payload).ok().filter(|_| is_shown);
    if let Some(payload) = &mut outcome.payload {
        payload.extend((!skipped.is_empty()).then(|| ("skipped".to_owned(), json!(skipped))));
        payload.extend((!nodes.is_empty()).then(|| ("nodes".to_owned(), json!(nodes))));
    }
}
