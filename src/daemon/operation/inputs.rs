//! Shows a sandbox the artifacts that its dispatch names.

use std::os::fd::OwnedFd;

use anyhow::Context;
use nix::fcntl::AtFlags;
use nix::sys::stat::fstatat;
use nix::unistd::{UnlinkatFlags, unlinkat};
use policy::Root;
use protocol::wire::{Digest, Dispatch, Input, Operation, RunKey, unescape_name};
use sandbox::Sandbox;
use store::{Shown, Store};

const STDIN_NAME: &str = ".stdin";

#[derive(Default)]
pub struct Inputs {
    shown: Vec<Shown>,
    pub stdin: Option<OwnedFd>,
    /// The size of the file that `artifact_read` was shown.
    pub read_bytes: Option<u64>,
}

impl Inputs {
    pub fn show(store: &Store, dispatch: &Dispatch, sandbox: &Sandbox) -> anyhow::Result<Self> {
        let (key, root) = (dispatch.key(), sandbox.resources.workspace.root(Root::Input)?);
        let link = |inputs: &[Input], uid| store.link_inputs(&key, inputs, root, uid);
        let mut inputs = Self::default();
        match &dispatch.operation {
            Operation::ArtifactRead(args) => {
                // As an input, a folder would do too.
                store.open_artifact(&key.run, &args.path)?;
                inputs.shown = link(&[Input::Path(args.path.clone())], sandbox.resources.uid)?;
                let stat = fstatat(root, &*unescape_name(args.path.as_str()), AtFlags::AT_SYMLINK_NOFOLLOW)?;
                inputs.read_bytes = Some(stat.st_size as u64);
            }
            Operation::ExecArgv(args) => {
                // Opened through the sandbox's own input mount, the descriptor gives no more than an input does: it
                // cannot be written or changed, and names no path of the host.
                if let Some(input) = &args.stdin_from {
                    let source = RunKey::new(key.run.org.clone(), input.run().unwrap_or(&key.run.run).clone());
                    store.open_artifact(&source, input.path())?;
                    let placed = Input::placed(input.path().clone(), input.run().cloned(), Some(STDIN_NAME.parse()?));
                    let linked = link(&[placed], None)?.pop().context("the artifact was not linked")?;
                    inputs.stdin = Some(sandbox.open(&format!("{}/{STDIN_NAME}", Root::Input.path()))?);
                    unlinkat(root, STDIN_NAME, UnlinkatFlags::NoRemoveDir)?;
                    inputs.shown.push(Shown { path: input.shown_as().clone(), ..linked });
                }
            }
            _ => {}
        }
        if let listed @ [_, ..] = dispatch.operation.setup().inputs {
            inputs.shown.extend(link(listed, sandbox.resources.uid)?);
        }
        inputs.shown.sort();
        inputs.shown.dedup();
        Ok(inputs)
    }

    pub fn hash(&self) -> Digest {
        Digest::of_json(&self.shown)
    }
}
