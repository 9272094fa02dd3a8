//! What an operation needs on its host: other runs' files, snapshots and an image.

use std::collections::BTreeSet;

use policy::admission::Verdict;
use protocol::wire::{ApiError, Reason, RunId};

use super::Job;
use crate::ledger::loose;
use crate::ledger::placement::{Needs, SOURCES_MAX};

impl Job {
    pub(super) async fn needs(&self) -> Result<Needs, ApiError> {
        let (gateway, run) = (&self.gateway, self.subject.key().run);
        let operation = &self.submitted.dispatch.operation;
        let setup = operation.setup();
        let inputs = setup.inputs.iter().chain(operation.exec().and_then(|args| args.stdin_from.as_ref()));
        let mounted = setup.mounts.iter().filter_map(|mount| mount.state.as_ref());
        let sources: BTreeSet<&RunId> = inputs.filter_map(|input| input.run()).chain(mounted).collect();
        if sources.len() > SOURCES_MAX {
            return Err(ApiError::invalid("args.inputs", format!("must name at most {SOURCES_MAX} runs")));
        }
        let mut needs = Needs { sources: sources.into_iter().cloned().collect(), ..Needs::default() };
        let mounted = setup.mounts.iter().filter_map(|mount| mount.snapshot.as_deref());
        for id in setup.snapshot.into_iter().chain(mounted) {
            // Any host gives the signed denial for a snapshot that none has.
            let Some(host) = gateway.host_of_snapshot(&run.org, id).await? else { break };
            needs.anchors.push((format!("the snapshot {id}"), host));
        }
        let Some(image) = setup.image.filter(|_| needs.sources.is_empty() && needs.anchors.is_empty()) else {
            return Ok(needs);
        };
        let own = run.clone();
        let is_loose = gateway.ledger.read(move |ledger| loose::find(ledger, &own)).await?.is_some();
        let first_choice = match gateway.host_of(&run).await? {
            Some(_) if !is_loose => return Ok(needs),
            Some(host) => host,
            None => gateway.workers.propose_host(&run).await?,
        };
        if !gateway.has_image(&run.org, &first_choice, image).await? {
            let hosts = gateway.hosts_with_image(&run.org, image).await?;
            let chosen = gateway.workers.propose_among(&run, &hosts).await;
            needs.anchors.extend(chosen.map(|host| (format!("the image {image}"), host)));
        }
        Ok(Needs { proposed_host: Some(first_choice), ..needs })
    }

    /// The denial for an image that the run's host lacks. The host's own could not say which host that is.
    pub(super) async fn missing_image(&self, host: &str) -> Option<Verdict> {
        let (image, org) = (self.submitted.dispatch.operation.setup().image?, &self.tenant.org.id);
        if self.gateway.has_image(org, host, image).await.unwrap_or(true) {
            return None;
        }
        let others = self.gateway.image_holders(org, image).await.unwrap_or_default();
        let elsewhere = if others.is_empty() { String::new() } else { format!(", though {} has", others.join(", ")) };
        let message =
            format!("the host {host} has no image {image:?}{elsewhere}; `image pull` or `image import` brings it");
        Some(Verdict::new(Reason::ImageNotFound, message))
    }
}
