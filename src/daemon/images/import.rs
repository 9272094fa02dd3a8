//! Imports an image. The daemon only counts and hashes each tar: the tool unpacks it, in a sandbox of its own.

use std::io::{PipeWriter, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use axum::Json;
use axum::body::{Body, BodyDataStream};
use axum::extract::State;
use axum::http::Uri;
use nix::errno::Errno;
use policy::Root;
use policy::admission::{Admitted, Kind, RootKind};
use policy::manifest::{Handler, Manifest};
use policy::plan::own_root::TOOL_PATH;
use protocol::wire::{ApiError, Digest, ErrorCode, Hasher, Image, ImageName, LIVE_PROFILE, OnOutputCap, OrgId, Reason};
use sandbox::command::{Command, CommandHandle, End, Ended, Interruption, Output, Stdin};
use sandbox::gate::{Exit, Go};
use sandbox::host::load::Booking;
use sandbox::{Sandbox, Shown, Stopped};
use server::Params;
use store::{Draft, Pins, Store, StoreError};

use super::upload::Upload;
use super::{Shared, is_shared};
use crate::Daemon;
use crate::operation::{Services, verdicts};
use crate::routes::off_thread;

const MOUNT_POINT: &str = "/layer";
const COMPLAINT_MAX_BYTES: u64 = 1024;
/// How long the body of a refused import is still read and dropped.
const LINGER: Duration = Duration::from_secs(10);
const DRAINING_LOOK: Duration = Duration::from_millis(250);
/// The org's share is asked for this much at a time.
const ADMITTED_BYTES: u64 = 1 << 20;

struct Importer {
    services: Arc<Services>,
    generation: Arc<crate::reload::Generation>,
    org: OrgId,
    admitted: Admitted,
    handle: Arc<CommandHandle>,
    booking: Arc<Booking>,
}

pub async fn import(State(daemon): Shared, params: Params, uri: Uri, body: Body) -> Result<Json<Image>, ApiError> {
    let mut body = body.into_data_stream();
    let imported = receive(&daemon, &params, &uri, &mut body).await;
    imported.map(Json).map_err(|error| server::refuse_unread(Body::from_stream(body), LINGER, error))
}

/// An import runs within the limits of `agent`, or else of the first profile that takes images.
fn admit(manifest: &Manifest) -> Result<Admitted, ApiError> {
    let mut profiles = manifest.profiles.get_key_value(LIVE_PROFILE).into_iter().chain(&manifest.profiles);
    let refusal = "no profile of the manifest takes images; give one `\"images\": true`";
    let (name, profile) =
        profiles.find(|(_, one)| one.images).ok_or_else(|| ApiError::new(ErrorCode::Forbidden, refusal))?;
    let kind =
        Kind { profile: name.clone(), handler: Handler::ExecArgv, probe: false, open: true, root: RootKind::Layered };
    Ok(Admitted { kind, limits: profile.limits, program: None, allows_all: true })
}

/// Ends the import's sandbox when its request is dropped.
struct Abandon(Arc<CommandHandle>);

impl Drop for Abandon {
    fn drop(&mut self) {
        self.0.interrupt(Interruption::Cancel);
    }
}

async fn receive(daemon: &Daemon, params: &Params, uri: &Uri, body: &mut BodyDataStream) -> Result<Image, ApiError> {
    controls::faults::arm();
    let (org, name, is_shared): (OrgId, ImageName, _) = (params.get("org")?, params.get("name")?, is_shared(uri)?);
    let stopping = || daemon.is_draining.load(Ordering::SeqCst).then(|| "the supervisor is stopping".to_owned());
    if let Some(obstacle) = daemon.readiness.obstacle().or_else(stopping) {
        return Err(ApiError::new(ErrorCode::HostNotReady, format!("the host takes no work ({obstacle})")));
    }
    let generation = daemon.services.generation();
    let (admitted, place) = (admit(&generation.builder.catalog.assets.manifest)?, daemon.capacity.join_queue()?);
    let (berth, turn) = (daemon.disk_admission.berth(&org, &admitted).await, daemon.capacity.turn(&admitted).await);
    let handle = Arc::new(CommandHandle::new().map_err(StoreError::from)?);
    let (services, booking, abandon) =
        (Arc::clone(&daemon.services), Arc::clone(&turn.booking), Abandon(Arc::clone(&handle)));
    let importer = Importer { services, generation, org, admitted, handle, booking };

    let (upload, feed) = Upload::of(body);
    let work = off_thread(move || (importer.import(name, is_shared, upload), place, berth, turn).0);
    // An upload may take any time, so a stop cuts it off, and its sandbox and its draft go with it.
    let feed_until_stopped = async {
        tokio::select! {
            () = feed => false,
            () = draining(daemon) => true,
        }
    };
    let (imported, was_cut_off) = tokio::select! {
        both = async { tokio::join!(work, feed_until_stopped) } => both,
        never = abandon.0.guard() => match never {},
    };
    let stopped = || ApiError::new(ErrorCode::HostNotReady, "the supervisor is stopping; import the image again");
    imported?.map_err(|error| if was_cut_off { stopped() } else { error })
}

async fn draining(daemon: &Daemon) {
    while !daemon.is_draining.load(Ordering::SeqCst) {
        tokio::time::sleep(DRAINING_LOOK).await;
    }
}

fn refusal(error: &anyhow::Error) -> ApiError {
    let verdict = verdicts::of_error(error, Reason::SandboxSetupFailed);
    let code = if verdict.reason == Reason::StoreFull { ErrorCode::StoreFull } else { ErrorCode::Internal };
    ApiError::new(code, verdict.message)
}

impl Importer {
    fn import(&self, name: ImageName, is_shared: bool, mut upload: Upload) -> Result<Image, ApiError> {
        let (store, org, description) = (&self.services.store, &self.org, upload.description()?);
        let mut tars: Vec<Digest> = description.layers[..description.skip].iter().flatten().cloned().collect();
        let mut stack = store.pin_present(org, &tars)?;
        if stack.ids().len() < tars.len() {
            let rule = format!("is {}, and the org has only {} of these layers", tars.len(), stack.ids().len());
            return Err(ApiError::invalid("skip", rule));
        }
        for (index, declared) in description.layers.iter().enumerate().skip(description.skip) {
            let field = format!("layers[{index}]");
            let draft = store.draft_layer(self.admitted.limits.quota(Root::Tmp).unwrap_or_default())?;
            let tar = self.unpack(&mut upload, &stack, &draft, &field)?;
            if let Some(declared) = declared.as_ref().filter(|declared| **declared != tar) {
                return Err(ApiError::invalid(field, format!("is {declared}, but the tar that was sent is {tar}")));
            }
            tars.push(tar);
            store.add_layer(org, &mut stack, &tars, &draft)?;
        }
        upload.finish()?;
        Ok(store.put_image((org, is_shared), name, description, (&tars, &stack))?)
    }

    /// Unpacks the next layer over `stack`, and returns the hash of its tar.
    fn unpack(&self, upload: &mut Upload, stack: &Pins, draft: &Draft, field: &str) -> Result<Digest, ApiError> {
        let (services, limits) = (&self.services, self.admitted.limits);
        let built = self
            .generation
            .builder
            .build_empty(&self.admitted.kind)
            .and_then(|parked| parked.admit(limits, false, None));
        let (mut sandbox, _) = built.map_err(|unbuilt| refusal(&unbuilt.error))?;
        let project = draft.project().map_err(StoreError::from)?.map(|project| (Root::Tmp, project));
        let ration = services.rations.enter(&self.org, &self.handle, project.into_iter(), &limits);
        let (is_refused, (tar, pipe)) = (&AtomicBool::new(false), std::io::pipe().map_err(StoreError::from)?);
        let (ended, fed) = std::thread::scope(|scope| {
            let feeder = scope.spawn(move || {
                let fed = feed(&services.store, &self.org, upload, pipe, is_refused);
                if fed.is_err() {
                    self.handle.interrupt(Interruption::Cancel);
                }
                fed
            });
            let ended = match show(&mut sandbox, stack, draft) {
                Ok(()) => self.run(sandbox, Stdin::File(tar.into())),
                Err(error) => (Err(error), sandbox.tear_down(), tar).0,
            };
            is_refused.store(!matches!(ended, Ok(Ended { end: End::Exited(Exit::Code(0)), .. })), Ordering::Relaxed);
            (ended, feeder.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        });
        let was_rationed = ration.is_some_and(|ration| !ration.end().is_empty());
        let (tar, Ended { end, output, .. }) = (fed?, ended.map_err(|error| refusal(&error))?);
        let complaint = output.delivered[1].inline.as_deref().unwrap_or_default().trim().escape_debug();
        let is_full = matches!(end, End::Exited(Exit::Code(code)) if [Errno::ENOSPC, Errno::EDQUOT].contains(&Errno::from_raw(code)));
        match end {
            End::Exited(Exit::Code(0)) => Ok(tar),
            _ if was_rationed || self.handle.interruption() == Some(Interruption::DiskFull) => {
                Err(refusal(&policy::admission::Verdict::from(Interruption::DiskFull).into()))
            }
            _ if is_full => {
                let (quota, profile) = (limits.quota(Root::Tmp).unwrap_or_default(), &self.admitted.kind.profile);
                let most = format!("{} MiB and {} files", quota.bytes >> 20, quota.files);
                let message =
                    format!("{field} does not fit the disk, or the tmp quota of the profile {profile}: {most}");
                Err(ApiError::new(ErrorCode::StoreFull, message))
            }
            End::Exited(Exit::Code(_)) => Err(ApiError::invalid(field, format!("cannot be unpacked: {complaint}"))),
            other => {
                Err(ApiError::invalid(field, format!("cannot be unpacked within the profile's limits ({other:?})")))
            }
        }
    }

    fn run(&self, mut sandbox: Sandbox, stdin: Stdin<'_>) -> anyhow::Result<Ended> {
        let go = Go::new(Handler::ExecArgv, vec![TOOL_PATH, "unpack-layer", MOUNT_POINT]);
        let output = Output::new(COMPLAINT_MAX_BYTES, OnOutputCap::Truncate, None);
        let mut running =
            sandbox.start(Command { go, stdin, output, merges_streams: false, terminal: None }, &self.handle)?;
        let end = running.watch(&mut sandbox, &self.handle, &self.booking);
        let Stopped { mut resources, .. } = sandbox.stop(running.has_left_nothing(&end));
        // What it wrote is synced before the import is answered.
        resources.lift_io_limit()?;
        let ended = running.finish(end);
        anyhow::ensure!(resources.tear_down().is_complete(), "the import's sandbox could not be removed");
        Ok(ended)
    }
}

fn show(sandbox: &mut Sandbox, stack: &Pins, draft: &Draft) -> anyhow::Result<()> {
    let [tree, work] = draft.paths();
    sandbox.show(&Shown::Draft { folder: draft.home(), lower: stack.ids(), writable: [&tree, &work] }, MOUNT_POINT)
}

/// Passes one layer to the tool, which need not read what follows the tar's end.
fn feed(
    store: &Store,
    org: &OrgId,
    upload: &mut Upload,
    pipe: PipeWriter,
    is_refused: &AtomicBool,
) -> Result<Digest, ApiError> {
    let (mut hasher, mut pipe) = (Hasher::default(), Some(pipe));
    let (mut arrival, mut unadmitted) = (store.begin_upload(org), 0);
    store.check_disk(org, 0)?;
    while let Some(bytes) = upload.next_of_layer()?.filter(|_| !is_refused.load(Ordering::Relaxed)) {
        unadmitted += bytes.len() as u64;
        if unadmitted >= ADMITTED_BYTES {
            store.admit_piece(&mut arrival, std::mem::take(&mut unadmitted))?;
        }
        pipe.take_if(|pipe| pipe.write_all(&bytes).is_err());
        hasher.update(&bytes);
    }
    Ok(hasher.finish())
}
