//! Makes databases: empty ones, branches, and restores of backups. They differ only in what the volume starts as.

use std::sync::Arc;
use std::time::Duration;

use mayfly_catalog::{Class, DatabaseVolume, Item};
use mayfly_ledger::Connection;
use mayfly_tenancy::{Caller, IdempotencyKey};
use mayfly_types::{
    Code, CreateDatabase, DATABASE_ID_KIND, Database, Error, Keep, Reference, Result, check_name, limits, new_id,
};
use mayfly_util::detached;

use crate::db::databases;
use crate::model::record::{Credentials, Record, SandboxRole, State};
use crate::model::settings::Settings;
use crate::service::databases::Databases;
use crate::service::queries::Endpoint;

/// How long a request waits for a server to start. Clients give up on a request after 30 silent seconds.
const START_WAIT: Duration = Duration::from_secs(20);

/// The volume or the backup that a new database is a copy of.
pub struct Original {
    pub database: Record,
    pub item: Item,
}

/// A database that is to be made.
pub struct Order {
    pub request: CreateDatabase,
    pub original: Option<Original>,
    /// The role of the sandbox whose own branch it is to be. Its `database` is not known yet.
    pub role: Option<SandboxRole>,
    /// Without one, the answer has no credentials.
    pub endpoint: Option<Endpoint>,
    pub idempotency_key: IdempotencyKey,
}

fn check_request(request: &CreateDatabase) -> Result<()> {
    if request.target_time.is_some() {
        let instead = "a branch is of now, and `from_backup` restores a backup";
        return Err(Code::Unsupported.with(format!("`target_time` is not served: {instead}")));
    }
    let Some(name) = &request.name else { return Ok(()) };
    check_name(name)?;
    if Reference::of(DATABASE_ID_KIND, name) != Reference::Name {
        return Err(Error::invalid(format!("`name` is {name:?}, which could be the start of an id")));
    }
    Ok(())
}

impl Databases {
    /// Creates an empty database, or restores a backup as a new one.
    pub async fn create(
        self: &Arc<Self>,
        caller: &Caller,
        request: CreateDatabase,
        endpoint: Endpoint,
        idempotency_key: IdempotencyKey,
    ) -> Result<Database> {
        let original = match &request.from_backup {
            Some(id) => Some(self.find_backup(caller, id).await?),
            None => None,
        };
        self.make(caller, Order { request, original, role: None, endpoint: Some(endpoint), idempotency_key }).await
    }

    /// Creates a database that is a copy of another at one instant.
    pub async fn branch(
        self: &Arc<Self>,
        caller: &Caller,
        source: &str,
        request: CreateDatabase,
        endpoint: Endpoint,
        idempotency_key: IdempotencyKey,
    ) -> Result<Database> {
        let database = self.find(caller, source).await?;
        if request.from_backup.is_some() {
            return Err(Error::invalid("a branch takes no `from_backup`: give that to `POST /v1/databases`"));
        }
        let original = Some(Original { item: self.volume(&database).await?, database });
        self.make(caller, Order { request, original, role: None, endpoint: Some(endpoint), idempotency_key }).await
    }

    async fn find_backup(&self, caller: &Caller, id: &str) -> Result<Original> {
        limits::filled("from_backup", id, limits::NAME_BYTES)?;
        let found = async {
            let item = self.catalog.find(&caller.org.id, Class::Snapshot, id).await?;
            let database = self.find(caller, item.database.as_deref().unwrap_or_default()).await?;
            Ok::<_, Error>(Original { database, item })
        };
        match found.await {
            Err(error) if error.code == Code::NotFound => {
                Err(Code::NotFound.with(format!("there is no backup {id:?}")))
            }
            found => found,
        }
    }

    /// Makes a database whole or not at all. It goes on if the caller leaves.
    pub(crate) async fn make(self: &Arc<Self>, caller: &Caller, order: Order) -> Result<Database> {
        let databases = self.clone();
        let caller = caller.clone();
        detached(async move {
            let id = new_id(DATABASE_ID_KIND);
            let _operating = databases.operations.lock(&id).await;
            let record = databases.plan(&caller, id, &order).await?;

            let made = databases.fill_and_start(&record, order).await;
            if made.is_err()
                && let Err(error) = databases.dispose(&record, None).await
            {
                tracing::error!(database = record.id, "cannot remove a database that was not finished: {error}");
            }
            made
        })
        .await
    }

    /// Checks an order, and puts its database on record as being made.
    async fn plan(&self, caller: &Caller, id: String, order: &Order) -> Result<Record> {
        let request = &order.request;
        let now = self.now();
        check_request(request)?;
        caller.check_new_owner(request.owner.as_deref())?;
        Keep { owner: request.owner.clone(), expires_at: request.expires_at }.validate(now)?;
        self.catalog.require_durable("databases")?;
        self.sandboxes.require_open()?;

        let of_original = order.original.as_ref().map(|Original { database, item }| Settings {
            storage_mb: item.database_size(),
            ..database.settings.clone()
        });
        let settings = Settings::of_new(request, of_original.as_ref())?;
        self.sandboxes.require_possible(&caller.org, settings.shape())?;

        let vault = self.vault.clone();
        let credentials = Credentials::generate();
        let org = caller.org.id.clone();
        let key = caller.key.id.clone();
        let name = request.name.clone();
        let owner = request.owner.clone().unwrap_or_else(|| caller.name());
        let cloned_from = order.original.as_ref().map(|original| original.database.id.clone());
        let sandbox = order.role.as_ref().map(|role| role.sandbox.clone());
        let insert = move |db: &Connection| {
            let mut record = Record {
                credentials: vault.seal(db, &id, &credentials)?,
                id,
                org,
                name,
                owner,
                key,
                state: State::Making,
                settings,
                created_at: now,
                cloned_from,
                sandbox,
                is_awake: true,
                has_run: false,
                next_backup_at: None,
                backup_error: None,
                released: Vec::new(),
            };
            record.schedule_backup(now);
            databases::insert(db, &record)?;
            Ok(record)
        };
        Ok(self.ledger.write("database_plan", insert).await?)
    }

    async fn fill_and_start(self: &Arc<Self>, record: &Record, order: Order) -> Result<Database> {
        let Order { request, original, role, endpoint, idempotency_key } = order;
        if let Some(source) = original.as_ref().filter(|original| original.item.class == Class::Volume) {
            self.servers.checkpoint(&source.database.id).await;
        }
        let manager = self.tenancy.manager_of(record.whose()).await?;
        let volume = DatabaseVolume {
            database: record.id.clone(),
            label: record.name.clone(),
            size_mb: record.settings.storage_mb,
            keep: Keep { owner: None, expires_at: request.expires_at },
            original: original.map(|original| original.item),
        };
        let allowance = self.sandboxes.allowance(&manager);
        self.catalog.create_database_volume(&manager, volume, allowance, self.sandboxes.clone()).await?;
        if let Some(role) = role {
            self.add_role(SandboxRole { database: record.id.clone(), ..role }).await?;
        }
        self.start_for_request(&record.id).await?;

        let databases = self.clone();
        let id = record.id.clone();
        let ready = move |db: &Connection| {
            let record = databases::amend(db, &id, |record| record.state = State::Ready)?;
            idempotency_key.remember(db, databases.describe(db, record, endpoint.as_ref())?)
        };
        Ok(self.ledger.write("database_ready", ready).await?)
    }

    /// Starts a database's server. A quick refusal, such as a quota's, is the request's own. A slow start goes on.
    pub(crate) async fn start_for_request(&self, id: &str) -> Result<()> {
        match tokio::time::timeout(START_WAIT, self.servers.wake(id)).await {
            Ok(started) => started.map(drop),
            Err(_still_starting) => Ok(()),
        }
    }
}
