//! Gives a run its host, and moves one that has had only uploads to the host of what its first operation needs.

use std::collections::BTreeSet;
use std::time::Duration;

use axum::http::Method;
use client::transport::{Body, escaped, whole};
use protocol::routes;
use protocol::wire::{
    ApiError, ArtifactList, ArtifactPath, Attributes, ErrorCode, OpId, RunKey, RunUsage, UploadOptions, unescape_name,
};
use tokio::time::sleep;

use super::upstream::NoResult;
use super::{Gateway, files};
use crate::forwarding::{ANSWER_TIMEOUT, DOCUMENT_MAX_BYTES, UPLOAD_TIMEOUT};
use crate::ledger::loose::{self, LEASE, Loose, Move, Unlisted};
use crate::ledger::placement::{Needs, Obstacle};
use crate::ledger::{Database, runs};

const MOVE_POLL: Duration = Duration::from_millis(100);

/// Where a run is.
pub struct Whereabouts {
    pub host: Option<String>,
    loose: Option<Loose>,
}

impl Whereabouts {
    fn read(ledger: &mut dyn Database, run: &RunKey) -> anyhow::Result<Self> {
        // In this order, a move that ends between the two reads shows in one of them.
        Ok(Self { loose: loose::find(ledger, run)?, host: runs::host_of(ledger, run)? })
    }

    fn is_moving(&self) -> bool {
        self.loose.as_ref().is_some_and(Loose::is_moving)
    }
}

/// What a request tells a host of a run, and no list gives back.
#[derive(Clone, Default)]
pub struct Remark {
    pub staged_for: Option<OpId>,
    pub expire_seconds: Option<Option<u64>>,
}

impl Remark {
    /// `None` if it says nothing new.
    fn added_to(&self, loose: &Option<Loose>) -> Option<Unlisted> {
        let before = &loose.as_ref()?.unlisted;
        let mut after = before.clone();
        after.staged_for.extend(self.staged_for.clone().filter(|id| !before.staged_for.contains(id)));
        after.expire_seconds = self.expire_seconds.unwrap_or(before.expire_seconds);
        (after != *before).then_some(after)
    }
}

impl Gateway {
    /// Waits while the run is being moved.
    pub(super) async fn whereabouts(&self, run: &RunKey) -> Result<Whereabouts, ApiError> {
        loop {
            let run = run.clone();
            match self.ledger.read(move |ledger| Whereabouts::read(ledger, &run)).await? {
                now if now.is_moving() => sleep(MOVE_POLL).await,
                now => return Ok(now),
            }
        }
    }

    /// The same for an upload. A run that has no host gets one now.
    pub(super) async fn place(&self, run: &RunKey, remark: Remark) -> Result<Whereabouts, ApiError> {
        loop {
            let now = self.whereabouts(run).await?;
            let proposed = match now.host.clone() {
                Some(_) if remark.added_to(&now.loose).is_none() => return Ok(now),
                Some(host) => host,
                None => self.workers.propose_host(run).await?,
            };
            let (run, remark) = (run.clone(), remark.clone());
            let placed = self.ledger.write(run.org.clone(), move |ledger| {
                loose::place(ledger, &run, &proposed)?;
                let now = Whereabouts::read(ledger, &run)?;
                let unlisted = remark.added_to(&now.loose).filter(|_| !now.is_moving());
                unlisted.map_or(Ok(()), |unlisted| loose::update(ledger, &run, &unlisted))
            });
            placed.await?;
        }
    }

    /// A change that crossed a move may have been left behind, so it is not acknowledged.
    pub(super) async fn check_stayed(&self, run: &RunKey, before: &Whereabouts) -> Result<(), ApiError> {
        if before.loose.is_none() || self.whereabouts(run).await?.host == before.host {
            return Ok(());
        }
        self.leave(run, before.host.as_deref().unwrap_or_default()).await;
        Err(ApiError::new(ErrorCode::AtCapacity, "the run moved to another host meanwhile; send this again"))
    }

    /// A run that is deleted loses its expiry, so a later move must not bring that back.
    pub(super) async fn note_deleted(&self, run: &RunKey, before: &Whereabouts) -> Result<(), ApiError> {
        if before.loose.is_none() {
            return Ok(());
        }
        let own = run.clone();
        self.record(&run.org, move |ledger| loose::update(ledger, &own, &Unlisted::default())).await
    }

    /// Does what it takes for the next attempt to get further.
    pub(super) async fn overcome(
        &self,
        obstacle: Obstacle,
        run: &RunKey,
        needs: &mut Needs,
        field: &str,
    ) -> Result<(), NoResult> {
        let unsent = |error| NoResult { error, dispatched: false };
        match obstacle {
            Obstacle::Unplaced => needs.proposed_host = Some(self.workers.propose_host(run).await?),
            Obstacle::Moving => sleep(MOVE_POLL).await,
            Obstacle::Elsewhere(right) => self.move_run(*right).await.map_err(unsent)?,
            Obstacle::Apart(what) => {
                let rule =
                    format!("{what} is on another host than this run, or than the rest that it needs; use a new run");
                return Err(unsent(ApiError::invalid(field, rule)));
            }
        }
        Ok(())
    }

    async fn move_run(&self, mut right: Move) -> Result<(), ApiError> {
        let plan = right.clone();
        // A run of this name may have been made on that host's own socket, and a failure must not erase it.
        let usage =
            self.workers.request_at(Method::GET, &routes::of_run(routes::USAGE, &plan.run), &plan.run, Some(&plan.to));
        let usage = self.workers.ask::<RunUsage>(usage, whole(""), DOCUMENT_MAX_BYTES);
        let mut copy = std::pin::pin!(async {
            let was_empty = usage.await.is_ok_and(|usage| usage.files == 0);
            (self.copy_run(&plan).await, was_empty)
        });
        let (copied, was_empty) = loop {
            let ended = tokio::time::timeout(LEASE / 4, &mut copy).await;
            let renewed = self.ledger.write(plan.run.org.clone(), move |ledger| right.renew(ledger)).await?;
            right = renewed
                .ok_or_else(|| ApiError::new(ErrorCode::AtCapacity, "the run's move was interrupted; try again"))?;
            if let Ok(ended) = ended {
                break ended;
            }
        };
        if copied.is_err() && was_empty {
            self.leave(&plan.run, &plan.to).await;
        }
        let is_copied = copied.is_ok();
        if self.ledger.write(plan.run.org.clone(), move |ledger| right.end(ledger, is_copied)).await? {
            self.leave(&plan.run, &plan.from).await;
            files::measure(self, &plan.run, &plan.to).await;
        }
        Ok(copied?)
    }

    /// Removes what a run has on a host that is not its own.
    async fn leave(&self, run: &RunKey, host: &str) {
        let request = self.workers.request_at(Method::DELETE, &routes::of_run(routes::RUN, run), run, Some(host));
        let _ = self.workers.exchange(request, whole(""), ANSWER_TIMEOUT).await;
    }

    async fn copy_run(&self, plan: &Move) -> Result<(), NoResult> {
        self.copy_entries(plan, routes::STATE, None, &BTreeSet::new()).await?;
        let lasting = self.copy_entries(plan, routes::ARTIFACTS, None, &BTreeSet::new()).await?;
        for id in &plan.loose.unlisted.staged_for {
            self.copy_entries(plan, routes::ARTIFACTS, Some(id), &lasting).await?;
        }
        Ok(())
    }

    /// Copies all that a list has, but for `copied`, and returns the paths.
    async fn copy_entries(
        &self,
        Move { run, from, to, loose }: &Move,
        route: &str,
        staged_for: Option<&OpId>,
        copied: &BTreeSet<ArtifactPath>,
    ) -> Result<BTreeSet<ArtifactPath>, NoResult> {
        let folder = routes::of_run(route, run);
        let at = |host: &str, method, route: String| self.workers.request_at(method, &route, run, Some(host));
        let query = staged_for.map(|id| format!("?stagedFor={id}")).unwrap_or_default();
        let request = at(from, Method::GET, folder.clone() + &query);
        let list: ArtifactList = match self.workers.ask(request, whole(""), DOCUMENT_MAX_BYTES).await {
            Err(refusal) if refusal.error.code == ErrorCode::NotFound => return Ok(BTreeSet::new()),
            list => list?,
        };
        let upload = |Attributes { mode, modified_ns, .. }| UploadOptions {
            mode,
            modified_ns,
            staged_for: staged_for.cloned(),
            run_expire_seconds: loose.unlisted.expire_seconds,
            ..UploadOptions::default()
        };
        let files = list.artifacts.into_iter().map(|file| {
            let executable = file.attributes.mode.is_none().then_some(file.executable);
            (file.path, UploadOptions { executable, ..upload(file.attributes) }, None)
        });
        // A folder comes after what is in it, which would change its time.
        let nodes = list.nodes.into_iter().rev().map(|node| {
            let target = unescape_name(&node.target.unwrap_or_default());
            (node.path, UploadOptions { kind: Some(node.kind), ..upload(node.attributes) }, Some(target))
        });
        let (entries, mut paths): (Vec<_>, _) = (files.chain(nodes).collect(), BTreeSet::new());
        for (path, options, content) in entries.into_iter().filter(|(path, ..)| !copied.contains(path)) {
            let route = format!("{folder}/{}", escaped(&path));
            let body: Body = match content {
                Some(content) => whole(content),
                None => self
                    .workers
                    .send(at(from, Method::GET, route.clone()), whole(""), ANSWER_TIMEOUT)
                    .await?
                    .into_body(),
            };
            let query = serde_urlencoded::to_string(options).unwrap_or_default();
            self.workers.send(at(to, Method::PUT, format!("{route}?{query}")), body, UPLOAD_TIMEOUT).await?;
            paths.insert(path);
        }
        Ok(paths)
    }
}
