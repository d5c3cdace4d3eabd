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

CREATE TABLE owner_keys (owner TEXT PRIMARY KEY, wrapped TEXT NOT NULL) STRICT;

-- tenancy
CREATE TABLE orgs (
    id         TEXT PRIMARY KEY,
    name       TEXT NOT NULL UNIQUE,
    operator   INTEGER NOT NULL,
    quota      TEXT NOT NULL,
    created_at INTEGER NOT NULL,
    events     INTEGER NOT NULL DEFAULT 0
) STRICT;

CREATE TABLE keys (
    id         TEXT PRIMARY KEY,
    org        TEXT NOT NULL REFERENCES orgs,
    name       TEXT NOT NULL,
    role       TEXT NOT NULL,
    sandbox    TEXT,
    hash       BLOB NOT NULL UNIQUE,
    created_at INTEGER NOT NULL,
    expires_at INTEGER,
    revoked_at INTEGER
) STRICT;
CREATE INDEX keys_by_org ON keys (org, sandbox);

CREATE TABLE events (
    org     TEXT NOT NULL,
    id      INTEGER NOT NULL,
    at      INTEGER NOT NULL,
    actor   TEXT,
    action  TEXT NOT NULL,
    subject TEXT NOT NULL,
    detail  TEXT NOT NULL,
    PRIMARY KEY (org, id)
) STRICT;
CREATE INDEX events_by_age ON events (at);
CREATE TRIGGER events_never_change BEFORE UPDATE ON events BEGIN SELECT raise(ABORT, 'events are append-only'); END;

CREATE TABLE replies (
    name        TEXT PRIMARY KEY,
    org         TEXT NOT NULL,
    fingerprint BLOB NOT NULL,
    sealed      TEXT NOT NULL,
    at          INTEGER NOT NULL
) STRICT;
CREATE INDEX replies_by_age ON replies (at);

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
    tally        TEXT NOT NULL,
    idle_since   INTEGER,
    ending       TEXT,
    ended_at     INTEGER,
    confirmed_at INTEGER
) STRICT;
CREATE INDEX sandboxes_by_confirmation ON sandboxes (confirmed_at);
CREATE INDEX receipts ON sandboxes (org, ended_at, id) WHERE ended_at IS NOT NULL;

CREATE TABLE usage (
    subject TEXT NOT NULL,
    period  INTEGER NOT NULL,
    org     TEXT NOT NULL,
    key     TEXT,
    at      INTEGER NOT NULL,
    cpu     INTEGER NOT NULL,
    memory  INTEGER NOT NULL,
    storage INTEGER NOT NULL,
    egress  INTEGER NOT NULL,
    ingress INTEGER NOT NULL,
    cost    INTEGER NOT NULL,
    PRIMARY KEY (subject, period)
) STRICT;
CREATE INDEX usage_by_age ON usage (at);

CREATE TABLE usage_labels (subject TEXT NOT NULL, name TEXT NOT NULL, value TEXT NOT NULL, PRIMARY KEY (subject, name)) STRICT;
