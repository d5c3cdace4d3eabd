//! Items as the hosts of a fleet pass them to each other. One host owns each, and others may have a copy.

use std::sync::Arc;

use mayfly_chunks::{Digest, Hold};
use mayfly_ledger::resource::{self, Resource};
use mayfly_ledger::{Connection, Result};
use mayfly_tenancy::events::Act;
use mayfly_types::Error;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::db::{items, references};
use crate::model::contents::Environment;
use crate::model::item::{Class, Item};
use crate::model::kind;
use crate::model::term::{Rule, Term};
use crate::service::catalog::Catalog;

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
    /// Lists the files that must be in the store before the item can be taken in.
    pub fn files(&self) -> Vec<Digest> {
        self.item.files()
    }

    /// Gives a digest of all that a copy must agree on with its original.
    pub fn revision(&self) -> String {
        let Item { owner, label, blueprint, .. } = &self.item;
        Digest::of(json!([owner, label, blueprint]).to_string().as_bytes()).to_string()
    }
}

impl Item {
    /// Gives the resource that stands for the item's files in the fleet's bucket.
    fn shared_state(&self) -> Resource {
        Resource::new(kind::SHARED_STATE, &self.id)
    }

    fn record_shared_state(&self, db: &Connection) -> Result<()> {
        let wanted = self.shared_state();
        if resource::open(db, self.holder())?.iter().any(|row| row.resource == wanted) {
            return Ok(());
        }
        resource::record(db, &self.org, self.holder(), &[wanted])
    }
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
    pub async fn begin_sharing(self: &Arc<Self>, id: String) -> Result<Option<(PortableItem, Hold)>, Error> {
        let wanted = id.clone();
        let Some(item) = self.ledger.read(move |db| items::ready_by_id(db, &wanted)).await? else { return Ok(None) };
        let hold = self.store.hold(&item.org);
        hold.pin(&item.files());
        if item.remote.is_some() {
            self.recall(item).await?;
        }

        let catalog = self.clone();
        let record = move |db: &Connection| {
            let Some(item) = items::ready_by_id(db, &id)?.filter(|item| !item.is_copy) else { return Ok(None) };
            item.record_shared_state(db)?;
            catalog.portable(db, item).map(Some)
        };
        let portable = self.ledger.write_even_if_full("share", record).await?;
        Ok(portable.map(|portable| (portable, hold)))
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

        let saved_state = Resource::new(kind::SAVED_STATE, &item.id);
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
            item.insert(db)?;
            references::add(db, &item.org, item.holder(), saved_state, &item.files())?;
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
