-- Times are milliseconds since 1970.

-- ledger
CREATE TABLE settings (name TEXT PRIMARY KEY, value TEXT NOT NULL) STRICT;
-- The oldest format version whose supervisor may open this file.
INSERT INTO settings VALUES ('oldest_reader', '1');

CREATE TABLE resources (
    id        INTEGER PRIMARY KEY,
    org       TEXT NOT NULL,
    holder    TEXT NOT NULL,
    kind      TEXT NOT NULL,
    name      TEXT NOT NULL,
    detail    TEXT NOT NULL,
    outcome   TEXT,
    error     TEXT,
    closed_at INTEGER
) STRICT;
CREATE INDEX resources_by_holder ON resources (holder);
CREATE INDEX open_resources ON resources (id) WHERE closed_at IS NULL;

-- Filled and emptied to keep free pages in the file.
CREATE TABLE reserve (filler BLOB) STRICT;

-- tenancy
CREATE TABLE orgs (id TEXT PRIMARY KEY, name TEXT NOT NULL UNIQUE, created_at INTEGER NOT NULL) STRICT;

CREATE TABLE keys (
    id         TEXT PRIMARY KEY,
    org        TEXT NOT NULL REFERENCES orgs,
    name       TEXT NOT NULL,
    hash       BLOB NOT NULL UNIQUE,
    created_at INTEGER NOT NULL
) STRICT;

-- sandbox
CREATE TABLE bakes (
    key     TEXT PRIMARY KEY,
    org     TEXT NOT NULL,
    record  TEXT NOT NULL,
    used_at INTEGER NOT NULL
) STRICT;

CREATE TABLE sandboxes (
    id           TEXT PRIMARY KEY,
    org          TEXT NOT NULL,
    record       TEXT NOT NULL,
    reading      TEXT NOT NULL,
    idle_since   INTEGER,
    ending       TEXT,
    ended_at     INTEGER,
    confirmed_at INTEGER
) STRICT;
CREATE INDEX unconfirmed_sandboxes ON sandboxes (id) WHERE confirmed_at IS NULL;
CREATE INDEX receipts ON sandboxes (org, ended_at, id) WHERE ended_at IS NOT NULL;
