//! Makes a data directory from a backup. The result is a new supervisor, which touches nothing of the old one's.

use std::fs::{self, File};
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use mayfly_catalog::kind;
use mayfly_ledger::resource;
use mayfly_ledger::vault::Vault;

use crate::host::external;
use crate::lifecycle::hibernation::is_of_machine;

/// What to do about outside resources, whose destroy calls the restored supervisor would make.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Outside {
    Unsaid,
    Release,
    Abandon,
}

/// `data` is empty, and is left so if this fails. Blocks.
pub fn restore_backup(source: impl Read, data: &Path, vault: &Vault, outside: Outside) -> Result<()> {
    let staging =
        tempfile::Builder::new().prefix("restoring.").tempdir_in(data).context("cannot write in the data directory")?;
    let db = mayfly_catalog::unpack_backup(source, staging.path(), &staging.path().join("ledger.db"))?;
    vault.verify(&db).context("the master key is not the one of this backup")?;

    let open = resource::all_open(&db)?;
    let now = jiff::Timestamp::now();
    let count = open.iter().filter(|row| row.resource.kind == external::KIND).count();
    ensure!(
        count == 0 || outside != Outside::Unsaid,
        "its sandboxes have outside resources ({count}): give `--outside-resources release` if the supervisor that was \
         backed up is gone, or `abandon` if that still runs"
    );
    db.execute_batch("BEGIN; DELETE FROM bakes; DELETE FROM settings WHERE name IN ('draining', 'kvm_proven')")?;
    db.execute_batch(
        "UPDATE sandboxes SET record = json_set(record, '$.host_boot_id', '') WHERE confirmed_at IS NULL",
    )?;
    // The supervisor that was backed up may still be doing these, or have done them.
    db.execute_batch("UPDATE schedules SET next_at = NULL; UPDATE callbacks SET sealed = NULL, next_at = NULL")?;
    for row in open {
        let is_elsewhere = match &*row.resource.kind {
            external::KIND => outside == Outside::Abandon,
            kind::REMOTE_OBJECT => true,
            kind::VOLUME | kind::STORE_REFERENCE => false,
            _ => is_of_machine(&row.resource),
        };
        if is_elsewhere {
            resource::abandon(
                &db,
                &row.holder,
                &row.resource,
                "it was left to the supervisor that was backed up",
                now,
            )?;
        }
    }
    db.execute_batch("COMMIT")?;
    drop(db);

    // A directory without the ledger is not mistaken for a finished one.
    for name in ["store", "volumes", "ledger.db"] {
        fs::rename(staging.path().join(name), data.join(name))?;
        File::open(data)?.sync_all()?;
    }
    Ok(staging.close()?)
}
