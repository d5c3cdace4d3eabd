//! Items as the hosts of a fleet pass them to each other. One host owns each, and others may have a copy.
//!
//! A saved guest is taken in with only its manifests. Its chunks are **on loan** from the fleet's bucket until its first
//! use here, and come as those of a pack do.

use std::sync::Arc;

use async_trait::async_trait;
use mayfly_chunks::{Digest, Hold};
use mayfly_ledger::resource::{self, Gone, Kind, Resource};
use mayfly_ledger::{Connection, Result};
use mayfly_tenancy::events::Act;
use mayfly_types::Error;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::bucket::source::{ChunkSource, FleetBucket};
use crate::db::{items, references};
use crate::model::contents::Environment;
use crate::model::item::{Class, Item, Remote};
use crate::model::kind;
use crate::model::term::{Rule, Term};
use crate::service::catalog::Catalog;
use crate::service::fetching::{fetch_manifests, missing_chunks};

/// How long a copy is kept unused.
const COPY_SECONDS: u64 = 24 * 3600;

/// An item without what only its host can use: a template's bakes, a pack, and sealed values.
#[derive(Clone, Serialize, Deserialize)]
pub struct PortableItem {
    pub item: Item,
    environment: Option<Environment>,
}

/// On what terms a host takes an item in.
#[derive(Clone, Copy, PartialEq)]
pub enum Standing {
    Copy,
    /// `has_source` says whether the sandbox that a snapshot was taken of lives on this host.
    Owner {
        has_source: bool,
    },
}

impl PortableItem {
    /// Lists the files that go through the bucket.
    pub fn files(&self) -> Vec<Digest> {
        self.item.shared_files()
    }

    /// Gives the name by which the bucket knows those files.
    pub fn shared_name(&self) -> &str {
        self.item.shared_name()
    }

    /// Gives a digest of all that a copy must agree on with its original.
    pub fn revision(&self) -> String {
        let Item { owner, label, blueprint, .. } = &self.item;
        Digest::of(json!([owner, label, blueprint]).to_string().as_bytes()).to_string()
    }
}

impl Item {
    fn shared_files(&self) -> Vec<Digest> {
        self.space.frozen.as_ref().map_or_else(|| self.files(), |frozen| vec![frozen.file])
    }

    fn shared_name(&self) -> &str {
        self.space.frozen.as_ref().map_or(&self.id, |frozen| &frozen.name)
    }

    pub(super) fn record_shared_state(&self, db: &Connection) -> Result<()> {
        let wanted = Resource::new(kind::SHARED_STATE, self.shared_name());
        if resource::open(db, self.holder())?.iter().any(|row| row.resource == wanted) {
            return Ok(());
        }
        resource::record(db, &self.org, self.holder(), &[wanted])
    }

    fn insert_taken_in(&mut self, db: &Connection) -> Result<()> {
        self.remote = self.contents.as_ref().map(|_| Remote::loan(self.held));
        self.insert(db)?;
        references::add(db, &self.org, self.holder(), Resource::new(kind::SAVED_STATE, &self.id), &self.files())?;
        let Some(loan) = &self.remote else { return Ok(()) };
        references::set_remote(db, &self.id, true)?;
        resource::record(db, &self.org, self.holder(), &[Resource::new(kind::SHARED_STATE, &loan.url)])
    }
}

/// Finds the item whose files the bucket knows by this name, unless it is only a copy.
fn own_item_shared_as(db: &Connection, name: &str) -> Result<Option<Item>> {
    let id = name.split_once('.').map_or(name, |(id, _)| id);
    Ok(items::ready_by_id(db, id)?.filter(|item| item.shared_name() == name && !item.is_copy))
}

impl Catalog {
    pub fn ready_item(db: &Connection, id: &str) -> Result<Option<Item>> {
        items::ready_by_id(db, id)
    }

    pub fn portable(&self, db: &Connection, mut item: Item) -> Result<PortableItem> {
        let sealed = item.environment.take();
        let environment = sealed.map(|sealed| self.vault.open(db, &item.id, &sealed)).transpose()?;
        item.remote = None;
        if let Some(blueprint) = &mut item.blueprint {
            blueprint.bakes.clear();
        }
        Ok(PortableItem { item, environment })
    }

    /// Records that an item is about to be in the fleet's bucket, and holds its files. Gives `None` if it has gone.
    pub async fn begin_sharing(self: &Arc<Self>, name: String) -> Result<Option<(PortableItem, Hold)>, Error> {
        let wanted = name.clone();
        let Some(item) = self.ledger.read(move |db| own_item_shared_as(db, &wanted)).await? else { return Ok(None) };
        let hold = self.store.hold(&item.org);
        hold.pin(&item.shared_files());
        if item.remote.is_some() {
            self.recall(item).await?;
        }

        let catalog = self.clone();
        let record = move |db: &Connection| {
            let Some(item) = own_item_shared_as(db, &name)? else { return Ok(None) };
            item.record_shared_state(db)?;
            catalog.portable(db, item).map(Some)
        };
        let portable = self.ledger.write_even_if_full("share", record).await?;
        Ok(portable.map(|portable| (portable, hold)))
    }

    /// Fetches what [`Self::take_in`] needs of a new item: all of a template, and the manifests of a saved guest.
    pub async fn fetch_to_take_in(&self, hold: &Arc<Hold>, item: &Item, source: &dyn ChunkSource) -> Result<(), Error> {
        fetch_manifests(hold, &item.files(), source).await?;
        if item.contents.is_some() {
            return Ok(());
        }
        self.fetch_chunks(hold, missing_chunks(hold, item.files()).await?, source).await
    }

    /// Adds an item of another host, or brings the copy of it up to date. Its files must be held until the commit.
    pub fn take_in(&self, db: &Connection, portable: PortableItem, standing: Standing) -> Result<()> {
        let PortableItem { mut item, environment } = portable;
        let now = self.now();
        item.is_copy = standing == Standing::Copy;
        match standing {
            Standing::Copy => item.term = Term::new(Rule::After(COPY_SECONDS), Some(now)),
            Standing::Owner { has_source: false } => item.term.since = item.term.since.or(Some(now)),
            Standing::Owner { has_source: true } => {}
        }
        item.environment = environment.map(|plain| self.vault.seal(db, &item.id, &plain)).transpose()?;

        if let Some(known) = items::by_id(db, &item.id)? {
            if known.state != item.state {
                return Err(Error::internal(format!("an earlier copy of {} is still being deleted", item.name)).into());
            }
            item.remote = known.remote;
            if let (Some(blueprint), Some(earlier)) = (&mut item.blueprint, known.blueprint) {
                blueprint.bakes = earlier.bakes;
            }
            item.update(db)?;
        } else {
            item.insert_taken_in(db)?;
        }
        if item.is_copy { Ok(()) } else { item.record_shared_state(db) }
    }

    /// Starts the time of a template or a snapshot again, because another host has used its copy.
    pub fn note_use_elsewhere(&self, db: &Connection, id: &str) -> Result<()> {
        match items::ready_by_id(db, id)? {
            Some(item) if item.class == Class::Template => Self::touch_template(db, &item.org, &item.name, self.now()),
            _ => Self::touch(db, id, self.now()),
        }
    }

    /// Deletes this host's copy of an item, or an item that another host has taken over.
    pub async fn delete_foreign(self: &Arc<Self>, item: Item) -> Result<(), Error> {
        let id = item.id.clone();
        self.ledger.write_even_if_full("foreign", move |db| items::amend(db, &id, |item| item.is_copy = true)).await?;
        self.remove(&item.id, Act::by_supervisor(item.org, self.now()), "moved", |_| true).await
    }
}

/// The resource kind for what an item has in the fleet's bucket, and for loans.
pub struct SharedStates {
    pub catalog: Arc<Catalog>,
    pub bucket: Arc<dyn FleetBucket>,
}

#[async_trait]
impl Kind for SharedStates {
    fn name(&self) -> &'static str {
        kind::SHARED_STATE
    }

    fn is_remote(&self) -> bool {
        true
    }

    /// The control planes audit the bucket.
    fn is_listed(&self) -> bool {
        false
    }

    async fn release(&self, Resource { name, .. }: &Resource) -> anyhow::Result<Gone> {
        self.catalog.require_not_restoring_from(name)?;
        Ok(if self.bucket.release(name).await? { Gone::Released } else { Gone::AlreadyAbsent })
    }

    async fn observe(&self) -> anyhow::Result<Vec<Resource>> {
        Ok(Vec::new())
    }
}
