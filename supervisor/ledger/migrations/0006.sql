-- tenancy
-- A budget that a sandbox shares with its forks. The row goes when the last of them has ended.
CREATE TABLE budgets (id TEXT PRIMARY KEY, org TEXT NOT NULL, record TEXT NOT NULL) STRICT;
-- What each sandbox has called through its gateway. The row stays as long as the receipt does.
CREATE TABLE spendings (sandbox TEXT PRIMARY KEY, budget TEXT, is_open INTEGER NOT NULL, record TEXT NOT NULL) STRICT;
CREATE INDEX open_spendings ON spendings (budget) WHERE is_open;

-- A removed person's row stays, so that nobody else gets their name and with it their things.
CREATE TABLE people (
    id TEXT PRIMARY KEY, org TEXT NOT NULL REFERENCES orgs, name TEXT NOT NULL COLLATE NOCASE, role TEXT NOT NULL,
    quota TEXT NOT NULL, created_at INTEGER NOT NULL, removed_at INTEGER, UNIQUE (org, name)
) STRICT;
ALTER TABLE keys ADD COLUMN person TEXT;
-- A developer's key has the `role` read_only, which is how an earlier version then treats it.
ALTER TABLE keys ADD COLUMN is_developer INTEGER NOT NULL DEFAULT 0;
CREATE INDEX keys_by_person ON keys (org, person) WHERE person IS NOT NULL;
ALTER TABLE orgs ADD COLUMN developer_quota TEXT NOT NULL DEFAULT '{}';
-- Who may use a thing beside its owner. The person `*` is everybody in the organization.
CREATE TABLE shares (org TEXT NOT NULL, thing TEXT NOT NULL, person TEXT NOT NULL, PRIMARY KEY (thing, person)) STRICT;
CREATE INDEX shares_by_person ON shares (org, person);
CREATE TRIGGER shares_go_with_a_sandbox AFTER DELETE ON sandboxes BEGIN DELETE FROM shares WHERE thing = OLD.id; END;
CREATE TRIGGER shares_go_with_what_is_kept AFTER DELETE ON kept BEGIN DELETE FROM shares WHERE thing = OLD.id; END;
CREATE TRIGGER shares_go_with_a_connection AFTER DELETE ON connections BEGIN DELETE FROM shares WHERE thing = OLD.id; END;

-- sandbox
ALTER TABLE sandboxes ADD COLUMN name TEXT;
CREATE INDEX sandboxes_by_name ON sandboxes (org, name) WHERE name IS NOT NULL;

-- identity
-- The provider at which people sign in. There is at most one row, and the client's secret in it is sealed.
CREATE TABLE identity_provider (record TEXT NOT NULL) STRICT;
-- Who each person is at the provider.
CREATE TABLE identities (
    issuer TEXT NOT NULL, subject TEXT NOT NULL, org TEXT NOT NULL, person TEXT NOT NULL COLLATE NOCASE, groups TEXT NOT NULL,
    PRIMARY KEY (issuer, subject, org), UNIQUE (org, person)
) STRICT;
-- Which identity tokens of CI jobs are exchanged for keys.
CREATE TABLE trust_rules (
    org TEXT NOT NULL, name TEXT NOT NULL, issuer TEXT NOT NULL, audience TEXT NOT NULL, record TEXT NOT NULL,
    created_at INTEGER NOT NULL, PRIMARY KEY (org, name)
) STRICT;
CREATE INDEX trust_rules_by_audience ON trust_rules (issuer, audience);

-- runs
-- The uploaded files that workflows name, which do not expire meanwhile.
CREATE TABLE workflow_files (org TEXT NOT NULL, workflow TEXT NOT NULL, file TEXT NOT NULL) STRICT;
CREATE INDEX workflow_files_by_workflow ON workflow_files (org, workflow);
CREATE INDEX workflow_files_by_file ON workflow_files (file);

-- sandbox
-- What each row of `usage` is of, whose it is, and which parts of its cost are not the host's own charge.
CREATE TABLE usage_details (
    subject TEXT NOT NULL, period INTEGER NOT NULL, kind TEXT NOT NULL, name TEXT, owner TEXT NOT NULL,
    model INTEGER NOT NULL, tools INTEGER NOT NULL, surcharge INTEGER NOT NULL, PRIMARY KEY (subject, period)
) STRICT, WITHOUT ROWID;
CREATE TRIGGER usage_details_go_with_their_usage AFTER DELETE ON usage
BEGIN DELETE FROM usage_details WHERE subject = OLD.subject AND period = OLD.period; END;
-- The runs that have ended so far are billed as later ones are.
INSERT INTO usage_details
    SELECT id, ended_at / 900000, 'run', record ->> '$.run.workflow', record ->> '$.run.owner',
        record ->> '$.run.cost.model_micros', record ->> '$.run.cost.tools_micros',
        record ->> '$.run.cost.surcharge_micros'
    FROM runs WHERE ended_at IS NOT NULL;
DELETE FROM usage_details WHERE model + tools + surcharge = 0;
INSERT INTO usage
    SELECT id, period, org, (SELECT key FROM usage WHERE subject = record ->> '$.run.sandbox_id'), ended_at,
        0, 0, 0, 0, 0, model + tools + surcharge
    FROM usage_details JOIN runs ON id = subject;
INSERT OR IGNORE INTO usage_labels
    SELECT DISTINCT subject, label.key, label.value
    FROM runs, json_each(record, '$.run.metadata') AS label, usage
    WHERE subject IN (runs.id, record ->> '$.run.sandbox_id');

-- broker
-- Values that header rules name. Each is sealed under a key of its own.
CREATE TABLE secrets (
    id TEXT PRIMARY KEY, org TEXT NOT NULL, name TEXT NOT NULL, record TEXT NOT NULL, sealed TEXT NOT NULL, UNIQUE (org, name)
) STRICT;
-- The headers that a sandbox's gateway adds to its calls. They are sealed under the sandbox's key, and go with it.
CREATE TABLE header_rules (sandbox TEXT PRIMARY KEY, sealed TEXT NOT NULL) STRICT;
CREATE TRIGGER header_rules_go_with_their_key AFTER DELETE ON owner_keys
BEGIN DELETE FROM header_rules WHERE sandbox = OLD.owner; END;

-- databases
CREATE TABLE databases (id TEXT PRIMARY KEY, org TEXT NOT NULL, name TEXT, record TEXT NOT NULL, UNIQUE (org, name)) STRICT;
-- An earlier version would take a database's volume and backups for ordinary ones, and forget whose they are.
CREATE TRIGGER databases_need_format_6 AFTER INSERT ON databases BEGIN
    UPDATE settings SET value = '6' WHERE name = 'oldest_reader' AND CAST(value AS INTEGER) < 6;
END;
CREATE TRIGGER shares_go_with_a_database AFTER DELETE ON databases BEGIN DELETE FROM shares WHERE thing = OLD.id; END;
-- The role that each sandbox has in a database. The row goes with the sandbox, even if the database goes first.
CREATE TABLE database_roles (
    sandbox TEXT PRIMARY KEY, database TEXT NOT NULL, is_revoked INTEGER NOT NULL, record TEXT NOT NULL
) STRICT;
CREATE INDEX database_roles_by_database ON database_roles (database);
CREATE INDEX kept_by_database ON kept (record ->> 'database') WHERE record ->> 'database' IS NOT NULL;
CREATE INDEX usage_labels_by_purpose ON usage_labels (value) WHERE name = 'mayfly.purpose';
