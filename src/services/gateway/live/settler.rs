//! Looks after the open sandboxes: fetches the receipts that nobody read, and records the end of one that ends by itself.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use protocol::verify::Expected;
use protocol::wire::{ApiError, ErrorCode, OpKey, OpState, RunKey};
use tokio::time::{Instant, sleep, timeout};

use super::Sandbox;
use super::receipts::Shortfall;
use crate::gateway::Gateway;
use crate::gateway::settler::{HOST_PATIENCE, NEVER_ARRIVES, PAUSE, Standing, run_busy};
use crate::gateway::tenant::Org;
use crate::gateway::tracking::age_of;
use crate::gateway::upstream::NoResult;
use crate::ledger::sandboxes;

/// How many of a host's sandboxes are looked at in one round. It keeps an ended one for two hundred rounds.
const ROUND_SANDBOXES: usize = 32;
const RECOUNT_PAUSE: Duration = Duration::from_secs(1);

fn by_host(open: Vec<(OpKey, String)>) -> BTreeMap<String, Vec<OpKey>> {
    let mut hosts = BTreeMap::<_, Vec<_>>::new();
    open.into_iter().for_each(|(key, host)| hosts.entry(host).or_default().push(key));
    hosts
}

pub async fn settle_for_ever(gateway: Arc<Gateway>) {
    let mut last_looks = HashMap::<OpKey, Instant>::new();
    for round in 0_usize.. {
        let shared = gateway.authority.manifests.share(&gateway.ledger).await;
        if let (Ok(()), Ok(open)) = (shared, gateway.ledger.read(|ledger| sandboxes::open(ledger, None)).await) {
            let (before, now) = (std::mem::take(&mut last_looks), Instant::now());
            last_looks.extend(open.iter().map(|(key, _)| (key.clone(), before.get(key).copied().unwrap_or(now))));
            let mut hosts = by_host(open);
            for keys in hosts.values_mut() {
                keys.sort_by_key(|key| last_looks[key]);
                keys.truncate(ROUND_SANDBOXES);
                // One that always fails must not always stand before the rest.
                let first = round % keys.len();
                keys.rotate_left(first);
                last_looks.extend(keys.iter().map(|key| (key.clone(), now)));
            }
            join_all(hosts.values().map(|keys| settle_each(&gateway, keys, true))).await;
        }
        sleep(PAUSE).await;
    }
}

/// A host that does not answer is asked once.
async fn settle_each(gateway: &Arc<Gateway>, keys: &[OpKey], fetch_receipts: bool) {
    for key in keys {
        if settle(gateway, key, fetch_receipts).await.is_err() {
            break;
        }
    }
}

/// Sandboxes end on their hosts unannounced, so an org that has too many open has them looked at. True if that found
/// fewer.
pub async fn frees_a_place(gateway: &Arc<Gateway>, org: &Org) -> bool {
    let mut last = org.live.recounted.lock().await;
    if last.is_some_and(|last| last.elapsed() < RECOUNT_PAUSE) {
        return false;
    }
    let id = org.id.clone();
    let hosts =
        by_host(gateway.ledger.read(move |ledger| sandboxes::open(ledger, Some(&id))).await.unwrap_or_default());
    join_all(hosts.values().map(|keys| settle_each(gateway, keys, false))).await;
    let id = org.id.clone();
    let open = gateway.ledger.read(move |ledger| sandboxes::count_open(ledger, &id)).await;
    let has_room = open.is_ok_and(|open| open < org.allowance.max_live);
    *last = (!has_room).then(Instant::now);
    has_room
}

/// Deleting a run erases its sandboxes' evidence on the host, so the ledger must have it first.
pub async fn settle_run(gateway: &Arc<Gateway>, run: &RunKey) -> Result<(), ApiError> {
    let org = run.org.clone();
    for (key, _) in gateway.ledger.read(move |ledger| sandboxes::open(ledger, Some(&org))).await? {
        if key.run == *run && matches!(settle(gateway, &key, false).await?, Standing::Unfinished) {
            return Err(run_busy());
        }
    }
    Ok(())
}

/// It asks only for what does not count as a use of the sandbox, which would keep an idle one open.
pub async fn settle(gateway: &Arc<Gateway>, key: &OpKey, fetch_receipts: bool) -> Result<Standing, ApiError> {
    let mut sandbox = match Sandbox::find(gateway, key, gateway.authority.clearance()?.for_earlier()).await {
        Ok(sandbox) if sandbox.latest.outcome.is_open() => sandbox,
        Err(error) if error.code != ErrorCode::NotFound => return Err(error),
        _ => return Ok(Standing::Settled),
    };
    let copy = timeout(HOST_PATIENCE, gateway.copy_of(&sandbox.latest)).await.map_err(|_| NoResult::lost())??;
    let distrusted = sandbox.distrust(copy.as_ref().and_then(|(_, raw)| raw.as_ref()));
    let error = match copy {
        Some((_, Some(raw))) if distrusted.is_none() => match sandbox.take_result(&raw, Expected::default()).await {
            Ok(()) => return Ok(Standing::Settled),
            Err(error) => error,
        },
        Some((OpState::Queued | OpState::Running, _)) if !fetch_receipts || sandbox.opening().is_err() => {
            return Ok(Standing::Unfinished);
        }
        Some((OpState::Queued | OpState::Running, _)) => match sandbox.catch_up(None).await {
            Err(Shortfall::Failed(error)) => error,
            _ => return Ok(Standing::Unfinished),
        },
        None if sandbox.opening.is_none() && age_of(&sandbox.latest) < NEVER_ARRIVES => return Ok(Standing::Unheard),
        _ => sandbox.give_up(distrusted).await,
    };
    let is_final = matches!(error.code, ErrorCode::BadEvidence | ErrorCode::ResultExpired | ErrorCode::SandboxEnded);
    if is_final { Ok(Standing::Settled) } else { Err(error) }
}
