-- fleet
-- This has one row on a host that has joined a fleet. The triggers that fill the outbox are made when it joins.
CREATE TABLE fleet_membership (
    -- The version of the fleet's definitions that this ledger has.
    definitions INTEGER NOT NULL,
    -- Set while the fleet's own changes are being written, which must not be sent back.
    is_applying INTEGER NOT NULL DEFAULT 0,
    -- How many supervisors have run since the host joined.
    sessions    INTEGER NOT NULL DEFAULT 0,
    -- How often the host had been declared lost, when it last heard.
    epoch       INTEGER NOT NULL DEFAULT 0
) STRICT;
-- An earlier version would create sandboxes without asking the fleet.
CREATE TRIGGER fleet_needs_format_7 AFTER INSERT ON fleet_membership BEGIN
    UPDATE settings SET value = '7' WHERE name = 'oldest_reader' AND CAST(value AS INTEGER) < 7;
END;

-- The rows that have changed, until the control planes have them. A number is never used again.
CREATE TABLE fleet_outbox (
    number INTEGER PRIMARY KEY AUTOINCREMENT, source TEXT NOT NULL, key TEXT NOT NULL, based_on INTEGER NOT NULL
) STRICT;
-- The sandboxes and items in this ledger that belong to another host.
CREATE TABLE fleet_foreign (id TEXT PRIMARY KEY) STRICT;
-- The organizations whose schedules this host fires.
CREATE TABLE fleet_homes (org TEXT PRIMARY KEY) STRICT;

DROP TRIGGER shares_go_with_a_sandbox;
CREATE TRIGGER shares_go_with_a_sandbox AFTER DELETE ON sandboxes WHEN OLD.id NOT IN fleet_foreign
BEGIN DELETE FROM shares WHERE thing = OLD.id; END;
DROP TRIGGER shares_go_with_what_is_kept;
CREATE TRIGGER shares_go_with_what_is_kept AFTER DELETE ON kept WHEN OLD.id NOT IN fleet_foreign
BEGIN DELETE FROM shares WHERE thing = OLD.id; END;
