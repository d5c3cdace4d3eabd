//! Files for runs and from them. Each is sealed, with its name, under a key that its deletion destroys.

use std::time::Duration;

use jiff::Timestamp;
use mayfly_ledger::vault::Vault;
use mayfly_ledger::{Connection, Json, Time, change, rows};
use mayfly_tenancy::{Caller, IdempotencyKey};
use mayfly_types::{ByteCount, Code, Error, Keep, OrgId, Result, RunFile, UploadFile, limits, new_id};

use crate::Runs;
use crate::journal::Journal;

const MAX_NAME_BYTES: usize = 1024;

pub fn check_name(name: &str) -> Result<()> {
    limits::filled("a file's name", name, MAX_NAME_BYTES)?;
    let is_odd = |part: &str| matches!(part, "" | "." | "..") || part.len() > 255;
    match name.split('/').any(is_odd) || name.contains(|c: char| c.is_control() || c == '\\') {
        true => Err(Error::invalid(format!("{:?} is not a plain relative path", format!("{name:.200}")))),
        false => Ok(()),
    }
}

pub fn delete_where(
    db: &Connection,
    condition: &str,
    parameters: impl rusqlite::Params,
) -> mayfly_ledger::Result<bool> {
    let ids: Vec<String> =
        rows(db, &format!("DELETE FROM files WHERE {condition} RETURNING id"), parameters, |row| row.get(0))?;
    ids.iter().try_for_each(|id| Vault::destroy_key(db, id)).map(|()| !ids.is_empty())
}

/// Each with whether it can be read only once.
fn select(
    db: &Connection,
    vault: &Vault,
    condition: &str,
    parameters: impl rusqlite::Params,
) -> mayfly_ledger::Result<Vec<(RunFile, bool)>> {
    let sql = format!("SELECT id, sealed, is_once FROM files WHERE {condition}");
    let found = rows(db, &sql, parameters, |row| Ok((row.get::<_, String>(0)?, row.get(1)?, row.get(2)?)))?;
    found.into_iter().map(|(id, Json(sealed), is_once)| Ok((vault.open(db, &id, &sealed)?, is_once))).collect()
}

fn no_such_file(id: &str) -> Error {
    Code::NotFound.with(format!("there is no file {:?}", format!("{id:.64}")))
}

fn find(db: &Connection, vault: &Vault, org: &OrgId, id: &str) -> mayfly_ledger::Result<(RunFile, bool)> {
    Ok(select(db, vault, "id = ? AND org = ?", [id, org.as_str()])?.pop().ok_or_else(|| no_such_file(id))?)
}

impl Runs {
    pub(crate) fn retention(&self) -> Duration {
        Duration::from_secs_f64(self.host.config.keep_runs_days * 86_400.0)
    }

    fn new_file(&self, caller: &Caller, name: String, content: &[u8], expires_at: Option<Timestamp>) -> RunFile {
        let id = new_id("file");
        let size_bytes = ByteCount(content.len() as u64);
        RunFile { id, name, size_bytes, run: None, owner: caller.name(), created_at: self.host.now(), expires_at }
    }

    async fn store(
        &self,
        org: &OrgId,
        file: RunFile,
        content: Vec<u8>,
        is_once: bool,
        idempotency_key: IdempotencyKey,
    ) -> Result<RunFile> {
        // The ledger's log has it too, for a while.
        self.host.catalog.require_room(ByteCount(2 * file.size_bytes.0))?;
        let org = org.clone();
        let vault = self.host.vault.clone();
        let insert = move |db: &Connection| {
            let held = "SELECT count(*), coalesce(sum(size), 0) FROM files WHERE org = ?";
            let (count, bytes): (i64, i64) =
                db.query_row(held, [org.as_str()], |row| Ok((row.get(0)?, row.get(1)?)))?;
            if count as usize >= limits::FILES_PER_ORG || bytes as usize + content.len() > limits::FILE_BYTES_PER_ORG {
                let count = limits::FILES_PER_ORG;
                let most = ByteCount(limits::FILE_BYTES_PER_ORG as u64);
                return Err(Code::Conflict
                    .with(format!("an organization can keep {count} files, of {most} in all: delete some"))
                    .into());
            }
            let described = Json(vault.seal(db, &file.id, &file)?);
            let sealed = vault.seal_bytes(db, &file.id, &content)?;
            let row = (
                &file.id,
                org.as_str(),
                &file.run,
                is_once,
                content.len() as i64,
                file.expires_at.map(Time),
                described,
            );
            change(db, "INSERT INTO files VALUES (?, ?, ?, ?, ?, ?, ?)", row)?;
            change(db, "INSERT INTO file_contents VALUES (?, ?)", (&file.id, sealed))?;
            idempotency_key.remember(db, file)
        };
        let file = self.host.ledger.write("file", insert).await?;
        self.nudges.send_replace(());
        Ok(file)
    }

    pub async fn upload(
        &self,
        caller: &Caller,
        UploadFile { name, expires_at }: UploadFile,
        content: Vec<u8>,
        idempotency_key: IdempotencyKey,
    ) -> Result<RunFile> {
        check_name(&name)?;
        Keep { owner: None, expires_at }.validate(self.host.now())?;
        let file =
            self.new_file(caller, name, &content, expires_at.unwrap_or(Some(self.host.now() + self.retention())));
        self.store(&caller.org.id, file, content, false, idempotency_key).await
    }

    pub(crate) async fn keep_output(
        &self,
        caller: &Caller,
        journal: &Journal,
        name: String,
        content: Vec<u8>,
    ) -> Result<RunFile> {
        let brief = Duration::from_secs(self.host.config.zero_retention_output_seconds);
        let expires_at = self.host.now() + if journal.is_zero_retention { brief } else { self.retention() };
        let file = RunFile { run: Some(journal.id.clone()), ..self.new_file(caller, name, &content, Some(expires_at)) };
        self.store(&journal.org, file, content, journal.is_zero_retention, IdempotencyKey::default()).await
    }

    /// Newest first. A zero-retention run's are named only in its output.
    pub async fn files(&self, caller: &Caller) -> Result<Vec<RunFile>> {
        let org = caller.org.id.clone();
        let vault = self.host.vault.clone();
        let read =
            move |db: &Connection| select(db, &vault, "org = ? AND NOT is_once ORDER BY rowid DESC", [org.as_str()]);
        Ok(self.host.ledger.read(read).await?.into_iter().map(|(file, _)| file).collect())
    }

    pub(crate) async fn describe_file(&self, org: &OrgId, id: String) -> Result<(RunFile, bool)> {
        let org = org.clone();
        let vault = self.host.vault.clone();
        Ok(self.host.ledger.read(move |db| find(db, &vault, &org, &id)).await?)
    }

    /// A zero-retention run's is deleted by this.
    pub async fn read_file(&self, org: &OrgId, id: String) -> Result<(RunFile, Vec<u8>)> {
        let own = org.clone();
        let vault = self.host.vault.clone();
        let read = move |db: &Connection| {
            let (file, is_once) = find(db, &vault, &own, &id)?;
            let sealed: Vec<u8> =
                db.query_row("SELECT sealed FROM file_contents WHERE id = ?", [&id], |row| row.get(0))?;
            Ok((file, is_once, vault.open_bytes(db, &id, &sealed)?))
        };
        let (file, is_once, content) = self.host.ledger.read(read).await?;
        if is_once {
            self.delete_file(org, file.id.clone()).await?;
        }
        Ok((file, content))
    }

    pub async fn delete_file(&self, org: &OrgId, id: String) -> Result<()> {
        let org = org.clone();
        let delete = move |db: &Connection| {
            Ok(delete_where(db, "id = ? AND org = ?", [&id, org.as_str()])?
                .then_some(())
                .ok_or_else(|| no_such_file(&id))?)
        };
        self.host.ledger.write_even_if_full("file_deleted", delete).await?;
        self.nudges.send_replace(());
        Ok(())
    }

    /// Frees the room of one that has been deleted. Its key has gone already.
    pub(crate) async fn erase_one(&self) -> Result<()> {
        self.host.catalog.require_room(ByteCount(limits::FILE_BYTES as u64))?;
        let erase = |db: &Connection| {
            let first = "id = (SELECT min(id) FROM deleted_files)";
            change(db, &format!("DELETE FROM file_contents WHERE {first}"), [])?;
            change(db, &format!("DELETE FROM deleted_files WHERE {first}"), []).map(drop)
        };
        Ok(self.host.ledger.write("contents.expiry", erase).await?)
    }
}
