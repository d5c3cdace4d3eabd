//! Unpacks a backup into a data directory that no supervisor has used.

use std::fs::{self, File};
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use jiff::Timestamp;
use mayfly_chunks::{Manifest, Store};
use mayfly_ledger::Connection;
use mayfly_types::{ByteCount, OrgId};

use crate::archive::{self, Entries, Entry, Header};
use crate::db::{items, restore};
use crate::model::item::{Class, State};
use crate::model::term::{Rule, Term};
use crate::service::archives::backup::End;
use crate::service::volume_file;

/// This is enough for the manifest of the largest disk, and for `end.json`.
const MAX_ENTRY_BYTES: u64 = 1 << 30;

/// A restored item is kept at least this long. What has expired since the backup may be the very thing that it is restored for.
const REPRIEVE: std::time::Duration = std::time::Duration::from_secs(7 * 24 * 3600);

/// Gives the id that follows `prefix` in an entry's name. It is checked, since it becomes part of a path.
fn id_after(name: &str, prefix: &str) -> Result<Option<String>> {
    let Some(id) = name.strip_prefix(prefix).and_then(|rest| rest.split('/').next()) else { return Ok(None) };
    ensure!(!id.is_empty() && id.bytes().all(|byte| byte.is_ascii_alphanumeric()), "{name:?} cannot be in a backup");
    Ok(Some(id.into()))
}

fn unpack_file(entries: &mut Entries<'_, '_>, name: &str, path: &Path) -> Result<()> {
    let file = File::create_new(path).with_context(|| format!("cannot create {path:?}"))?;
    entries.file(name, &file, u64::MAX, |_| Ok(()))?;
    file.sync_all()?;
    Ok(File::open(path.parent().unwrap_or(path))?.sync_all()?)
}

/// Gives the copy of the ledger, at `ledger`, with all that it keeps in `data` and nothing in a bucket. Blocks.
pub fn unpack_backup(source: impl Read, data: &Path, ledger: &Path) -> Result<Connection> {
    let store = Store::open(&data.join("store"), ByteCount(0))?;
    fs::create_dir_all(data.join(volume_file::DIRECTORY))?;
    let end: End = archive::read(source, |header, entries| {
        let Header::Backup = header else { bail!("it is an export, not a backup") };
        unpack_file(entries, "ledger", ledger)?;
        while let Some(id) = id_after(&entries.peek()?, "volumes/")? {
            unpack_file(entries, &format!("volumes/{id}"), &volume_file::path(data, &id))?;
        }
        while let Some(scope) = id_after(&entries.peek()?, "store/")? {
            let hold = store.hold(&OrgId::from(scope.clone()));
            let mut intake = hold.intake();
            while let Some(Entry { name, bytes }) = entries.take_under(&format!("store/{scope}/"), MAX_ENTRY_BYTES)? {
                match name.starts_with("chunks/") {
                    true => intake.chunk(&bytes)?,
                    false => intake.manifest(&Manifest::decode(&bytes)?),
                };
            }
            intake.finish()?;
        }
        Ok(serde_json::from_slice(&entries.take("end.json", MAX_ENTRY_BYTES)?)?)
    })?;

    let mut db = Connection::open(ledger)?;
    let format: u32 = restore::format(&db)?;
    ensure!(format <= mayfly_ledger::FORMAT, "it was made by a later version of Mayfly");
    let reprieve = Timestamp::now() + REPRIEVE;
    let transaction = db.transaction()?;
    restore::mark_all_local(&transaction)?;
    for mut item in items::ready(&transaction, None)? {
        item.remote = None;
        item.thaw(&transaction)?;
        item.term.reprieve_ends = Some(reprieve);
        if end.writes.contains_key(&item.id) {
            item.space.cover(&fs::metadata(volume_file::path(data, &item.id))?);
        }
        item.space.writes = end.writes.get(&item.id).copied().unwrap_or_default();
        if !end.deleted.contains(&item.id) {
            store.hold(&item.org).size(&item.files()).with_context(|| format!("{} is not whole", item.name))?;
        }
        item.update(&transaction)?;
    }
    for id in &end.deleted {
        items::amend(&transaction, id, |item| match item.class {
            Class::Hibernated => {
                // Its saved state is not in the backup, so it expires at once.
                item.term = Term::new(Rule::At(Timestamp::UNIX_EPOCH), None);
                item.term.warn_of(Timestamp::UNIX_EPOCH);
            }
            Class::Snapshot | Class::Volume | Class::Template => item.state = State::Deleting,
        })?;
    }
    transaction.commit()?;
    Ok(db)
}
