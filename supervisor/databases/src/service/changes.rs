//! What is done to a database that exists: its settings, its password, its sleep and its seed.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::{Stream, StreamExt};
use mayfly_catalog::Class;
use mayfly_ledger::Connection;
use mayfly_tenancy::events::Act;
use mayfly_tenancy::{Caller, Tenancy};
use mayfly_types::{ChangeDatabase, ChangeVolume, Code, Database, Describe, Keep, Reason, Result, limits};
use mayfly_util::detached;
use serde_json::json;

use crate::db::databases;
use crate::model::record::{Credentials, Record};
use crate::model::settings::Settings;
use crate::service::databases::{Databases, Parts};
use crate::service::queries::Endpoint;

impl Databases {
    pub async fn change(
        self: &Arc<Self>,
        caller: &Caller,
        named: &str,
        change: ChangeDatabase,
        endpoint: Endpoint,
    ) -> Result<Database> {
        let id = self.find_own(caller, named).await?.id;
        caller.check_new_owner(change.owner.as_deref())?;
        Keep { owner: change.owner.clone(), expires_at: change.expires_at }.validate(self.now())?;

        let databases = self.clone();
        let actor = caller.clone();
        let changed = id.clone();
        detached(async move {
            let _operating = databases.operations.lock(&changed).await;
            let before = databases.record(&changed).await?;
            let after = databases.apply(&actor, before.clone(), change).await?;
            if !after.is_awake {
                return Ok(());
            }
            let started = databases.start_for_request(&changed).await;
            if started.is_err() && before.settings.shape() != after.settings.shape() {
                let Settings { cpu, memory_mb, .. } = before.settings;
                let earlier = Settings { cpu, memory_mb, ..after.settings.clone() };
                databases.commit_change(after, earlier, None).await?;
                databases.start_for_request(&changed).await?;
                return started.describe("it keeps its earlier `cpu` and `memory_mb`");
            }
            started
        })
        .await?;
        self.get(caller, &id, endpoint).await
    }

    async fn apply(&self, caller: &Caller, record: Record, change: ChangeDatabase) -> Result<Record> {
        let id = &record.id.clone();
        record.require_present()?;
        if let Some(sandbox) = record.sandbox.as_ref().filter(|_| change.expires_at.is_some() || change.owner.is_some())
        {
            let why = format!("it is the own branch of sandbox {sandbox}, and ends with that: take a branch of it");
            return Err(Code::Conflict.with(why));
        }
        let settings = record.settings.changed(&change)?;
        self.sandboxes.require_possible(&caller.org, settings.shape())?;

        // The lock keeps a connection from starting the server again before the change is on record.
        let entry = self.servers.entry(id);
        let mut _changing = None;
        if record.settings.needs_restart_for(&settings) {
            _changing = Some(self.servers.lock_to_stop(id, &entry).await);
            self.servers.stop(id, &entry, Reason::Requested).await;
        }
        self.change_parts(caller, &record, &change).await?;
        let changed = self.commit_change(record, settings, change.owner).await?;
        entry.set_idle_limit(changed.idle_limit());
        Ok(changed)
    }

    async fn change_parts(&self, caller: &Caller, record: &Record, change: &ChangeDatabase) -> Result<()> {
        let manager = self.manager_for(caller, record).await?;
        let owner = change.owner.clone();
        let of_volume = ChangeVolume { size_mb: change.storage_mb, owner, expires_at: change.expires_at };
        self.catalog.change_volume(&manager, record.id.clone(), of_volume, self.sandboxes.allowance(&manager)).await?;
        if change.owner.is_some() {
            for backup in Parts::of(self.items(&record.id).await?).backups {
                let keep = Keep { owner: change.owner.clone(), expires_at: None };
                self.catalog.change_keep(&manager, Class::Snapshot, backup.name, keep).await?;
            }
        }
        Ok(())
    }

    async fn commit_change(&self, before: Record, settings: Settings, owner: Option<String>) -> Result<Record> {
        let vault = self.vault.clone();
        let now = self.now();
        let commit = move |db: &Connection| {
            // A person who has been removed must not get their access back with the database's next owner.
            let mut credentials = None;
            if owner.is_some() && Tenancy::is_removed(db, &before.org, &before.owner)? {
                credentials = Some(vault.seal(db, &before.id, &Credentials::generate())?);
            }
            databases::amend(db, &before.id, |record| {
                let has_new_schedule = record.settings.backup_every_seconds != settings.backup_every_seconds;
                record.is_awake |= settings.always_on;
                record.settings = settings;
                record.owner = owner.unwrap_or(before.owner);
                record.credentials = credentials.unwrap_or(record.credentials.clone());
                if has_new_schedule {
                    record.schedule_backup(now);
                }
            })
        };
        Ok(self.ledger.write("database_changed", commit).await?)
    }

    /// Gives a database a new password, and cuts the sessions that were opened with the old one.
    pub async fn reset_credentials(
        self: &Arc<Self>,
        caller: &Caller,
        named: &str,
        endpoint: Endpoint,
    ) -> Result<Database> {
        let id = self.find_own(caller, named).await?.id;
        let databases = self.clone();
        let act = Act::by(caller, self.now());
        detached(async move {
            let describer = databases.clone();
            let credentials = Credentials::generate();
            let reset = move |db: &Connection| {
                databases::require(db, &id)?.require_present()?;
                let sealed = describer.vault.seal(db, &id, &credentials)?;
                let record = databases::amend(db, &id, |record| record.credentials = sealed)?;
                act.record(db, "database.credentials_reset", &id, json!({}))?;
                describer.describe(db, record, Some(&endpoint))
            };
            let database = databases.ledger.write_even_if_full("database_credentials", reset).await?;
            databases.servers.entry(&database.id).close_sessions(Some(&database.id));
            Ok(database)
        })
        .await
    }

    pub async fn wake(self: &Arc<Self>, caller: &Caller, named: &str, endpoint: Endpoint) -> Result<Database> {
        let id = self.find(caller, named).await?.id;
        self.start_for_request(&id).await?;
        self.get(caller, &id, endpoint).await
    }

    /// Shuts a database down now, which ends its sessions.
    pub async fn hibernate(self: &Arc<Self>, caller: &Caller, named: &str, endpoint: Endpoint) -> Result<Database> {
        let record = self.find_own(caller, named).await?;
        record.require_present()?;
        if record.settings.always_on {
            return Err(Code::Conflict.with(format!("database {} is `always_on`", record.called())));
        }
        let servers = self.servers.clone();
        let id = record.id.clone();
        detached(async move { servers.hibernate(&id).await }).await?;
        self.get(caller, &record.id, endpoint).await
    }

    /// Runs a script in a database, or restores a dump into it.
    pub async fn seed(&self, caller: &Caller, named: &str, contents: impl Stream<Item = Result<Bytes>>) -> Result<()> {
        let record = self.find_own(caller, named).await?;
        let busy = || Code::Conflict.with(format!("database {} is being seeded already", record.called()));
        let seeding = self.seeds.try_lock(&record.id).ok_or_else(busy)?;
        let session = self.servers.entry(&record.id).open_session(&record.id)?;

        let mut bytes = 0;
        let within_limit = contents.map(move |piece| {
            let piece = piece?;
            bytes += piece.len() as u64;
            if bytes > limits::SEED_BYTES {
                return Err(Code::TooLarge.with(format!("the seed is over {} bytes", limits::SEED_BYTES)));
            }
            Ok(piece)
        });
        let server = self.servers.wake(&record.id).await?;
        server.receive_seed(within_limit).await?;
        // The guest goes on if the caller leaves, so the database must stay awake and take no other seed.
        detached(async move {
            let loaded = server.load_seed().await;
            drop((seeding, session));
            loaded
        })
        .await?;

        let act = Act::by(caller, self.now());
        let log = move |db: &Connection| act.record(db, "database.seeded", &record.id, json!({}));
        Ok(self.ledger.write_even_if_full("event", log).await?)
    }

    /// Refuses a failover, which one host cannot make.
    pub async fn fail_over(&self, caller: &Caller, named: &str) -> Result<Database> {
        self.find(caller, named).await?;
        let instead = "a database comes back by itself after a failure, and `from_backup` restores a backup";
        Err(Code::Unsupported.with(format!("`failover` is not served: {instead}")))
    }
}
