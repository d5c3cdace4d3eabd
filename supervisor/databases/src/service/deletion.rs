//! The one way out for a database: on request, at its expiry, with its sandbox, or after a create that failed.

use std::sync::Arc;

use mayfly_catalog::{Class, Item};
use mayfly_ledger::Connection;
use mayfly_sandbox::Sandboxes;
use mayfly_tenancy::Caller;
use mayfly_tenancy::events::Act;
use mayfly_types::{Code, DatabaseDeletion, DatabaseReceipt, KeyId, Outcome, Reason, ResourceOutcome, Result};
use mayfly_util::detached;
use serde_json::json;

use crate::db::{databases, roles};
use crate::model::record::{Record, State};
use crate::service::databases::{Databases, Parts};

fn released(kind: &str, name: &str) -> ResourceOutcome {
    ResourceOutcome { kind: kind.into(), name: name.into(), outcome: Outcome::Released, error: None, under_way: false }
}

impl Databases {
    /// Says what a deletion would take with it, and what it would leave.
    pub async fn deletion(&self, caller: &Caller, named: &str) -> Result<DatabaseDeletion> {
        let record = self.find_own(caller, named).await?;
        let Parts { volume, backups } = Parts::of(self.items(&record.id).await?);
        let connections = self.servers.entry(&record.id).condition(&record).connections;
        let reader = caller.clone();
        let read = move |db: &Connection| {
            let mut branches = databases::of_org(db, &record.org)?;
            branches.retain(|other| other.cloned_from.as_ref() == Some(&record.id) && other.is_visible_to(&reader));
            Ok(DatabaseDeletion {
                held_bytes: volume.map(|volume| volume.held).unwrap_or_default(),
                backups: backups.iter().rev().map(Item::describe_backup).collect(),
                connections,
                sandboxes: roles::of_database(db, &record.id)?.into_iter().map(|role| role.sandbox).collect(),
                branches: branches.into_iter().map(|branch| branch.id).collect(),
            })
        };
        Ok(self.ledger.read(read).await?)
    }

    /// Returns once all of a database is confirmed gone. If something is not, this fails, and it is tried again.
    pub async fn delete(self: &Arc<Self>, caller: &Caller, named: &str) -> Result<DatabaseReceipt> {
        let record = self.find_own(caller, named).await?;
        if let Some(sandbox) = &record.sandbox {
            let why = format!("database {} is the own branch of sandbox {sandbox}: destroy that", record.called());
            return Err(Code::Conflict.with(why));
        }
        let databases = self.clone();
        let actor = caller.key.id.clone();
        detached(async move {
            let _operating = databases.operations.lock(&record.id).await;
            databases.dispose(&record, Some(actor)).await
        })
        .await
    }

    /// Releases all that a database has, and then removes it. The caller must hold its lock in `operations`.
    pub(crate) async fn dispose(&self, record: &Record, actor: Option<KeyId>) -> Result<DatabaseReceipt> {
        let id = record.id.clone();
        let mark = move |db: &Connection| databases::amend(db, &id, |record| record.state = State::Deleting);
        let record = self.ledger.write_even_if_full("database_deleting", mark).await?;

        let mut resources = self.end_server(&record.id).await;
        let mut manager = self.tenancy.manager_of(record.whose()).await?;
        manager.key.id = actor.clone().unwrap_or(manager.key.id);
        // The volume goes first, since no backup can be added once it has.
        for class in [Class::Volume, Class::Snapshot] {
            resources.extend(self.delete_parts(&manager, &record, class).await?);
        }
        resources.push(released("password", &record.id));

        let act = Act { org: record.org.clone(), actor, at: self.now() };
        let conclude = move |db: &Connection| {
            databases::remove(db, &record.id)?;
            let cost_micros = Sandboxes::cost_of_purpose(db, &record.org, &record.id)?;
            let receipt =
                DatabaseReceipt { id: record.id, name: record.name, deleted_at: act.at, cost_micros, resources };
            act.record(db, "database.destroyed", &receipt.id, json!(receipt))?;
            Ok(receipt)
        };
        let receipt = self.ledger.write_even_if_full("database_deleted", conclude).await?;
        self.servers.forget(&receipt.id);
        Ok(receipt)
    }

    /// Cuts the sessions, and ends the sandbox. One that survives keeps the volume attached, so the deletion then fails.
    async fn end_server(&self, id: &str) -> Vec<ResourceOutcome> {
        let entry = self.servers.entry(id);
        entry.close_sessions(None);
        let running = entry.server().map(|server| released("sandbox", server.sandbox.id().as_str()));
        // A start that is under way holds the lock until its sandbox ends.
        self.sandboxes.close_internal_as(id, Reason::Requested).await;
        let _changing = entry.changing.lock().await;
        self.servers.kill(id, &entry).await;
        running.into_iter().collect()
    }

    async fn delete_parts(&self, manager: &Caller, record: &Record, class: Class) -> Result<Vec<ResourceOutcome>> {
        let mut gone = Vec::new();
        let mut causes = Vec::new();
        for item in self.items(&record.id).await?.into_iter().filter(|item| item.class == class) {
            let kind = if class == Class::Volume { "volume" } else { "backup" };
            let outcome = self.sandboxes.delete(manager, class, &item.name, false).await;
            // It may have expired meanwhile.
            let is_left = outcome.is_err() && self.items(&record.id).await?.iter().any(|left| left.id == item.id);
            match outcome {
                Err(error) if is_left => causes.push(format!("{kind} {}: {error}", item.name)),
                _ => gone.push(released(kind, &item.name)),
            }
        }
        if !causes.is_empty() {
            let what = format!("database {} is not gone yet, and its deletion is tried again", record.called());
            return Err(Code::Draining.with(format!("{what}: {}", causes.join("; "))));
        }
        Ok(gone)
    }
}
