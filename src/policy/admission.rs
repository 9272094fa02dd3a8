//! Decides whether the manifest lets a dispatch run.

use std::collections::BTreeSet;

use super::limits::ProfileLimits;
use super::manifest::{Handler, Manifest, OperationEntry, PROBE_PATH, Profile, split_probe};
use super::{Root, egress};
use crate::controls::{Layer, without};
use crate::wire::{ApiError, Dispatch, Network, Reason, SandboxPath};

/// Why an operation did not end `ok`, and what to change. The message holds no host path.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{reason}: {message}")]
pub struct Verdict {
    pub reason: Reason,
    pub message: String,
}

impl Verdict {
    pub fn new(reason: Reason, message: impl Into<String>) -> Self {
        Self { reason, message: message.into() }
    }
}

/// All of a request that a sandbox built ahead of time depends on.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Kind {
    pub profile: String,
    pub handler: Handler,
    pub probe: bool,
}

/// A dispatch that policy allows, with its limits.
#[derive(Clone, Debug)]
pub struct Admitted {
    pub kind: Kind,
    pub limits: ProfileLimits,
    /// The executable to start, if the operation spawns.
    pub program: Option<SandboxPath>,
}

/// Refuses a dispatch that asks for a root which the manifest does not give its operation.
pub fn check_roots(manifest: &Manifest, dispatch: &Dispatch) -> Result<(), ApiError> {
    let wants_state = dispatch.operation.exec().is_some_and(|args| args.state == Some(true));
    let entry = manifest.operations.get(dispatch.operation.name());
    if wants_state && entry.is_some_and(|entry| !entry.writable.contains(&Root::State)) {
        return Err(ApiError::invalid("args.state", "the manifest does not list `state` as writable for exec_argv"));
    }
    Ok(())
}

/// `approved` gives a profile's executables with folders expanded. Without it, as in a gateway that cannot
/// see the runtime, whatever stands directly in an approved folder passes.
pub fn admit<'a>(
    manifest: &Manifest,
    dispatch: &Dispatch,
    streamed: bool,
    approved: impl FnOnce(&str) -> Option<&'a BTreeSet<SandboxPath>>,
) -> Result<Admitted, Verdict> {
    let op = dispatch.operation.name();
    let entry = manifest.operations.get(op).ok_or_else(|| {
        let known = manifest.operations.keys().map(String::as_str).collect::<Vec<_>>().join(", ");
        Verdict::new(Reason::UnknownOp, format!("the manifest has no operation {op:?}; it has {known}"))
    })?;
    let (name, probe) = split_probe(dispatch.operation.profile());
    let profile = manifest.profiles.get(name).ok_or_else(|| {
        Verdict::new(Reason::UnknownProfile, format!("the manifest has no profile {name:?}; `profiles` lists them"))
    })?;
    let kind = Kind { profile: name.to_owned(), handler: entry.handler, probe };
    let program = program_of(dispatch, &kind, profile)?;
    let expanded = approved(name);
    if !without(Layer::Admission) {
        dispatch.allowed_executables.iter().try_for_each(|path| check_approved(path, &kind, profile, expanded))?;
        check_network(dispatch, entry, name, profile)?;
        check_egress(dispatch, name, profile)?;
    }
    Ok(Admitted { kind, limits: profile.limits.narrowed(dispatch, streamed), program })
}

fn not_allowed(message: String) -> Verdict {
    Verdict::new(Reason::ExecutableNotAllowed, message)
}

fn program_of(dispatch: &Dispatch, kind: &Kind, profile: &Profile) -> Result<Option<SandboxPath>, Verdict> {
    let listed = &dispatch.allowed_executables;
    if !kind.handler.spawns() {
        let message = || format!("{} starts no program, so allowedExecutables must be empty", kind.handler.name());
        return if listed.is_empty() { Ok(None) } else { Err(not_allowed(message())) };
    }
    let wanted = match dispatch.operation.exec() {
        Some(args) => args.argv.first().map(String::as_str),
        None => profile.browser.as_ref().map(SandboxPath::as_str),
    };
    let wanted = wanted.ok_or_else(|| not_allowed(format!("the profile {} names no browser", kind.profile)))?;
    match listed.iter().find(|path| path.as_str() == wanted) {
        Some(program) => Ok(Some(program.clone())),
        None if without(Layer::Admission) => Ok(wanted.parse().ok()),
        None => {
            let shown: String = wanted.chars().take(256).collect();
            Err(not_allowed(format!("{shown:?} is not in allowedExecutables; list it by the same absolute path")))
        }
    }
}

fn check_approved(
    path: &SandboxPath,
    kind: &Kind,
    profile: &Profile,
    expanded: Option<&BTreeSet<SandboxPath>>,
) -> Result<(), Verdict> {
    let is_probe = kind.probe && path.as_str() == PROBE_PATH;
    if is_probe || profile.is_in_executable_root(path) || expanded.is_some_and(|all| all.contains(path)) {
        return Ok(());
    }
    let folder = path.as_str().rsplit_once('/').map_or("", |(folder, _)| folder);
    let named = profile.executables.iter().any(|entry| entry == path || entry.as_str() == folder);
    let name = &kind.profile;
    match (named, expanded) {
        (true, None) => Ok(()),
        (true, Some(_)) => Err(Verdict::new(
            Reason::ExecutableNotFound,
            format!("{path} is no program in the runtime of the profile {name}; install it and restart the supervisor"),
        )),
        (false, _) => Err(not_allowed(format!(
            "the profile {name} does not approve {path}; choose a profile that does, or add it to the profile's \
             `executables` (`executableRoots` for a file in the workspace)"
        ))),
    }
}

fn check_egress(dispatch: &Dispatch, name: &str, profile: &Profile) -> Result<(), Verdict> {
    let Some(narrowed) = dispatch.operation.exec().and_then(|args| args.egress.as_deref()) else { return Ok(()) };
    egress::effective_list(&profile.egress, Some(narrowed)).map(drop).map_err(|bad| {
        let message = format!("args.{bad}; `profiles` shows the egress list of the profile {name}");
        Verdict::new(Reason::NetworkNotPermitted, message)
    })
}

fn check_network(dispatch: &Dispatch, entry: &OperationEntry, name: &str, profile: &Profile) -> Result<(), Verdict> {
    let refuser = if !entry.network.contains(&dispatch.network) {
        entry.handler.name().to_owned()
    } else if entry.handler.spawns() && !profile.network.contains(&dispatch.network) {
        format!("the profile {name}")
    } else {
        return Ok(());
    };
    let other = if dispatch.network == Network::Off { Network::ProxyOnly } else { Network::Off };
    let message =
        format!("{refuser} does not permit network {}; ask for {}", dispatch.network.as_str(), other.as_str());
    Err(Verdict::new(Reason::NetworkNotPermitted, message))
}
