//! The ledger in PostgreSQL, which several gateways can share.

use std::collections::{BTreeSet, HashMap};
use std::fmt::Write as _;
use std::time::Duration;

use anyhow::Context;
use protocol::wire::OrgId;
use sha2::{Digest as _, Sha256};
use tokio::runtime::Runtime;
use tokio_postgres::types::{ToSql, Type};
use tokio_postgres::{Client, NoTls, Statement};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::database::{Cell, Database, LIVE_SCHEMA, Param, Row, schema};
use super::postgres_server::Server;

const TIMEOUT: Duration = Duration::from_secs(15);
/// A gateway that hangs or vanishes must not keep an org's lock, and a commit must be on disk.
const SESSION: &str = "
    SET idle_in_transaction_session_timeout = '10s';
    SET statement_timeout = '14s';
    SET default_transaction_isolation = 'read committed';
    SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off'";
const APPEND_ONLY: &str = "
    CREATE FUNCTION ledger_is_append_only() RETURNS trigger LANGUAGE plpgsql
        AS 'BEGIN RAISE EXCEPTION ''the ledger is append-only''; END';
    CREATE TRIGGER events_are_never_changed BEFORE UPDATE OR DELETE OR TRUNCATE ON events
        EXECUTE FUNCTION ledger_is_append_only();";

/// A blocking connection, for a thread of its own.
pub struct Postgres {
    client: Client,
    statements: HashMap<&'static str, Statement>,
    runtime: Runtime,
}

fn wait<T>(runtime: &Runtime, work: impl Future<Output = Result<T, tokio_postgres::Error>>) -> anyhow::Result<T> {
    let answer = runtime.block_on(async { tokio::time::timeout(TIMEOUT, work).await });
    Ok(answer.context("PostgreSQL did not answer")??)
}

impl Postgres {
    pub fn connect(server: &Server, create: bool) -> anyhow::Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let client = if server.is_plain() {
            let (client, connection) = wait(&runtime, server.config.connect(NoTls))?;
            runtime.spawn(connection);
            client
        } else {
            let connector = MakeRustlsConnect::new(server.tls()?);
            let (client, connection) = wait(&runtime, server.config.connect(connector))?;
            runtime.spawn(connection);
            client
        };
        let mut database = Self { client, statements: HashMap::new(), runtime };
        database.script(SESSION)?;
        if create {
            database.create("ledger_format", &(schema() + APPEND_ONLY))?;
        }
        Ok(database)
    }

    /// Runs `script` unless `table` is there.
    fn create(&mut self, table: &str, script: &str) -> anyhow::Result<()> {
        self.script(&format!("BEGIN; SELECT pg_advisory_xact_lock({})", lock_key("")))?;
        let exists = "SELECT count(*) FROM pg_tables
                      WHERE tablename = $1 AND schemaname = ANY (current_schemas(false))";
        if self.query(exists, &[Param::Text(table)])?.first().context("no count")?.int(0)? == 0 {
            self.script(script)?;
        }
        self.script("COMMIT")
    }
}

fn lock_key(name: &str) -> i64 {
    let hash = Sha256::digest(format!("sandbox-ledger/{name}"));
    hash.iter().take(7).fold(0, |key, byte| key << 8 | i64::from(*byte))
}

impl Database for Postgres {
    fn query(&mut self, sql: &'static str, params: &[Param]) -> anyhow::Result<Vec<Row>> {
        let (types, values): (Vec<Type>, Vec<&(dyn ToSql + Sync)>) = params
            .iter()
            .map(|param| match param {
                Param::Int(number) => (Type::INT8, number as &(dyn ToSql + Sync)),
                Param::Text(text) => (Type::TEXT, text as &(dyn ToSql + Sync)),
            })
            .unzip();
        if !self.statements.contains_key(sql) {
            self.statements.insert(sql, wait(&self.runtime, self.client.prepare_typed(sql, &types))?);
        }
        let rows = wait(&self.runtime, self.client.query(&self.statements[sql], &values))?;
        let cell = |row: &tokio_postgres::Row, column: usize| match *row.columns()[column].type_() {
            Type::INT8 => row.try_get(column).map(Cell::Int),
            _ => row.try_get(column).map(Cell::Text),
        };
        let rows = rows.iter().map(|row| (0..row.len()).map(|column| cell(row, column)).collect::<Result<_, _>>());
        Ok(rows.map(|cells| cells.map(Row)).collect::<Result<_, _>>()?)
    }

    fn script(&mut self, sql: &str) -> anyhow::Result<()> {
        wait(&self.runtime, self.client.batch_execute(sql))
    }

    fn add_live_schema(&mut self) -> anyhow::Result<()> {
        self.create("sandboxes", LIVE_SCHEMA)
    }

    fn begin(&mut self, orgs: &[&OrgId]) -> anyhow::Result<()> {
        // Every gateway takes its locks in the same order, so none waits in a circle.
        let keys: BTreeSet<i64> = orgs.iter().map(|org| lock_key(org.as_str())).collect();
        let mut sql = "BEGIN".to_owned();
        for key in keys {
            write!(sql, "; SELECT pg_advisory_xact_lock({key})")?;
        }
        self.script(&sql)
    }
}
