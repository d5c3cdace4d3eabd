-- Run on a backup's copy of the ledger. It removes the input and output of runs with zero data retention.
PRAGMA journal_mode = OFF;
PRAGMA secure_delete = ON;
PRAGMA temp_store = MEMORY;
CREATE TEMP TABLE unretained AS SELECT id FROM runs WHERE record ->> '$.run.zero_data_retention';
DELETE FROM owner_keys WHERE owner IN
    (SELECT id FROM unretained UNION SELECT id || ':events' FROM unretained UNION SELECT id FROM files WHERE is_once);
DELETE FROM run_contents WHERE run IN unretained;
DELETE FROM run_events WHERE run IN unretained;
DELETE FROM files WHERE is_once;
DELETE FROM file_contents WHERE id IN deleted_files;
DELETE FROM deleted_files;
-- A host that is restored from a backup stands alone, since the one that was backed up may still be in its fleet.
INSERT OR IGNORE INTO settings SELECT 'restored_from_fleet', 'true' FROM fleet_membership;
DELETE FROM fleet_membership;
DELETE FROM fleet_outbox;
DELETE FROM settings WHERE name = 'fleet_enrolment';
DELETE FROM owner_keys WHERE owner = 'fleet_enrolment';
DELETE FROM resources WHERE kind = 'shared_state';
