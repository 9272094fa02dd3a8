//! Live sandboxes: which are open, their openings, and their chains of receipts.
//!
//! A receipt is held against its neighbours as it is appended, so the end of a long chain costs no more than a short one's.

use std::time::{Duration, SystemTime};

use anyhow::Context;
use protocol::verify::link;
use protocol::wire::{Digest, OpKey, OrgId, RunKey};
use serde_json::Value;

use super::database::Param::{Int, Text};
use super::database::{Database, Param, Row, micros};
use super::event::{Event, EventType, Outcome, Subject, receipt_name};
use super::events;

/// At most a lost answer and the real end follow an opening.
const EVENTS_SINCE_OPENING_MAX: i64 = 3;

fn params(key: &OpKey) -> [Param<'_>; 3] {
    [key.run.org.as_str(), key.run.run.as_str(), key.id.as_str()].map(Text)
}

/// A wish to open a sandbox.
#[derive(Clone, Copy, Debug)]
pub struct Place {
    pub max_live: usize,
    /// After this long it counts no more, even if its host never says that it has ended.
    pub held_for: Duration,
}

pub fn count_open(database: &mut dyn Database, org: &OrgId) -> anyhow::Result<usize> {
    // The first comparison lets the planner use the index of those that are open.
    let sql = "SELECT count(*) FROM sandboxes WHERE org = $1 AND open_until_us > 0 AND open_until_us > $2";
    let rows = database.query(sql, &[Text(org.as_str()), Int(micros(SystemTime::now()))])?;
    Ok(rows.first().context("no count")?.int(0)?.try_into()?)
}

pub(super) fn take_place(database: &mut dyn Database, key: &OpKey, host: &str, place: Place) -> anyhow::Result<()> {
    let ([org, run, id], now) = (params(key), SystemTime::now());
    let sql = "INSERT INTO sandboxes (org, run, id, host, open_until_us) VALUES ($1, $2, $3, $4, $5)
               ON CONFLICT (org, run, id) DO UPDATE SET host = excluded.host, open_until_us = excluded.open_until_us";
    database.query(sql, &[org, run, id, Text(host), Int(micros(now + place.held_for))]).map(drop)
}

pub(super) fn give_up_place(database: &mut dyn Database, key: &OpKey) -> anyhow::Result<()> {
    database
        .query("UPDATE sandboxes SET open_until_us = 0 WHERE org = $1 AND run = $2 AND id = $3", &params(key))
        .map(drop)
}

/// Those that count as open, of one org or of all, each with its host.
pub fn open(database: &mut dyn Database, org: Option<&OrgId>) -> anyhow::Result<Vec<(OpKey, String)>> {
    let sql = "SELECT org, run, id, host FROM sandboxes
               WHERE open_until_us > 0 AND open_until_us > $1 AND ($2 = '' OR org = $2) ORDER BY org, open_until_us";
    let rows = database.query(sql, &[Int(micros(SystemTime::now())), Text(org.map_or("", OrgId::as_str))])?;
    let read = |row: &Row| {
        let run = RunKey::new(row.text(0)?.parse()?, row.text(1)?.parse()?);
        Ok((OpKey::new(run, row.text(2)?.parse()?), row.text(3)?.to_owned()))
    };
    rows.iter().map(read).collect()
}

/// A sandbox's latest event that is no receipt, and its opening if that is recorded.
pub fn find(database: &mut dyn Database, key: &OpKey) -> anyhow::Result<Option<(Event, Option<Value>)>> {
    let mut events: Vec<Event> =
        events::of_operation(database, key, EVENTS_SINCE_OPENING_MAX)?.into_iter().map(|entry| entry.event).collect();
    let opened = events.iter().find(|event| event.outcome.kind == EventType::Opened);
    let opening = opened.and_then(|event| event.outcome.evidence.clone());
    events.truncate(1);
    Ok(events.pop().filter(|latest| latest.subject.is_sandbox()).map(|latest| (latest, opening)))
}

/// Records a verified opening, and says whether it is the one that stands.
pub fn add_opening(database: &mut dyn Database, key: &OpKey, opening: Value) -> anyhow::Result<bool> {
    match find(database, key)?.context("the sandbox's `requested` event is gone")? {
        (_, Some(recorded)) => Ok(recorded == opening),
        (latest, None) if latest.outcome.is_open() => {
            let outcome = Outcome { kind: EventType::Opened, evidence: Some(opening), ..Outcome::REQUESTED };
            events::append(database, latest.subject, latest.host, outcome).map(|()| true)
        }
        _ => Ok(false),
    }
}

/// How much of a sandbox's chain is recorded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Progress {
    /// Every receipt up to this one.
    pub unbroken: u64,
    pub highest: u64,
}

pub fn progress(database: &mut dyn Database, key: &OpKey) -> anyhow::Result<Progress> {
    let sql = "SELECT unbroken, highest FROM sandboxes WHERE org = $1 AND run = $2 AND id = $3";
    let row = database.query(sql, &params(key))?.pop();
    let column = |index| anyhow::Ok(row.as_ref().map_or(Ok(0), |row| row.int(index))?.try_into()?);
    Ok(Progress { unbroken: column(0)?, highest: column(1)? })
}

fn receipt(database: &mut dyn Database, key: &OpKey, seq: u64) -> anyhow::Result<Option<Value>> {
    let filed = events::filed_as(database, &key.run, &receipt_name(&key.id, seq), 1)?.pop();
    Ok(filed.and_then(|entry| entry.event.outcome.evidence))
}

/// Why a receipt or an end was not recorded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// It contradicts the receipts that are there.
    Forked,
    /// The sandbox's end is recorded without it.
    Late,
}

/// Records verified receipts by their `seq`, in any order. One that is already there is passed over.
pub fn add_receipts(
    database: &mut dyn Database,
    subject: &Subject,
    receipts: &[(u64, Outcome)],
) -> anyhow::Result<Result<(), Refusal>> {
    let key = subject.key();
    let latest = events::latest(database, &key)?.context("the sandbox's events are gone")?;
    let (mut progress, mut added) = (progress(database, &key)?, Ok(()));
    for (seq, outcome) in receipts {
        let new = outcome.evidence.as_ref().context("a receipt has no evidence")?;
        let follows = |before: &Value, after: &Value| after["previous"] == link(before).as_str();
        let recorded = receipt(database, &key, *seq)?;
        if recorded.as_ref() == Some(new) {
            continue;
        }
        let fits = recorded.is_none()
            && receipt(database, &key, seq - 1)?.is_none_or(|before| follows(&before, new))
            && receipt(database, &key, seq + 1)?.is_none_or(|after| follows(new, &after));
        if !fits || !latest.outcome.is_open() {
            added = Err(if fits { Refusal::Late } else { Refusal::Forked });
            break;
        }
        events::append(database, subject.clone(), latest.host.clone(), outcome.clone())?;
        progress.highest = progress.highest.max(*seq);
        progress.unbroken += u64::from(progress.unbroken + 1 == *seq);
    }
    while progress.unbroken < progress.highest && receipt(database, &key, progress.unbroken + 1)?.is_some() {
        progress.unbroken += 1;
    }
    let [org, run, id] = params(&key);
    let sql = "UPDATE sandboxes SET unbroken = $4, highest = $5 WHERE org = $1 AND run = $2 AND id = $3";
    database.query(sql, &[org, run, id, Int(progress.unbroken as i64), Int(progress.highest as i64)]).map(|_| added)
}

/// Whether the recorded chain has exactly `count` receipts, and ends in `head`.
pub fn ends_in(database: &mut dyn Database, key: &OpKey, count: u64, head: &Digest) -> anyhow::Result<bool> {
    let last = match count {
        0 => find(database, key)?.and_then(|(_, opening)| opening),
        _ => receipt(database, key, count)?,
    };
    let is_whole = progress(database, key)? == Progress { unbroken: count, highest: count };
    Ok(is_whole && last.is_some_and(|last| link(&last) == *head))
}
