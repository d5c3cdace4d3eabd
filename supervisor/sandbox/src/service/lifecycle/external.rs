//! What a caller attaches to a sandbox so that it ends with it: keys, and resources outside the host.

use std::sync::Arc;

use mayfly_catalog::kind::REMOTE_OBJECT;
use mayfly_ledger::Connection;
use mayfly_ledger::resource::{self, Resource};
use mayfly_outbound::Request;
use mayfly_tenancy::events::Act;
use mayfly_tenancy::{Caller, IdempotencyKey, Need, Tenancy};
use mayfly_types::{
    AbandonResource, Code, CreateKey, ExternalResource, NewKey, RegisterResource, Result, SandboxId, limits,
};
use serde::Serialize;
use serde_json::json;

use crate::db::sandboxes;
use crate::host::context::Host;
use crate::host::external::ExternalDetail;
use crate::instance::registry::Registry;
use crate::model::resources::EXTERNAL_KIND;
use crate::service::queries::directory::Directory;

/// Registers, lists and abandons the resources that a sandbox's disposal releases on its caller's behalf.
pub struct ExternalResources {
    pub host: Arc<Host>,
    pub registry: Arc<Registry>,
    pub directory: Directory,
}

impl ExternalResources {
    /// Makes a key that works for one sandbox, and is revoked when that ends.
    pub async fn create_key(
        &self,
        caller: &Caller,
        id: &SandboxId,
        request: CreateKey,
        idempotency_key: IdempotencyKey,
    ) -> Result<NewKey> {
        // Such a key could outlast a share, and passes the sandbox on to whoever holds it.
        let owner = self.directory.find(caller, id).await?.view().owner;
        caller.require_owner(&owner, id.as_str())?;
        let maker = caller.clone();
        let create =
            move |db: &Connection, act: &Act, id: &SandboxId| Tenancy::create_sandbox_key(db, &maker, act, id, request);
        self.commit_before_ending(caller, id, idempotency_key, create).await
    }

    /// Records an HTTP call that the sandbox's disposal will make.
    pub async fn register(
        &self,
        caller: &Caller,
        id: &SandboxId,
        request: RegisterResource,
        idempotency_key: IdempotencyKey,
    ) -> Result<ExternalResource> {
        let RegisterResource { name, destroy } = request;
        self.directory.find(caller, id).await?;
        self.host.catalog.require_durable("outside resources")?;
        limits::filled("name", &name, limits::RESOURCE_NAME_BYTES)?;
        let call = Request::new(&destroy)?;
        self.host.outbound.check(&call).await?;

        let vault = self.host.vault.clone();
        let shown = call.describe();
        let insert = move |db: &Connection, act: &Act, id: &SandboxId| {
            require_room_for(db, act, id, &name)?;

            let call = vault.seal(db, id.as_str(), &destroy)?;
            let detail = json!(ExternalDetail { owner: id.clone(), shown: shown.clone(), call });
            let external = Resource { detail, ..Resource::new(EXTERNAL_KIND, &name) };
            resource::record(db, &act.org, id.as_str(), &[external])?;
            act.record(db, "resource.registered", id.as_str(), json!({"name": name, "destroy": shown}))?;
            Ok(ExternalResource { name, destroy: shown, outcome: None, error: None })
        };
        self.commit_before_ending(caller, id, idempotency_key, insert).await
    }

    pub async fn list(&self, caller: &Caller, id: &SandboxId) -> Result<Vec<ExternalResource>> {
        let id = self.directory.row(caller, id).await?.record.sandbox.id;
        Ok(self.host.ledger.read(move |db| registered(db, &id, EXTERNAL_KIND)).await?)
    }

    /// Stops trying to release an outside resource. The receipt says so, and who decided it.
    pub async fn abandon(&self, caller: &Caller, id: &SandboxId, request: AbandonResource) -> Result<ExternalResource> {
        // The host's audit is the operator's to keep clean, whoever's sandbox spoils it.
        let is_operator = caller.require(Need::Operate).is_ok();
        let handle = match self.registry.get(id) {
            Some(handle) if is_operator => handle,
            _ => self.directory.find(caller, id).await?,
        };
        let act = Act { org: handle.org.clone(), ..Act::by(caller, self.host.now()) };

        let AbandonResource { name, reason } = request;
        limits::filled("name", &name, limits::RESOURCE_NAME_BYTES)?;
        limits::text("reason", reason.as_deref().unwrap_or_default(), limits::METADATA_VALUE_BYTES)?;
        let because = reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
        let note = format!("abandoned by key {}, and may still exist{because}", caller.key.id);

        let id = id.clone();
        let abandon = move |db: &Connection| {
            let kind = kind_to_abandon(db, &id, &name)?;
            let was_open = resource::abandon(db, id.as_str(), &Resource::new(kind, &name), &note, act.at)?;
            if was_open {
                act.record(db, "resource.abandoned", id.as_str(), json!({"name": name, "reason": reason}))?;
            }
            let found = registered(db, &id, kind)?.into_iter().find(|resource| resource.name == name);
            Ok(found.ok_or_else(|| Code::NotFound.with(format!("the sandbox has no outside resource {name:?}")))?)
        };
        let abandoned = self.host.ledger.write_even_if_full("abandon", abandon).await?;
        handle.retry_disposal().await;
        Ok(abandoned)
    }

    /// Runs `work` in a commit that is sure to come before the sandbox's ending, so its disposal sees what that adds.
    async fn commit_before_ending<T: Serialize + Send + 'static>(
        &self,
        caller: &Caller,
        id: &SandboxId,
        idempotency_key: IdempotencyKey,
        work: impl FnOnce(&Connection, &Act, &SandboxId) -> mayfly_ledger::Result<T> + Send + 'static,
    ) -> Result<T> {
        let handle = self.directory.find(caller, id).await?;
        let act = Act::by(caller, self.host.now());
        let commit = move |db: &Connection| {
            let row = sandboxes::find(db, &handle.id)?;
            if row.is_none_or(|row| row.ending.is_some()) {
                return Err(handle.refusal().into());
            }
            let answer = work(db, &act, &handle.id)?;
            idempotency_key.remember(db, answer)
        };
        Ok(self.host.ledger.write("tie", commit).await?)
    }
}

/// Refuses a resource whose name is taken, or that would take its sandbox or its organization past a limit.
fn require_room_for(db: &Connection, act: &Act, id: &SandboxId, name: &str) -> mayfly_ledger::Result<()> {
    let others = registered(db, id, EXTERNAL_KIND)?;
    if others.iter().any(|other| other.name == name) {
        return Err(Code::Conflict.with(format!("the sandbox has a resource named {name:?} already")).into());
    }
    limits::at_most("the sandbox", others.len() + 1, limits::RESOURCES_PER_SANDBOX, "outside resources")?;

    if resource::failing(db, &act.org)? >= limits::FAILING_RESOURCES {
        let why = format!("the organization has {} resources whose release keeps failing", limits::FAILING_RESOURCES);
        return Err(Code::Conflict.with(format!("{why}: mend or abandon those first")).into());
    }
    Ok(())
}

/// Tells what a name stands for. An object whose release fails can be abandoned too, as its bucket may be gone for good.
fn kind_to_abandon(db: &Connection, id: &SandboxId, name: &str) -> mayfly_ledger::Result<&'static str> {
    let open = resource::open(db, id.as_str())?;
    let is_stuck_object =
        open.iter().any(|row| row.resource.kind == REMOTE_OBJECT && row.resource.name == name && row.error.is_some());
    Ok(if is_stuck_object { REMOTE_OBJECT } else { EXTERNAL_KIND })
}

/// Gives all of a sandbox's resources of one kind, including those that have been released.
fn registered(db: &Connection, id: &SandboxId, kind: &str) -> mayfly_ledger::Result<Vec<ExternalResource>> {
    let mut found = Vec::new();
    for row in resource::history(db, id.as_str())?.into_iter().rev() {
        if row.resource.kind == kind {
            let destroy = row.resource.detail["shown"].as_str().unwrap_or_default().into();
            found.push(ExternalResource { name: row.resource.name, destroy, outcome: row.outcome, error: row.error });
        }
    }
    Ok(found)
}
