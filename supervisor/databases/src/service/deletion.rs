//! The one way out for a database: on request, at its expiry, with its sandbox, or after a create that failed.

use std::sync::Arc;

use mayfly_catalog::{Class, Item};
use mayfly_ledger::Connection;
use mayfly_sandbox::Sandboxes;
use mayfly_tenancy::Caller;
use mayfly_tenancy::events::Act;
use mayfly_types::{Code, DatabaseDeletion, DatabaseReceipt, KeyId, Outcome, ResourceOutcome, Result, Status};
use mayfly_util::detached;
use serde_json::json;

use crate::db::{databases, roles};
use crate::model::record::{Part, Record, State};
use crate::service::databases::{Databases, Parts};

/// What one attempt at a deletion has achieved.
#[derive(Default)]
struct Progress {
    released: Vec<Part>,
    /// Why each part that is left is not gone.
    survivors: Vec<String>,
}

impl Progress {
    fn note(&mut self, kind: &str, name: &str, survival: Option<String>) {
        match survival {
            None => self.released.push(Part { kind: kind.into(), name: name.into() }),
            Some(cause) => self.survivors.push(format!("{kind} {name}: {cause}")),
        }
    }
}

fn receipt_line(Part { kind, name }: Part) -> ResourceOutcome {
    ResourceOutcome { kind, name, outcome: Outcome::Released, error: None, under_way: false }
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

        let mut progress = Progress { released: record.released.clone(), survivors: Vec::new() };
        for sandbox in self.servers.kill(&record.id).await {
            let survival = (sandbox.status != Status::Destroyed).then(|| "its receipt says what is left".into());
            progress.note("sandbox", sandbox.id.as_str(), survival);
        }
        let mut manager = self.tenancy.manager_of(record.whose()).await?;
        manager.key.id = actor.clone().unwrap_or(manager.key.id);
        // The volume goes first, since no backup can be added once it has.
        for class in [Class::Volume, Class::Snapshot] {
            self.delete_parts(&manager, &record, class, &mut progress).await?;
        }
        if !progress.survivors.is_empty() {
            let what = format!("database {} is not gone yet, and its deletion is tried again", record.called());
            let keep =
                move |db: &Connection| databases::amend(db, &record.id, |record| record.released = progress.released);
            self.ledger.write_even_if_full("database_deleting", keep).await?;
            return Err(Code::Draining.with(format!("{what}: {}", progress.survivors.join("; "))));
        }
        progress.note("password", &record.id, None);
        let resources = progress.released.into_iter().map(receipt_line).collect();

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

    async fn delete_parts(
        &self,
        manager: &Caller,
        record: &Record,
        class: Class,
        progress: &mut Progress,
    ) -> Result<()> {
        let kind = if class == Class::Volume { "volume" } else { "backup" };
        for item in self.items(&record.id).await?.into_iter().filter(|item| item.class == class) {
            let failure = self.sandboxes.delete(manager, class, &item.name, false).await.err();
            // It may have expired meanwhile.
            let is_left = failure.is_some() && self.items(&record.id).await?.iter().any(|left| left.id == item.id);
            progress.note(kind, &item.name, failure.filter(|_| is_left).map(|error| error.to_string()));
        }
        Ok(())
    }
}
