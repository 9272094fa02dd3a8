//! One run: operations that share files.

use super::hints::find_approved;
use super::transport::run_route;
use super::{Client, Error, Files, Outcome, fresh_name};
use crate::wire::{
    BrowserArgs, DEFAULT_PROFILE, Dispatch, ExecArgs, Network, OpKey, Operation, ProfileView, RunKey, RunUsage,
    SandboxPath,
};

const DEFAULT_CWD: &str = "/workspace/output";

/// What a program may start besides itself.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Allow {
    #[default]
    Nothing,
    /// Paths, or bare names on the profile's `PATH`.
    Programs(Vec<String>),
    /// All that the profile approves, and these files under its `executableRoots`.
    All(Vec<String>),
}

/// Made by [`Client::for_run`] or [`Client::new_run`].
#[derive(Clone)]
pub struct Run {
    client: Client,
    key: RunKey,
}

impl Run {
    pub(super) fn new(client: Client, key: RunKey) -> Self {
        Self { client, key }
    }

    pub fn client(&self) -> &Client {
        &self.client
    }

    pub fn key(&self) -> &RunKey {
        &self.key
    }

    /// The store that takes outputs and gives inputs.
    pub fn files(&self) -> Files {
        Files::new(self.client.clone(), run_route(&self.key) + "/artifacts")
    }

    /// The lasting folder that an operation with `state` sees at `/workspace/state`.
    pub fn state(&self) -> Files {
        Files::new(self.client.clone(), run_route(&self.key) + "/state")
    }

    /// How much its artifacts, logs and state hold together.
    pub async fn usage(&self) -> Result<RunUsage, Error> {
        self.client.get(&(run_route(&self.key) + "/usage")).await
    }

    /// Removes all that the run holds.
    pub async fn delete(&self) -> Result<(), Error> {
        self.client.delete(&run_route(&self.key)).await
    }

    /// Runs a program under the default profile, and allows it no other.
    pub async fn exec(&self, argv: impl IntoIterator<Item = impl Into<String>>) -> Result<Outcome, Error> {
        self.client.dispatch(&self.prepare(ExecArgs::new(argv), &Allow::Nothing).await?).await
    }

    /// A dispatch in this run with a fresh id, no network and no allowed executable.
    pub fn new_dispatch(&self, operation: impl Into<Operation>) -> Dispatch {
        let id = fresh_name("op").parse().expect("a fresh name is an id");
        Dispatch::new(OpKey::new(self.key.clone(), id), operation)
    }

    /// A dispatch for a program, with names resolved to exact paths. Adjust it, then dispatch or stream it.
    pub async fn prepare(&self, mut args: ExecArgs, allow: &Allow) -> Result<Dispatch, Error> {
        let manifest = self.client.recent_manifest().await?;
        let name = args.profile.as_deref().unwrap_or(DEFAULT_PROFILE);
        let profile = manifest.profiles.get(name.strip_suffix("+probe").unwrap_or(name));
        let cwd = args.cwd.as_ref().map_or(DEFAULT_CWD, SandboxPath::as_str);
        let (all, others) = match allow {
            Allow::Nothing => (false, &[][..]),
            Allow::Programs(programs) => (false, &programs[..]),
            Allow::All(programs) => (true, &programs[..]),
        };
        let programs = args.argv.iter().take(1).chain(others);
        let mut allowed =
            programs.map(|program| resolve(program, cwd, name, profile)).collect::<Result<Vec<_>, _>>()?;
        if let Some(program) = args.argv.first_mut() {
            *program = allowed[0].to_string();
        }
        allowed.extend(profile.filter(|_| all).into_iter().flat_map(|profile| profile.executables.clone()));
        allowed.sort();
        allowed.dedup();
        Ok(Dispatch { allowed_executables: allowed, ..self.new_dispatch(args) })
    }

    /// A dispatch for a browser's steps, through the proxy, that allows the profile's browser.
    pub async fn prepare_browser(&self, args: BrowserArgs) -> Result<Dispatch, Error> {
        let dispatch = self.new_dispatch(Operation::BrowserAction(args));
        let manifest = self.client.recent_manifest().await?;
        let browser = manifest.profiles.get(dispatch.operation.profile()).and_then(|profile| profile.browser.clone());
        Ok(Dispatch { network: Network::ProxyOnly, allowed_executables: browser.into_iter().collect(), ..dispatch })
    }
}

/// A path that the profile does not approve is sent all the same, as is anything under an unknown profile:
/// refusing is the supervisor's job, and its denial is evidence.
fn resolve(program: &str, cwd: &str, name: &str, profile: Option<&ProfileView>) -> Result<SandboxPath, Error> {
    let bare = !program.contains('/');
    match profile.map(|profile| find_approved(profile, program)) {
        Some(Some(approved)) => Ok(approved.clone()),
        Some(None) if bare => Err(Error::ProgramNotFound { program: program.to_owned(), profile: name.to_owned() }),
        _ => normal_path(if bare { "/usr/bin" } else { cwd }, program).parse().map_err(Error::invalid("program")),
    }
}

/// `path` as seen from `folder`, in lexical normal form.
pub(crate) fn normal_path(folder: &str, path: &str) -> String {
    let mut names = Vec::new();
    for name in folder.split('/').filter(|_| !path.starts_with('/')).chain(path.split('/')) {
        match name {
            "" | "." => {}
            ".." => drop(names.pop()),
            _ => names.push(name),
        }
    }
    format!("/{}", names.join("/"))
}
