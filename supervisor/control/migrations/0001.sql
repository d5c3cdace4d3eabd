-- Times are milliseconds since 1970, apart from leases, which are on this server's clock.
-- JSON is kept as text, since `jsonb` cannot hold every string that a guest can write.

CREATE TABLE fleet (
    id          text NOT NULL,
    -- The authorities and the keys, encrypted under the master key.
    secrets     bytea NOT NULL,
    definitions bigint NOT NULL DEFAULT 0
);

-- Organizations, people, keys, models, connections and the like. A deleted one keeps its row, with nothing in it.
CREATE TABLE definitions (
    source      text NOT NULL,
    key         text NOT NULL,
    version     bigint NOT NULL,
    writer      text NOT NULL,
    unique_name text,
    sealed      bytea,
    PRIMARY KEY (source, key),
    UNIQUE (source, unique_name)
);
CREATE INDEX definitions_by_version ON definitions (version);

CREATE TABLE join_tokens (id text PRIMARY KEY, hash bytea NOT NULL UNIQUE, expires_at bigint NOT NULL);

CREATE TABLE hosts (
    id              text PRIMARY KEY,
    name            text NOT NULL UNIQUE,
    public_key      bytea NOT NULL UNIQUE,
    standing        text NOT NULL DEFAULT 'member' CHECK (standing IN ('member', 'lost', 'removed')),
    epoch           bigint NOT NULL DEFAULT 0,
    is_draining     boolean NOT NULL DEFAULT false,
    -- Whether its own drain mode is on.
    refuses_work    boolean NOT NULL DEFAULT false,
    address         text,
    labels          jsonb NOT NULL DEFAULT '{}',
    report          text,
    lease_until     timestamptz NOT NULL DEFAULT '-infinity',
    -- From then on it has held its lease for a lease's length without a gap.
    steady_from     timestamptz NOT NULL DEFAULT 'infinity',
    joined_at       bigint NOT NULL,
    last_contact_at bigint,
    session         bigint NOT NULL DEFAULT 0,
    sequence        bigint NOT NULL DEFAULT 0,
    -- The last number of its outbox that has been applied.
    received        bigint NOT NULL DEFAULT 0,
    -- Its place on the circle from which placement takes a few hosts at random.
    place           double precision NOT NULL DEFAULT random()
) WITH (fillfactor = 50);
CREATE INDEX hosts_by_place ON hosts (place);
CREATE INDEX hosts_by_age ON hosts (joined_at, id);

-- What each host has yet to do.
CREATE TABLE orders (
    id      bigserial NOT NULL,
    host    text NOT NULL,
    subject text NOT NULL,
    verb    text NOT NULL,
    task    text NOT NULL,
    -- A host gets no new work until it has carried out the orders that were given while it was away.
    fences  boolean NOT NULL,
    -- The organization and the name of the subject, which may have been deleted.
    org     text NOT NULL,
    name    text,
    PRIMARY KEY (host, subject)
);

CREATE VIEW known_hosts AS
SELECT *, is_reachable AND NOT is_draining AND NOT refuses_work AND NOT is_fenced AS is_open
FROM (SELECT *, standing = 'member' AND lease_until > now() AS is_reachable,
             EXISTS (SELECT 1 FROM orders WHERE orders.host = hosts.id AND fences) AS is_fenced
      FROM hosts) AS leased;

-- Each organization's counters, credits and home. A transaction that needs several locks them in the order of `id`.
CREATE TABLE orgs (
    id           text PRIMARY KEY,
    home         text,
    events       bigint NOT NULL DEFAULT 0,
    transactions bigint NOT NULL DEFAULT 0,
    balance      bigint NOT NULL DEFAULT 0 CHECK (balance >= 0),
    reserved     bigint NOT NULL DEFAULT 0 CHECK (reserved >= 0)
) WITH (fillfactor = 50);

-- The directory: where each thing is. A sandbox's row stays as its receipt.
CREATE TABLE things (
    id             text COLLATE "C" PRIMARY KEY,
    org            text NOT NULL,
    kind           text NOT NULL,
    name           text,
    owner          text NOT NULL,
    -- This is null for a sandbox that ended with its host.
    host           text,
    moves          bigint NOT NULL DEFAULT 0,
    created_at_ns  bigint NOT NULL,
    stored_mb      bigint NOT NULL DEFAULT 0,
    -- The sandbox that a snapshot was taken of.
    source         text,
    -- A sandbox or a snapshot as the API shows it. A sandbox has none between its claim and its host's first word of it.
    view           text,
    receipt        text,
    ended_at       bigint,
    confirmed_at   bigint,
    moves_on_drain boolean NOT NULL DEFAULT false,
    wakes_on_move  boolean NOT NULL DEFAULT false,
    -- These three are set if another host could take it in.
    item           text,
    revision       text,
    portable       bytea
) WITH (fillfactor = 80);
CREATE UNIQUE INDEX living_sandboxes_by_name ON things (org, name) WHERE kind = 'sandbox' AND ended_at IS NULL;
CREATE INDEX things_by_name ON things (org, kind, name, created_at_ns) WHERE name IS NOT NULL;
CREATE INDEX things_by_age ON things (org, kind, created_at_ns, id) WHERE confirmed_at IS NULL;
CREATE INDEX things_by_host ON things (host, kind) WHERE confirmed_at IS NULL;
CREATE INDEX things_by_item ON things (item) WHERE item IS NOT NULL;
CREATE INDEX movable_things ON things (host) WHERE item IS NOT NULL;
CREATE INDEX things_by_source ON things (source) WHERE source IS NOT NULL;
CREATE INDEX receipts ON things (org, ended_at, id) WHERE ended_at IS NOT NULL;
CREATE INDEX things_by_confirmation ON things (confirmed_at) WHERE confirmed_at IS NOT NULL;

-- The hosts that have a copy of another host's snapshot or template.
CREATE TABLE copies (thing text COLLATE "C" NOT NULL, host text NOT NULL, PRIMARY KEY (thing, host));

-- What the machines of sandboxes take of their quotas, and the runs that are being recorded.
CREATE TABLE claims (
    host      text NOT NULL,
    session   bigint NOT NULL,
    number    bigint NOT NULL,
    org       text NOT NULL,
    subject   text COLLATE "C" NOT NULL,
    owner     text,
    sandboxes bigint NOT NULL,
    memory_mb bigint NOT NULL,
    disk_mb   bigint NOT NULL,
    PRIMARY KEY (host, session, number)
);
CREATE INDEX claims_by_org ON claims (org);
CREATE INDEX claims_by_subject ON claims (subject);

-- The budgets that have not been settled. One of a lost host stays, so that the host's own settlement is ignored.
CREATE TABLE reservations (
    subject text COLLATE "C" PRIMARY KEY,
    org     text NOT NULL,
    host    text NOT NULL,
    amount  bigint NOT NULL,
    stage   text NOT NULL CHECK (stage IN ('claimed', 'recorded', 'abandoned'))
);
CREATE INDEX reservations_by_host ON reservations (host);

CREATE TABLE postings (
    org text NOT NULL, number bigint NOT NULL, account text NOT NULL, amount bigint NOT NULL, subject text, at bigint NOT NULL,
    PRIMARY KEY (org, number, account)
);

CREATE TABLE events (
    org text NOT NULL, id bigint NOT NULL, at bigint NOT NULL, actor text, action text NOT NULL, subject text NOT NULL,
    detail text NOT NULL, PRIMARY KEY (org, id)
);
CREATE INDEX events_by_age ON events (at);

-- A sandbox that has moved has rows for each of its stays.
CREATE TABLE usage (
    subject text COLLATE "C" NOT NULL, period bigint NOT NULL, host text NOT NULL, stay bigint NOT NULL,
    org text NOT NULL, key text, at bigint NOT NULL, kind text NOT NULL, name text, owner text NOT NULL,
    cpu bigint NOT NULL, memory bigint NOT NULL, storage bigint NOT NULL, egress bigint NOT NULL, ingress bigint NOT NULL,
    cost bigint NOT NULL, model bigint NOT NULL, tools bigint NOT NULL, surcharge bigint NOT NULL,
    PRIMARY KEY (subject, period, host, stay)
) WITH (fillfactor = 80);
CREATE INDEX usage_by_age ON usage (at);
CREATE TABLE usage_labels (
    subject text COLLATE "C" NOT NULL, name text NOT NULL, value text NOT NULL, PRIMARY KEY (subject, name)
);

-- The host that the requests with one Idempotency-Key go to, and how many of them it has not refused.
CREATE TABLE attempts (key bytea PRIMARY KEY, host text NOT NULL, unrefused bigint NOT NULL, at bigint NOT NULL);
CREATE INDEX attempts_by_age ON attempts (at);

-- What may happen only once at a time: a schedule's start, or the taking of a snapshot's name.
CREATE TABLE singles (name text PRIMARY KEY, until timestamptz NOT NULL);

-- The items whose files are in the bucket, or on their way there.
CREATE TABLE saved (item text PRIMARY KEY, org text NOT NULL, host text NOT NULL, is_complete boolean NOT NULL DEFAULT false);
-- A scope is an organization, or `system` for the chunks of built-in templates.
CREATE TABLE chunks (
    scope text NOT NULL, digest text NOT NULL, object text NOT NULL, is_stored boolean NOT NULL DEFAULT false,
    used_at bigint NOT NULL, PRIMARY KEY (scope, digest)
);
CREATE TABLE saved_chunks (item text NOT NULL, scope text NOT NULL, digest text NOT NULL, PRIMARY KEY (item, scope, digest));
CREATE INDEX saved_chunks_by_chunk ON saved_chunks (scope, digest);
-- Objects that nothing needs, until they are confirmed gone.
CREATE TABLE garbage (object text PRIMARY KEY, item text NOT NULL);
CREATE INDEX garbage_by_item ON garbage (item);

-- A thing `is_saved` if another host can take it in now. A sandbox with a claim may be about to run.
CREATE VIEW directory AS
SELECT *, is_at_rest AND EXISTS (SELECT 1 FROM saved WHERE saved.item = resting.item AND is_complete) AS is_saved
FROM (
    SELECT *, item IS NOT NULL AND ended_at IS NULL
              AND NOT EXISTS (SELECT 1 FROM claims WHERE claims.subject = things.id) AS is_at_rest
    FROM things
) AS resting;
