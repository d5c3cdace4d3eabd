//! The parts of a managed database: one volume, whose name is the database's id, and backups of that in the store.

use std::fs::File;
use std::sync::Arc;

use mayfly_chunks::sparse;
use mayfly_ledger::Connection;
use mayfly_tenancy::events::Act;
use mayfly_tenancy::{Caller, IdempotencyKey};
use mayfly_types::platform::Platform;
use mayfly_types::{ByteCount, DatabaseBackup, Error, Keep, Location, Mib, Mount, Result, new_id};
use mayfly_util::{allocated_bytes, run_blocking};
use serde_json::json;

use crate::db::items;
use crate::model::contents::Contents;
use crate::model::item::{Allowance, Class, Item};
use crate::model::term::Rule;
use crate::service::attachments::Writers;
use crate::service::catalog::Catalog;
use crate::service::volume_file::{self, measured};

/// The volume of a new database.
pub struct DatabaseVolume {
    pub database: String,
    /// The database's name.
    pub label: Option<String>,
    pub size_mb: Mib,
    pub keep: Keep,
    /// The volume or the backup that it starts as. It must be no larger than `size_mb`.
    pub original: Option<Item>,
}

/// A backup that is to be taken.
pub struct BackupOrder {
    pub volume: Item,
    pub keep_seconds: u64,
    /// An expiry here takes the place of `keep_seconds`.
    pub keep: Keep,
    pub platform: Platform,
    pub idempotency_key: IdempotencyKey,
}

impl Item {
    /// Gives the size of a database's volume, or of the volume that a backup was taken of.
    pub fn database_size(&self) -> Mib {
        let saved = self.contents.as_ref().and_then(|contents| contents.volumes.first());
        saved.map_or(self.space.size_mb, |volume| volume.mount.size_mb)
    }

    pub fn describe_backup(&self) -> DatabaseBackup {
        DatabaseBackup {
            id: self.id.clone(),
            database_id: self.database.clone().unwrap_or_default(),
            created_at: self.created_at,
            expires_at: self.expires_at(),
            held_bytes: self.billed(),
            location: if self.remote.is_some() { Location::Remote } else { Location::Local },
        }
    }
}

impl Catalog {
    /// Lists a database's volume and backups, including those that are being made or deleted, oldest first.
    pub fn parts_of_database(&self, db: &Connection, database: &str) -> mayfly_ledger::Result<Vec<Item>> {
        let parts = items::of_database(db, database)?;
        Ok(parts.into_iter().map(|item| measured(&self.config.data_dir, item)).collect())
    }

    pub async fn create_database_volume(
        self: &Arc<Self>,
        manager: &Caller,
        volume: DatabaseVolume,
        allowance: Allowance,
        writers: Arc<dyn Writers>,
    ) -> Result<()> {
        let DatabaseVolume { database, label, size_mb, keep, original } = volume;
        let mut item = Item::volume(manager, &manager.org, database.clone(), size_mb, keep, self.now())?;
        item.database = Some(database);
        item.label = label;
        item.space.formatted_mb = original.as_ref().map_or(size_mb, |original| original.space.formatted_mb);

        if let Some(source) = original.as_ref().filter(|original| original.class == Class::Volume) {
            self.note_use(&source.org, &source.name).await?;
        }

        let catalog = self.clone();
        let path = volume_file::path(&self.config.data_dir, &item.id);
        let fill = move |file: File| async move {
            match original {
                None => run_blocking(move || volume_file::format(&path, &file, size_mb, None)).await,
                Some(backup) if backup.class == Class::Snapshot => catalog.unpack_backup(&backup, file).await,
                Some(source) => catalog.copy_volume(&source.id, &file, size_mb, &*writers).await.map(drop),
            }
        };
        let act = Act::by(manager, self.now());
        self.make_volume(act, item, None, allowance, IdempotencyKey::default(), fill).await?;
        Ok(())
    }

    /// Writes a backup's volume into an empty file. The backup is fetched first if it is in the bucket.
    async fn unpack_backup(self: &Arc<Self>, backup: &Item, target: File) -> Result<()> {
        let (backup, hold) = self.open_saved(&backup.org, Class::Snapshot, &backup.name).await?;
        let volume = backup.saved()?.disk;
        let disk = self.disk.clone();
        run_blocking(move || {
            // The store's cache and the new volume each get a copy.
            disk.require_room(ByteCount(2 * hold.room_to_unpack(volume)?.0))?;
            let image = hold.image(volume)?;
            Ok::<_, Error>(sparse::copy(&File::open(&image.path)?, &target)?)
        })
        .await
    }

    /// Stores a database's volume as it is at one instant. It shares every unchanged chunk with earlier backups.
    pub async fn back_up_database(
        self: &Arc<Self>,
        manager: &Caller,
        order: BackupOrder,
        allowance: Allowance,
        writers: &dyn Writers,
    ) -> Result<DatabaseBackup> {
        let BackupOrder { mut volume, keep_seconds, keep, platform, idempotency_key } = order;
        let act = Act::by(manager, self.now());
        keep.validate(act.at)?;
        self.admit_snapshot(&volume.org, allowance.clone()).await?;

        let copy = self.store.scratch()?;
        self.copy_volume(&volume.id, &copy, Mib(0), writers).await?;
        volume.space.cover(&copy.metadata()?);

        let _claim = self.disk.claim(ByteCount(allocated_bytes(&copy.metadata()?)))?;
        let writing = self.writing(&volume.org);
        let hold = writing.hold.clone();
        let store = move || {
            let mut intake = hold.intake();
            let file = intake.file(&copy)?;
            Ok::<_, Error>((file, intake.finish()?))
        };
        let (file, added) = run_blocking(store).await.map_err(|error| self.disk.explain(error))?;

        let size_mb = volume.space.size_mb;
        let mount = Mount { name: volume.name, path: "/mnt".into(), read_only: false, size_mb, copy: true };
        let mut backup = Item::new(Class::Snapshot, &volume.org, &manager.key.id, volume.owner, act.at)
            .with(Contents::of_backup(file, mount, platform), added);
        backup.id = new_id("backup");
        backup.name = backup.id.clone();
        backup.database = volume.database;
        backup.label = volume.label;
        backup.space.formatted_mb = volume.space.formatted_mb;
        backup.term.rule = Rule::After(keep_seconds);
        backup.keep(keep);

        let insert = move |db: &Connection| {
            items::find(db, &backup.org, Class::Volume, backup.database.as_deref().unwrap_or_default())?;
            allowance.admit(db, &backup.org, Some(Class::Snapshot), added)?;
            backup.insert_saved(db)?;
            backup.log(db, &act, "created", json!({"database": backup.database, "size_bytes": added}))?;
            idempotency_key.remember(db, backup.describe_backup())
        };
        let backup = self.ledger.write("backup", insert).await?;
        drop(writing);
        Ok(backup)
    }
}
