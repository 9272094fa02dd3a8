//! Checks that each org's chain is whole, and that it still holds a head that was saved elsewhere.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, anyhow, ensure};
use protocol::wire::{Digest, OrgId};
use serde::{Deserialize, Serialize};

use super::database::Param::{Int, Text};
use super::database::{Database, Row};
use super::event::Event;
use super::events;

pub const HEADS_VERSION: u32 = 1;

/// What `ledger head` prints.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Heads {
    pub schema_version: u32,
    pub heads: BTreeMap<OrgId, Head>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Head {
    pub seq: i64,
    pub hash: Digest,
}

pub fn heads(database: &mut dyn Database) -> anyhow::Result<Heads> {
    let mut heads = BTreeMap::new();
    for org in events::orgs(database)? {
        heads.extend(events::head(database, &org)?.map(|(seq, hash)| (org, Head { seq, hash })));
    }
    Ok(Heads { schema_version: HEADS_VERSION, heads })
}

/// Walks every chain, shows each event to `check`, and returns how many events there are.
pub fn verify(
    database: &mut dyn Database,
    saved: &Heads,
    check: &mut dyn FnMut(&Event) -> anyhow::Result<()>,
) -> anyhow::Result<i64> {
    let orgs: BTreeSet<OrgId> = events::orgs(database)?.into_iter().chain(saved.heads.keys().cloned()).collect();
    let mut total = 0;
    for org in orgs {
        total += verify_org(database, &org, saved.heads.get(&org), check).with_context(|| format!("org {org}"))?;
    }
    Ok(total)
}

fn verify_org(
    database: &mut dyn Database,
    org: &OrgId,
    saved: Option<&Head>,
    check: &mut dyn FnMut(&Event) -> anyhow::Result<()>,
) -> anyhow::Result<i64> {
    let sql = "SELECT seq, run, op_id, hash, body FROM events WHERE org = $1 AND seq > $2 ORDER BY seq LIMIT 1000";
    let (mut count, mut previous) = (0, None);
    loop {
        let after = if count == 0 { i64::MIN } else { count };
        let rows = database.query(sql, &[Text(org.as_str()), Int(after)])?;
        if rows.is_empty() {
            break;
        }
        for row in rows {
            count += 1;
            let hash = linked(&row, org, count, previous.as_ref())
                .and_then(|(event, hash)| check(&event).map(|()| hash))
                .with_context(|| format!("event {count}"))?;
            let agrees = saved.is_none_or(|head| head.seq != count || head.hash == hash);
            ensure!(agrees, "event {count} is not the saved head: the chain was rewritten");
            previous = Some(hash);
        }
    }
    match saved {
        Some(head) if head.seq > count => {
            Err(anyhow!("the chain ends at event {count}, and the saved head is {}: its tail was cut", head.seq))
        }
        _ => Ok(count),
    }
}

fn linked(row: &Row, org: &OrgId, seq: i64, previous: Option<&Digest>) -> anyhow::Result<(Event, Digest)> {
    ensure!(row.int(0)? == seq, "it was removed: the next row is number {}", row.int(0)?);
    let hash = Digest::of(row.text(4)?);
    ensure!(hash.as_str() == row.text(3)?, "it was edited: its hash does not match");
    let event = Event::from_stored(row.text(4)?).context("it is not an event")?;
    let (subject, name) = (&event.subject, event.filed_name());
    let filed = (org, seq, row.text(1)?, row.text(2)?);
    let written = (&subject.org_id, event.seq, subject.run_id.as_str(), name.as_str());
    ensure!(filed == written, "it was edited: it is filed under other ids than its own");
    ensure!(event.previous.as_ref() == previous, "it does not follow the event before it, which was edited");
    Ok((event, hash))
}
