//! Makes a new index, or brings an older one to this release's format.

use anyhow::bail;
use rusqlite::Connection;

const VERSION: i64 = 2;
const SCHEMA: &str = include_str!("schema.sql");

const SET_ASIDE_1: &str = "
    DROP TRIGGER keep_totals; DROP TABLE totals; DROP INDEX runs_by_use; DROP INDEX states_by_use;
    ALTER TABLE runs RENAME TO runs_1; ALTER TABLE artifacts RENAME TO artifacts_1;
    ALTER TABLE garbage RENAME TO garbage_1; ALTER TABLE states RENAME TO states_1;";

/// In format 1 a state had a last use of its own, which was 0 once it was deleted, and needed no row in `runs`.
const COPY_1: &str = "
    INSERT INTO runs (id, name, used_ms) SELECT id, name, used_ms FROM runs_1;
    UPDATE runs SET files = runs_1.files, bytes = runs_1.bytes FROM runs_1 WHERE runs_1.id = runs.id;
    INSERT INTO runs (name, used_ms) SELECT name, used_ms FROM states_1 WHERE used_ms > 0
        ON CONFLICT (name) DO UPDATE SET used_ms = max(used_ms, excluded.used_ms);
    INSERT INTO artifacts (run, path, blob, bytes, hash, executable) SELECT * FROM artifacts_1;
    INSERT INTO garbage SELECT * FROM garbage_1;
    INSERT INTO states (name, max_bytes, max_files, is_deleted)
        SELECT name, max_bytes, max_files, used_ms = 0 FROM states_1;
    DROP TABLE runs_1; DROP TABLE artifacts_1; DROP TABLE garbage_1; DROP TABLE states_1;";

/// It takes one transaction, so a crash leaves the index as it was.
pub fn prepare(index: &Connection) -> anyhow::Result<()> {
    let steps = match index.pragma_query_value(None, "user_version", |row| row.get(0))? {
        0 => SCHEMA.to_owned(),
        1 => [SET_ASIDE_1, SCHEMA, COPY_1].join("\n"),
        VERSION => return Ok(()),
        found => bail!("its format is {found}, and this release reads up to {VERSION}"),
    };
    Ok(index.execute_batch(&format!("BEGIN; {steps} PRAGMA user_version = {VERSION}; COMMIT;"))?)
}
