//! Takes, lists and deletes backups. The catalog expires them, and moves them to the bucket.

use std::sync::Arc;
use std::time::Duration;

use mayfly_catalog::{BackupOrder, Class, Item};
use mayfly_ledger::Connection;
use mayfly_tenancy::events::Act;
use mayfly_tenancy::{Caller, IdempotencyKey};
use mayfly_types::{Code, CreateDatabaseBackup, DatabaseBackup, Keep, Result};
use mayfly_util::detached;
use serde_json::json;

use crate::db::databases;
use crate::model::record::Record;
use crate::service::databases::{Databases, Parts};

/// How soon a scheduled backup that has failed is tried again, unless the next is due sooner.
const RETRY_AFTER: Duration = Duration::from_secs(1800);

impl Databases {
    pub async fn back_up(
        self: &Arc<Self>,
        caller: &Caller,
        named: &str,
        CreateDatabaseBackup { expires_at }: CreateDatabaseBackup,
        idempotency_key: IdempotencyKey,
    ) -> Result<DatabaseBackup> {
        let record = self.find_own(caller, named).await?;
        let manager = self.manager_for(caller, &record).await?;
        let keep = Keep { owner: None, expires_at };
        let databases = self.clone();
        detached(async move { databases.take_backup(&manager, &record, keep, idempotency_key).await }).await
    }

    async fn take_backup(
        &self,
        manager: &Caller,
        record: &Record,
        keep: Keep,
        idempotency_key: IdempotencyKey,
    ) -> Result<DatabaseBackup> {
        let order = BackupOrder {
            volume: self.volume(record).await?,
            keep_seconds: record.settings.keep_backups_seconds,
            keep,
            platform: self.sandboxes.platform(),
            idempotency_key,
        };
        self.servers.checkpoint(&record.id).await;
        self.catalog.back_up_database(manager, order, self.sandboxes.allowance(manager), &*self.sandboxes).await
    }

    /// Takes a backup that is due, and records when the next one is. A failure is shown with the database.
    pub(crate) async fn take_scheduled_backup(&self, record: Record) -> Result<()> {
        let manager = self.tenancy.manager_of(record.whose()).await?;
        let taken = self.take_backup(&manager, &record, Keep::default(), IdempotencyKey::default()).await;

        let act = Act::by_supervisor(record.org, self.now());
        let error = taken.err().map(|error| error.to_string());
        let note = move |db: &Connection| {
            if databases::by_id(db, &record.id)?.is_none() {
                return Ok(());
            }
            if let Some(error) = &error {
                act.record(db, "database.backup_failed", &record.id, json!({"error": error}))?;
            }
            databases::amend(db, &record.id, |record| {
                record.schedule_backup(act.at);
                if error.is_some() {
                    record.next_backup_at = record.next_backup_at.map(|next| next.min(act.at + RETRY_AFTER));
                }
                record.backup_error = error;
            })?;
            Ok(())
        };
        Ok(self.ledger.write_even_if_full("backup_scheduled", note).await?)
    }

    /// Lists a database's backups, newest first.
    pub async fn backups(&self, caller: &Caller, named: &str) -> Result<Vec<DatabaseBackup>> {
        let record = self.find(caller, named).await?;
        let Parts { backups, .. } = Parts::of(self.items(&record.id).await?);
        Ok(backups.iter().rev().map(Item::describe_backup).collect())
    }

    pub async fn delete_backup(&self, caller: &Caller, named: &str, backup: &str) -> Result<()> {
        let record = self.find_own(caller, named).await?;
        let items = self.items(&record.id).await?;
        if !items.iter().any(|item| item.class == Class::Snapshot && item.name == backup) {
            return Err(Code::NotFound.with(format!("database {} has no backup {backup:?}", record.called())));
        }
        let manager = self.manager_for(caller, &record).await?;
        self.sandboxes.delete(&manager, Class::Snapshot, backup, false).await
    }
}
