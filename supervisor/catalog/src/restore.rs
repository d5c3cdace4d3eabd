//! Unpacks a backup into a data directory that no supervisor has used.

use std::fs::{self, File};
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use mayfly_chunks::{Manifest, Store};
use mayfly_ledger::Connection;
use mayfly_types::{ByteCount, OrgId};

use crate::archive::{self, Entries, Header};
use crate::backup::End;
use crate::catalogue::{self, Class, State, select};
use crate::{Rule, volumes};

/// Of the manifest of the largest disk, and of `end.json`.
const MAX_ENTRY_BYTES: u64 = 1 << 30;

/// What has expired since the backup may be the very thing that it is restored for.
const REPRIEVE: std::time::Duration = std::time::Duration::from_secs(7 * 24 * 3600);

/// An id from the archive becomes part of a path.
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
    fs::create_dir_all(data.join(volumes::DIRECTORY))?;
    let end: End = archive::read(source, |header, entries| {
        let Header::Backup = header else { bail!("it is an export, not a backup") };
        unpack_file(entries, "ledger", ledger)?;
        while let Some(id) = id_after(&entries.peek()?, "volumes/")? {
            unpack_file(entries, &format!("volumes/{id}"), &volumes::path(data, &id))?;
        }
        while let Some(scope) = id_after(&entries.peek()?, "store/")? {
            let hold = store.hold(&OrgId::from(scope.clone()));
            let mut intake = hold.intake();
            while let Some((name, bytes)) = entries.under(&format!("store/{scope}/"), MAX_ENTRY_BYTES)? {
                match name.starts_with("chunks/") {
                    true => intake.chunk(&bytes)?,
                    false => intake.manifest(&Manifest::decode(&bytes).map_err(anyhow::Error::msg)?),
                };
            }
            intake.finish()?;
        }
        Ok(serde_json::from_slice(&entries.take("end.json", MAX_ENTRY_BYTES)?)?)
    })?;

    let db = Connection::open(ledger)?;
    let format: u32 = db.pragma_query_value(None, "user_version", |row| row.get(0))?;
    ensure!(format <= mayfly_ledger::FORMAT, "it was made by a later version of Mayfly");
    let reprieve = jiff::Timestamp::now() + REPRIEVE;
    db.execute_batch("BEGIN; UPDATE store_references SET remote = 0")?;
    for mut item in select(&db, "state = 'ready'", [])? {
        item.remote = None;
        if item.expires_at().is_some_and(|at| at < reprieve) {
            item.term.rule = Rule::At(reprieve);
        }
        if end.writes.contains_key(&item.id) {
            item.space.cover(&fs::metadata(volumes::path(data, &item.id))?);
        }
        item.space.writes = end.writes.get(&item.id).copied().unwrap_or_default();
        if !end.deleted.contains(&item.id) {
            store.hold(&item.org).size(&item.files()).with_context(|| format!("{} is not whole", item.name))?;
        }
        item.update(&db)?;
    }
    for id in &end.deleted {
        catalogue::amend(&db, id, |item| match item.class {
            Class::Hibernated => item.term.rule = Rule::At(item.created_at),
            Class::Snapshot | Class::Volume | Class::Template => item.state = State::Deleting,
        })?;
    }
    Ok(db.execute_batch("COMMIT").map(|()| db)?)
}
