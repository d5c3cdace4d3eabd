//! What a sandbox has of a database: a role, and perhaps a branch of its own. Both are resources of the sandbox.

use std::sync::Arc;

use async_trait::async_trait;
use mayfly_ledger::Connection;
use mayfly_ledger::resource::{self, Gone, Resource};
use mayfly_protocol::GATEWAY_ADDRESS;
use mayfly_sandbox::{BRANCH_KIND, DatabaseProvider, ProvidedDatabase, ROLE_KIND};
use mayfly_tenancy::{Caller, IdempotencyKey};
use mayfly_types::{
    Code, CreateDatabase, DATABASE_PORT, Describe, Result, Sandbox, SandboxDatabase, SandboxId, UseDatabase,
};
use mayfly_util::{KeyedGuard, detached};

use crate::db::{databases, roles};
use crate::model::record::{DEFAULT_DATABASE, Record, SandboxRole};
use crate::server::roles::Drops;
use crate::service::creation::{Order, Original};
use crate::service::databases::Databases;

/// How many generations of forks may go on giving the name of the first.
const MAX_ANCESTORS: usize = 64;

/// A role and a branch that have been made for a sandbox which may never be put on record.
struct Provision {
    databases: Arc<Databases>,
    sandbox: SandboxId,
    guard: Option<KeyedGuard>,
}

impl Drop for Provision {
    fn drop(&mut self) {
        let Ok(runtime) = tokio::runtime::Handle::try_current() else { return };
        let databases = self.databases.clone();
        let sandbox = self.sandbox.clone();
        let guard = self.guard.take();
        runtime.spawn(async move {
            if let Err(error) = databases.release_unclaimed(&sandbox).await {
                tracing::warn!(%sandbox, "what a failed create had of a database is left for the next round: {error}");
            }
            drop(guard);
        });
    }
}

/// Tells whether a sandbox is on record as having anything of a database.
pub fn is_claimed(db: &Connection, sandbox: &SandboxId) -> mayfly_ledger::Result<bool> {
    let open = resource::open(db, sandbox.as_str())?;
    Ok(open.iter().any(|row| [ROLE_KIND, BRANCH_KIND].contains(&row.resource.kind.as_str())))
}

#[async_trait]
impl DatabaseProvider for Databases {
    async fn provide(
        self: Arc<Self>,
        caller: &Caller,
        sandbox: &Sandbox,
        request: UseDatabase,
    ) -> Result<ProvidedDatabase> {
        let source = self.find(caller, &request.name).await?;
        source.require_present()?;
        let caller = caller.clone();
        let sandbox = sandbox.clone();
        detached(async move {
            let id = &sandbox.id;
            let guard = Some(self.provisions.lock(id.as_str()).await);
            let provision = Provision { databases: self.clone(), sandbox: id.clone(), guard };

            let ancestors = self.ancestors_of(&sandbox).await?;
            let role = SandboxRole { sandbox: id.clone(), database: source.id.clone(), ancestors };
            // The last is released first, and a role need not be dropped from a branch that is gone.
            let mut resources = vec![Resource::new(ROLE_KIND, id.as_str())];
            let mut database = source.id.clone();
            if request.branch {
                database = self.branch_for(&caller, &sandbox, source, role).await?;
                resources.push(Resource::new(BRANCH_KIND, &database));
            } else {
                self.add_role(role).await?;
                self.servers.update_roles(&database, Drops::None).await.describe("cannot make the sandbox's role")?;
            }

            let url = format!("postgresql://{id}@{GATEWAY_ADDRESS}:{DATABASE_PORT}/{DEFAULT_DATABASE}?sslmode=disable");
            let database = SandboxDatabase { id: database, branch: request.branch, url };
            Ok(ProvidedDatabase { database, resources, guard: Box::new(provision) })
        })
        .await
    }
}

impl Databases {
    async fn ancestors_of(&self, sandbox: &Sandbox) -> Result<Vec<SandboxId>> {
        let Some(parent) = sandbox.forked_from.clone() else { return Ok(Vec::new()) };
        let Some(role) = self.ledger.read(move |db| roles::of_sandbox(db, &parent)).await? else {
            return Ok(Vec::new());
        };
        Ok([role.sandbox].into_iter().chain(role.ancestors).take(MAX_ANCESTORS).collect())
    }

    async fn branch_for(
        self: &Arc<Self>,
        caller: &Caller,
        sandbox: &Sandbox,
        source: Record,
        role: SandboxRole,
    ) -> Result<String> {
        let request = CreateDatabase {
            label: Some(format!("{} for {}", source.called(), sandbox.name.as_deref().unwrap_or(sandbox.id.as_str()))),
            owner: Some(sandbox.owner.clone()),
            expires_at: Some(None),
            backup_every_seconds: Some(None),
            ..CreateDatabase::default()
        };
        let original = Some(Original { item: self.volume(&source).await?, database: source });
        let order =
            Order { request, original, role: Some(role), endpoint: None, idempotency_key: IdempotencyKey::default() };
        Ok(self.make(caller, order).await.describe("cannot branch the database")?.id)
    }

    pub(crate) async fn add_role(&self, role: SandboxRole) -> Result<()> {
        Ok(self.ledger.write("database_role", move |db| roles::insert(db, &role)).await?)
    }

    /// Ends a sandbox's access at once, and then drops its role.
    pub(crate) async fn release_role(&self, sandbox: &SandboxId) -> Result<Gone> {
        let id = sandbox.clone();
        let revoke = move |db: &Connection| {
            let Some(role) = roles::revoke(db, &id)? else { return Ok(None) };
            Ok(Some(databases::by_id(db, &role.database)?))
        };
        let Some(database) = self.ledger.write_even_if_full("database_role_revoked", revoke).await? else {
            return Ok(Gone::AlreadyAbsent);
        };

        if let Some(Record { id, .. }) = database {
            self.servers.entry(&id).close_sessions(Some(sandbox.as_str()));
            let survivors = self.servers.update_roles(&id, Drops::Only(sandbox.as_str())).await?;
            if let Some(survivor) = survivors.into_iter().next() {
                return Err(survivor.error).describe("it can no longer connect, but PostgreSQL has not dropped it");
            }
        }
        let id = sandbox.clone();
        self.ledger.write_even_if_full("database_role_dropped", move |db| roles::remove(db, &id)).await?;
        Ok(Gone::Released)
    }

    pub(crate) async fn release_branch(&self, id: &str) -> Result<Gone> {
        let _operating = self.operations.lock(id).await;
        match self.record(id).await {
            Err(error) if error.code == Code::NotFound => Ok(Gone::AlreadyAbsent),
            record => self.dispose(&record?, None).await.map(|_| Gone::Released),
        }
    }

    /// Releases what was made for a sandbox that is not on record. The caller must hold its lock in `provisions`.
    pub(crate) async fn release_unclaimed(&self, sandbox: &SandboxId) -> Result<()> {
        let id = sandbox.clone();
        if self.ledger.read(move |db| is_claimed(db, &id)).await? {
            return Ok(());
        }
        for record in self.ledger.read(databases::all).await? {
            if record.sandbox.as_ref() == Some(sandbox) {
                self.release_branch(&record.id).await?;
            }
        }
        self.release_role(sandbox).await?;
        Ok(())
    }
}
