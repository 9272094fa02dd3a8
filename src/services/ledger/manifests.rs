//! The manifests that gateways have had in force, so that what began under one can be verified after a restart.

use std::time::SystemTime;

use anyhow::Context;
use protocol::wire::Digest;

use super::database::Param::{Int, Text};
use super::database::{Database, Row, micros, time_of};

pub fn note(database: &mut dyn Database, hash: &Digest, body: &str, in_force: SystemTime) -> anyhow::Result<()> {
    let sql = "INSERT INTO manifests (hash, body, in_force_us) VALUES ($1, $2, $3)
               ON CONFLICT (hash) DO UPDATE SET in_force_us = excluded.in_force_us
               WHERE manifests.in_force_us < excluded.in_force_us";
    database.query(sql, &[Text(hash.as_str()), Text(body), Int(micros(in_force))]).map(drop)
}

/// Each that was in force since then, and when it last was.
pub fn since(database: &mut dyn Database, time: SystemTime) -> anyhow::Result<Vec<(Digest, SystemTime)>> {
    let rows =
        database.query("SELECT hash, in_force_us FROM manifests WHERE in_force_us >= $1", &[Int(micros(time))])?;
    rows.iter().map(|row: &Row| Ok((row.text(0)?.parse()?, time_of(row.int(1)?)))).collect()
}

pub fn body(database: &mut dyn Database, hash: &Digest) -> anyhow::Result<String> {
    let rows = database.query("SELECT body FROM manifests WHERE hash = $1", &[Text(hash.as_str())])?;
    rows.first().context("a manifest is gone")?.text(0).map(str::to_owned)
}
