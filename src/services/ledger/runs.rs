//! Which host holds each run, and how much each org has stored.

use protocol::wire::{OrgId, RunKey};

use super::database::Database;
use super::database::Param::{Int, Text};
use super::holdings;

pub fn host_of(database: &mut dyn Database, run: &RunKey) -> anyhow::Result<Option<String>> {
    let sql = "SELECT host FROM runs WHERE org = $1 AND run = $2";
    let rows = database.query(sql, &[Text(run.org.as_str()), Text(run.run.as_str())])?;
    rows.first().map(|row| row.text(0).map(str::to_owned)).transpose()
}

/// Every host that one of the org's runs was given to.
pub fn hosts_of(database: &mut dyn Database, org: &OrgId) -> anyhow::Result<Vec<String>> {
    let rows = database.query("SELECT DISTINCT host FROM runs WHERE org = $1 ORDER BY host", &[Text(org.as_str())])?;
    rows.iter().map(|row| row.text(0).map(str::to_owned)).collect()
}

pub fn insert(database: &mut dyn Database, run: &RunKey, host: &str) -> anyhow::Result<()> {
    let sql = "INSERT INTO runs (org, run, host) VALUES ($1, $2, $3)";
    database.query(sql, &[run.org.as_str(), run.run.as_str(), host].map(Text)).map(drop)
}

pub fn stored_bytes(database: &mut dyn Database, org: &OrgId) -> anyhow::Result<u64> {
    let rows = database.query("SELECT bytes FROM stores WHERE org = $1", &[Text(org.as_str())])?;
    let in_runs = rows.first().map_or(Ok(0), |row| row.int(0))?;
    Ok((in_runs + holdings::bytes(database, org)?).try_into().unwrap_or(0))
}

fn add_stored(database: &mut dyn Database, org: &OrgId, change: i64) -> anyhow::Result<()> {
    let sql = "INSERT INTO stores (org, bytes) VALUES ($1, $2)
               ON CONFLICT (org) DO UPDATE SET bytes = stores.bytes + excluded.bytes";
    database.query(sql, &[Text(org.as_str()), Int(change)]).map(drop)
}

/// Notes what a run held at `measured_us`, unless a later measurement is already there.
pub fn set_usage(database: &mut dyn Database, run: &RunKey, bytes: i64, measured_us: i64) -> anyhow::Result<()> {
    let [org, name] = [run.org.as_str(), run.run.as_str()].map(Text);
    let sql = "SELECT bytes FROM runs WHERE org = $1 AND run = $2 AND measured_us <= $3";
    let Some(row) = database.query(sql, &[org, name, Int(measured_us)])?.pop() else { return Ok(()) };
    let sql = "UPDATE runs SET bytes = $3, measured_us = $4 WHERE org = $1 AND run = $2";
    database.query(sql, &[org, name, Int(bytes), Int(measured_us)])?;
    add_stored(database, &run.org, bytes - row.int(0)?)
}

/// A run that held files when it was last measured.
pub struct Measured {
    pub run: RunKey,
    pub host: String,
    pub bytes: i64,
}

pub fn with_files(database: &mut dyn Database, org: &OrgId) -> anyhow::Result<Vec<Measured>> {
    let sql = "SELECT run, host, bytes FROM runs WHERE org = $1 AND bytes > 0";
    let rows = database.query(sql, &[Text(org.as_str())])?;
    let measured = rows.iter().map(|row| {
        let run = RunKey::new(org.clone(), row.text(0)?.parse()?);
        Ok(Measured { run, host: row.text(1)?.to_owned(), bytes: row.int(2)? })
    });
    measured.collect()
}

/// Forgets all that a host held, as it is gone for good, and returns how many runs that was.
pub fn release_host(database: &mut dyn Database, host: &str) -> anyhow::Result<i64> {
    let mut released = 0;
    for row in database.query("SELECT DISTINCT org FROM runs WHERE host = $1", &[Text(host)])? {
        let org: OrgId = row.text(0)?.parse()?;
        let params = [Text(org.as_str()), Text(host)];
        database.begin(&[&org])?;
        let sql = "SELECT count(*), CAST(coalesce(sum(bytes), 0) AS BIGINT) FROM runs WHERE org = $1 AND host = $2";
        for totals in database.query(sql, &params)? {
            released += totals.int(0)?;
            add_stored(database, &org, -totals.int(1)?)?;
        }
        database.query("UPDATE sandboxes SET open_until_us = 0 WHERE org = $1 AND host = $2", &params)?;
        let sql =
            "DELETE FROM loose_runs WHERE org = $1 AND run IN (SELECT run FROM runs WHERE org = $1 AND host = $2)";
        database.query(sql, &params)?;
        database.query("DELETE FROM runs WHERE org = $1 AND host = $2", &params)?;
        database.script("COMMIT")?;
    }
    database.query("DELETE FROM holdings WHERE host = $1", &[Text(host)]).map(|_| released)
}
