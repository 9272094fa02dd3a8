//! Which hosts were last seen to have an org's images and snapshots, and what those count for.

use protocol::wire::{Image, OrgId, Snapshot};

use super::database::Param::{Int, Text};
use super::database::{Database, Row};

/// Keeps a lying worker's figure from overflowing an org's total.
const COUNTED_MAX_BYTES: u64 = 1 << 42;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Image,
    SharedImage,
    Snapshot,
}

impl Kind {
    pub fn of_image(shared: bool) -> Self {
        if shared { Self::SharedImage } else { Self::Image }
    }

    fn as_str(self) -> &'static str {
        match self {
            Self::Image => "image",
            Self::SharedImage => "shared",
            Self::Snapshot => "snapshot",
        }
    }
}

#[derive(Clone)]
pub struct Holding {
    kind: Kind,
    name: String,
    bytes: u64,
}

impl From<&Image> for Holding {
    fn from(image: &Image) -> Self {
        let bytes = if image.shared { 0 } else { image.bytes };
        Self { kind: Kind::of_image(image.shared), name: image.name.to_string(), bytes }
    }
}

impl From<&Snapshot> for Holding {
    fn from(snapshot: &Snapshot) -> Self {
        Self { kind: Kind::Snapshot, name: snapshot.id.to_string(), bytes: snapshot.bytes }
    }
}

fn hosts_in(rows: &[Row]) -> anyhow::Result<Vec<String>> {
    rows.iter().map(|row| row.text(0).map(str::to_owned)).collect()
}

/// The hosts that have any of them.
pub fn hosts(database: &mut dyn Database, org: &OrgId) -> anyhow::Result<Vec<String>> {
    hosts_in(&database.query("SELECT DISTINCT host FROM holdings WHERE org = $1", &[Text(org.as_str())])?)
}

pub fn holders(database: &mut dyn Database, org: &OrgId, kind: Kind, name: &str) -> anyhow::Result<Vec<String>> {
    let sql = "SELECT host FROM holdings WHERE org = $1 AND kind = $2 AND name = $3";
    hosts_in(&database.query(sql, &[org.as_str(), kind.as_str(), name].map(Text))?)
}

/// An image counts once, however many hosts have it.
pub(super) fn bytes(database: &mut dyn Database, org: &OrgId) -> anyhow::Result<i64> {
    let sql = "SELECT CAST(coalesce(sum(most), 0) AS BIGINT)
               FROM (SELECT max(bytes) AS most FROM holdings WHERE org = $1 GROUP BY kind, name) AS named";
    database.query(sql, &[Text(org.as_str())])?.first().map_or(Ok(0), |row| row.int(0))
}

pub fn note(database: &mut dyn Database, org: &OrgId, host: &str, one: &Holding, seen_us: i64) -> anyhow::Result<()> {
    let sql = "INSERT INTO holdings (org, kind, name, host, bytes, seen_us) VALUES ($1, $2, $3, $4, $5, $6)
               ON CONFLICT (org, kind, name, host) DO UPDATE SET bytes = excluded.bytes, seen_us = excluded.seen_us
               WHERE holdings.seen_us <= excluded.seen_us";
    let [org, kind, name, host] = [org.as_str(), one.kind.as_str(), &one.name, host].map(Text);
    database.query(sql, &[org, kind, name, host, Int(one.bytes.min(COUNTED_MAX_BYTES) as i64), Int(seen_us)]).map(drop)
}

/// Takes a host's whole list. What was noted since it was asked for stays.
pub fn replace(
    database: &mut dyn Database,
    org: &OrgId,
    host: &str,
    all: &[Holding],
    asked_us: i64,
) -> anyhow::Result<()> {
    let sql = "DELETE FROM holdings WHERE org = $1 AND host = $2 AND seen_us < $3";
    database.query(sql, &[Text(org.as_str()), Text(host), Int(asked_us)])?;
    all.iter().try_for_each(|one| note(database, org, host, one, asked_us))
}

/// A shared image goes for every org.
pub fn forget(database: &mut dyn Database, org: &OrgId, host: &str, kind: Kind, name: &str) -> anyhow::Result<()> {
    let params = [kind.as_str(), name, host, org.as_str()].map(Text);
    match kind {
        Kind::SharedImage => {
            database.query("DELETE FROM holdings WHERE kind = $1 AND name = $2 AND host = $3", &params[..3])
        }
        _ => database.query("DELETE FROM holdings WHERE org = $4 AND kind = $1 AND name = $2 AND host = $3", &params),
    }
    .map(drop)
}
