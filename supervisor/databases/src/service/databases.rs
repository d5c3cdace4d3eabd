//! [`Databases`], and what all of its subjects share.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use jiff::Timestamp;
use mayfly_catalog::{Catalog, Class, Item, State as ItemState};
use mayfly_ledger::Ledger;
use mayfly_ledger::vault::Vault;
use mayfly_sandbox::Sandboxes;
use mayfly_tenancy::{Caller, Tenancy};
use mayfly_types::config::Config;
use mayfly_types::{DATABASE_ID_KIND, Reference, Result, complete_id};
use mayfly_util::{Clock, KeyedMutex};
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use crate::awake::servers::Servers;
use crate::db::databases;
use crate::model::record::{Record, no_such_database};
use crate::server::process::Server;
use crate::wire::opening::CancelKey;

pub struct DatabasesParts {
    pub config: Arc<Config>,
    pub ledger: Ledger,
    pub vault: Vault,
    pub clock: Clock,
    pub tenancy: Arc<Tenancy>,
    pub catalog: Arc<Catalog>,
    pub sandboxes: Arc<Sandboxes>,
}

/// The managed databases of this host.
pub struct Databases {
    pub(crate) config: Arc<Config>,
    pub(crate) ledger: Ledger,
    pub(crate) vault: Vault,
    pub(crate) tenancy: Arc<Tenancy>,
    pub(crate) catalog: Arc<Catalog>,
    pub(crate) sandboxes: Arc<Sandboxes>,
    pub(crate) servers: Arc<Servers>,
    /// A database's id is locked here while it is made, changed or deleted.
    pub(crate) operations: KeyedMutex,
    /// A database's id is locked here while it is seeded.
    pub(crate) seeds: KeyedMutex,
    /// A sandbox's id is locked here from when its database is provided until it is on record, or never will be.
    pub(crate) provisions: KeyedMutex,
    /// The open sessions, by the keys that their clients were given.
    pub(crate) cancellable: Mutex<HashMap<CancelKey, Cancellable>>,
}

/// How a session's query is cancelled.
#[derive(Clone)]
pub struct Cancellable {
    pub server: Arc<Server>,
    /// The key that the server gave. A guest could give one that belongs to another database's session.
    pub key: CancelKey,
}

/// A database's items in the catalog, less those that are being made or deleted.
pub struct Parts {
    pub volume: Option<Item>,
    /// Oldest first.
    pub backups: Vec<Item>,
}

impl Parts {
    pub fn of(mut items: Vec<Item>) -> Self {
        items.retain(|item| item.state == ItemState::Ready);
        let volume = items.extract_if(.., |item| item.class == Class::Volume).next();
        Self { volume, backups: items }
    }
}

impl Databases {
    /// Starts no server. [`Self::serve`] does that, and [`Self::stop`] must then follow.
    pub fn new(parts: DatabasesParts) -> Arc<Self> {
        let DatabasesParts { config, ledger, vault, clock, tenancy, catalog, sandboxes } = parts;
        let servers = Arc::new(Servers {
            ledger: ledger.clone(),
            clock,
            tenancy: tenancy.clone(),
            sandboxes: sandboxes.clone(),
            stopping: CancellationToken::new(),
            has_lost_one: Notify::new(),
            entries: Mutex::default(),
        });
        Arc::new(Self {
            config,
            ledger,
            vault,
            tenancy,
            catalog,
            sandboxes,
            servers,
            operations: KeyedMutex::default(),
            seeds: KeyedMutex::default(),
            provisions: KeyedMutex::default(),
            cancellable: Mutex::default(),
        })
    }

    /// Shuts every server down in good order.
    pub async fn stop(&self) {
        self.servers.stop_all().await;
    }

    pub(crate) fn now(&self) -> Timestamp {
        (self.servers.clock)()
    }

    /// Finds the database that an id, the start of an id or a name stands for, if the caller may know of it.
    pub(crate) async fn find(&self, caller: &Caller, named: &str) -> Result<Record> {
        let org = caller.org.id.clone();
        let text = named.to_owned();
        let mut found = self.ledger.read(move |db| databases::called(db, &org, &text)).await?;
        found.retain(|record| record.is_visible_to(caller));

        if Reference::of(DATABASE_ID_KIND, named) == Reference::Name {
            found.retain(|record| record.name.as_deref() == Some(named));
        } else {
            let id = complete_id(named, found.iter().map(|record| record.id.clone()))?;
            found.retain(|record| record.id == id);
        }
        found.pop().ok_or_else(|| no_such_database(named))
    }

    /// Finds a database that the caller may change. One that is only shared with a developer is refused.
    pub(crate) async fn find_own(&self, caller: &Caller, named: &str) -> Result<Record> {
        let record = self.find(caller, named).await?;
        caller.require_owner(&record.owner, record.called())?;
        Ok(record)
    }

    pub(crate) async fn record(&self, id: &str) -> Result<Record> {
        let id = id.to_owned();
        Ok(self.ledger.read(move |db| databases::require(db, &id)).await?)
    }

    pub(crate) async fn items(&self, id: &str) -> Result<Vec<Item>> {
        let catalog = self.catalog.clone();
        let id = id.to_owned();
        Ok(self.ledger.read(move |db| catalog.parts_of_database(db, &id)).await?)
    }

    pub(crate) async fn volume(&self, record: &Record) -> Result<Item> {
        record.require_present()?;
        Parts::of(self.items(&record.id).await?).volume.ok_or_else(|| no_such_database(record.called()))
    }

    /// Gives the caller as whom a request of `caller`'s is carried out on a database's volume and backups.
    pub(crate) async fn manager_for(&self, caller: &Caller, record: &Record) -> Result<Caller> {
        let mut manager = self.tenancy.manager_of(record.whose()).await?;
        manager.key.id = caller.key.id.clone();
        Ok(manager)
    }
}
