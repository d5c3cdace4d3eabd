//! Makes a data directory from a backup. The result is a new supervisor, which touches nothing of the old one's.

use std::fs::{self, File};
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use mayfly_catalog::kind;
use mayfly_ledger::resource::{self, Resource};
use mayfly_ledger::vault::Vault;

use crate::db;
use crate::model::resources::{EXTERNAL_KIND, is_of_machine};

/// What to do about outside resources, whose destroy calls the restored supervisor would make.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Outside {
    /// The operator has not chosen, so a backup that has any is refused.
    Unsaid,
    Release,
    Abandon,
}

/// Restores a backup into `data`, which is empty and is left so if this fails. This blocks.
pub fn restore_backup(source: impl Read, data: &Path, vault: &Vault, outside: Outside) -> Result<()> {
    let staging =
        tempfile::Builder::new().prefix("restoring.").tempdir_in(data).context("cannot write in the data directory")?;
    let ledger = mayfly_catalog::unpack_backup(source, staging.path(), &staging.path().join("ledger.db"))?;
    vault.verify(&ledger).context("the master key is not the one of this backup")?;

    let mut open = resource::all_open(&ledger)?;
    let count = open.iter().filter(|row| row.resource.kind == EXTERNAL_KIND).count();
    ensure!(
        count == 0 || outside != Outside::Unsaid,
        "its sandboxes have outside resources ({count}): give `--outside-resources release` if the supervisor that was \
         backed up is gone, or `abandon` if that still runs"
    );
    open.retain(|row| is_left_behind(&row.resource, outside));
    db::restore::detach_from_old_supervisor(&ledger, &open, jiff::Timestamp::now())?;
    drop(ledger);

    // The ledger comes last, because a directory without it is not mistaken for a finished one.
    for name in ["store", "volumes", "ledger.db"] {
        fs::rename(staging.path().join(name), data.join(name))?;
        File::open(data)?.sync_all()?;
    }
    Ok(staging.close()?)
}

/// Tells whether a resource stays with the supervisor that was backed up.
fn is_left_behind(resource: &Resource, outside: Outside) -> bool {
    match resource.kind.as_str() {
        EXTERNAL_KIND => outside == Outside::Abandon,
        kind::REMOTE_OBJECT | kind::SHARED_STATE => true,
        kind::VOLUME | kind::STORE_REFERENCE => false,
        _ => is_of_machine(resource),
    }
}
