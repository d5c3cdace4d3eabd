//! The resource kinds for a sandbox's role and its own branch, by which they are on its receipt and in the audit.

use std::sync::{Arc, Weak};

use anyhow::Context;
use async_trait::async_trait;
use mayfly_ledger::Connection;
use mayfly_ledger::resource::{Gone, Kind, Resource};
use mayfly_sandbox::{BRANCH_KIND, ROLE_KIND};
use mayfly_types::SandboxId;
use mayfly_util::detached;
use tokio::sync::SetOnce;

use crate::db::{databases, roles};
use crate::service::databases::Databases;
use crate::service::sandboxes::is_claimed;

/// The host needs the kinds before there can be a service, which is built on it. So they wait for the service.
#[derive(Clone, Default)]
pub struct DatabaseKinds(Arc<SetOnce<Weak<Databases>>>);

struct Roles(DatabaseKinds);
struct Branches(DatabaseKinds);

/// A resource, and the sandbox that it was made for.
struct Made {
    sandbox: SandboxId,
    resource: Resource,
}

impl DatabaseKinds {
    /// Gives the kinds, in the order in which orphans are removed.
    pub fn all(&self) -> Vec<Arc<dyn Kind>> {
        vec![Arc::new(Branches(self.clone())), Arc::new(Roles(self.clone()))]
    }

    pub fn bind(&self, databases: &Arc<Databases>) {
        if self.0.set(Arc::downgrade(databases)).is_err() {
            tracing::error!("the kinds of databases have a service already");
        }
    }

    async fn service(&self) -> anyhow::Result<Arc<Databases>> {
        self.0.wait().await.upgrade().context("the supervisor is stopping")
    }

    /// Lists resources, less those that are still on their way to a new sandbox.
    async fn observe(
        &self,
        list: fn(&Connection) -> mayfly_ledger::Result<Vec<Made>>,
    ) -> anyhow::Result<Vec<Resource>> {
        let service = self.service().await?;
        let provisions = service.provisions.clone();
        let read = move |db: &Connection| {
            let mut found = Vec::new();
            for Made { sandbox, resource } in list(db)? {
                if is_claimed(db, &sandbox)? || provisions.try_lock(sandbox.as_str()).is_some() {
                    found.push(resource);
                }
            }
            Ok(found)
        };
        Ok(service.ledger.read(read).await?)
    }
}

#[async_trait]
impl Kind for Roles {
    fn name(&self) -> &'static str {
        ROLE_KIND
    }

    /// It is in another guest, which may be slow.
    fn is_remote(&self) -> bool {
        true
    }

    async fn release(&self, resource: &Resource) -> anyhow::Result<Gone> {
        let service = self.0.service().await?;
        let sandbox = SandboxId::from(resource.name.clone());
        Ok(detached(async move { service.release_role(&sandbox).await }).await?)
    }

    async fn observe(&self) -> anyhow::Result<Vec<Resource>> {
        self.0.observe(list_roles).await
    }
}

#[async_trait]
impl Kind for Branches {
    fn name(&self) -> &'static str {
        BRANCH_KIND
    }

    /// It has a sandbox of its own to dispose of.
    fn is_remote(&self) -> bool {
        true
    }

    async fn release(&self, resource: &Resource) -> anyhow::Result<Gone> {
        let service = self.0.service().await?;
        let id = resource.name.clone();
        Ok(detached(async move { service.release_branch(&id).await }).await?)
    }

    async fn observe(&self) -> anyhow::Result<Vec<Resource>> {
        self.0.observe(list_branches).await
    }
}

fn list_roles(db: &Connection) -> mayfly_ledger::Result<Vec<Made>> {
    let sandboxes = roles::all(db)?.into_iter().map(|role| role.sandbox);
    Ok(sandboxes.map(|sandbox| Made { resource: Resource::new(ROLE_KIND, sandbox.as_str()), sandbox }).collect())
}

fn list_branches(db: &Connection) -> mayfly_ledger::Result<Vec<Made>> {
    let mut found = Vec::new();
    for record in databases::all(db)? {
        if let Some(sandbox) = record.sandbox {
            found.push(Made { sandbox, resource: Resource::new(BRANCH_KIND, record.id) });
        }
    }
    Ok(found)
}
