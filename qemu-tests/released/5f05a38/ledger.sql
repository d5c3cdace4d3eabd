PRAGMA foreign_keys = OFF;
BEGIN;
PRAGMA user_version = 5;
CREATE TABLE settings (name TEXT PRIMARY KEY, value TEXT NOT NULL) STRICT;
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
, retired INTEGER NOT NULL DEFAULT 0) STRICT;
CREATE TABLE reserve (filler BLOB) STRICT;
CREATE TABLE owner_keys (owner TEXT PRIMARY KEY, wrapped TEXT NOT NULL) STRICT;
CREATE TABLE orgs (
    id         TEXT PRIMARY KEY,
    name       TEXT NOT NULL UNIQUE,
    operator   INTEGER NOT NULL,
    quota      TEXT NOT NULL,
    created_at INTEGER NOT NULL,
    events     INTEGER NOT NULL DEFAULT 0
, retention TEXT NOT NULL DEFAULT '{}', previews TEXT NOT NULL DEFAULT '"private"') STRICT;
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
CREATE TABLE replies (
    name        TEXT PRIMARY KEY,
    org         TEXT NOT NULL,
    fingerprint BLOB NOT NULL,
    sealed      TEXT NOT NULL,
    at          INTEGER NOT NULL
) STRICT;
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
CREATE TABLE usage_labels (subject TEXT NOT NULL, name TEXT NOT NULL, value TEXT NOT NULL, PRIMARY KEY (subject, name)) STRICT;
CREATE TABLE kept (
    id     TEXT PRIMARY KEY,
    org    TEXT NOT NULL,
    kind   TEXT NOT NULL,
    name   TEXT NOT NULL,
    source TEXT,
    state  TEXT NOT NULL,
    record TEXT NOT NULL
) STRICT;
CREATE TABLE store_references (
    name   TEXT NOT NULL,
    kind   TEXT NOT NULL,
    org    TEXT NOT NULL,
    file   TEXT NOT NULL,
    remote INTEGER NOT NULL DEFAULT 0,
    UNIQUE (name, file)
) STRICT;
CREATE TABLE attachments (
    volume    TEXT NOT NULL,
    sandbox   TEXT NOT NULL,
    name      TEXT NOT NULL UNIQUE,
    read_only INTEGER NOT NULL,
    PRIMARY KEY (volume, sandbox)
) STRICT;
CREATE TABLE kept_tallies (id TEXT PRIMARY KEY REFERENCES kept ON DELETE CASCADE, tally TEXT NOT NULL) STRICT;
CREATE TABLE unanswered_trees (id TEXT PRIMARY KEY) STRICT;
CREATE TABLE builds (
    id       TEXT PRIMARY KEY,
    org      TEXT NOT NULL,
    record   TEXT NOT NULL,
    ended_at INTEGER,
    log      TEXT NOT NULL DEFAULT ''
) STRICT;
CREATE TABLE repositories (
    id     TEXT PRIMARY KEY,
    org    TEXT NOT NULL,
    name   TEXT NOT NULL,
    record TEXT NOT NULL,
    UNIQUE (org, name)
) STRICT;
CREATE TABLE oauth_grants (id TEXT PRIMARY KEY, key TEXT NOT NULL, record TEXT NOT NULL, expires_at INTEGER NOT NULL) STRICT;
CREATE TABLE connections (
    id     TEXT PRIMARY KEY,
    org    TEXT NOT NULL,
    name   TEXT NOT NULL,
    record TEXT NOT NULL,
    sealed TEXT NOT NULL,
    UNIQUE (org, name)
) STRICT;
CREATE TABLE models (name TEXT PRIMARY KEY, record TEXT NOT NULL, sealed TEXT NOT NULL) STRICT;
CREATE TABLE accounts (
    org     TEXT NOT NULL,
    account TEXT NOT NULL,
    amount  INTEGER NOT NULL CHECK (amount >= 0 OR account = 'granted'),
    PRIMARY KEY (org, account)
) STRICT;
CREATE TABLE postings (
    org     TEXT NOT NULL,
    number  INTEGER NOT NULL,
    account TEXT NOT NULL,
    amount  INTEGER NOT NULL,
    run     TEXT,
    at      INTEGER NOT NULL,
    PRIMARY KEY (org, number, account)
) STRICT;
CREATE TABLE runs (
    id       TEXT PRIMARY KEY,
    org      TEXT NOT NULL,
    record   TEXT NOT NULL,
    ended_at INTEGER,
    -- When upkeep must next see to it.
    due_at   INTEGER
) STRICT;
CREATE TABLE run_contents (run TEXT PRIMARY KEY REFERENCES runs ON DELETE CASCADE, sealed TEXT NOT NULL) STRICT;
CREATE TABLE run_events (
    run    TEXT NOT NULL REFERENCES runs ON DELETE CASCADE,
    id     INTEGER NOT NULL,
    sealed TEXT NOT NULL,
    PRIMARY KEY (run, id)
) STRICT;
CREATE TABLE callbacks (
    run      TEXT PRIMARY KEY REFERENCES runs ON DELETE CASCADE,
    sealed   TEXT,
    attempts TEXT NOT NULL DEFAULT '[]',
    next_at  INTEGER
) STRICT;
CREATE TABLE files (
    id         TEXT PRIMARY KEY,
    org        TEXT NOT NULL,
    run        TEXT,
    is_once    INTEGER NOT NULL,
    size       INTEGER NOT NULL,
    expires_at INTEGER,
    sealed     TEXT NOT NULL
) STRICT;
CREATE TABLE file_contents (id TEXT PRIMARY KEY, sealed BLOB NOT NULL) STRICT;
CREATE TABLE deleted_files (id TEXT PRIMARY KEY) STRICT;
CREATE TABLE workflows (org TEXT NOT NULL, name TEXT NOT NULL, sealed TEXT NOT NULL, PRIMARY KEY (org, name)) STRICT;
CREATE TABLE schedules (
    id       TEXT PRIMARY KEY,
    org      TEXT NOT NULL,
    name     TEXT NOT NULL,
    workflow TEXT NOT NULL,
    sealed   TEXT NOT NULL,
    next_at  INTEGER,
    UNIQUE (org, name)
) STRICT;
CREATE TABLE schedule_starts (schedule TEXT NOT NULL REFERENCES schedules ON DELETE CASCADE, record TEXT NOT NULL) STRICT;
INSERT INTO settings VALUES ('oldest_reader', '5');
INSERT INTO settings VALUES ('issued_admin_key', 'kce0fbb52e8f54643');
INSERT INTO settings VALUES ('slot_range', '10.202.0.0/16');
INSERT INTO settings VALUES ('forwarding', '{"boot_id":"00000000-0000-4000-8000-000000000000\n","unrouted":["lo","wan"]}');
INSERT INTO resources VALUES (1, 'o5cf8a9fe9f639fdc', 's80c07f3d314d5dd11827ff66', 'directory', 'machines/m32fc0c6c547db970', 'null', '"released"', NULL, 1798679360056, 0);
INSERT INTO resources VALUES (2, 'o5cf8a9fe9f639fdc', 's80c07f3d314d5dd11827ff66', 'disk', 'machines/m32fc0c6c547db970/disk', 'null', '"released"', NULL, 1798679360056, 0);
INSERT INTO resources VALUES (3, 'o5cf8a9fe9f639fdc', 's80c07f3d314d5dd11827ff66', 'network_slot', 'mf3075c78a-0007@m32fc0c6c547db970', 'null', '"released"', NULL, 1798679360056, 0);
INSERT INTO resources VALUES (4, 'o5cf8a9fe9f639fdc', 's80c07f3d314d5dd11827ff66', 'cgroup', 'mayfly-3075c78a-m32fc0c6c547db970', '["/sys/fs/cgroup/cpu/mayfly-3075c78a-m32fc0c6c547db970","/sys/fs/cgroup/cpuacct/mayfly-3075c78a-m32fc0c6c547db970","/sys/fs/cgroup/memory/process_api/cf2747a3e8442c90741e87a0bc774dc6/mayfly-3075c78a-m32fc0c6c547db970","/sys/fs/cgroup/pids/mayfly-3075c78a-m32fc0c6c547db970"]', '"released"', NULL, 1798679360056, 0);
INSERT INTO resources VALUES (5, 'o5cf8a9fe9f639fdc', 's80c07f3d314d5dd11827ff66', 'vmm', 'mayfly-3075c78a-m32fc0c6c547db970', 'null', '"released"', NULL, 1798679360056, 0);
INSERT INTO resources VALUES (6, 'o942cf27c2bbda371', 'vol5974fc66c288a8d3c6f4bb4b', 'volume', 'vol5974fc66c288a8d3c6f4bb4b', 'null', NULL, NULL, NULL, 0);
INSERT INTO resources VALUES (7, 'o5cf8a9fe9f639fdc', 'vole86bff52b8df34017b2c839c', 'volume', 'vole86bff52b8df34017b2c839c', 'null', NULL, NULL, NULL, 0);
INSERT INTO resources VALUES (8, 'o5cf8a9fe9f639fdc', 's199d108894d8391d2576317b', 'directory', 'machines/m253e37b85b70a2d5', 'null', '"released"', NULL, 1798679365460, 0);
INSERT INTO resources VALUES (9, 'o5cf8a9fe9f639fdc', 's199d108894d8391d2576317b', 'disk', 'machines/m253e37b85b70a2d5/disk', 'null', '"released"', NULL, 1798679365460, 0);
INSERT INTO resources VALUES (10, 'o5cf8a9fe9f639fdc', 's199d108894d8391d2576317b', 'network_slot', 'mf3075c78a-0007@m253e37b85b70a2d5', 'null', '"released"', NULL, 1798679365460, 0);
INSERT INTO resources VALUES (11, 'o5cf8a9fe9f639fdc', 's199d108894d8391d2576317b', 'cgroup', 'mayfly-3075c78a-m253e37b85b70a2d5', '["/sys/fs/cgroup/cpu/mayfly-3075c78a-m253e37b85b70a2d5","/sys/fs/cgroup/cpuacct/mayfly-3075c78a-m253e37b85b70a2d5","/sys/fs/cgroup/memory/process_api/cf2747a3e8442c90741e87a0bc774dc6/mayfly-3075c78a-m253e37b85b70a2d5","/sys/fs/cgroup/pids/mayfly-3075c78a-m253e37b85b70a2d5"]', '"released"', NULL, 1798679365460, 0);
INSERT INTO resources VALUES (12, 'o5cf8a9fe9f639fdc', 's199d108894d8391d2576317b', 'vmm', 'mayfly-3075c78a-m253e37b85b70a2d5', 'null', '"released"', NULL, 1798679365460, 0);
INSERT INTO resources VALUES (13, 'o5cf8a9fe9f639fdc', 'tpla6ab5f50d549d14942586900', 'saved_state', 'tpla6ab5f50d549d14942586900', '"o5cf8a9fe9f639fdc"', NULL, NULL, NULL, 0);
INSERT INTO resources VALUES (14, 'o5cf8a9fe9f639fdc', 'vol10bfe17a32278ee4c78bf9f0', 'volume', 'vol10bfe17a32278ee4c78bf9f0', 'null', NULL, NULL, NULL, 0);
INSERT INTO resources VALUES (15, 'o5cf8a9fe9f639fdc', 's831bb933d7a171a384da5685', 'volume_attachment', 'data in s831bb933d7a171a384da5685', '{"volume":"vol10bfe17a32278ee4c78bf9f0"}', '"released"', NULL, 1798679368366, 0);
INSERT INTO resources VALUES (16, 'o5cf8a9fe9f639fdc', 's831bb933d7a171a384da5685', 'directory', 'machines/m1d69289b7f45e881', 'null', '"released"', NULL, 1798679368366, 0);
INSERT INTO resources VALUES (17, 'o5cf8a9fe9f639fdc', 's831bb933d7a171a384da5685', 'disk', 'machines/m1d69289b7f45e881/disk', 'null', '"released"', NULL, 1798679368366, 0);
INSERT INTO resources VALUES (18, 'o5cf8a9fe9f639fdc', 's831bb933d7a171a384da5685', 'network_slot', 'mf3075c78a-0007@m1d69289b7f45e881', 'null', '"released"', NULL, 1798679368366, 0);
INSERT INTO resources VALUES (19, 'o5cf8a9fe9f639fdc', 's831bb933d7a171a384da5685', 'cgroup', 'mayfly-3075c78a-m1d69289b7f45e881', '["/sys/fs/cgroup/cpu/mayfly-3075c78a-m1d69289b7f45e881","/sys/fs/cgroup/cpuacct/mayfly-3075c78a-m1d69289b7f45e881","/sys/fs/cgroup/memory/process_api/cf2747a3e8442c90741e87a0bc774dc6/mayfly-3075c78a-m1d69289b7f45e881","/sys/fs/cgroup/pids/mayfly-3075c78a-m1d69289b7f45e881"]', '"released"', NULL, 1798679368366, 0);
INSERT INTO resources VALUES (20, 'o5cf8a9fe9f639fdc', 's831bb933d7a171a384da5685', 'vmm', 'mayfly-3075c78a-m1d69289b7f45e881', 'null', '"released"', NULL, 1798679368366, 0);
INSERT INTO resources VALUES (21, 'o5cf8a9fe9f639fdc', 'snapa60d0fcfaef9d1313e2d6577', 'saved_state', 'snapa60d0fcfaef9d1313e2d6577', '"o5cf8a9fe9f639fdc"', NULL, NULL, NULL, 0);
INSERT INTO resources VALUES (22, 'o5cf8a9fe9f639fdc', 'snapa60d0fcfaef9d1313e2d6577', 'remote_object', 's3://cold/tier/3075c78a/pack97f1759f01d92207614e1a95', 'null', NULL, NULL, NULL, 0);
INSERT INTO resources VALUES (23, 'o5cf8a9fe9f639fdc', 'snapaa6da5bc6cffcd20560a5c3a', 'saved_state', 'snapaa6da5bc6cffcd20560a5c3a', '"o5cf8a9fe9f639fdc"', NULL, NULL, NULL, 0);
INSERT INTO resources VALUES (24, 'o5cf8a9fe9f639fdc', 'vol081eae24920bbd0aed512e6d', 'volume', 'vol081eae24920bbd0aed512e6d', 'null', NULL, NULL, NULL, 0);
INSERT INTO resources VALUES (25, 'o5cf8a9fe9f639fdc', 'sf82c84469c3ad786d8b178a8', 'volume_attachment', 'asleep in sf82c84469c3ad786d8b178a8', '{"volume":"vol081eae24920bbd0aed512e6d"}', NULL, NULL, NULL, 0);
INSERT INTO resources VALUES (26, 'o5cf8a9fe9f639fdc', 'sf82c84469c3ad786d8b178a8', 'directory', 'machines/m9d1da397a38d1ac7', 'null', '"released"', NULL, 1798679369506, 1);
INSERT INTO resources VALUES (27, 'o5cf8a9fe9f639fdc', 'sf82c84469c3ad786d8b178a8', 'disk', 'machines/m9d1da397a38d1ac7/disk', 'null', '"released"', NULL, 1798679369506, 1);
INSERT INTO resources VALUES (28, 'o5cf8a9fe9f639fdc', 'sf82c84469c3ad786d8b178a8', 'network_slot', 'mf3075c78a-0007@m9d1da397a38d1ac7', 'null', '"released"', NULL, 1798679369506, 1);
INSERT INTO resources VALUES (29, 'o5cf8a9fe9f639fdc', 'sf82c84469c3ad786d8b178a8', 'cgroup', 'mayfly-3075c78a-m9d1da397a38d1ac7', '["/sys/fs/cgroup/cpu/mayfly-3075c78a-m9d1da397a38d1ac7","/sys/fs/cgroup/cpuacct/mayfly-3075c78a-m9d1da397a38d1ac7","/sys/fs/cgroup/memory/process_api/cf2747a3e8442c90741e87a0bc774dc6/mayfly-3075c78a-m9d1da397a38d1ac7","/sys/fs/cgroup/pids/mayfly-3075c78a-m9d1da397a38d1ac7"]', '"released"', NULL, 1798679369506, 1);
INSERT INTO resources VALUES (30, 'o5cf8a9fe9f639fdc', 'sf82c84469c3ad786d8b178a8', 'vmm', 'mayfly-3075c78a-m9d1da397a38d1ac7', 'null', '"released"', NULL, 1798679369506, 1);
INSERT INTO resources VALUES (31, 'o5cf8a9fe9f639fdc', 'sf82c84469c3ad786d8b178a8', 'external', 'database', '{"call":"014f7f23d9d6f7a6893a743165439dfdc42aeba2b52bec6a5f2569cbb52d6d53b1116f84a3a7c957102e047691c1ad816d5574289067d24a87dca78348241350fc5e6ed9a60c88ed4edbe3fc7828b5e6eeee10fddad0c4afd7265bd96b6cef609bc95dd435eaf9a92a915b543c311d36ced04d1799596b6d16ca4705f26d194a96ef9e498df783d76653b982478364315b12a53b175bc52805d742288e410b","owner":"sf82c84469c3ad786d8b178a8","shown":"DELETE http://web.test"}', NULL, NULL, NULL, 0);
INSERT INTO resources VALUES (32, 'o5cf8a9fe9f639fdc', 'sf82c84469c3ad786d8b178a8', 'api_key', 'k206f0b4c87730ee2', 'null', NULL, NULL, NULL, 0);
INSERT INTO resources VALUES (33, 'o5cf8a9fe9f639fdc', 'sf82c84469c3ad786d8b178a8', 'saved_state', 'sleep584ac6591c859a0614185aba', '"o5cf8a9fe9f639fdc"', NULL, NULL, NULL, 0);
INSERT INTO resources VALUES (34, 'o5cf8a9fe9f639fdc', 's25eac6431d5aeca9e9962b09', 'directory', 'machines/m337ecd35b489e7d9', 'null', '"released"', NULL, 1798679370277, 0);
INSERT INTO resources VALUES (35, 'o5cf8a9fe9f639fdc', 's25eac6431d5aeca9e9962b09', 'disk', 'machines/m337ecd35b489e7d9/disk', 'null', '"released"', NULL, 1798679370277, 0);
INSERT INTO resources VALUES (36, 'o5cf8a9fe9f639fdc', 's25eac6431d5aeca9e9962b09', 'network_slot', 'mf3075c78a-0007@m337ecd35b489e7d9', 'null', '"released"', NULL, 1798679370277, 0);
INSERT INTO resources VALUES (37, 'o5cf8a9fe9f639fdc', 's25eac6431d5aeca9e9962b09', 'cgroup', 'mayfly-3075c78a-m337ecd35b489e7d9', '["/sys/fs/cgroup/cpu/mayfly-3075c78a-m337ecd35b489e7d9","/sys/fs/cgroup/cpuacct/mayfly-3075c78a-m337ecd35b489e7d9","/sys/fs/cgroup/memory/process_api/cf2747a3e8442c90741e87a0bc774dc6/mayfly-3075c78a-m337ecd35b489e7d9","/sys/fs/cgroup/pids/mayfly-3075c78a-m337ecd35b489e7d9"]', '"released"', NULL, 1798679370277, 0);
INSERT INTO resources VALUES (38, 'o5cf8a9fe9f639fdc', 's25eac6431d5aeca9e9962b09', 'vmm', 'mayfly-3075c78a-m337ecd35b489e7d9', 'null', '"released"', NULL, 1798679370277, 0);
INSERT INTO resources VALUES (39, 'o5cf8a9fe9f639fdc', 's2251fb227e70cc3111e0df9f', 'directory', 'machines/m7c7e9c365519e5be', 'null', '"released"', NULL, 1798679371094, 0);
INSERT INTO resources VALUES (40, 'o5cf8a9fe9f639fdc', 's2251fb227e70cc3111e0df9f', 'disk', 'machines/m7c7e9c365519e5be/disk', 'null', '"released"', NULL, 1798679371094, 0);
INSERT INTO resources VALUES (41, 'o5cf8a9fe9f639fdc', 's2251fb227e70cc3111e0df9f', 'network_slot', 'mf3075c78a-0007@m7c7e9c365519e5be', 'null', '"released"', NULL, 1798679371094, 0);
INSERT INTO resources VALUES (42, 'o5cf8a9fe9f639fdc', 's2251fb227e70cc3111e0df9f', 'cgroup', 'mayfly-3075c78a-m7c7e9c365519e5be', '["/sys/fs/cgroup/cpu/mayfly-3075c78a-m7c7e9c365519e5be","/sys/fs/cgroup/cpuacct/mayfly-3075c78a-m7c7e9c365519e5be","/sys/fs/cgroup/memory/process_api/cf2747a3e8442c90741e87a0bc774dc6/mayfly-3075c78a-m7c7e9c365519e5be","/sys/fs/cgroup/pids/mayfly-3075c78a-m7c7e9c365519e5be"]', '"released"', NULL, 1798679371094, 0);
INSERT INTO resources VALUES (43, 'o5cf8a9fe9f639fdc', 's2251fb227e70cc3111e0df9f', 'vmm', 'mayfly-3075c78a-m7c7e9c365519e5be', 'null', '"released"', NULL, 1798679371094, 0);
INSERT INTO resources VALUES (44, 'o5cf8a9fe9f639fdc', 'vol09241d77f6e1ef28affe431c', 'volume', 'vol09241d77f6e1ef28affe431c', 'null', NULL, NULL, NULL, 0);
INSERT INTO resources VALUES (45, 'o5cf8a9fe9f639fdc', 's64ecac14ccf845d785a823df', 'volume_attachment', 'live in s64ecac14ccf845d785a823df', '{"volume":"vol09241d77f6e1ef28affe431c"}', NULL, NULL, NULL, 0);
INSERT INTO resources VALUES (46, 'o5cf8a9fe9f639fdc', 's64ecac14ccf845d785a823df', 'directory', 'machines/m373797101e4894fa', 'null', NULL, NULL, NULL, 0);
INSERT INTO resources VALUES (47, 'o5cf8a9fe9f639fdc', 's64ecac14ccf845d785a823df', 'disk', 'machines/m373797101e4894fa/disk', 'null', NULL, NULL, NULL, 0);
INSERT INTO resources VALUES (48, 'o5cf8a9fe9f639fdc', 's64ecac14ccf845d785a823df', 'network_slot', 'mf3075c78a-0007@m373797101e4894fa', 'null', NULL, NULL, NULL, 0);
INSERT INTO resources VALUES (49, 'o5cf8a9fe9f639fdc', 's64ecac14ccf845d785a823df', 'cgroup', 'mayfly-3075c78a-m373797101e4894fa', '["/sys/fs/cgroup/cpu/mayfly-3075c78a-m373797101e4894fa","/sys/fs/cgroup/cpuacct/mayfly-3075c78a-m373797101e4894fa","/sys/fs/cgroup/memory/process_api/cf2747a3e8442c90741e87a0bc774dc6/mayfly-3075c78a-m373797101e4894fa","/sys/fs/cgroup/pids/mayfly-3075c78a-m373797101e4894fa"]', NULL, NULL, NULL, 0);
INSERT INTO resources VALUES (50, 'o5cf8a9fe9f639fdc', 's64ecac14ccf845d785a823df', 'vmm', 'mayfly-3075c78a-m373797101e4894fa', 'null', NULL, NULL, NULL, 0);
INSERT INTO owner_keys VALUES ('reply:o5cf8a9fe9f639fdc:once', '018beef35eb49fd07f9ad942e6cb86cd17b85669813b745ca1165e66128c80191fa9299caae31f9f23b3ee70adbc29e89dc214541167b831a68fd53befbdcdfeee86976d94fa2c4eb1');
INSERT INTO owner_keys VALUES ('conn678d4aef503e55f66cd79bad', '015e01f5371ef5372f32ad63187f60add66b9e41221a675593ac5b9c38e5ab7b2f20721f8b96275c2ff16ebb979717bfabaa20ad1ab4031399e5a90713d0a8dc7b43d4cae4c460e166');
INSERT INTO owner_keys VALUES ('repo35d6068987b40d06767f5e92', '0124e8369fe0929facd83b039f13ee908ddd98314c1cbfecd66467f84f79b3979232474dd9aaaac0a0030fd03025bb04d3324b562acdc24ef50db397054e01eafbcbfa529f73921b4b');
INSERT INTO owner_keys VALUES ('snapa60d0fcfaef9d1313e2d6577', '01e42dd952da66dcff0fe5dcd8c048e92f8406f0d6194a7025f85fbbffee30665673be135dc418eafc1dbe2c1e59dd45b68fee1612efad4b5219b1d2a3feca090579e5ca3667a8b7a2');
INSERT INTO owner_keys VALUES ('s3://cold/tier/3075c78a/pack97f1759f01d92207614e1a95', '01b3f086fe5e9031826ef7c6832071dd04f1c32e902ef565083a4d3f791fea4d347b4aa368fd58554412e32b5172f3c4c9ca98fc0c9e9e988f23423462b06ab233f13294b1bab67c25');
INSERT INTO owner_keys VALUES ('snapaa6da5bc6cffcd20560a5c3a', '0164500c6fb50ea945b82c083bd5a53e2447c18d29150ada850f9baed46d2a3dc842d31f1ba316900287e8dd34c128bfa43b368834edefbf2f1d420ea259f1e61c2ef6e206bb1ef0b7');
INSERT INTO owner_keys VALUES ('sf82c84469c3ad786d8b178a8', '01ca6b3017920c9657f7d4653c2b489cfbf9a947ea94ad80dbe483d9cdf0f09f5c47c696eb3bbffec2542917aaae734fb8052866dcd956a2a6b7860cd1ec98c0322b89374bf5db189f');
INSERT INTO owner_keys VALUES ('filef3fbabc5135f769307f59849', '0136dd8233d6d1448877cc85745fec8906de1a229fcf657caba6471cb9110ff45f519276e9f3896d378236ffcf5dfabfddbbc0f1f89fe1dd10965d675ed7ee0b79970d98ea97f26f73');
INSERT INTO owner_keys VALUES ('model:openai', '01f2221c095d2c29d60e2ebf811ac0757b157416ef1dfa806c7720355c3e4e40965ed4086f5245424ea1061144ddbfeba1a3c80455d94048b2a685231623f27d91b88697828e96546b');
INSERT INTO owner_keys VALUES ('model:anthropic', '018fedcddc5823ba5fd77488412ca1aaf117b6836f258991ba0739c5d878e74db94965d546ea98cf9a90a3d82acf8c36bd1f21324d331b08ea3bbfd079f5875c35d8ae6009940fe819');
INSERT INTO owner_keys VALUES ('run354f65f35acda7b4e60f16f3', '01d8181f08c804b779395901006943589615c23a20b8bb1fe64bcca6590aeecb665de8a4c1c6127aacb135c1ae1bf6c9fe76b7e77ab9e78750f12c334b323dd9b2899ff218eb26d8e9');
INSERT INTO owner_keys VALUES ('run354f65f35acda7b4e60f16f3:events', '01e6f0c83b50ae6b5c2711cdbf0a7026989ca1ffd1e59329e40309dacd633c3b004bbe922571f716f6747dfd3674aed731434b626a0221312e7b5c36eb5d1b562e40fefc7382676003');
INSERT INTO owner_keys VALUES ('filebe6061905c560be5b3c77400', '018f0e2748fca68c7b1c84535ee6bbe905949cd0b11b0813a2395c583f787105c399910d1eb4a3549cc34145871f2ff8bfe9f88b4a38072b3c0fc8cea01b67761015c2a32d7aa972fd');
INSERT INTO owner_keys VALUES ('workflow:o5cf8a9fe9f639fdc:answer', '01e56bd3804d17bebc4333c6c9ebbab1025671e7e0d8e3a2fab40637c1cf8e37d483383383dade7a882fab46d97451a9d2cbbf3f3603cce6e84b8bdb06e0661876c6dbc0d6ee704d50');
INSERT INTO owner_keys VALUES ('scheduleaaf9e108a6de5c53db6556b0', '011228bfebbe57253ad4a3b3b2da590a44c4b0e64f4676638c577503544103c02316b8f17846aeb2c689b35d2d0511c2579958ff99ce54f14e791db329a23e4eb2e25defffa68f92d1');
INSERT INTO owner_keys VALUES ('runab95f3d6b9111add65b455cf', '014f71dc906d19fdbe306e3e881bc6d3da513430882a8f858d869ab831dc311a0ec5b6d64ade85ec560f104d6a6134512b39237356fe071bad6ffcf6c484fd39ef561ebca7dfc36611');
INSERT INTO owner_keys VALUES ('runab95f3d6b9111add65b455cf:events', '019b75205342b665a7a62b040506eae07a8b12369a3bc5e7cc4a81faa0fd8354391a94ee8da28171b01f520e3c346a7e3f7b6a6d81fbebdfccff3001b445620efc432fabb69de63a9a');
INSERT INTO owner_keys VALUES ('s64ecac14ccf845d785a823df', '016e4442ea1f35ec1b96e036bc71496808632fe048be1a06b8a348d91c48971b53e56a5f2cb78fd068f8693cccc0c4ecbcd0fe4dfc2aac36460d083aaab3562413094648bb1656711b');
INSERT INTO orgs VALUES ('o5cf8a9fe9f639fdc', 'default', 1, '{"sandboxes":null,"memory_mb":null,"storage_mb":null}', 1798679351242, 57, '{}', '"private"');
INSERT INTO orgs VALUES ('o942cf27c2bbda371', 'tenant', 0, '{"sandboxes":3,"memory_mb":4096,"storage_mb":8192}', 1798679360102, 5, '{"hibernated_seconds":null,"snapshot_seconds":86400,"template_seconds":null,"volume_seconds":null}', '"public"');
INSERT INTO keys VALUES ('kce0fbb52e8f54643', 'o5cf8a9fe9f639fdc', 'admin', '"admin"', NULL, X'7E33A2ED14BAB367CB46538307E51BABC8A3CEC047A53DAD88AA4D4C983AEED3', 1798679351242, NULL, NULL);
INSERT INTO keys VALUES ('kb9e444fbbe552ad2', 'o942cf27c2bbda371', 'ci', '"member"', NULL, X'7AFFA706941BB6A4D3B6AEF341018FC4959C29F53A2D30A650503A9FA285128A', 1798679360113, NULL, NULL);
INSERT INTO keys VALUES ('k76141486a4bfbd26', 'o5cf8a9fe9f639fdc', 'lost', '"read_only"', NULL, X'2932AA7CE3D0A2BCBDE00558FEC035F99B3791BDB54E35D46BFE69DC6C871FD2', 1798679360129, 1798765760129, 1798679360131);
INSERT INTO keys VALUES ('k206f0b4c87730ee2', 'o5cf8a9fe9f639fdc', 'own', '"member"', 'sf82c84469c3ad786d8b178a8', X'3DD1097762989DC2E440B43E186FF327FD64B78DA2FF5B5ABCB82D74EEC6EF3B', 1798679369094, NULL, NULL);
INSERT INTO events VALUES ('o5cf8a9fe9f639fdc', 1, 1798679351242, NULL, 'key.created', 'kce0fbb52e8f54643', '{"name":"admin","role":"admin","sandbox":null}');
INSERT INTO events VALUES ('o5cf8a9fe9f639fdc', 2, 1798679354743, 'kce0fbb52e8f54643', 'sandbox.created', 's80c07f3d314d5dd11827ff66', '{"forked_from":null,"from_snapshot":null,"network":{"allow":[],"egress":"open"},"shape":{"cpu":1,"disk_mb":4096,"memory_mb":512},"template":"base","volumes":[]}');
INSERT INTO events VALUES ('o5cf8a9fe9f639fdc', 3, 1798679359998, 'kce0fbb52e8f54643', 'sandbox.ended', 's80c07f3d314d5dd11827ff66', '{"reason":"requested"}');
INSERT INTO events VALUES ('o5cf8a9fe9f639fdc', 4, 1798679360056, NULL, 'sandbox.destroyed', 's80c07f3d314d5dd11827ff66', '{"reason":"requested"}');
INSERT INTO events VALUES ('o942cf27c2bbda371', 1, 1798679360102, 'kce0fbb52e8f54643', 'org.created', 'o942cf27c2bbda371', '{"name":"tenant","quota":{"memory_mb":4096,"sandboxes":3,"storage_mb":8192}}');
INSERT INTO events VALUES ('o942cf27c2bbda371', 2, 1798679360106, 'kce0fbb52e8f54643', 'org.retention_changed', 'o942cf27c2bbda371', '{"hibernated_seconds":null,"snapshot_seconds":86400,"template_seconds":null,"volume_seconds":null}');
INSERT INTO events VALUES ('o942cf27c2bbda371', 3, 1798679360110, 'kce0fbb52e8f54643', 'org.previews_changed', 'o942cf27c2bbda371', '{"previews":"public"}');
INSERT INTO events VALUES ('o942cf27c2bbda371', 4, 1798679360113, 'kce0fbb52e8f54643', 'key.created', 'kb9e444fbbe552ad2', '{"name":"ci","role":"member","sandbox":null}');
INSERT INTO events VALUES ('o942cf27c2bbda371', 5, 1798679360116, 'kb9e444fbbe552ad2', 'volume.created', 'notes', '{"expires_at":null,"owner":"ci","size_mb":16}');
INSERT INTO events VALUES ('o5cf8a9fe9f639fdc', 5, 1798679360129, 'kce0fbb52e8f54643', 'key.created', 'k76141486a4bfbd26', '{"name":"lost","role":"read_only","sandbox":null}');
INSERT INTO events VALUES ('o5cf8a9fe9f639fdc', 6, 1798679360131, 'kce0fbb52e8f54643', 'key.revoked', 'k76141486a4bfbd26', '{}');
INSERT INTO events VALUES ('o5cf8a9fe9f639fdc', 7, 1798679360135, 'kce0fbb52e8f54643', 'volume.created', 'once', '{"expires_at":null,"owner":"admin","size_mb":16}');
INSERT INTO events VALUES ('o5cf8a9fe9f639fdc', 8, 1798679360147, 'kce0fbb52e8f54643', 'connection.created', 'conn678d4aef503e55f66cd79bad', '{"name":"api"}');
INSERT INTO events VALUES ('o5cf8a9fe9f639fdc', 9, 1798679360510, 'kce0fbb52e8f54643', 'repository.registered', 'repo35d6068987b40d06767f5e92', '{"allow_push":true,"branches":["main"],"config":null,"created_at":"2026-12-31T01:09:20.51Z","fork_templates":[],"has_token":true,"id":"repo35d6068987b40d06767f5e92","keep_seconds":604800,"name":"shop","network":{"allow":[],"egress":"open"},"owner":"admin","prebuild_forks":false,"secrets":["DEPLOY"],"url":"http://git.web.test:3080/shop.git"}');
INSERT INTO events VALUES ('o5cf8a9fe9f639fdc', 10, 1798679360533, 'kce0fbb52e8f54643', 'build.started', 'build05f11136d75497716e54ac88', '{"source":null,"template":"warm"}');
INSERT INTO events VALUES ('o5cf8a9fe9f639fdc', 11, 1798679360537, 'kce0fbb52e8f54643', 'sandbox.created', 's199d108894d8391d2576317b', '{"forked_from":null,"from_snapshot":null,"network":{"allow":[],"egress":"open"},"shape":{"cpu":1,"disk_mb":4096,"memory_mb":256},"template":"warm","volumes":[]}');
INSERT INTO events VALUES ('o5cf8a9fe9f639fdc', 12, 1798679365426, NULL, 'sandbox.ended', 's199d108894d8391d2576317b', '{"reason":"build_ended"}');
INSERT INTO events VALUES ('o5cf8a9fe9f639fdc', 13, 1798679365460, NULL, 'sandbox.destroyed', 's199d108894d8391d2576317b', '{"reason":"build_ended"}');
INSERT INTO events VALUES ('o5cf8a9fe9f639fdc', 14, 1798679365462, 'kce0fbb52e8f54643', 'template.created', 'warm@sha256:6908d5beeabf353731979661b43f0a6fc22927615d835f80822e8d4a4fdb7dbe', '{"expires_at":null,"owner":"platform","size_bytes":4887178}');
INSERT INTO events VALUES ('o5cf8a9fe9f639fdc', 15, 1798679365462, 'kce0fbb52e8f54643', 'build.done', 'build05f11136d75497716e54ac88', '{"digest":"sha256:6908d5beeabf353731979661b43f0a6fc22927615d835f80822e8d4a4fdb7dbe","template":"warm"}');
INSERT INTO events VALUES ('o5cf8a9fe9f639fdc', 16, 1798679365471, 'kce0fbb52e8f54643', 'volume.created', 'data', '{"expires_at":null,"owner":"admin","size_mb":32}');
INSERT INTO events VALUES ('o5cf8a9fe9f639fdc', 17, 1798679365484, 'kce0fbb52e8f54643', 'sandbox.created', 's831bb933d7a171a384da5685', '{"forked_from":null,"from_snapshot":null,"network":{"allow":["web.test"],"egress":"allow"},"shape":{"cpu":1,"disk_mb":4096,"memory_mb":512},"template":"base","volumes":[{"copy":false,"name":"data","path":"/mnt/data","read_only":false,"size_mb":32}]}');
INSERT INTO events VALUES ('o5cf8a9fe9f639fdc', 18, 1798679365652, 'kce0fbb52e8f54643', 'command.started', 's831bb933d7a171a384da5685', '{"process":"p6502e875d26300b9"}');
INSERT INTO events VALUES ('o5cf8a9fe9f639fdc', 19, 1798679365933, 'kce0fbb52e8f54643', 'command.started', 's831bb933d7a171a384da5685', '{"process":"pe2655e9f82a38cce"}');
INSERT INTO events VALUES ('o5cf8a9fe9f639fdc', 20, 1798679366012, 'kce0fbb52e8f54643', 'command.started', 's831bb933d7a171a384da5685', '{"process":"p74e12944b50ca60d"}');
INSERT INTO events VALUES ('o5cf8a9fe9f639fdc', 21, 1798679366034, 'kce0fbb52e8f54643', 'command.started', 's831bb933d7a171a384da5685', '{"process":"p44f239401b41f957"}');
INSERT INTO events VALUES ('o5cf8a9fe9f639fdc', 22, 1798679366529, 'kce0fbb52e8f54643', 'snapshot.created', 'snapa60d0fcfaef9d1313e2d6577', '{"expires_at":null,"owner":"someone","sandbox":"s831bb933d7a171a384da5685","size_bytes":2667101}');
INSERT INTO events VALUES ('o5cf8a9fe9f639fdc', 23, 1798679367679, NULL, 'snapshot.tiered', 'snapa60d0fcfaef9d1313e2d6577', '{"expires_at":null,"owner":"someone","remote":"s3://cold/tier/3075c78a/pack97f1759f01d92207614e1a95"}');
INSERT INTO events VALUES ('o5cf8a9fe9f639fdc', 24, 1798679367721, 'kce0fbb52e8f54643', 'command.started', 's831bb933d7a171a384da5685', '{"process":"pd8a9bddbbee62a01"}');
INSERT INTO events VALUES ('o5cf8a9fe9f639fdc', 25, 1798679368101, 'kce0fbb52e8f54643', 'snapshot.created', 'snapaa6da5bc6cffcd20560a5c3a', '{"expires_at":null,"owner":"someone","sandbox":"s831bb933d7a171a384da5685","size_bytes":2674123}');
INSERT INTO events VALUES ('o5cf8a9fe9f639fdc', 26, 1798679368313, 'kce0fbb52e8f54643', 'sandbox.ended', 's831bb933d7a171a384da5685', '{"reason":"requested"}');
INSERT INTO events VALUES ('o5cf8a9fe9f639fdc', 27, 1798679368366, NULL, 'sandbox.destroyed', 's831bb933d7a171a384da5685', '{"reason":"requested"}');
INSERT INTO events VALUES ('o5cf8a9fe9f639fdc', 28, 1798679368371, 'kce0fbb52e8f54643', 'volume.created', 'asleep', '{"expires_at":null,"owner":"admin","size_mb":32}');
INSERT INTO events VALUES ('o5cf8a9fe9f639fdc', 29, 1798679368386, 'kce0fbb52e8f54643', 'sandbox.created', 'sf82c84469c3ad786d8b178a8', '{"forked_from":null,"from_snapshot":null,"network":{"allow":["web.test"],"egress":"allow"},"shape":{"cpu":1,"disk_mb":4096,"memory_mb":512},"template":"base","volumes":[{"copy":false,"name":"asleep","path":"/mnt/asleep","read_only":false,"size_mb":32}]}');
INSERT INTO events VALUES ('o5cf8a9fe9f639fdc', 30, 1798679368557, 'kce0fbb52e8f54643', 'command.started', 'sf82c84469c3ad786d8b178a8', '{"process":"p9c62c454fd2a84e7"}');
INSERT INTO events VALUES ('o5cf8a9fe9f639fdc', 31, 1798679368852, 'kce0fbb52e8f54643', 'command.started', 'sf82c84469c3ad786d8b178a8', '{"process":"p84e3c943525d31a0"}');
INSERT INTO events VALUES ('o5cf8a9fe9f639fdc', 32, 1798679368944, 'kce0fbb52e8f54643', 'command.started', 'sf82c84469c3ad786d8b178a8', '{"process":"pa3919c977c60fe00"}');
INSERT INTO events VALUES ('o5cf8a9fe9f639fdc', 33, 1798679368963, 'kce0fbb52e8f54643', 'command.started', 'sf82c84469c3ad786d8b178a8', '{"process":"pbf348d67b6fe316c"}');
INSERT INTO events VALUES ('o5cf8a9fe9f639fdc', 34, 1798679369090, 'kce0fbb52e8f54643', 'resource.registered', 'sf82c84469c3ad786d8b178a8', '{"destroy":"DELETE http://web.test","name":"database"}');
INSERT INTO events VALUES ('o5cf8a9fe9f639fdc', 35, 1798679369094, 'kce0fbb52e8f54643', 'key.created', 'k206f0b4c87730ee2', '{"name":"own","role":"member","sandbox":"sf82c84469c3ad786d8b178a8"}');
INSERT INTO events VALUES ('o5cf8a9fe9f639fdc', 36, 1798679369461, 'kce0fbb52e8f54643', 'sandbox.hibernated', 'sf82c84469c3ad786d8b178a8', '{"expires_at":null,"size_bytes":2296721}');
INSERT INTO events VALUES ('o5cf8a9fe9f639fdc', 37, 1798679369513, 'kce0fbb52e8f54643', 'model.registered', 'openai', '{"api":"openai","context_tokens":128000,"created_at":"2026-12-31T01:09:29.513Z","input_micros_per_mtok":1000000,"legacy_max_tokens":false,"max_output_tokens":4096,"model":"openai","name":"openai","output_micros_per_mtok":5000000,"zero_retention":false}');
INSERT INTO events VALUES ('o5cf8a9fe9f639fdc', 38, 1798679369515, 'kce0fbb52e8f54643', 'model.registered', 'anthropic', '{"api":"anthropic","context_tokens":128000,"created_at":"2026-12-31T01:09:29.515Z","input_micros_per_mtok":1000000,"legacy_max_tokens":false,"max_output_tokens":4096,"model":"anthropic","name":"anthropic","output_micros_per_mtok":5000000,"zero_retention":true}');
INSERT INTO events VALUES ('o5cf8a9fe9f639fdc', 39, 1798679369518, 'kce0fbb52e8f54643', 'credits.added', 'o5cf8a9fe9f639fdc', '{"amount_micros":1000000}');
INSERT INTO events VALUES ('o5cf8a9fe9f639fdc', 40, 1798679369526, 'kce0fbb52e8f54643', 'run.created', 'run354f65f35acda7b4e60f16f3', '{"max_cost_micros":100000,"model":"openai","workflow":null}');
INSERT INTO events VALUES ('o5cf8a9fe9f639fdc', 41, 1798679369529, 'kce0fbb52e8f54643', 'sandbox.created', 's25eac6431d5aeca9e9962b09', '{"forked_from":null,"from_snapshot":null,"network":{"allow":[],"egress":"none"},"shape":{"cpu":1,"disk_mb":4096,"memory_mb":512},"template":"base","volumes":[]}');
INSERT INTO events VALUES ('o5cf8a9fe9f639fdc', 42, 1798679370231, NULL, 'sandbox.ended', 's25eac6431d5aeca9e9962b09', '{"reason":"run_ended"}');
INSERT INTO events VALUES ('o5cf8a9fe9f639fdc', 43, 1798679370277, NULL, 'sandbox.destroyed', 's25eac6431d5aeca9e9962b09', '{"reason":"run_ended"}');
INSERT INTO events VALUES ('o5cf8a9fe9f639fdc', 44, 1798679370279, NULL, 'run.ended', 'run354f65f35acda7b4e60f16f3', '{"cost_micros":1081,"error_code":null,"status":"succeeded"}');
INSERT INTO events VALUES ('o5cf8a9fe9f639fdc', 45, 1798679370301, 'kce0fbb52e8f54643', 'workflow.saved', 'answer', '{}');
INSERT INTO events VALUES ('o5cf8a9fe9f639fdc', 46, 1798679370305, 'kce0fbb52e8f54643', 'schedule.created', 'leap-day', '{"cron":"0 0 29 2 *","workflow":"answer"}');
INSERT INTO events VALUES ('o5cf8a9fe9f639fdc', 47, 1798679370323, 'kce0fbb52e8f54643', 'run.created', 'runab95f3d6b9111add65b455cf', '{"max_cost_micros":50000,"model":"openai","workflow":"answer"}');
INSERT INTO events VALUES ('o5cf8a9fe9f639fdc', 48, 1798679370325, 'kce0fbb52e8f54643', 'sandbox.created', 's2251fb227e70cc3111e0df9f', '{"forked_from":null,"from_snapshot":null,"network":{"allow":[],"egress":"none"},"shape":{"cpu":1,"disk_mb":4096,"memory_mb":512},"template":"base","volumes":[]}');
INSERT INTO events VALUES ('o5cf8a9fe9f639fdc', 49, 1798679371047, NULL, 'sandbox.ended', 's2251fb227e70cc3111e0df9f', '{"reason":"run_ended"}');
INSERT INTO events VALUES ('o5cf8a9fe9f639fdc', 50, 1798679371094, NULL, 'sandbox.destroyed', 's2251fb227e70cc3111e0df9f', '{"reason":"run_ended"}');
INSERT INTO events VALUES ('o5cf8a9fe9f639fdc', 51, 1798679371097, NULL, 'run.ended', 'runab95f3d6b9111add65b455cf', '{"cost_micros":917,"error_code":null,"status":"succeeded"}');
INSERT INTO events VALUES ('o5cf8a9fe9f639fdc', 52, 1798679371106, 'kce0fbb52e8f54643', 'volume.created', 'live', '{"expires_at":null,"owner":"admin","size_mb":32}');
INSERT INTO events VALUES ('o5cf8a9fe9f639fdc', 53, 1798679371121, 'kce0fbb52e8f54643', 'sandbox.created', 's64ecac14ccf845d785a823df', '{"forked_from":null,"from_snapshot":null,"network":{"allow":["web.test"],"egress":"allow"},"shape":{"cpu":1,"disk_mb":4096,"memory_mb":512},"template":"base","volumes":[{"copy":false,"name":"live","path":"/mnt/live","read_only":false,"size_mb":32}]}');
INSERT INTO events VALUES ('o5cf8a9fe9f639fdc', 54, 1798679371374, 'kce0fbb52e8f54643', 'command.started', 's64ecac14ccf845d785a823df', '{"process":"pb2812c6d2d3fa3d5"}');
INSERT INTO events VALUES ('o5cf8a9fe9f639fdc', 55, 1798679371743, 'kce0fbb52e8f54643', 'command.started', 's64ecac14ccf845d785a823df', '{"process":"p54e41fa2bc16dacd"}');
INSERT INTO events VALUES ('o5cf8a9fe9f639fdc', 56, 1798679371834, 'kce0fbb52e8f54643', 'command.started', 's64ecac14ccf845d785a823df', '{"process":"p7c4d893d462d69d5"}');
INSERT INTO events VALUES ('o5cf8a9fe9f639fdc', 57, 1798679371855, 'kce0fbb52e8f54643', 'command.started', 's64ecac14ccf845d785a823df', '{"process":"pd031403caee45e2b"}');
INSERT INTO replies VALUES ('reply:o5cf8a9fe9f639fdc:once', 'o5cf8a9fe9f639fdc', X'F359D7829A2971EFC2210B57F4FD443D0AAEDB922D7D6EC2AA95EAA15E73AB68', '"01bdef2309962e01b868286f8b2af0149abfb727fc4f07a9cffbad4b955ff4f1a7f817620b775ba2e6c8591eace8523f313a4dd9894d2c71310988dc3268363152cad802fc613402cde6fa4b706fd09a2638ee7e63b236b63657e7449b3f4be754f777c77636bd2b8e5e8ec9ec275550e6633caf5766069e5135a8e31e83e796fb80c92bc03d7b12890f0f5bd6b3e5ac5a3fc5aa9099677fe2b044f63bd309cec263b2f8163c5d2d97c7b549eeb4a55c6722069e968cb455614080217eb2ef73947afd14a1054f397d288778"', 1798679360134);
INSERT INTO bakes VALUES ('e199f62419b7e787ddb141c6d19f953b9a508351584bc870267951c488685dcf', 'system', '{"template":"base","shape":{"cpu":1,"memory_mb":512,"disk_mb":4096},"files":["bb405525d06bda0e46c82edcb02f64e206e5d63c8bfcf14b107b3228ad5da7c5","be3ad19cf79c2139721d6913458f582cff0ca0f26c3e24abbf9958d531f66fa0","7972460503c109849ce37ce86a433d5d36ff4844f9ec723995ffaa773eaf9a18"],"created_at":"2026-12-31T01:09:19.554Z"}', 1798679359554);
INSERT INTO sandboxes VALUES ('s80c07f3d314d5dd11827ff66', 'o5cf8a9fe9f639fdc', '{"sandbox":{"id":"s80c07f3d314d5dd11827ff66","template":"base","cpu":1,"memory_mb":512,"disk_mb":4096,"status":"running","created_at":"2026-12-31T01:09:14.743Z","metadata":{},"boot_ms":5222,"boot_mode":"bake","ttl_seconds":300,"expires_at":null,"network":{"egress":"open","allow":[]},"persistent":false,"owner":"admin","keep_hibernated_seconds":null,"volumes":[],"previews":"private","from_snapshot":null,"forked_from":null,"tree_id":null,"template_digest":null,"user":null,"workdir":null,"source":null,"purpose":null,"connections":[],"in_memory":false,"lease":null,"wakes_cold":false},"key":"kce0fbb52e8f54643","machine":"m32fc0c6c547db970","traffic_before":{"egress":0,"ingress":0},"cpu_ms_before":0,"host_boot_id":"00000000-0000-4000-8000-000000000000","secrets":null,"reply":null,"variables":null,"origin":{"boot":["d14a13e407540f14a66888d172a3eb40168d59e53bb8b233165012a2f444503e","4b53749c027af6bc77461a4128f77db12335c4ffb1784aa4ab5bc29dfbeeefd6","c88ca4c438c0d947a2b92e32afeb397c2c38a5cc35830e1f501c8207cb8fdce0"],"is_stored":true,"memory":"bb405525d06bda0e46c82edcb02f64e206e5d63c8bfcf14b107b3228ad5da7c5","software":{"vmm":"QEMU 10.0","kernel":"7.3","devices":"cff1de76f6bf"},"accelerator":"tcg"},"paused":null,"woken":null,"console_tail":""}', '{"metrics":{"cpu_ms":236,"memory_mib_seconds":16,"storage_mib_seconds":0,"egress_bytes":0,"ingress_bytes":0,"cost_micros":236,"guest":{"cpu_ms":296,"peak_memory_bytes":5763072,"disk_used_bytes":73728,"oom_kills":0,"memory_used_bytes":40730624,"memory_cached_bytes":7274496,"read_at":"2026-12-31T01:09:19.97Z"}},"stored_at":"2026-12-31T01:09:19.996Z","storage_carry":623972352,"cost_carry":0}', 1798679359967, '{"reason":"requested","console_tail":"","notes":[],"kept":[]}', 1798679359998, 1798679360056);
INSERT INTO sandboxes VALUES ('s199d108894d8391d2576317b', 'o5cf8a9fe9f639fdc', '{"sandbox":{"id":"s199d108894d8391d2576317b","template":"warm","cpu":1,"memory_mb":256,"disk_mb":4096,"status":"running","created_at":"2026-12-31T01:09:20.537Z","metadata":{"mayfly.purpose":"build05f11136d75497716e54ac88"},"boot_ms":2653,"boot_mode":"cold","ttl_seconds":300,"expires_at":null,"network":{"egress":"open","allow":[]},"persistent":false,"owner":"admin","keep_hibernated_seconds":null,"volumes":[],"previews":"private","from_snapshot":null,"forked_from":null,"tree_id":null,"template_digest":null,"user":null,"workdir":null,"source":null,"purpose":"build05f11136d75497716e54ac88","connections":[],"in_memory":false,"lease":null,"wakes_cold":false},"key":"kce0fbb52e8f54643","machine":"m253e37b85b70a2d5","traffic_before":{"egress":0,"ingress":0},"cpu_ms_before":0,"host_boot_id":"00000000-0000-4000-8000-000000000000","secrets":null,"reply":null,"variables":null,"origin":{"boot":["d14a13e407540f14a66888d172a3eb40168d59e53bb8b233165012a2f444503e","4b53749c027af6bc77461a4128f77db12335c4ffb1784aa4ab5bc29dfbeeefd6","c88ca4c438c0d947a2b92e32afeb397c2c38a5cc35830e1f501c8207cb8fdce0"],"is_stored":true,"memory":null,"software":{"vmm":"QEMU 10.0","kernel":"7.3","devices":"cff1de76f6bf"},"accelerator":"tcg"},"paused":null,"woken":null,"console_tail":""}', '{"metrics":{"cpu_ms":3327,"memory_mib_seconds":572,"storage_mib_seconds":0,"egress_bytes":0,"ingress_bytes":0,"cost_micros":3327,"guest":{"cpu_ms":230,"peak_memory_bytes":3932160,"disk_used_bytes":69632,"oom_kills":0,"memory_used_bytes":36372480,"memory_cached_bytes":5615616,"read_at":"2026-12-31T01:09:23.556Z"}},"stored_at":"2026-12-31T01:09:25.423Z","storage_carry":716554240,"cost_carry":0}', NULL, '{"reason":"build_ended","console_tail":"[    1.078133] Unable to read current time from RTC\n[    1.198230] PCI: Fatal: No config space access function found\n[    1.280923] PCI: System does not support PCI\n","notes":["cannot take the guest''s last figures: guest-init did not answer within 1s"],"kept":[]}', 1798679365426, 1798679365460);
INSERT INTO sandboxes VALUES ('s831bb933d7a171a384da5685', 'o5cf8a9fe9f639fdc', '{"sandbox":{"id":"s831bb933d7a171a384da5685","template":"base","cpu":1,"memory_mb":512,"disk_mb":4096,"status":"running","created_at":"2026-12-31T01:09:25.484Z","metadata":{"volume":"data"},"boot_ms":161,"boot_mode":"snapshot","ttl_seconds":86400,"expires_at":null,"network":{"egress":"allow","allow":["web.test"]},"persistent":true,"owner":"someone","keep_hibernated_seconds":null,"volumes":[{"name":"data","path":"/mnt/data","read_only":false,"size_mb":32,"copy":false}],"previews":"private","from_snapshot":null,"forked_from":null,"tree_id":null,"template_digest":null,"user":null,"workdir":null,"source":null,"purpose":null,"connections":[{"name":"api","methods":null,"paths":null,"tools":null}],"in_memory":false,"lease":null,"wakes_cold":false},"key":"kce0fbb52e8f54643","machine":"m1d69289b7f45e881","traffic_before":{"egress":0,"ingress":0},"cpu_ms_before":0,"host_boot_id":"00000000-0000-4000-8000-000000000000","secrets":"018cf7d1ef9279c4db15f3f1e63a1c5e911231c9166f1c8c3ffed97d88cf25b3056a7d7ed834c4d67cb5e72d16180a529a2882c672e68fd8ec32ca178f7f32fba2","reply":null,"variables":"01801a26492a179e0cb936e9d0cebf4c331ee25d509f114d8be0f1bd5a09179f1b7e8cee52318f9afbda3727ea22b4a207556ca9084291cb5f0a935805b2e35e57bc8e5e7f8516cde941e3c6b4cedc83a89ee2815cd55f33a4","origin":{"boot":["d14a13e407540f14a66888d172a3eb40168d59e53bb8b233165012a2f444503e","4b53749c027af6bc77461a4128f77db12335c4ffb1784aa4ab5bc29dfbeeefd6","c88ca4c438c0d947a2b92e32afeb397c2c38a5cc35830e1f501c8207cb8fdce0"],"is_stored":true,"memory":"bb405525d06bda0e46c82edcb02f64e206e5d63c8bfcf14b107b3228ad5da7c5","software":{"vmm":"QEMU 10.0","kernel":"7.3","devices":"cff1de76f6bf"},"accelerator":"tcg"},"paused":null,"woken":null,"console_tail":""}', '{"metrics":{"cpu_ms":903,"memory_mib_seconds":1365,"storage_mib_seconds":0,"egress_bytes":0,"ingress_bytes":0,"cost_micros":903,"guest":{"cpu_ms":571,"peak_memory_bytes":6062080,"disk_used_bytes":81920,"oom_kills":0,"memory_used_bytes":41107456,"memory_cached_bytes":7438336,"read_at":"2026-12-31T01:09:28.106Z"}},"stored_at":"2026-12-31T01:09:28.311Z","storage_carry":370540544,"cost_carry":0}', 1798679366532, '{"reason":"requested","console_tail":"","notes":[],"kept":[{"kind":"snapshot","name":"snapa60d0fcfaef9d1313e2d6577","expires_at":null},{"kind":"snapshot","name":"snapaa6da5bc6cffcd20560a5c3a","expires_at":null},{"kind":"volume","name":"data","expires_at":null}]}', 1798679368313, 1798679368366);
INSERT INTO sandboxes VALUES ('sf82c84469c3ad786d8b178a8', 'o5cf8a9fe9f639fdc', '{"sandbox":{"id":"sf82c84469c3ad786d8b178a8","template":"base","cpu":1,"memory_mb":512,"disk_mb":4096,"status":"hibernated","created_at":"2026-12-31T01:09:28.386Z","metadata":{"volume":"asleep"},"boot_ms":166,"boot_mode":"snapshot","ttl_seconds":86400,"expires_at":null,"network":{"egress":"allow","allow":["web.test"]},"persistent":true,"owner":"someone","keep_hibernated_seconds":null,"volumes":[{"name":"asleep","path":"/mnt/asleep","read_only":false,"size_mb":32,"copy":false}],"previews":"private","from_snapshot":null,"forked_from":null,"tree_id":null,"template_digest":null,"user":null,"workdir":null,"source":null,"purpose":null,"connections":[{"name":"api","methods":null,"paths":null,"tools":null}],"in_memory":false,"lease":null,"wakes_cold":false},"key":"kce0fbb52e8f54643","machine":"m9d1da397a38d1ac7","traffic_before":{"egress":0,"ingress":0},"cpu_ms_before":0,"host_boot_id":"00000000-0000-4000-8000-000000000000","secrets":"0134e114b2fb185147a0e927c21ba80d58d4b857d07848d4d150ad9a30b9f7b9e67e470dc75202f65cc9ff0994da03c55439538e60aae65c75bdc1c40be8b00dcf","reply":null,"variables":"0138b96717a5bbc77dd4f591707377b2225b8db4d8632446970f6b98ecdcfa43f582397dc801f69913e4583ff62eb3674f7691d3c35f21c850e0ec690b118165f18b302ef233fd6f4e89f8ce42e7ba9f5d71fa77cbe3a8eb1d","origin":null,"paused":null,"woken":null,"console_tail":""}', '{"metrics":{"cpu_ms":781,"memory_mib_seconds":466,"storage_mib_seconds":0,"egress_bytes":0,"ingress_bytes":0,"cost_micros":781,"guest":null},"stored_at":"2026-12-31T01:09:29.461Z","storage_carry":140902400,"cost_carry":0}', 1798679369086, NULL, NULL, NULL);
INSERT INTO sandboxes VALUES ('s25eac6431d5aeca9e9962b09', 'o5cf8a9fe9f639fdc', '{"sandbox":{"id":"s25eac6431d5aeca9e9962b09","template":"base","cpu":1,"memory_mb":512,"disk_mb":4096,"status":"running","created_at":"2026-12-31T01:09:29.529Z","metadata":{"mayfly.purpose":"run354f65f35acda7b4e60f16f3"},"boot_ms":182,"boot_mode":"snapshot","ttl_seconds":300,"expires_at":null,"network":{"egress":"none","allow":[]},"persistent":false,"owner":"admin","keep_hibernated_seconds":null,"volumes":[],"previews":"private","from_snapshot":null,"forked_from":null,"tree_id":null,"template_digest":null,"user":null,"workdir":null,"source":null,"purpose":"run354f65f35acda7b4e60f16f3","connections":[],"in_memory":false,"lease":null,"wakes_cold":false},"key":"kce0fbb52e8f54643","machine":"m337ecd35b489e7d9","traffic_before":{"egress":0,"ingress":0},"cpu_ms_before":0,"host_boot_id":"00000000-0000-4000-8000-000000000000","secrets":null,"reply":null,"variables":null,"origin":{"boot":["d14a13e407540f14a66888d172a3eb40168d59e53bb8b233165012a2f444503e","4b53749c027af6bc77461a4128f77db12335c4ffb1784aa4ab5bc29dfbeeefd6","c88ca4c438c0d947a2b92e32afeb397c2c38a5cc35830e1f501c8207cb8fdce0"],"is_stored":true,"memory":"bb405525d06bda0e46c82edcb02f64e206e5d63c8bfcf14b107b3228ad5da7c5","software":{"vmm":"QEMU 10.0","kernel":"7.3","devices":"cff1de76f6bf"},"accelerator":"tcg"},"paused":null,"woken":null,"console_tail":""}', '{"metrics":{"cpu_ms":681,"memory_mib_seconds":266,"storage_mib_seconds":0,"egress_bytes":0,"ingress_bytes":0,"cost_micros":681,"guest":{"cpu_ms":568,"peak_memory_bytes":6930432,"disk_used_bytes":94208,"oom_kills":0,"memory_used_bytes":39841792,"memory_cached_bytes":8609792,"read_at":"2026-12-31T01:09:30.218Z"}},"stored_at":"2026-12-31T01:09:30.23Z","storage_carry":83267584,"cost_carry":0}', 1798679369711, '{"reason":"run_ended","console_tail":"","notes":[],"kept":[]}', 1798679370231, 1798679370277);
INSERT INTO sandboxes VALUES ('s2251fb227e70cc3111e0df9f', 'o5cf8a9fe9f639fdc', '{"sandbox":{"id":"s2251fb227e70cc3111e0df9f","template":"base","cpu":1,"memory_mb":512,"disk_mb":4096,"status":"running","created_at":"2026-12-31T01:09:30.325Z","metadata":{"mayfly.purpose":"runab95f3d6b9111add65b455cf"},"boot_ms":217,"boot_mode":"snapshot","ttl_seconds":300,"expires_at":null,"network":{"egress":"none","allow":[]},"persistent":false,"owner":"admin","keep_hibernated_seconds":null,"volumes":[],"previews":"private","from_snapshot":null,"forked_from":null,"tree_id":null,"template_digest":null,"user":null,"workdir":null,"source":null,"purpose":"runab95f3d6b9111add65b455cf","connections":[],"in_memory":false,"lease":null,"wakes_cold":false},"key":"kce0fbb52e8f54643","machine":"m7c7e9c365519e5be","traffic_before":{"egress":0,"ingress":0},"cpu_ms_before":0,"host_boot_id":"00000000-0000-4000-8000-000000000000","secrets":null,"reply":null,"variables":null,"origin":{"boot":["d14a13e407540f14a66888d172a3eb40168d59e53bb8b233165012a2f444503e","4b53749c027af6bc77461a4128f77db12335c4ffb1784aa4ab5bc29dfbeeefd6","c88ca4c438c0d947a2b92e32afeb397c2c38a5cc35830e1f501c8207cb8fdce0"],"is_stored":true,"memory":"bb405525d06bda0e46c82edcb02f64e206e5d63c8bfcf14b107b3228ad5da7c5","software":{"vmm":"QEMU 10.0","kernel":"7.3","devices":"cff1de76f6bf"},"accelerator":"tcg"},"paused":null,"woken":null,"console_tail":""}', '{"metrics":{"cpu_ms":717,"memory_mib_seconds":258,"storage_mib_seconds":0,"egress_bytes":0,"ingress_bytes":0,"cost_micros":717,"guest":{"cpu_ms":605,"peak_memory_bytes":6696960,"disk_used_bytes":86016,"oom_kills":0,"memory_used_bytes":39260160,"memory_cached_bytes":8491008,"read_at":"2026-12-31T01:09:31.032Z"}},"stored_at":"2026-12-31T01:09:31.045Z","storage_carry":85524480,"cost_carry":0}', 1798679370543, '{"reason":"run_ended","console_tail":"","notes":[],"kept":[]}', 1798679371047, 1798679371094);
INSERT INTO sandboxes VALUES ('s64ecac14ccf845d785a823df', 'o5cf8a9fe9f639fdc', '{"sandbox":{"id":"s64ecac14ccf845d785a823df","template":"base","cpu":1,"memory_mb":512,"disk_mb":4096,"status":"running","created_at":"2026-12-31T01:09:31.121Z","metadata":{"volume":"live"},"boot_ms":246,"boot_mode":"snapshot","ttl_seconds":86400,"expires_at":null,"network":{"egress":"allow","allow":["web.test"]},"persistent":true,"owner":"someone","keep_hibernated_seconds":null,"volumes":[{"name":"live","path":"/mnt/live","read_only":false,"size_mb":32,"copy":false}],"previews":"private","from_snapshot":null,"forked_from":null,"tree_id":null,"template_digest":null,"user":null,"workdir":null,"source":null,"purpose":null,"connections":[{"name":"api","methods":null,"paths":null,"tools":null}],"in_memory":false,"lease":null,"wakes_cold":false},"key":"kce0fbb52e8f54643","machine":"m373797101e4894fa","traffic_before":{"egress":0,"ingress":0},"cpu_ms_before":0,"host_boot_id":"00000000-0000-4000-8000-000000000000","secrets":"01e4ac2a206b822cde18b279fee11a4f2f77bbc5b823aa5c3c9bd9539ad8ca1a5422f5cbb9dd1183e0c6ac9a32164eebcf0f4cfeb3310eb73c44f5890b88c54970","reply":null,"variables":"011129dc529339029bb17f61f90d8a166be4af1987f40fe81a2eaadc88cf7552d8636bac84f78f0802de7d667d7269a51d03d3175c2951260ab311ce92ce4ec97a29abb7859a102a605998ca41ffd91ff0f4b2003626e792fc","origin":{"boot":["d14a13e407540f14a66888d172a3eb40168d59e53bb8b233165012a2f444503e","4b53749c027af6bc77461a4128f77db12335c4ffb1784aa4ab5bc29dfbeeefd6","c88ca4c438c0d947a2b92e32afeb397c2c38a5cc35830e1f501c8207cb8fdce0"],"is_stored":true,"memory":"bb405525d06bda0e46c82edcb02f64e206e5d63c8bfcf14b107b3228ad5da7c5","software":{"vmm":"QEMU 10.0","kernel":"7.3","devices":"cff1de76f6bf"},"accelerator":"tcg"},"paused":null,"woken":null,"console_tail":""}', '{"metrics":{"cpu_ms":895,"memory_mib_seconds":376,"storage_mib_seconds":0,"egress_bytes":0,"ingress_bytes":0,"cost_micros":895,"guest":{"cpu_ms":622,"peak_memory_bytes":6049792,"disk_used_bytes":81920,"oom_kills":0,"memory_used_bytes":41127936,"memory_cached_bytes":7430144,"read_at":"2026-12-31T01:09:32.087Z"}},"stored_at":"2026-12-31T01:09:32.101Z","storage_carry":116408320,"cost_carry":0}', 1798679371993, NULL, NULL, NULL);
INSERT INTO usage VALUES ('s80c07f3d314d5dd11827ff66', 1998532, 'o5cf8a9fe9f639fdc', 'kce0fbb52e8f54643', 1798679359998, 236, 16, 0, 0, 0, 236);
INSERT INTO usage VALUES ('s199d108894d8391d2576317b', 1998532, 'o5cf8a9fe9f639fdc', 'kce0fbb52e8f54643', 1798679363576, 3327, 572, 0, 0, 0, 3327);
INSERT INTO usage VALUES ('snapa60d0fcfaef9d1313e2d6577', 1998532, 'o5cf8a9fe9f639fdc', 'kce0fbb52e8f54643', 1798679368313, 0, 0, 4, 0, 0, 0);
INSERT INTO usage VALUES ('s831bb933d7a171a384da5685', 1998532, 'o5cf8a9fe9f639fdc', 'kce0fbb52e8f54643', 1798679368313, 903, 1365, 0, 0, 0, 903);
INSERT INTO usage VALUES ('sf82c84469c3ad786d8b178a8', 1998532, 'o5cf8a9fe9f639fdc', 'kce0fbb52e8f54643', 1798679369461, 781, 466, 0, 0, 0, 781);
INSERT INTO usage VALUES ('s25eac6431d5aeca9e9962b09', 1998532, 'o5cf8a9fe9f639fdc', 'kce0fbb52e8f54643', 1798679370231, 681, 266, 0, 0, 0, 681);
INSERT INTO usage VALUES ('s2251fb227e70cc3111e0df9f', 1998532, 'o5cf8a9fe9f639fdc', 'kce0fbb52e8f54643', 1798679371047, 717, 258, 0, 0, 0, 717);
INSERT INTO usage VALUES ('s64ecac14ccf845d785a823df', 1998532, 'o5cf8a9fe9f639fdc', 'kce0fbb52e8f54643', 1798679372101, 895, 376, 0, 0, 0, 895);
INSERT INTO usage_labels VALUES ('s199d108894d8391d2576317b', 'mayfly.purpose', 'build05f11136d75497716e54ac88');
INSERT INTO usage_labels VALUES ('s831bb933d7a171a384da5685', 'volume', 'data');
INSERT INTO usage_labels VALUES ('sf82c84469c3ad786d8b178a8', 'volume', 'asleep');
INSERT INTO usage_labels VALUES ('s25eac6431d5aeca9e9962b09', 'mayfly.purpose', 'run354f65f35acda7b4e60f16f3');
INSERT INTO usage_labels VALUES ('s2251fb227e70cc3111e0df9f', 'mayfly.purpose', 'runab95f3d6b9111add65b455cf');
INSERT INTO usage_labels VALUES ('s64ecac14ccf845d785a823df', 'volume', 'live');
INSERT INTO kept VALUES ('vol5974fc66c288a8d3c6f4bb4b', 'o942cf27c2bbda371', 'volume', 'notes', NULL, 'ready', '{"id":"vol5974fc66c288a8d3c6f4bb4b","org":"o942cf27c2bbda371","class":"volume","name":"notes","label":null,"source":null,"state":"ready","owner":"ci","key":"kb9e444fbbe552ad2","created_at":"2026-12-31T01:09:20.116Z","used_at":"2026-12-31T01:09:20.116Z","term":{"rule":"never","since":"2026-12-31T01:09:20.116Z","warned_of":null},"added":0,"held":0,"contents":null,"blueprint":null,"environment":null,"remote":null,"space":{"size_mb":16,"formatted_mb":16,"writes":0,"attached_at":null}}');
INSERT INTO kept VALUES ('vole86bff52b8df34017b2c839c', 'o5cf8a9fe9f639fdc', 'volume', 'once', NULL, 'ready', '{"id":"vole86bff52b8df34017b2c839c","org":"o5cf8a9fe9f639fdc","class":"volume","name":"once","label":null,"source":null,"state":"ready","owner":"admin","key":"kce0fbb52e8f54643","created_at":"2026-12-31T01:09:20.135Z","used_at":"2026-12-31T01:09:20.135Z","term":{"rule":"never","since":"2026-12-31T01:09:20.135Z","warned_of":null},"added":0,"held":0,"contents":null,"blueprint":null,"environment":null,"remote":null,"space":{"size_mb":16,"formatted_mb":16,"writes":0,"attached_at":null}}');
INSERT INTO kept VALUES ('tpla6ab5f50d549d14942586900', 'o5cf8a9fe9f639fdc', 'template', 'warm@sha256:6908d5beeabf353731979661b43f0a6fc22927615d835f80822e8d4a4fdb7dbe', NULL, 'ready', '{"id":"tpla6ab5f50d549d14942586900","org":"o5cf8a9fe9f639fdc","class":"template","name":"warm@sha256:6908d5beeabf353731979661b43f0a6fc22927615d835f80822e8d4a4fdb7dbe","label":null,"source":null,"state":"ready","owner":"platform","key":"kce0fbb52e8f54643","created_at":"2026-12-31T01:09:20.537Z","used_at":"2026-12-31T01:09:25.462Z","term":{"rule":"never","since":"2026-12-31T01:09:25.462Z","warned_of":null},"added":4887178,"held":4887178,"contents":null,"blueprint":{"name":"warm","inputs":"4be5e68ac48b6011466dba3f624e7adfd206c2bfc838c710fe1fc3136318e014","parents":{},"image":null,"root":"d14a13e407540f14a66888d172a3eb40168d59e53bb8b233165012a2f444503e","disk":null,"settings":{"shape":{"cpu":1,"memory_mb":256,"disk_mb":4096},"env":{},"run_as":{"user":null,"workdir":null},"label":null,"previews":null,"warm_up":{"network":{"egress":"open","allow":[]},"steps":[{"name":"`start`","commands":[["/bin/sh","-c","mkfifo /run/in; while read -r line </run/in; do echo $line >>/log; done"]],"user":null}],"step_seconds":1,"ready":"[ -p /run/in ]","ready_seconds":120,"ports":[]},"workspace":null},"warnings":[],"built_at":"2026-12-31T01:09:25.462Z","retirement":"shortens","bakes":[["129d9c56fe269076c913fafc26d251a5bf41ea8aa1e78559bc244fc6de657eae",{"template":"warm","shape":{"cpu":1,"memory_mb":256,"disk_mb":4096},"network":{"egress":"open","allow":[]},"run_as":{"user":null,"workdir":null},"platform":{"software":{"vmm":"QEMU 10.0","kernel":"7.3","devices":"cff1de76f6bf"},"accelerator":"tcg","processor":"Example processor (26/2/1)","features":[]},"boot":["d14a13e407540f14a66888d172a3eb40168d59e53bb8b233165012a2f444503e","4b53749c027af6bc77461a4128f77db12335c4ffb1784aa4ab5bc29dfbeeefd6","c88ca4c438c0d947a2b92e32afeb397c2c38a5cc35830e1f501c8207cb8fdce0"],"memory":"a41dbec05ac9588971ec3378b41d8aab36f33ae160ac02d446d4b4a1537cfdea","devices":"4fa69f71bf278dc8f63560cfe1ce3ac5c7e958bc9a05d419da39ebe343e6013c","disk":"4243ede7baad795bd7337841e0ab95d84171ad3c52293c11164a891fc7b9f200","volumes":[],"synced":true,"pause_ms":55}]]},"environment":null,"remote":null,"space":{"size_mb":0,"formatted_mb":0,"writes":0,"attached_at":null}}');
INSERT INTO kept VALUES ('vol10bfe17a32278ee4c78bf9f0', 'o5cf8a9fe9f639fdc', 'volume', 'data', NULL, 'ready', '{"id":"vol10bfe17a32278ee4c78bf9f0","org":"o5cf8a9fe9f639fdc","class":"volume","name":"data","label":null,"source":null,"state":"ready","owner":"admin","key":"kce0fbb52e8f54643","created_at":"2026-12-31T01:09:25.471Z","used_at":"2026-12-31T01:09:28.365Z","term":{"rule":"never","since":"2026-12-31T01:09:28.365Z","warned_of":null},"added":0,"held":0,"contents":null,"blueprint":null,"environment":null,"remote":null,"space":{"size_mb":32,"formatted_mb":32,"writes":1,"attached_at":"2026-12-31T01:09:25.484Z"}}');
INSERT INTO kept VALUES ('snapa60d0fcfaef9d1313e2d6577', 'o5cf8a9fe9f639fdc', 'snapshot', 'snapa60d0fcfaef9d1313e2d6577', 's831bb933d7a171a384da5685', 'ready', '{"id":"snapa60d0fcfaef9d1313e2d6577","org":"o5cf8a9fe9f639fdc","class":"snapshot","name":"snapa60d0fcfaef9d1313e2d6577","label":null,"source":"s831bb933d7a171a384da5685","state":"ready","owner":"someone","key":"kce0fbb52e8f54643","created_at":"2026-12-31T01:09:26.529Z","used_at":"2026-12-31T01:09:26.529Z","term":{"rule":"never","since":"2026-12-31T01:09:28.313Z","warned_of":null},"added":2667101,"held":2667101,"contents":{"template":"base","shape":{"cpu":1,"memory_mb":512,"disk_mb":4096},"network":{"egress":"allow","allow":["web.test"]},"run_as":{"user":null,"workdir":null},"platform":{"software":{"vmm":"QEMU 10.0","kernel":"7.3","devices":"cff1de76f6bf"},"accelerator":"tcg","processor":"Example processor (26/2/1)","features":[]},"boot":["d14a13e407540f14a66888d172a3eb40168d59e53bb8b233165012a2f444503e","4b53749c027af6bc77461a4128f77db12335c4ffb1784aa4ab5bc29dfbeeefd6","c88ca4c438c0d947a2b92e32afeb397c2c38a5cc35830e1f501c8207cb8fdce0"],"memory":"1d505cf833718cf8aee32933f834477617c9c781295f351562d5329de16b04d7","devices":"6719c6b609a8de8eac7522a27bc504b718d3eee4607fd139e03a242ea706b1c9","disk":"b01d72aba906c3cc76cb19844c5770c1f76af050c24c7a327a684f34d6b9645e","volumes":[{"mount":{"name":"data","path":"/mnt/data","read_only":false,"size_mb":32,"copy":true},"copy":"44ce86bedd429ad425f045e29962736a5b8eb099c8a1a791f262c2518fec6697","writes":0}],"synced":true,"pause_ms":17},"blueprint":null,"environment":"013f72e87735c2136f0232afddba55b5da99df4347fe69045e8f3a69bbd02ddbd436705eb2e8eaacc675f34895de534a6a6e640a5e00dacb366bafbdd37130913f59ee4c206320c37a67cc4dd3339479fab229a42a5e087cd60f0736a92e200746d8128100bed9c703c8ebf0e12cc2411f0ab6ad5bc797c4f6072145e7d8a3b0bd2e5c17872e615ccb1e","remote":{"url":"s3://cold/tier/3075c78a/pack97f1759f01d92207614e1a95","bytes":2709628,"key":"01fe16c8c576c6b07224b99e73fdeb688199ce405c7b669094daabf626bdb5bb1a53d0c562ea3602fcf18c197aa110768e14c276dfbd6e84b6b5715794b8466e3761b4759e487be2bcf691d6c209f39b035743366e9486664f8018ccf62e6901e3e47fbb138655cf5f9f7e8b4ef573a4023290c00251d8ce000b1fd5b29b5890b05655c90f08c18b51e981fe073ce697f34cb79a5032935f2e8a5b73"},"space":{"size_mb":0,"formatted_mb":0,"writes":0,"attached_at":null}}');
INSERT INTO kept VALUES ('snapaa6da5bc6cffcd20560a5c3a', 'o5cf8a9fe9f639fdc', 'snapshot', 'snapaa6da5bc6cffcd20560a5c3a', 's831bb933d7a171a384da5685', 'ready', '{"id":"snapaa6da5bc6cffcd20560a5c3a","org":"o5cf8a9fe9f639fdc","class":"snapshot","name":"snapaa6da5bc6cffcd20560a5c3a","label":null,"source":"s831bb933d7a171a384da5685","state":"ready","owner":"someone","key":"kce0fbb52e8f54643","created_at":"2026-12-31T01:09:28.101Z","used_at":"2026-12-31T01:09:28.101Z","term":{"rule":"never","since":"2026-12-31T01:09:28.313Z","warned_of":null},"added":2674123,"held":2674123,"contents":{"template":"base","shape":{"cpu":1,"memory_mb":512,"disk_mb":4096},"network":{"egress":"allow","allow":["web.test"]},"run_as":{"user":null,"workdir":null},"platform":{"software":{"vmm":"QEMU 10.0","kernel":"7.3","devices":"cff1de76f6bf"},"accelerator":"tcg","processor":"Example processor (26/2/1)","features":[]},"boot":["d14a13e407540f14a66888d172a3eb40168d59e53bb8b233165012a2f444503e","4b53749c027af6bc77461a4128f77db12335c4ffb1784aa4ab5bc29dfbeeefd6","c88ca4c438c0d947a2b92e32afeb397c2c38a5cc35830e1f501c8207cb8fdce0"],"memory":"175693907030f77a5ebf5ecf2b7fe62b49ae05e11a2dd624a1eb11b0649edbd2","devices":"c62160acc0f7cbadc7ace1a3e03f02928ff2f3c5aa2ada4594c84f66b62995db","disk":"194c6a1633a65d6ad90c181412ac7a6850f71ad16c3bca7c4ea6efd6cd2216ca","volumes":[{"mount":{"name":"data","path":"/mnt/data","read_only":false,"size_mb":32,"copy":true},"copy":"05ccc6df1147be88799629925a841160562f113b19b00ece8307f6d7fb25c241","writes":0}],"synced":true,"pause_ms":17},"blueprint":null,"environment":"01fe0283b44880dccf722c5c94b5d7420ee75f94640732c16912ef9e1dc1f08e3103603ed845a2b1b94aebbca5f14017507107eaa4b7f1c1c8330a75aa49ee5018dbea6df624c59b8db77a2336af059b0994d1451f4c03ece62fc14cb073bdc353992757dc796bc2e6709bd64d6ab385afba569ddb1a8bf5232a745b2c083484fa3b36ee43c2175274cf","remote":null,"space":{"size_mb":0,"formatted_mb":0,"writes":0,"attached_at":null}}');
INSERT INTO kept VALUES ('vol081eae24920bbd0aed512e6d', 'o5cf8a9fe9f639fdc', 'volume', 'asleep', NULL, 'ready', '{"id":"vol081eae24920bbd0aed512e6d","org":"o5cf8a9fe9f639fdc","class":"volume","name":"asleep","label":null,"source":null,"state":"ready","owner":"admin","key":"kce0fbb52e8f54643","created_at":"2026-12-31T01:09:28.371Z","used_at":"2026-12-31T01:09:28.386Z","term":{"rule":"never","since":null,"warned_of":null},"added":0,"held":0,"contents":null,"blueprint":null,"environment":null,"remote":null,"space":{"size_mb":32,"formatted_mb":32,"writes":1,"attached_at":"2026-12-31T01:09:28.386Z"}}');
INSERT INTO kept VALUES ('sleep584ac6591c859a0614185aba', 'o5cf8a9fe9f639fdc', 'hibernated', 'sf82c84469c3ad786d8b178a8', 'sf82c84469c3ad786d8b178a8', 'ready', '{"id":"sleep584ac6591c859a0614185aba","org":"o5cf8a9fe9f639fdc","class":"hibernated","name":"sf82c84469c3ad786d8b178a8","label":null,"source":"sf82c84469c3ad786d8b178a8","state":"ready","owner":"someone","key":"kce0fbb52e8f54643","created_at":"2026-12-31T01:09:29.461Z","used_at":"2026-12-31T01:09:29.461Z","term":{"rule":"never","since":"2026-12-31T01:09:29.461Z","warned_of":null},"added":2296721,"held":2296721,"contents":{"template":"base","shape":{"cpu":1,"memory_mb":512,"disk_mb":4096},"network":{"egress":"allow","allow":["web.test"]},"run_as":{"user":null,"workdir":null},"platform":{"software":{"vmm":"QEMU 10.0","kernel":"7.3","devices":"cff1de76f6bf"},"accelerator":"tcg","processor":"Example processor (26/2/1)","features":[]},"boot":["d14a13e407540f14a66888d172a3eb40168d59e53bb8b233165012a2f444503e","4b53749c027af6bc77461a4128f77db12335c4ffb1784aa4ab5bc29dfbeeefd6","c88ca4c438c0d947a2b92e32afeb397c2c38a5cc35830e1f501c8207cb8fdce0"],"memory":"2840569cb6ba85e5b3d07638a06d23aad4c626a5b363a359b99f22c43686a228","devices":"e5b59945dfdc33578310dd00139132d4a6db0ceb872598c9f2e372b1779d4c45","disk":"dfbaad1583cc3ab373dbe90af457e2e4f8966b5b429b8dadc486382ad7bcc259","volumes":[{"mount":{"name":"asleep","path":"/mnt/asleep","read_only":false,"size_mb":32,"copy":false},"copy":null,"writes":1}],"synced":true,"pause_ms":17},"blueprint":null,"environment":null,"remote":null,"space":{"size_mb":0,"formatted_mb":0,"writes":0,"attached_at":null}}');
INSERT INTO kept VALUES ('vol09241d77f6e1ef28affe431c', 'o5cf8a9fe9f639fdc', 'volume', 'live', NULL, 'ready', '{"id":"vol09241d77f6e1ef28affe431c","org":"o5cf8a9fe9f639fdc","class":"volume","name":"live","label":null,"source":null,"state":"ready","owner":"admin","key":"kce0fbb52e8f54643","created_at":"2026-12-31T01:09:31.106Z","used_at":"2026-12-31T01:09:31.121Z","term":{"rule":"never","since":null,"warned_of":null},"added":0,"held":0,"contents":null,"blueprint":null,"environment":null,"remote":null,"space":{"size_mb":32,"formatted_mb":32,"writes":1,"attached_at":"2026-12-31T01:09:31.121Z"}}');
INSERT INTO store_references VALUES ('tpla6ab5f50d549d14942586900', 'saved_state', 'o5cf8a9fe9f639fdc', 'd14a13e407540f14a66888d172a3eb40168d59e53bb8b233165012a2f444503e', 0);
INSERT INTO store_references VALUES ('tpla6ab5f50d549d14942586900', 'saved_state', 'o5cf8a9fe9f639fdc', '4b53749c027af6bc77461a4128f77db12335c4ffb1784aa4ab5bc29dfbeeefd6', 0);
INSERT INTO store_references VALUES ('tpla6ab5f50d549d14942586900', 'saved_state', 'o5cf8a9fe9f639fdc', 'c88ca4c438c0d947a2b92e32afeb397c2c38a5cc35830e1f501c8207cb8fdce0', 0);
INSERT INTO store_references VALUES ('tpla6ab5f50d549d14942586900', 'saved_state', 'o5cf8a9fe9f639fdc', 'a41dbec05ac9588971ec3378b41d8aab36f33ae160ac02d446d4b4a1537cfdea', 0);
INSERT INTO store_references VALUES ('tpla6ab5f50d549d14942586900', 'saved_state', 'o5cf8a9fe9f639fdc', '4fa69f71bf278dc8f63560cfe1ce3ac5c7e958bc9a05d419da39ebe343e6013c', 0);
INSERT INTO store_references VALUES ('tpla6ab5f50d549d14942586900', 'saved_state', 'o5cf8a9fe9f639fdc', '4243ede7baad795bd7337841e0ab95d84171ad3c52293c11164a891fc7b9f200', 0);
INSERT INTO store_references VALUES ('snapa60d0fcfaef9d1313e2d6577', 'saved_state', 'o5cf8a9fe9f639fdc', 'd14a13e407540f14a66888d172a3eb40168d59e53bb8b233165012a2f444503e', 1);
INSERT INTO store_references VALUES ('snapa60d0fcfaef9d1313e2d6577', 'saved_state', 'o5cf8a9fe9f639fdc', '4b53749c027af6bc77461a4128f77db12335c4ffb1784aa4ab5bc29dfbeeefd6', 1);
INSERT INTO store_references VALUES ('snapa60d0fcfaef9d1313e2d6577', 'saved_state', 'o5cf8a9fe9f639fdc', 'c88ca4c438c0d947a2b92e32afeb397c2c38a5cc35830e1f501c8207cb8fdce0', 1);
INSERT INTO store_references VALUES ('snapa60d0fcfaef9d1313e2d6577', 'saved_state', 'o5cf8a9fe9f639fdc', '1d505cf833718cf8aee32933f834477617c9c781295f351562d5329de16b04d7', 1);
INSERT INTO store_references VALUES ('snapa60d0fcfaef9d1313e2d6577', 'saved_state', 'o5cf8a9fe9f639fdc', '6719c6b609a8de8eac7522a27bc504b718d3eee4607fd139e03a242ea706b1c9', 1);
INSERT INTO store_references VALUES ('snapa60d0fcfaef9d1313e2d6577', 'saved_state', 'o5cf8a9fe9f639fdc', 'b01d72aba906c3cc76cb19844c5770c1f76af050c24c7a327a684f34d6b9645e', 1);
INSERT INTO store_references VALUES ('snapa60d0fcfaef9d1313e2d6577', 'saved_state', 'o5cf8a9fe9f639fdc', '44ce86bedd429ad425f045e29962736a5b8eb099c8a1a791f262c2518fec6697', 1);
INSERT INTO store_references VALUES ('snapaa6da5bc6cffcd20560a5c3a', 'saved_state', 'o5cf8a9fe9f639fdc', 'd14a13e407540f14a66888d172a3eb40168d59e53bb8b233165012a2f444503e', 0);
INSERT INTO store_references VALUES ('snapaa6da5bc6cffcd20560a5c3a', 'saved_state', 'o5cf8a9fe9f639fdc', '4b53749c027af6bc77461a4128f77db12335c4ffb1784aa4ab5bc29dfbeeefd6', 0);
INSERT INTO store_references VALUES ('snapaa6da5bc6cffcd20560a5c3a', 'saved_state', 'o5cf8a9fe9f639fdc', 'c88ca4c438c0d947a2b92e32afeb397c2c38a5cc35830e1f501c8207cb8fdce0', 0);
INSERT INTO store_references VALUES ('snapaa6da5bc6cffcd20560a5c3a', 'saved_state', 'o5cf8a9fe9f639fdc', '175693907030f77a5ebf5ecf2b7fe62b49ae05e11a2dd624a1eb11b0649edbd2', 0);
INSERT INTO store_references VALUES ('snapaa6da5bc6cffcd20560a5c3a', 'saved_state', 'o5cf8a9fe9f639fdc', 'c62160acc0f7cbadc7ace1a3e03f02928ff2f3c5aa2ada4594c84f66b62995db', 0);
INSERT INTO store_references VALUES ('snapaa6da5bc6cffcd20560a5c3a', 'saved_state', 'o5cf8a9fe9f639fdc', '194c6a1633a65d6ad90c181412ac7a6850f71ad16c3bca7c4ea6efd6cd2216ca', 0);
INSERT INTO store_references VALUES ('snapaa6da5bc6cffcd20560a5c3a', 'saved_state', 'o5cf8a9fe9f639fdc', '05ccc6df1147be88799629925a841160562f113b19b00ece8307f6d7fb25c241', 0);
INSERT INTO store_references VALUES ('sleep584ac6591c859a0614185aba', 'saved_state', 'o5cf8a9fe9f639fdc', 'd14a13e407540f14a66888d172a3eb40168d59e53bb8b233165012a2f444503e', 0);
INSERT INTO store_references VALUES ('sleep584ac6591c859a0614185aba', 'saved_state', 'o5cf8a9fe9f639fdc', '4b53749c027af6bc77461a4128f77db12335c4ffb1784aa4ab5bc29dfbeeefd6', 0);
INSERT INTO store_references VALUES ('sleep584ac6591c859a0614185aba', 'saved_state', 'o5cf8a9fe9f639fdc', 'c88ca4c438c0d947a2b92e32afeb397c2c38a5cc35830e1f501c8207cb8fdce0', 0);
INSERT INTO store_references VALUES ('sleep584ac6591c859a0614185aba', 'saved_state', 'o5cf8a9fe9f639fdc', '2840569cb6ba85e5b3d07638a06d23aad4c626a5b363a359b99f22c43686a228', 0);
INSERT INTO store_references VALUES ('sleep584ac6591c859a0614185aba', 'saved_state', 'o5cf8a9fe9f639fdc', 'e5b59945dfdc33578310dd00139132d4a6db0ceb872598c9f2e372b1779d4c45', 0);
INSERT INTO store_references VALUES ('sleep584ac6591c859a0614185aba', 'saved_state', 'o5cf8a9fe9f639fdc', 'dfbaad1583cc3ab373dbe90af457e2e4f8966b5b429b8dadc486382ad7bcc259', 0);
INSERT INTO attachments VALUES ('vol081eae24920bbd0aed512e6d', 'sf82c84469c3ad786d8b178a8', 'asleep in sf82c84469c3ad786d8b178a8', 0);
INSERT INTO attachments VALUES ('vol09241d77f6e1ef28affe431c', 's64ecac14ccf845d785a823df', 'live in s64ecac14ccf845d785a823df', 0);
INSERT INTO kept_tallies VALUES ('snapa60d0fcfaef9d1313e2d6577', '{"metrics":{"cpu_ms":0,"memory_mib_seconds":0,"storage_mib_seconds":4,"egress_bytes":0,"ingress_bytes":0,"cost_micros":0,"guest":null},"stored_at":"2026-12-31T01:09:28.313Z","storage_carry":639672352,"cost_carry":0}');
INSERT INTO kept_tallies VALUES ('snapaa6da5bc6cffcd20560a5c3a', '{"metrics":{"cpu_ms":0,"memory_mib_seconds":0,"storage_mib_seconds":0,"egress_bytes":0,"ingress_bytes":0,"cost_micros":0,"guest":null},"stored_at":"2026-12-31T01:09:28.313Z","storage_carry":566914076,"cost_carry":0}');
INSERT INTO builds VALUES ('build05f11136d75497716e54ac88', 'o5cf8a9fe9f639fdc', '{"id":"build05f11136d75497716e54ac88","name":"warm","status":"done","error":null,"line":null,"digest":"sha256:6908d5beeabf353731979661b43f0a6fc22927615d835f80822e8d4a4fdb7dbe","inputs":"sha256:4be5e68ac48b6011466dba3f624e7adfd206c2bfc838c710fe1fc3136318e014","reused":false,"warnings":[],"source":null,"started_at":"2026-12-31T01:09:20.533Z","ended_at":"2026-12-31T01:09:25.462Z"}', 1798679365462, '[   0.0] Booting the template
[   3.1] Running `start`
[   4.9] Saving warm@sha256:6908d5beeabf353731979661b43f0a6fc22927615d835f80822e8d4a4fdb7dbe
');
INSERT INTO repositories VALUES ('repo35d6068987b40d06767f5e92', 'o5cf8a9fe9f639fdc', 'shop', '{"shown":{"id":"repo35d6068987b40d06767f5e92","name":"shop","url":"http://git.web.test:3080/shop.git","owner":"admin","created_at":"2026-12-31T01:09:20.51Z","has_token":true,"secrets":["DEPLOY"],"branches":["main"],"prebuild_forks":false,"fork_templates":[],"allow_push":true,"config":null,"network":{"egress":"open","allow":[]},"keep_seconds":604800},"org":"o5cf8a9fe9f639fdc","key":"kce0fbb52e8f54643","sealed":"01297621c9f2175975a212893733102348a472c55283bffe3ba37303db26b44c64cd5225749077ab3d5fc6d82811193fd4ed04dc3fe4e52f79a8a7f2b12287231f6d0b18cf2e46e15ee9add2486ed080f46ffcb26df542255019e96d4322716080c6701c194f7625942c0ca9c020eede5b8943fb24be43458bdc1ee4ed1b1b5d2b4b6ff3302c0bdcc9e7a41840fcc2b35ac956ffa2b600034e58767097a679431d7580617336211363c8c00fe47f9afe160a81e6940ddac3ff8bbc58e02f2f79ee09d37a8cbed445b6528d01fa7c8cdec179000633"}');
INSERT INTO connections VALUES ('conn678d4aef503e55f66cd79bad', 'o5cf8a9fe9f639fdc', 'api', '{"id":"conn678d4aef503e55f66cd79bad","name":"api","type":"http","description":"The documents","header_names":["Authorization"],"methods":["GET"],"paths":["/docs/*"],"tools":null,"owner":"admin","created_at":"2026-12-31T01:09:20.147Z"}', '"01ede45a502decf07d01fe9124b1051b0e5737c0fc1d2f7b8dde9f05bf23cf29ad60fa8748f7b0bd659c15f2151d36bc423793f2a751f08c041903ad0daffa7b1e3703aa09aff8894ebd76d702fc308e6128161fd2fae6530de39ea9a482f669d3e5d2c22204bacd856f5a365bb665ff357ea202ee8e7e06bf2dec72819b32352f"');
INSERT INTO models VALUES ('openai', '{"name":"openai","api":"openai","model":"openai","input_micros_per_mtok":1000000,"output_micros_per_mtok":5000000,"zero_retention":false,"context_tokens":128000,"max_output_tokens":4096,"legacy_max_tokens":false,"created_at":"2026-12-31T01:09:29.513Z"}', '"0116e8664c18efcd9e4725ccff033a9284ae56bf22907c82bab9c6aefddfd92d60b2b8579e11e02ba41f0e363f7cf8f731cc1adf3b86c1e1b978dacdf7fe298cfad4d4ccafb8e9b0ed8f6a9ed3b009b4a7f30497b5e6fa19e27e4ea20c638409f0248eb0a6095e54c6441f2d10c9da"');
INSERT INTO models VALUES ('anthropic', '{"name":"anthropic","api":"anthropic","model":"anthropic","input_micros_per_mtok":1000000,"output_micros_per_mtok":5000000,"zero_retention":true,"context_tokens":128000,"max_output_tokens":4096,"legacy_max_tokens":false,"created_at":"2026-12-31T01:09:29.515Z"}', '"017248d87cdec3dd718d105a65e3e8e756f592d5e3d3a039ae70b79ecbb1ad99b5341988828325d2c2b6c12b55d8ab58109eaf38daa00df9be3ab63ef56859baf8530969c84be091b3170140fed5e92196d475f0b147b44571331d8beb2cc562fdc98f5ccca16ad4fd57870972"');
INSERT INTO accounts VALUES ('o5cf8a9fe9f639fdc', 'balance', 998002);
INSERT INTO accounts VALUES ('o5cf8a9fe9f639fdc', 'granted', -1000000);
INSERT INTO accounts VALUES ('o5cf8a9fe9f639fdc', 'reserved', 0);
INSERT INTO accounts VALUES ('o5cf8a9fe9f639fdc', 'model', 600);
INSERT INTO accounts VALUES ('o5cf8a9fe9f639fdc', 'compute', 1398);
INSERT INTO postings VALUES ('o5cf8a9fe9f639fdc', 1, 'balance', 1000000, NULL, 1798679369518);
INSERT INTO postings VALUES ('o5cf8a9fe9f639fdc', 1, 'granted', -1000000, NULL, 1798679369518);
INSERT INTO postings VALUES ('o5cf8a9fe9f639fdc', 2, 'reserved', 100000, 'run354f65f35acda7b4e60f16f3', 1798679369526);
INSERT INTO postings VALUES ('o5cf8a9fe9f639fdc', 2, 'balance', -100000, 'run354f65f35acda7b4e60f16f3', 1798679369526);
INSERT INTO postings VALUES ('o5cf8a9fe9f639fdc', 3, 'model', 400, 'run354f65f35acda7b4e60f16f3', 1798679370279);
INSERT INTO postings VALUES ('o5cf8a9fe9f639fdc', 3, 'compute', 681, 'run354f65f35acda7b4e60f16f3', 1798679370279);
INSERT INTO postings VALUES ('o5cf8a9fe9f639fdc', 3, 'balance', 98919, 'run354f65f35acda7b4e60f16f3', 1798679370279);
INSERT INTO postings VALUES ('o5cf8a9fe9f639fdc', 3, 'reserved', -100000, 'run354f65f35acda7b4e60f16f3', 1798679370279);
INSERT INTO postings VALUES ('o5cf8a9fe9f639fdc', 4, 'reserved', 50000, 'runab95f3d6b9111add65b455cf', 1798679370323);
INSERT INTO postings VALUES ('o5cf8a9fe9f639fdc', 4, 'balance', -50000, 'runab95f3d6b9111add65b455cf', 1798679370323);
INSERT INTO postings VALUES ('o5cf8a9fe9f639fdc', 5, 'model', 200, 'runab95f3d6b9111add65b455cf', 1798679371097);
INSERT INTO postings VALUES ('o5cf8a9fe9f639fdc', 5, 'compute', 717, 'runab95f3d6b9111add65b455cf', 1798679371097);
INSERT INTO postings VALUES ('o5cf8a9fe9f639fdc', 5, 'balance', 49083, 'runab95f3d6b9111add65b455cf', 1798679371097);
INSERT INTO postings VALUES ('o5cf8a9fe9f639fdc', 5, 'reserved', -50000, 'runab95f3d6b9111add65b455cf', 1798679371097);
INSERT INTO runs VALUES ('run354f65f35acda7b4e60f16f3', 'o5cf8a9fe9f639fdc', '{"run":{"id":"run354f65f35acda7b4e60f16f3","status":"succeeded","model":"openai","workflow":null,"schedule":null,"owner":"admin","metadata":{"kind":"example"},"zero_data_retention":false,"prompt":null,"input":null,"output":null,"files":[],"error":null,"error_code":null,"max_cost_micros":100000,"cost_micros":1081,"cost":{"model_micros":400,"compute_micros":681,"tools_micros":0,"surcharge_micros":0},"steps":2,"input_tokens":200,"output_tokens":40,"sandbox_id":"s25eac6431d5aeca9e9962b09","created_at":"2026-12-31T01:09:29.526Z","ended_at":"2026-12-31T01:09:30.279Z","destroyed_at":"2026-12-31T01:09:30.277Z"},"org":"o5cf8a9fe9f639fdc","budget":{"max":100000,"surcharge_percent":0,"spent":[400,681,0]},"events":9}', 1798679370279, 2662679370279);
INSERT INTO runs VALUES ('runab95f3d6b9111add65b455cf', 'o5cf8a9fe9f639fdc', '{"run":{"id":"runab95f3d6b9111add65b455cf","status":"succeeded","model":"openai","workflow":"answer","schedule":"leap-day","owner":"admin","metadata":{},"zero_data_retention":false,"prompt":null,"input":null,"output":null,"files":[],"error":null,"error_code":null,"max_cost_micros":50000,"cost_micros":917,"cost":{"model_micros":200,"compute_micros":717,"tools_micros":0,"surcharge_micros":0},"steps":1,"input_tokens":100,"output_tokens":20,"sandbox_id":"s2251fb227e70cc3111e0df9f","created_at":"2026-12-31T01:09:30.323Z","ended_at":"2026-12-31T01:09:31.097Z","destroyed_at":"2026-12-31T01:09:31.094Z"},"org":"o5cf8a9fe9f639fdc","budget":{"max":50000,"surcharge_percent":0,"spent":[200,717,0]},"events":5}', 1798679371097, 2662679371097);
INSERT INTO run_contents VALUES ('run354f65f35acda7b4e60f16f3', '"0114b2ac0ad74b5befd496eb0fee195617a02798baef40a30b5f818500078d12ea1c67b82b485d893be72e71d94a2e0b996315b6b46bf26458b5007979ea10e5e663e3c71d9a482a78dee61807a071185d6aafa4377d213d94c008c1ea6714905bdd495889277c99ac144291a7e5e5688f389c97895de9614aa8bc394cef212488a568cb27a6fbd833a7c99b6905b3f8b1a6948fa215c728c82475e7eade41c78fb9a9fc67137b0875b43d11e78aaac60692ea36a9cc3df3e81b33004264cba608d2e2ce290e03993b06bb8cd517672406eb0989e2dcac16c8a41a6b5b46c3b572031ebc2fe923f965e002179f6cd402be789a71fbb66b1846ef50a50e48db21765d0efc4a8d57b33a82320a0d253b60de4ebc5424b1b8d39dd7b649c805894474d56d9fff865991a7b3b668e688c7366bbd417874848b5cb7d502572f47076e6b8a"');
INSERT INTO run_contents VALUES ('runab95f3d6b9111add65b455cf', '"01f7d6c74b6d2d793f8eac9312aced783a5412dc6e75e858dc7767d479b3997eaf123caeae99906585635e00774aae0f3fa85a98f313c7b3c06dd661cef0109ac999f972097f82d368eac3d639ea21088c7b4ea70b5a5cc94e3f0d3cee7408e1794112f6802c8c321edc5593d2446d16335cd1f3f57a9fe44a265f107f366647"');
INSERT INTO run_events VALUES ('run354f65f35acda7b4e60f16f3', 1, '"01ba413220814aaf2ffd2ffca000c86d535ed5d4d6651d5d1711a5284665c39356399ae879b8e540cc9c5ee8f5cbed4fcdf0aaad6e29fcdbd368d631b9f76f602d72f96ec940823e1aa35ecf51b989c5daf7c81e7bbd4b27c2d619f33d59ce7fcb8e6d2c62d6f0fb4e9f5efeb0e33396d0f981a4b8878994a8e6d12502aecb9752a672741c6ce2003ef93c32396d5fe9fad89cd4062a724b45c9447173345f623fd45287"');
INSERT INTO run_events VALUES ('run354f65f35acda7b4e60f16f3', 2, '"01cdc7d0196beeb800de2209f596cdc6ad3dcf733e21e95d953f0bf602e03473373e7a0eb01a53569ab957d7ce6d7f09f85f04d352f3032986ac9ff72d3657bdd39544624039f5658c4803b286a4eb475cac196303fa02d7b0e6267c511251874d190cff9799edcf295164a701b67aad0f992bab3f8fd7cfb435e414bebe566d25bbc881ee864260478ad91c709d84b62f9cc3034e557a6a81f58f2d47057ce610b8d251"');
INSERT INTO run_events VALUES ('run354f65f35acda7b4e60f16f3', 3, '"01dc9098fbbe61f4d5178ada51823b4e604b39d74ad65997ebd6097dd7bb147c94a3d04f340220a95d8e8d377a5b802b0f6fde09065e4f2204eb4f9b66daa550acaf8261076d85b30cfc1ac1c397c71006f016a82f78a9f6355b1e26d0ef5052dfc106f35ccaa2d06a0ec2be62fa68a6b884125ef802b561dfd55f6aed3cdcee80a0b0c12ef79f54883dca6773a3087aff6d5c9bb7c5ee1f02f1a96a74317f1d7f8db12884df0f0fdc066a756272d7291d10c9cc9a47eec6df5df70a1e36242b30a13263"');
INSERT INTO run_events VALUES ('run354f65f35acda7b4e60f16f3', 4, '"01e39790abc2c4ddc91b41f0a5e9d0965adaedfdcbd66033f96407df390b1c0a34fb020d50c0dc01b6e6aebcf7812eedae7f70eaeb7a92b9875cc241a087dd4bf9559745c0cb8e541894c9d7b26a6656bb8ceaa50ee9345dd71ec62bdff15cd197d2b292c9c83b6c9913069b6a89c67d51d84a9a995582f3187b4314ca79cf498aff7651cb76bbf990bf23f2d1eacb114577caecc01c66e56de218b3e6c491a386e9a12e21b1b726ebb97406c5396c462aeda37e033d0d7688793acbd0ce245e75225685367b9265383eae430a0bb62167c3472e28edebb5e991550aaa7a00749a8ae84fc44d3aa95600f2c042fc5fcd2a706bd9947b5684ebf0bb1c23ae0a"');
INSERT INTO run_events VALUES ('run354f65f35acda7b4e60f16f3', 5, '"01e17c24353b190dc2c0c145bdb22ed2ca803925562293bf92bc5f1412f5c319269997e084c0def47047e3f6fa820375b77efee2d27f6f982f51185c424a9abf663f24247194f63ff9c68f0b7e04b983f95965a809d63a557d4e64802e4a8c5446f425131af4d771c481c9a4eb7e7075a21d868df6fe88b7cf5690389e276035653369572f702b6924865d0191c4b28907239d11f221b3dee5ff1c8929e33dac8645256f7484830f537696a41c052c8ee0ae73460cc8bca1566b0f46709ea3691028891fcdf0da555090606c62d1c4627a7b59f73229f117c9e0bec39786bf53"');
INSERT INTO run_events VALUES ('run354f65f35acda7b4e60f16f3', 6, '"0150672feb47b2395292bd714c72bec1423fe918ca36ce49ae2c466af207e74c69a6f9f5a33dedd9765f2a2eb096678ad7f1a94abb6de198aa628b4c7601d18ef08145b014ee3a048b5918e936b5342ab48d96b33da5fcda9b7b86e4646ee0adbedfc3d3e3e3419f91ed18803a6e719759f8cf53c19e31bb1bafcc992de1aa2fe4e594e16ea11c2f5be09008ca8bc718307f56623754abef7d05799773fe3ea71ea34999"');
INSERT INTO run_events VALUES ('run354f65f35acda7b4e60f16f3', 7, '"01dbc8f34433f2056c1b1afd4eab0ab34752ae8fbefe2297bbe8578a143b524d5329061d217250249b0841138385a2be10511de09d61f77900ff88c11d77c01fef38d3f164491a5edfc4ceebaab7f772dbd867960a637844d3236bb45eef701f3608728fbbe1f6287c4e9a0236066691a687d7e28f55595f8dfb810b5fa3df61c010a0891756e7299a113dc32016eb"');
INSERT INTO run_events VALUES ('run354f65f35acda7b4e60f16f3', 8, '"015c55ac97113afd688c6a65de2aecc4897b734dc2cd1529380a997afcd90633aa53e129e367b489f2beaf44883612b30197c6a69e6aacd7bef310fab949f212df34c23e0c1eb6d40e9676052d2dac17c22ac4d20fc3d21f214a4981bc7a0fef4ec7ab0c1e14618fc908ae4dbd301358f7ad7df1a08f87dbaa3b387aee2d4d101443d3e49e4067cac5222095e7933898056cfcc9cd6d912b67730f2a9fb5d4e0f17e5d1702a3426c5f477bc90ef7a4f0761b0f858265a98c4bccf00aad723cdbdee6c4"');
INSERT INTO run_events VALUES ('run354f65f35acda7b4e60f16f3', 9, '"01281818969ebd060ebc58fe243aa827af7a0e36c29243c8f1f73fc872dd47fd3fbc38639642d0d792604820c018008d028f0c33b2c2b61f55834a3d9ad3e01d2217268673d5845bfca833fefa876fbbd229bc35d798d0e9e7b968bad779a0e7fd1e54dc4988216c86cd039534a71b7f99a1085c735454ba4081ec06a59b9c5411a40ac643cfef8e7815efced2781415414270c11b229b338e6e7816086be8eea9c034df3b0817c9a3d89b68477bc8b4"');
INSERT INTO run_events VALUES ('runab95f3d6b9111add65b455cf', 1, '"01a0bc2d97c6764c701a5fd24279354cf1b240d092933c260decef2c042ffa0b8a5bcc636695ec9d962e2b642ddaf02b50604f9ea1ec72be995af92746a59d046bba07a5e5a928b3275badef32c01e368670fcc04d0c3d11a5a81cb9f0cf4cd319e994011c1fda247223c0930a40ea282a4dd0b4ad76b4beb50d8bee143b539ecb8164ac79edad633b367152c93b2ea61cd160e12a55449a71506ab6c04f2493713c435a"');
INSERT INTO run_events VALUES ('runab95f3d6b9111add65b455cf', 2, '"012d0dbec12450bd21356e29c5fbeea3fcf8074ad25c19a8b5c31dc0b036f4acd2bbea6640f0790f65d1d4381893429980d582ee703244e016957d6094ee3e82b652cfab07f4aea3a8834873a627de7664222e58fc5fde62527bfffc75b2c8b51eb355b4e7788c2e6c4f520cc137d80b8508ceb22aca7633f50354174826dc01803273b05a9fee749252e34eaa3bdb7eb35a531fe902cef5ff65df2fb8f66440bdabf687"');
INSERT INTO run_events VALUES ('runab95f3d6b9111add65b455cf', 3, '"01c35aa84ab5308b64a0b5fc48f6b918f8c7f2b681335b07e3574f2b6e1b5af311d612810176bf8e839e39f2c7702ba6ee20ae5f03087c060fc219ffdd02d4bf056902cdc0bd5a6e28212292d51605827930c94a336c022417bb9eed2435e93ea731a1546eef05f3b92a8d5f530637f5f125acc4ba36f7a06f0c6fc7b5b42ea1c30fe8c269ca814d2f0015933bd5c9"');
INSERT INTO run_events VALUES ('runab95f3d6b9111add65b455cf', 4, '"0112a1f4cfa3f2d871a8646b7427935e47cd0a521fda8ccfae320081e6cbc172a0dcd49225001dcfc41569e48ac634b6a43abd541ce1f7051931d9249896596da98ed2dc26bfb0c77a958905ce5e5fb20275dcc2553699b8a27440ba5cba451de9d77482dfe33c12bbfc6950c663be90136bae0ab48218a21de4b53a3f627679974449e96a464f7aedb550b0183edd49aab80e4b7f43cfaa4012438a3c86338060fa92f4bb2df9dda0be423604cbec5aae88c373540dc0c72e0f1899518574586093c8f6"');
INSERT INTO run_events VALUES ('runab95f3d6b9111add65b455cf', 5, '"012fe09869eb34f06d08d656e3bbee6314e0c0a67b6f8c65fe506182b5fb086cb637d92aa6633dd8e105d4d548ab3897dafaefd36cf89c80a1004dd16d48e65eefa0d7add0ce9dfb83765280fe7c9b14610cce47b5a38323151cb4b51483dd8ef0aa20b283584f01964e525737c1e5377f5d81b78fd522d2e0730b891fd07450d2ef1ca183c21e4d969dcf420a2c012e3c676e207a7a50f9f4fee0fb7aab54501fafa0337cf4ea95f8cb2df27969b6"');
INSERT INTO callbacks VALUES ('run354f65f35acda7b4e60f16f3', NULL, '[{"at":"2026-12-31T01:09:30.283Z","delivered":true,"status":200,"error":null,"next_at":null}]', NULL);
INSERT INTO files VALUES ('filef3fbabc5135f769307f59849', 'o5cf8a9fe9f639fdc', NULL, 0, 14, NULL, '"018b7fedb69843ad836c402c92c4de3b1b8c2f1480619d1e37f1ae15a209ddd461f1509ed707964df43876187b5db11c11b318e327a3b9c566d6e934182b5a7813febc8cced8387242b0125b9ca84b7e096264ff0fd136c4ac60608b64b3bbd21678399e86634d41845f060b35d63cb20998729a98614e7a93058fb93d208fa48fd230b4c5b4be1251e2502c36fd3c885baab2ee8e3339c5a4a6b32e08f743a818ecb41327de125ef1c29714b0d592f7b975bd81e35781988018a126c16ed6f4b4f3876005"');
INSERT INTO files VALUES ('filebe6061905c560be5b3c77400', 'o5cf8a9fe9f639fdc', 'run354f65f35acda7b4e60f16f3', 0, 9, 2662679370215, '"01610cca7cecb7c660a55bb95fbd7d78b1b30bf2e73900e5e6103a6164bc827b506f462126c88d62aa2837caf9f66ddb54560801dea2be9c9b75c0cbed7af3291ee567e44f43bd70b9c6a9f1333a881802121d30e31cd1709e6a61381787c8f8563af3732636075b7d3dc444c75f6daf11c0281f43df58786cd410f6bb606b14711d5fdcc27419017897f6dcecf59afc0da30b604911336cdada37496ea9ce0f3300a867b3c9c6eb14a6ec7c8c98510a3d74f228553ef321345da22c7e0400aa6464c8f78dc607ded57043de39faf519e8ef3f5866fb4db180d57345a8584ad62998a8e79ea33b28b5df2ce0db8ff4fe41"');
INSERT INTO file_contents VALUES ('filef3fbabc5135f769307f59849', X'01C07D268846EEB834F40A27941CA96C5D4A832EE6294414BCF96CB41DB339524244AB659E6ABE6A2F224B6686FA8012C2874332824D91');
INSERT INTO file_contents VALUES ('filebe6061905c560be5b3c77400', X'014BA5C735CBFA5E04A8D2645866FA77672688BDF07998385B90A7229663CA5FCCAF3E4AFFC914581046F0AEF00C0C5BE5B9');
INSERT INTO workflows VALUES ('o5cf8a9fe9f639fdc', 'answer', '"018b4c88758c7a9d777fc5d4d95bd4b5054acb06f9a18c28aeda54de353db40048a279b0a62e85032552c5ee4e53afb0fe480d113a00ceb6c324eeee65b0811a2b1b79485aaa3067c3a309d2b15ca0c07ca7c4dc7cf049c8263680968942dec87e897da3f2d366befc571cb795d826d7dc90921019e6be59d1919a888d3830948aa56d05382d52736963c3933b0d35adf9318281b6d8b77b0c27f2df21c1eac919d3ed2ee35334985aa797b23537a90b68f5e4a537b0f73286c37034bad9e30275dd39445cfc3ddf591c60404183271edab8133b7bd1021be154453cc79525b59347b0b34b5b7d48fdae273fc4d6cc9384594c359923ad2510df881a71bccab0c4e88d492dc06ebeeebd408985dabb5b620a0ebb9c013964bbfb7b1fa10faae022346437c01a1f0e7b86c6df841c8dc8082d8fd44f6f6c8b9a4818c98200206c55b21b814ac7fe33cd3bb9f08085efd0d401d64eac2c5297ad6bfb39c9392fd02b936da806367e1b5db4414b71b6b3928c76301ea7be798103dc0d3962ee076848ebc12f004b9bbbadf628c98e52bb995cca0a3a0078b0004aa35f11ca6fc8e9154cb027bb817710a04f83176b3c77b02b4ef9226ad511364cea0a26aec718eda933363b25e33d84a0669622ab9b6abb50170f9f44973b7b25b6044e8a01035a7c29911e260060bb7bd2b409b7582735d5f7669bab0e4d815f538a59f572a0be824c1094b44c5721ec8e4034ecdbde2949fa6271676e"');
INSERT INTO schedules VALUES ('scheduleaaf9e108a6de5c53db6556b0', 'o5cf8a9fe9f639fdc', 'leap-day', 'answer', '"01987e9323aa66b2df47ad114d0e574fbb39ff1bcb73bc8785ab07ae6a1afbb73e4fd783a1958226a44643d1e18a4352eaebe0d9fbdf4eca2e355149388751ce1f799f29e5a5b045b2328863e40a34aae64b211594a2b7a0d9080c6d58354bc032d11de8813b110d2edb26d9b8d23a11bedb2c796f7451ea0039dfc6c7ea0d14beeac195e7d452c95651ed4c1e9b91e189c8f71e6bb9b31f0672defff65a75e55ac5928ae56fabc0dc1e1e25c7d8ff7f384fd1d10bd28d5b2ff394fa974fbd47a3178357349e6ea762cfb0b6ceb81c317f1e5cea7de924f77df60272a5d0b2ebf412f84ac7714c802550dc22cfca2555924297095db4b845ac35780b76e9aea3c3d39b2e4ad3491b4caaa128b72b76b11b4c89a2112a06701be1974fefa0cf9bebdd93a3845e3dd6934e2ae37082abb31ed3e02f3de3c6eeb75471d85d61234ece1cc394ec022cbfc20924f77d3c9431c004f4495407017f826c7d7fac1a3ae21a94a4dd402fc000a71c75ac414b60985b0096f663014ba6639e84acb539a51021259c92d129fa99e6727a99536d2509899aff8486c2adb140bfe516"', 1835391600000);
INSERT INTO schedule_starts VALUES ('scheduleaaf9e108a6de5c53db6556b0', '{"due_at":"2026-12-31T01:09:30.317Z","outcome":"started","error":null,"run":"runab95f3d6b9111add65b455cf","status":null,"cost_micros":null}');
CREATE INDEX resources_by_holder ON resources (holder);
CREATE INDEX open_resources ON resources (id) WHERE closed_at IS NULL;
CREATE INDEX keys_by_org ON keys (org, sandbox);
CREATE INDEX events_by_age ON events (at);
CREATE TRIGGER events_never_change BEFORE UPDATE ON events BEGIN SELECT raise(ABORT, 'events are append-only'); END;
CREATE INDEX replies_by_age ON replies (at);
CREATE INDEX sandboxes_by_confirmation ON sandboxes (confirmed_at);
CREATE INDEX receipts ON sandboxes (org, ended_at, id) WHERE ended_at IS NOT NULL;
CREATE INDEX usage_by_age ON usage (at);
CREATE UNIQUE INDEX kept_by_name ON kept (org, kind, name) WHERE state != 'deleting';
CREATE INDEX kept_by_source ON kept (source);
CREATE TRIGGER kept_needs_format_2 AFTER INSERT ON kept BEGIN
    UPDATE settings SET value = '2' WHERE name = 'oldest_reader' AND value = '1';
END;
CREATE INDEX store_references_by_file ON store_references (org, file);
CREATE INDEX builds_by_org ON builds (org);
CREATE INDEX builds_by_end ON builds (ended_at);
CREATE TRIGGER builds_need_format_4 AFTER INSERT ON builds BEGIN
    UPDATE settings SET value = '4' WHERE name = 'oldest_reader' AND CAST(value AS INTEGER) < 4;
END;
CREATE TRIGGER postings_never_change BEFORE UPDATE ON postings BEGIN SELECT raise(ABORT, 'postings are append-only'); END;
CREATE INDEX runs_by_org ON runs (org);
CREATE INDEX open_runs ON runs (org) WHERE ended_at IS NULL;
CREATE INDEX runs_by_due ON runs (due_at);
CREATE TRIGGER runs_need_format_5 AFTER INSERT ON runs BEGIN
    UPDATE settings SET value = '5' WHERE name = 'oldest_reader' AND CAST(value AS INTEGER) < 5;
END;
CREATE INDEX callbacks_by_next ON callbacks (next_at);
CREATE TRIGGER files_leave_contents AFTER DELETE ON files BEGIN INSERT INTO deleted_files VALUES (old.id); END;
CREATE INDEX files_by_org ON files (org, size);
CREATE INDEX files_by_run ON files (run);
CREATE INDEX files_by_expiry ON files (expires_at);
CREATE INDEX schedules_by_next ON schedules (next_at);
CREATE INDEX starts_by_schedule ON schedule_starts (schedule);
COMMIT;
