//! Creating, listing and changing volumes.

use std::fs::File;
use std::sync::Arc;

use mayfly_ledger::Connection;
use mayfly_ledger::resource::{self, Resource};
use mayfly_tenancy::events::Act;
use mayfly_tenancy::{Caller, IdempotencyKey};
use mayfly_types::{
    ByteCount, ChangeVolume, Code, CreateVolume, Error, Keep, Mib, Result, Volume, VolumeFilter, limits,
};
use mayfly_util::{detached, failpoint, lock, run_blocking};
use serde_json::json;

use crate::db::attachments::{self, Attachment};
use crate::db::items::{self, find};
use crate::disk::account::Promise;
use crate::model::item::{Allowance, Class, Item, State};
use crate::model::kind;
use crate::service::attachments::{Writers, require_detached};
use crate::service::catalog::Catalog;
use crate::service::volume_file::{self, measured, path};

/// Gives `item` the name, owner, shares and expiry of another volume, and marks that one as being deleted.
fn take_place_of(db: &Connection, item: &mut Item, replaced: &str) -> mayfly_ledger::Result<()> {
    let Some(mut replaced) = items::ready_by_id(db, replaced)? else {
        return Err(Code::NotFound.with("the volume has been deleted").into());
    };
    require_detached(db, &replaced)?;
    replaced.require_not_frozen()?;
    replaced.state = State::Deleting;
    replaced.update(db)?;

    item.inherit_shares(db, &replaced.id)?;
    item.owner = replaced.owner;
    item.term = replaced.term;
    item.term.since = Some(item.created_at);
    item.rename(db, replaced.name)
}

impl Catalog {
    fn describe_volume(&self, db: &Connection, item: Item) -> mayfly_ledger::Result<Volume> {
        let item = measured(&self.config.data_dir, item);
        Ok(Volume {
            size_mb: item.space.size_mb,
            held_bytes: item.held,
            attached_to: attachments::of_volume(db, &item.id)?
                .into_iter()
                .map(|attachment| attachment.sandbox)
                .collect(),
            last_attached_at: item.space.attached_at,
            created_at: item.created_at,
            expires_at: item.expires_at(),
            owner: item.owner,
            name: item.name,
            survives_host_loss: self.survival_of_local(),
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
        let ownership = request.ownership()?;
        let CreateVolume { name, size_mb, from_volume, owner, expires_at, .. } = request;
        let original = match &from_volume {
            Some(name) => Some(self.find_for(caller, Class::Volume, name).await?),
            None => None,
        };
        if let Some(original) = &original {
            original.require_open_to(caller)?;
        }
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
            let Some(original) = original else {
                return run_blocking(move || volume_file::format(&own, &file, size, ownership)).await;
            };
            catalog.copy_volume(&original.id, &file, size, &*writers).await?;
            Ok(())
        };
        self.make_volume(Act::by(caller, self.now()), item, None, allowance, idempotency_key, fill).await
    }

    /// Promises `more` room to a volume that is to have `size` in all.
    fn promise_to_volume(&self, size: Mib, more: Mib) -> Result<Promise> {
        let most = self.disk.budget()?;
        if size > most {
            let why = format!("`size_mb` is {}, but this host can give one volume at most {most}", size.0);
            return Err(Code::ImpossibleSize.with(why));
        }
        self.disk.promise(more)
    }

    /// Records a volume, has `fill` write its file, and only then lets it be seen. It takes the place of the volume
    /// with the id `replaces`, which is left to be released.
    pub(crate) async fn make_volume<F: Future<Output = Result<()>> + Send>(
        self: &Arc<Self>,
        act: Act,
        mut item: Item,
        replaces: Option<String>,
        allowance: Allowance,
        idempotency_key: IdempotencyKey,
        fill: impl FnOnce(File) -> F + Send + 'static,
    ) -> Result<Volume> {
        self.require_durable("volumes")?;
        self.disk.require_any_room()?;
        let promise = self.promise_to_volume(item.space.size_mb, item.space.size_mb)?;
        let catalog = self.clone();
        detached(async move {
            let id = item.id.clone();
            let _guard = catalog.locks.lock(&item.id).await;
            let planned = item.clone();
            let plan = move |db: &Connection| {
                planned.insert(db)?;
                allowance.admit(db, &planned.org, Some(Class::Volume), ByteCount(0))?;
                resource::record(db, &planned.org, &planned.id, &[Resource::new(kind::VOLUME, &planned.id)])
            };
            catalog.ledger.write("volume_plan", plan).await?;
            lock(&catalog.volume_promises).insert(id.clone(), vec![promise]);
            let made = async {
                failpoint::step("make.volume").await?;
                let own = path(&catalog.config.data_dir, &id);
                let describer = catalog.clone();
                let file = File::options().read(true).write(true).create_new(true).open(&own)?;
                fill(file.try_clone()?).await?;
                item.space.cover(&file.metadata()?);
                run_blocking(move || volume_file::make_durable(&own, &file)).await?;
                let ready = move |db: &Connection| {
                    item.state = State::Ready;
                    item.update(db)?;
                    if let Some(replaced) = &replaces {
                        take_place_of(db, &mut item, replaced)?;
                    }
                    let what = if replaces.is_some() { "replaced" } else { "created" };
                    item.log(db, &act, what, json!({"size_mb": item.space.size_mb}))?;
                    idempotency_key.remember(db, describer.describe_volume(db, item)?)
                };
                Ok::<_, Error>(catalog.ledger.write("volume_ready", ready).await?)
            };
            let made = made.await.map_err(|error| catalog.disk.explain(error));
            if made.is_err() {
                catalog.release_half_made(&id).await;
            }
            made
        })
        .await
    }

    /// Removes a volume whose making has failed. The caller must hold its lock.
    pub(super) async fn release_half_made(self: &Arc<Self>, id: &str) {
        if let Err(error) = self.release(id).await {
            tracing::error!(volume = id, "cannot remove a volume that was not finished: {error}");
        }
    }

    pub async fn volume(self: &Arc<Self>, caller: &Caller, name: String) -> Result<Volume> {
        let catalog = self.clone();
        let item = self.find_for(caller, Class::Volume, &name).await?;
        Ok(self.ledger.read(move |db| catalog.describe_volume(db, item)).await?)
    }

    /// Lists one page of volumes, in the order of their names.
    pub async fn volumes(self: &Arc<Self>, caller: &Caller, filter: VolumeFilter) -> Result<Vec<Volume>> {
        let catalog = self.clone();
        let org = caller.org.id.clone();
        let page = limits::page(filter.limit)?;
        let reader = caller.clone();
        let read = move |db: &Connection| {
            let items = items::volumes_after(db, &org, &filter.after.unwrap_or_default())?;
            items
                .into_iter()
                .filter(|item| item.is_visible_to(&reader))
                .take(page)
                .map(|item| catalog.describe_volume(db, item))
                .collect()
        };
        Ok(self.ledger.read_for(&caller.org.id, read).await?)
    }

    /// Changes a volume. Its file and its filesystem grow when a machine next opens it for writing.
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
        let caller = caller.clone();
        let change = move |db: &Connection| {
            let mut item = find(db, &act.org, Class::Volume, &name)?.seen_by(&caller)?;
            caller.check_change_of_owner(&item.owner, keep.owner.as_deref(), &name)?;
            item.require_not_frozen()?;
            let mut promise = None;
            if let Some(size) = size_mb.filter(|size| *size != item.space.size_mb) {
                // The room counts against the owner's quota, and the allowance is the caller's.
                caller.require_owner(&item.owner, &name)?;
                limits::within("size_mb", size.0, item.space.size_mb.0..=*limits::VOLUME_MB.end())?;
                for Attachment { sandbox, .. } in attachments::of_volume(db, &item.id)? {
                    if items::hibernated_state_of(db, &sandbox)?.is_none() {
                        let why = format!("volume {name:?} cannot grow while sandbox {sandbox} runs with it");
                        return Err(Code::Conflict.with(format!("{why}: hibernate or destroy that first")).into());
                    }
                }
                let more = Mib(size.0 - item.space.size_mb.0);
                allowance.admit(db, &act.org, None, more.bytes())?;
                promise = Some(catalog.promise_to_volume(size, more)?);
                item.space.size_mb = size;
            }
            item.keep(keep);
            item.update(db)?;
            item.log(db, &act, "changed", json!({"size_mb": item.space.size_mb}))?;
            // If the commit fails after this, the room stays promised until the volume goes or the supervisor restarts.
            lock(&catalog.volume_promises).entry(item.id.clone()).or_default().extend(promise);
            catalog.describe_volume(db, item)
        };
        Ok(self.ledger.write("kept", change).await?)
    }
}
