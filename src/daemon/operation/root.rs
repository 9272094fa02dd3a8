//! Gives a sandbox the image, the snapshot and the mounts that its dispatch names.

use std::os::fd::AsFd;
use std::sync::Arc;

use policy::admission::{Verdict, images_not_permitted};
use protocol::wire::{Dispatch, OrgId, Reason, RunKey, SandboxPath};
use sandbox::{Parked, Sandbox, Shown, Unbuilt};
use serde_json::json;
use store::{HeldBase, Store};

use super::{Job, Services};

fn snapshot(store: &Store, org: &OrgId, id: &str) -> anyhow::Result<HeldBase> {
    let message = || format!("the org {org} has no snapshot `{id}` on this host");
    Ok(store.hold_snapshot(org, id)?.ok_or_else(|| Verdict::new(Reason::SnapshotNotFound, message()))?)
}

fn hold_base(services: &Services, job: &Job) -> anyhow::Result<Option<HeldBase>> {
    let (dispatch, admitted) = (&job.submitted.dispatch, &job.admitted);
    let (setup, org, kind) = (dispatch.operation.setup(), &dispatch.org_id, &admitted.kind);
    let held = match (setup.image, setup.snapshot) {
        (Some(name), _) => services.store.hold_image(org, &name.parse()?)?.ok_or_else(|| {
            let advice = "`sandbox-supervisor image pull` or `image import` adds one, and `image ls` lists them";
            Verdict::new(Reason::ImageNotFound, format!("the org {org} has no image `{name}` on this host; {advice}"))
        })?,
        (None, Some(id)) => snapshot(&services.store, org, id)?,
        (None, None) => return Ok(None),
    };
    // Admission cannot know that a snapshot is built on an image.
    let profile = job.generation.builder.catalog.assets.manifest.profile(&kind.profile);
    let refusal = profile.filter(|_| held.base.image.is_some()).and_then(|profile| images_not_permitted(kind, profile));
    refusal.map_or(Ok(Some(held)), |refusal| Err(refusal.into()))
}

/// A sandbox on the dispatch's image or snapshot, or else `parked`, or else a new one.
pub fn build(services: &Services, job: &Job, parked: Option<Parked>) -> Result<Parked, Unbuilt> {
    let (builder, kind) = (&job.generation.builder, &job.admitted.kind);
    let held = hold_base(services, job);
    match held.map_err(|error| Unbuilt { error, torn_down: None })? {
        Some(held) => builder.build_on(kind, Arc::clone(&held.base), Box::new(held)),
        None => parked.map_or_else(|| builder.build(kind), Ok),
    }
}

/// An error may be a `Verdict` or a `StoreError`.
pub fn furnish(store: &Store, dispatch: &Dispatch, sandbox: &mut Sandbox) -> anyhow::Result<()> {
    let (setup, org) = (dispatch.operation.setup(), &dispatch.org_id);
    for mount in setup.mounts {
        let (mut evidence, at) = (json!(mount), mount.at.as_str());
        if let Some(run) = &mount.state {
            let state = store.share_state(&RunKey::new(org.clone(), run.clone()))?;
            sandbox.show(&Shown::State(state.folder.as_fd()), at)?;
            sandbox.resources.extras.holds.push(Box::new(state));
        } else if let Some(id) = &mount.snapshot {
            let held = snapshot(store, org, id)?;
            sandbox.show(&Shown::Snapshot(&held.base, mount.path.as_ref().map_or("/", SandboxPath::as_str)), at)?;
            evidence["digest"] = json!(held.base.snapshot.as_ref().map(|(_, digest)| digest));
            sandbox.resources.extras.holds.push(Box::new(held));
        }
        sandbox.resources.extras.shown.push(evidence);
    }
    sandbox.finish_root(setup.read_only_root)
}
