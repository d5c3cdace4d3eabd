//! Makes the ledger of a backup into that of a new supervisor.

use jiff::Timestamp;
use mayfly_ledger::Connection;
use mayfly_ledger::resource::{self, Row};

/// In one commit, forgets what was true only of the supervisor that was backed up, and abandons the resources that
/// are `left_behind` with it.
pub fn detach_from_old_supervisor(db: &Connection, left_behind: &[Row], now: Timestamp) -> anyhow::Result<()> {
    db.execute_batch("BEGIN; DELETE FROM bakes; DELETE FROM settings WHERE name IN ('draining', 'kvm_proven')")?;
    db.execute_batch(
        "UPDATE sandboxes SET record = json_set(record, '$.host_boot_id', '') WHERE confirmed_at IS NULL",
    )?;
    // The supervisor that was backed up may still be doing these, or have done them.
    db.execute_batch("UPDATE schedules SET next_at = NULL; UPDATE callbacks SET sealed = NULL, next_at = NULL")?;

    for row in left_behind {
        resource::abandon(db, &row.holder, &row.resource, "it was left to the supervisor that was backed up", now)?;
    }
    db.execute_batch("COMMIT")?;
    Ok(())
}
