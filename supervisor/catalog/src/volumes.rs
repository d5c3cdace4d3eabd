//! Volumes: sparse files that hold an ext4 filesystem. The host formats one, and never looks inside it again.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, ensure};
use async_trait::async_trait;
use mayfly_ledger::Connection;
use mayfly_ledger::resource::{self, Gone, Kind, Resource};
use mayfly_tenancy::events::Act;
use mayfly_tenancy::{Caller, IdempotencyKey};
use mayfly_types::{
    ByteCount, ChangeVolume, Code, CreateVolume, Error, Keep, Mib, Org, Result, Volume, VolumeFilter,
    check_volume_name, limits,
};
use mayfly_util::failpoint;
use serde_json::json;

use crate::catalogue::{Allowance, Class, Item, Space, State, find, select};
use crate::{Catalog, Rule, Writers, attachments, explain, kind};
use mayfly_util::{blocking, detached};

pub const DIRECTORY: &str = "volumes";

pub(crate) fn path(data: &Path, id: &str) -> PathBuf {
    data.join(DIRECTORY).join(id)
}

/// A volume with what it holds now. One whose file is missing holds nothing, and the audit says so.
pub(crate) fn measured(data: &Path, mut item: Item) -> Item {
    if item.class == Class::Volume {
        item.held = ByteCount(fs::metadata(path(data, &item.id)).map_or(0, |found| found.blocks() * 512));
    }
    item
}

fn format(path: &Path, file: &File, size: Mib, uid: u32) -> anyhow::Result<()> {
    file.set_len(size.bytes().0)?;
    let output = std::process::Command::new("mkfs.ext4")
        .args(["-q", "-F", "-b", "4096", "-I", "256", "-i", "16384", "-m", "0"])
        .args(["-E", &format!("assume_storage_prezeroed=1,root_owner={uid}:{uid}"), "-O", "^resize_inode,meta_bg"])
        .arg(path)
        .output()
        .context("cannot run `mkfs.ext4`: is e2fsprogs installed?")?;
    ensure!(output.status.success(), "mkfs.ext4 failed: {}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(())
}

impl Item {
    pub(crate) fn volume(
        caller: &Caller,
        org: &Org,
        name: String,
        size_mb: Mib,
        keep: Keep,
        now: jiff::Timestamp,
    ) -> Result<Self> {
        check_volume_name("name", &name)?;
        limits::within("size_mb", size_mb.0, limits::VOLUME_MB)?;
        keep.validate(now)?;
        let mut item = Self::new(Class::Volume, &org.id, &caller.key.id, caller.name(), now);
        item.term.rule = Rule::after(org.retention.volume_seconds);
        item.keep(keep);
        Ok(Self { name, state: State::Making, space: Space { size_mb, ..Space::default() }, ..item })
    }
}

impl Catalog {
    fn describe_volume(&self, db: &Connection, item: Item) -> mayfly_ledger::Result<Volume> {
        let item = measured(&self.config.data_dir, item);
        Ok(Volume {
            size_mb: item.space.size_mb,
            held_bytes: item.held,
            attached_to: attachments::of(db, &item.id)?.into_iter().map(|(sandbox, _)| sandbox).collect(),
            last_attached_at: item.space.attached_at,
            created_at: item.created_at,
            expires_at: item.expires_at(),
            owner: item.owner,
            name: item.name,
        })
    }

    pub async fn create_volume(
        self: &Arc<Self>,
        caller: &Caller,
        request: CreateVolume,
        allowance: Allowance,
        writers: Arc<dyn Writers>,
        idempotency_key: IdempotencyKey,
    ) -> Result<Volume> {
        self.create_volume_for(0, caller, request, allowance, writers, idempotency_key).await
    }

    /// The top directory of an empty one belongs to the guests' user `uid`.
    pub async fn create_volume_for(
        self: &Arc<Self>,
        uid: u32,
        caller: &Caller,
        CreateVolume { name, size_mb, from_volume, owner, expires_at }: CreateVolume,
        allowance: Allowance,
        writers: Arc<dyn Writers>,
        idempotency_key: IdempotencyKey,
    ) -> Result<Volume> {
        let original = match &from_volume {
            Some(name) => Some(self.find(&caller.org.id, Class::Volume, name).await?),
            None => None,
        };
        let least = original.as_ref().map(|original| original.space.size_mb);
        let size = size_mb.or(least).ok_or_else(|| Error::invalid("`size_mb` is needed"))?;
        if let Some(least) = least.filter(|least| size < *least) {
            return Err(Error::invalid(format!("`size_mb` is {}, and a clone cannot be smaller than {least}", size.0)));
        }
        let mut item = Item::volume(caller, &caller.org, name, size, Keep { owner, expires_at }, self.now())?;
        item.space.formatted_mb = original.as_ref().map_or(size, |original| original.space.formatted_mb);
        let catalog = self.clone();
        let own = path(&self.config.data_dir, &item.id);
        let fill = move |file: File| async move {
            match original {
                Some(original) => catalog.copy_volume(&original.id, &file, &*writers).await.map(drop),
                None => blocking(move || format(&own, &file, size, uid)).await,
            }
        };
        self.make_volume(Act::by(caller, self.now()), item, allowance, idempotency_key, fill).await
    }

    /// Records a volume, has `fill` write its file, and only then lets it be seen.
    pub(crate) async fn make_volume<F: Future<Output = anyhow::Result<()>> + Send>(
        self: &Arc<Self>,
        act: Act,
        mut item: Item,
        allowance: Allowance,
        idempotency_key: IdempotencyKey,
        fill: impl FnOnce(File) -> F + Send + 'static,
    ) -> Result<Volume> {
        self.require_durable("volumes")?;
        self.require_disk()?;
        let catalog = self.clone();
        detached(async move {
            let id = item.id.clone();
            let _turn = catalog.turns.lock(&item.id).await;
            let planned = item.clone();
            let plan = move |db: &Connection| {
                planned.insert(db)?;
                allowance.admit(db, &planned.org, Some(Class::Volume), ByteCount(0))?;
                resource::record(db, &planned.org, &planned.id, &[Resource::new(kind::VOLUME, &planned.id)])
            };
            catalog.ledger.write("volume_plan", plan).await?;
            let made = async {
                failpoint::step("make.volume").await?;
                let own = path(&catalog.config.data_dir, &id);
                let describer = catalog.clone();
                let file = File::options().read(true).write(true).create_new(true).open(&own)?;
                fill(file.try_clone()?).await?;
                item.space.cover(&file.metadata()?);
                blocking(move || file.sync_all().and_then(|()| File::open(own.parent().unwrap_or(&own))?.sync_all()))
                    .await?;
                let ready = move |db: &Connection| {
                    item.state = State::Ready;
                    item.update(db)?;
                    item.log(db, &act, "created", json!({"size_mb": item.space.size_mb}))?;
                    idempotency_key.remember(db, describer.describe_volume(db, item)?)
                };
                anyhow::Ok(catalog.ledger.write("volume_ready", ready).await?)
            };
            let made = made.await.map_err(explain);
            if made.is_err()
                && let Err(error) = catalog.release(&id).await
            {
                tracing::error!(volume = id, "cannot remove a volume that was not finished: {error}");
            }
            made
        })
        .await
    }

    pub async fn volume(self: &Arc<Self>, caller: &Caller, name: String) -> Result<Volume> {
        let catalog = self.clone();
        let org = caller.org.id.clone();
        Ok(self.ledger.read(move |db| catalog.describe_volume(db, find(db, &org, Class::Volume, &name)?)).await?)
    }

    /// By name.
    pub async fn volumes(self: &Arc<Self>, caller: &Caller, filter: VolumeFilter) -> Result<Vec<Volume>> {
        let catalog = self.clone();
        let org = caller.org.id.clone();
        let page = limits::page(filter.limit)?;
        let condition = "org = ? AND kind = 'volume' AND state = 'ready' AND name > ? ORDER BY name";
        let read = move |db: &Connection| {
            let items = select(db, condition, (org.as_str(), filter.after.unwrap_or_default()))?;
            items.into_iter().take(page).map(|item| catalog.describe_volume(db, item)).collect()
        };
        Ok(self.ledger.read(read).await?)
    }

    /// The file and its filesystem grow when a machine next opens it for writing.
    pub async fn change_volume(
        self: &Arc<Self>,
        caller: &Caller,
        name: String,
        ChangeVolume { size_mb, owner, expires_at }: ChangeVolume,
        allowance: Allowance,
    ) -> Result<Volume> {
        let catalog = self.clone();
        let act = Act::by(caller, self.now());
        let keep = Keep { owner, expires_at };
        keep.validate(act.at)?;
        let change = move |db: &Connection| {
            let mut item = find(db, &act.org, Class::Volume, &name)?;
            if let Some(size) = size_mb.filter(|size| *size != item.space.size_mb) {
                limits::within("size_mb", size.0, item.space.size_mb.0..=*limits::VOLUME_MB.end())?;
                for (sandbox, _) in attachments::of(db, &item.id)? {
                    if Self::sleep_of(db, &sandbox)?.is_none() {
                        let why = format!("volume {name:?} cannot grow while sandbox {sandbox} runs with it");
                        return Err(Code::Conflict.with(format!("{why}: hibernate or destroy that first")).into());
                    }
                }
                allowance.admit(db, &act.org, None, Mib(size.0 - item.space.size_mb.0).bytes())?;
                item.space.size_mb = size;
            }
            item.keep(keep);
            item.update(db)?;
            item.log(db, &act, "changed", json!({"size_mb": item.space.size_mb}))?;
            catalog.describe_volume(db, item)
        };
        Ok(self.ledger.write("kept", change).await?)
    }
}

/// The resource kind for volumes' files.
pub struct Files(pub Arc<Catalog>);

#[async_trait]
impl Kind for Files {
    fn name(&self) -> &'static str {
        kind::VOLUME
    }

    async fn release(&self, resource: &Resource) -> anyhow::Result<Gone> {
        let own = path(&self.0.config.data_dir, &resource.name);
        blocking(move || {
            let gone = match fs::remove_file(&own) {
                Err(error) if error.kind() == ErrorKind::NotFound => Gone::AlreadyAbsent,
                removed => removed.map(|()| Gone::Released).with_context(|| format!("cannot remove {own:?}"))?,
            };
            File::open(own.parent().unwrap_or(&own))?.sync_all().context("cannot make the removal durable")?;
            ensure!(!fs::exists(&own)?, "{own:?} is still there after its removal");
            Ok(gone)
        })
        .await
    }

    async fn observe(&self) -> anyhow::Result<Vec<Resource>> {
        let directory = self.0.config.data_dir.join(DIRECTORY);
        let found = |entry: std::io::Result<fs::DirEntry>| {
            Ok(Resource::new(kind::VOLUME, entry?.file_name().to_string_lossy()))
        };
        blocking(move || fs::read_dir(directory)?.map(found).collect::<std::io::Result<_>>()).await
    }
}
