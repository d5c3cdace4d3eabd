//! Sandboxes in the ledger.

use jiff::Timestamp;
use mayfly_catalog::Environment;
use mayfly_chunks::{Digest, Root};
use mayfly_ledger::vault::{Sealed, Vault};
use mayfly_ledger::{Connection, Json, Result, Time, change, resource, rows};
use mayfly_net::Traffic;
use mayfly_types::config::Config;
use mayfly_types::platform::Software;
use mayfly_types::{Accelerator, Kept, KeyId, MachineId, OrgId, Reason, Receipt, Sandbox, SandboxId, Status, Usage};
use serde::{Deserialize, Serialize};

use crate::host::external;
use crate::host::context::Host;
use crate::machine::plan::Plan;
use crate::model::accumulator::{Reading, Tally};
use crate::db::usage::{self, Spender};

#[derive(Clone, Serialize, Deserialize)]
pub struct Record {
    /// Its status here is `creating`, `running` or `hibernated`; `paused` and an `Ending` override it.
    pub sandbox: Sandbox,
    pub key: KeyId,
    pub machine: MachineId,
    pub traffic_before: Traffic,
    /// What its machine used while it was a spare.
    #[serde(default)]
    pub cpu_ms_before: u64,
    pub host_boot_id: String,
    /// The values of `secret_env`, kept only to mask them in the console log.
    pub secrets: Option<Sealed>,
    /// The stored reply to its create, once there is one.
    pub reply: Option<String>,
    /// `env` and `secret_env`, for a cold boot and for what is made from it.
    pub variables: Option<Sealed>,
    pub origin: Option<Origin>,
    /// While it is paused: whether its guest had flushed.
    pub paused: Option<bool>,
    /// When it last woke, and what it had used by then.
    pub woken: Option<(Timestamp, Usage)>,
    /// While it is hibernated.
    #[serde(default)]
    pub console_tail: String,
}

/// What a machine was started from.
#[derive(Clone, Serialize, Deserialize)]
pub struct Origin {
    /// The root, the kernel and the initramfs.
    pub boot: [Digest; 3],
    /// Whether those are sure to be in the store.
    pub is_stored: bool,
    /// None if it booted.
    pub memory: Option<Digest>,
    pub software: Software,
    pub accelerator: Accelerator,
}

impl Record {
    pub fn new(sandbox: Sandbox, key: KeyId, plan: &Plan, host: &Host) -> Self {
        Self {
            sandbox,
            key,
            machine: plan.id.clone(),
            traffic_before: plan.traffic_before,
            cpu_ms_before: 0,
            host_boot_id: host.boot_id.clone(),
            secrets: None,
            reply: None,
            variables: None,
            origin: None,
            paused: None,
            woken: None,
            console_tail: String::new(),
        }
    }

    pub fn status(&self) -> Status {
        if self.paused.is_some() { Status::Paused } else { self.sandbox.status }
    }

    pub fn seal(
        &mut self,
        db: &Connection,
        vault: &Vault,
        Environment { variables, secrets }: &Environment,
    ) -> Result<()> {
        let id = self.sandbox.id.as_str();
        self.secrets = (!secrets.is_empty()).then(|| vault.seal(db, id, secrets)).transpose()?;
        self.variables = (!variables.is_empty()).then(|| vault.seal(db, id, variables)).transpose()?;
        Ok(())
    }

    pub async fn environment(&self, host: &Host) -> Result<Environment> {
        let vault = host.vault.clone();
        let Self { sandbox, secrets, variables, .. } = self.clone();
        let open = move |db: &Connection| {
            let variables = variables.map(|sealed| vault.open(db, sandbox.id.as_str(), &sealed)).transpose()?;
            let secrets = secrets.map(|sealed| vault.open(db, sandbox.id.as_str(), &sealed)).transpose()?;
            Ok(Environment { variables: variables.unwrap_or_default(), secrets: secrets.unwrap_or_default() })
        };
        host.ledger.read(open).await
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Ending {
    pub reason: Reason,
    pub console_tail: String,
    pub notes: Vec<String>,
    #[serde(default)]
    pub kept: Vec<Kept>,
}

pub struct Row {
    pub org: OrgId,
    pub record: Record,
    pub tally: Tally,
    /// `None` if a call was under way.
    pub idle_since: Option<Timestamp>,
    pub ending: Option<(Ending, Timestamp)>,
    pub confirmed_at: Option<Timestamp>,
}

fn row(row: &rusqlite::Row<'_>) -> rusqlite::Result<Row> {
    let time = |column| row.get::<_, Option<Time>>(column).map(|time| time.map(|Time(time)| time));
    Ok(Row {
        org: row.get::<_, String>("org")?.into(),
        record: row.get::<_, Json<_>>("record")?.0,
        tally: row.get::<_, Json<_>>("tally")?.0,
        idle_since: time("idle_since")?,
        ending: row.get::<_, Option<Json<_>>>("ending")?.map(|Json(ending)| ending).zip(time("ended_at")?),
        confirmed_at: time("confirmed_at")?,
    })
}

pub fn insert(db: &Connection, org: &OrgId, record: &Record) -> Result<()> {
    let Sandbox { id, created_at, metadata, .. } = &record.sandbox;
    usage::label(db, id.as_str(), metadata)?;
    let sql = "INSERT INTO sandboxes (id, org, record, tally, idle_since) VALUES (?, ?, ?, ?, ?)";
    change(db, sql, (id.as_str(), org.as_str(), Json(record), Json(Tally::starting(*created_at)), Time(*created_at)))
        .map(drop)
}

pub fn update(db: &Connection, record: &Record) -> Result<()> {
    change(db, "UPDATE sandboxes SET record = ? WHERE id = ?", (Json(record), record.sandbox.id.as_str())).map(drop)
}

pub fn set_idle_since(db: &Connection, id: &SandboxId, since: Option<Timestamp>) -> Result<()> {
    change(db, "UPDATE sandboxes SET idle_since = ? WHERE id = ?", (since.map(Time), id.as_str())).map(drop)
}

/// The sandbox's totals and the bill change in one commit. After the end, no reading is taken.
pub fn add_reading(db: &Connection, id: &SandboxId, reading: &Reading, prices: &Config, at: Timestamp) -> Result<()> {
    let Some(mut row) = find(db, id.as_str())?.filter(|row| row.ending.is_none()) else { return Ok(()) };
    let added = row.tally.advance(reading, prices);
    usage::add(db, Spender { org: &row.org, subject: id.as_str(), key: Some(&row.record.key) }, at, added)?;
    change(db, "UPDATE sandboxes SET tally = ? WHERE id = ?", (Json(row.tally), id.as_str())).map(drop)
}

pub fn end(db: &Connection, id: &SandboxId, ending: &Ending, at: Timestamp) -> Result<()> {
    let sql = "UPDATE sandboxes SET ending = ?, ended_at = ? WHERE id = ? AND ending IS NULL";
    change(db, sql, (Json(ending), Time(at), id.as_str())).map(drop)
}

/// Takes something off the list of what an ended sandbox left.
pub fn unkeep(db: &Connection, id: &SandboxId, name: &str) -> Result<()> {
    let Some((mut ending, _)) = find(db, id.as_str())?.and_then(|row| row.ending) else { return Ok(()) };
    ending.kept.retain(|kept| kept.name != name);
    change(db, "UPDATE sandboxes SET ending = ? WHERE id = ?", (Json(ending), id.as_str())).map(drop)
}

/// The files that running sandboxes were started from. Their kernel may be in the store though their root is not.
pub fn origins(db: &Connection, stores_kernel: bool) -> Result<Vec<Root>> {
    let root = |Row { org, record, .. }| {
        let Origin { boot, is_stored, memory, .. } = record.origin?;
        let [root, kernel @ ..] = boot;
        let stores_kernel = stores_kernel || is_stored;
        let files = is_stored.then_some(root).into_iter().chain(kernel.into_iter().filter(|_| stores_kernel));
        let files = files.chain(memory).collect();
        Some(Root { name: record.sandbox.id.to_string(), scope: org, files, is_remote: false })
    };
    Ok(unconfirmed(db)?.into_iter().filter(|row| row.ending.is_none()).filter_map(root).collect())
}

/// Also makes all its secrets unreadable.
pub fn confirm(db: &Connection, id: &SandboxId, at: Timestamp) -> Result<()> {
    Vault::destroy_key(db, id.as_str())?;
    change(db, "UPDATE sandboxes SET confirmed_at = ? WHERE id = ?", (Time(at), id.as_str())).map(drop)
}

/// Deletes up to `most` receipts that were confirmed before `cutoff`, and tells whether there were any.
pub fn expire(db: &Connection, cutoff: Timestamp, most: u32) -> Result<bool> {
    let sql =
        "DELETE FROM sandboxes WHERE id IN (SELECT id FROM sandboxes WHERE confirmed_at < ? LIMIT ?) RETURNING id";
    let ids: Vec<String> = rows(db, sql, (Time(cutoff), most), |row| row.get(0))?;
    ids.iter()
        .try_for_each(|id| resource::forget(db, id).and_then(|()| usage::unlabel(db, id)))
        .map(|()| !ids.is_empty())
}

pub fn find(db: &Connection, id: &str) -> Result<Option<Row>> {
    Ok(rows(db, "SELECT * FROM sandboxes WHERE id = ?", [id], row)?.pop())
}

pub fn unconfirmed(db: &Connection) -> Result<Vec<Row>> {
    rows(db, "SELECT * FROM sandboxes WHERE confirmed_at IS NULL", [], row)
}

/// Up to `limit` of an organization's ended sandboxes, in the order of ending, from just past `after`.
pub fn ended(db: &Connection, org: &OrgId, after: &(i64, String), until: i64, limit: u32) -> Result<Vec<Row>> {
    let sql = "SELECT * FROM sandboxes WHERE org = ? AND (ended_at, id) > (?, ?) AND ended_at < ? ORDER BY ended_at, id LIMIT ?";
    rows(db, sql, (org.as_str(), after.0, &after.1, until, limit), row)
}

impl Row {
    /// `None` until the sandbox has ended.
    pub fn receipt(self, db: &Connection) -> Result<Option<Receipt>> {
        let Some((Ending { reason, console_tail, notes, kept }, ended_at)) = self.ending else { return Ok(None) };
        let Sandbox { id, template, metadata, created_at, .. } = self.record.sandbox;
        let mut resources = resource::outcomes(db, id.as_str())?;
        resources.sort_by_key(|resource| resource.kind == external::KIND);
        Ok(Some(Receipt {
            resources,
            status: if self.confirmed_at.is_some() { Status::Destroyed } else { Status::Draining },
            confirmed_at: self.confirmed_at,
            kept,
            usage: self.tally.metrics.usage,
            guest: self.tally.metrics.guest,
            id,
            reason,
            template,
            metadata,
            created_at,
            ended_at,
            console_tail,
            notes,
        }))
    }
}
