-- Each run that holds artifacts or a state, or has an expiry. One without a name is deleted: only its files remain.
CREATE TABLE runs (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    name TEXT UNIQUE, -- org/run
    used_ms INTEGER NOT NULL,
    expire_seconds INTEGER, -- what its caller asked for
    files INTEGER NOT NULL DEFAULT 0, -- of its artifacts, nodes included
    bytes INTEGER NOT NULL DEFAULT 0,
    org TEXT AS (substr(name, 1, instr(name, '/') - 1)),
    -- A tenth more, up to a minute, makes up for the uses that are not written down.
    due_ms INTEGER AS (used_ms + expire_seconds * 1000 + min(expire_seconds, 600) * 100)
) STRICT;
CREATE INDEX runs_by_use ON runs (used_ms);
CREATE INDEX runs_by_due ON runs (due_ms) WHERE due_ms NOTNULL;

-- A file has a blob and a hash, a symlink has a target, and a folder has neither.
CREATE TABLE artifacts (
    run INTEGER NOT NULL,
    path TEXT NOT NULL,
    blob INTEGER UNIQUE,
    bytes INTEGER NOT NULL,
    hash TEXT,
    executable INTEGER NOT NULL,
    target TEXT,
    mode INTEGER,
    modified_ns INTEGER,
    staged_for TEXT,
    PRIMARY KEY (run, path)
) STRICT, WITHOUT ROWID;
CREATE INDEX staged_artifacts ON artifacts (run, staged_for) WHERE staged_for NOTNULL;

-- Blobs that no artifact names any more.
CREATE TABLE garbage (blob INTEGER PRIMARY KEY) STRICT;

CREATE TABLE states (
    name TEXT PRIMARY KEY,
    max_bytes INTEGER NOT NULL,
    max_files INTEGER NOT NULL,
    is_deleted INTEGER NOT NULL DEFAULT 0 -- only its folder remains
) STRICT, WITHOUT ROWID;

-- Each org's artifacts.
CREATE TABLE totals (
    org TEXT PRIMARY KEY,
    runs INTEGER NOT NULL DEFAULT 0,
    files INTEGER NOT NULL DEFAULT 0,
    bytes INTEGER NOT NULL DEFAULT 0
) STRICT, WITHOUT ROWID;
CREATE TRIGGER keep_totals AFTER UPDATE OF files, bytes ON runs WHEN old.org NOTNULL BEGIN
    INSERT INTO totals (org) VALUES (old.org) ON CONFLICT DO NOTHING;
    UPDATE totals SET runs = runs + (new.files > 0) - (old.files > 0),
                      files = files + new.files - old.files, bytes = bytes + new.bytes - old.bytes
    WHERE org = old.org;
END;
