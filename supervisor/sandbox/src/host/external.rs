//! What a caller ties to a sandbox so that it dies with it: things outside the host, and keys.

use std::sync::Arc;

use anyhow::{Context, bail};
use async_trait::async_trait;
use mayfly_catalog::kind::REMOTE_OBJECT;
use mayfly_ledger::resource::{self, Gone, Kind, Resource};
use mayfly_ledger::vault::{Sealed, Vault};
use mayfly_ledger::{Connection, Ledger};
use mayfly_outbound::{Outbound, Request};
use mayfly_tenancy::events::Act;
use mayfly_tenancy::{Caller, IdempotencyKey, Need, Tenancy};
use mayfly_types::{
    AbandonResource, Code, CreateKey, ExternalResource, NewKey, RegisterResource, Result, SandboxId, limits,
};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::db::sandboxes as records;
use crate::service::front::Sandboxes;

pub const KIND: &str = "external";

#[derive(Serialize, Deserialize)]
struct Detail {
    /// Whose key seals the call.
    owner: SandboxId,
    shown: String,
    call: Sealed,
}

pub struct Externals {
    pub ledger: Ledger,
    pub vault: Vault,
    pub outbound: Arc<Outbound>,
}

#[async_trait]
impl Kind for Externals {
    fn name(&self) -> &'static str {
        KIND
    }

    fn is_remote(&self) -> bool {
        true
    }

    /// There is no call that lists them.
    fn is_listed(&self) -> bool {
        false
    }

    async fn release(&self, resource: &Resource) -> anyhow::Result<Gone> {
        let Detail { owner, shown, call } = serde_json::from_value(resource.detail.clone())?;
        let vault = self.vault.clone();
        let call = self.ledger.read(move |db| vault.open(db, owner.as_str(), &call)).await?;
        match self.outbound.send(Request::new(&call)?).await.with_context(|| shown.clone())? {
            202 => bail!("{shown} answered 202: accepted, but not confirmed gone yet"),
            200..300 => Ok(Gone::Released),
            404 | 410 => Ok(Gone::AlreadyAbsent),
            status => bail!("{shown} answered {status}"),
        }
    }

    async fn observe(&self) -> anyhow::Result<Vec<Resource>> {
        Ok(Vec::new())
    }
}

/// In the order of registration.
fn registered(db: &Connection, id: &SandboxId, kind: &str) -> mayfly_ledger::Result<Vec<ExternalResource>> {
    let rows = resource::history(db, id.as_str())?.into_iter().rev().filter(|row| row.resource.kind == kind);
    let describe = |row: resource::Row| {
        let destroy = row.resource.detail["shown"].as_str().unwrap_or_default().into();
        ExternalResource { name: row.resource.name, destroy, outcome: row.outcome, error: row.error }
    };
    Ok(rows.map(describe).collect())
}

impl Sandboxes {
    /// Runs `work` in a commit that is sure to come before the sandbox's ending, so its disposal sees what that adds.
    async fn tie<T: Serialize + Send + 'static>(
        &self,
        caller: &Caller,
        id: &SandboxId,
        idempotency_key: IdempotencyKey,
        work: impl FnOnce(&Connection, &Act, &SandboxId) -> mayfly_ledger::Result<T> + Send + 'static,
    ) -> Result<T> {
        let entry = self.find(caller, id).await?;
        let act = Act::by(caller, self.host.now());
        let tie = move |db: &Connection| {
            if records::find(db, entry.id.as_str())?.is_none_or(|row| row.ending.is_some()) {
                return Err(entry.refusal().into());
            }
            idempotency_key.remember(db, work(db, &act, &entry.id)?)
        };
        Ok(self.host.ledger.write("tie", tie).await?)
    }

    pub async fn create_key(
        &self,
        caller: &Caller,
        id: &SandboxId,
        request: CreateKey,
        idempotency_key: IdempotencyKey,
    ) -> Result<NewKey> {
        self.tie(caller, id, idempotency_key, |db, act, id| Tenancy::create_sandbox_key(db, act, id, request)).await
    }

    pub async fn register_resource(
        &self,
        caller: &Caller,
        id: &SandboxId,
        request: RegisterResource,
        idempotency_key: IdempotencyKey,
    ) -> Result<ExternalResource> {
        let RegisterResource { name, destroy } = request;
        self.find(caller, id).await?;
        self.host.catalog.require_durable("outside resources")?;
        limits::filled("name", &name, limits::RESOURCE_NAME_BYTES)?;
        let call = Request::new(&destroy)?;
        self.host.outbound.check(&call).await?;
        let vault = self.host.vault.clone();
        let shown = call.describe();
        self.tie(caller, id, idempotency_key, move |db, act, id| {
            let others = registered(db, id, KIND)?;
            if others.iter().any(|other| other.name == name) {
                return Err(Code::Conflict.with(format!("the sandbox has a resource named {name:?} already")).into());
            }
            limits::at_most("the sandbox", others.len() + 1, limits::RESOURCES_PER_SANDBOX, "outside resources")?;
            if resource::failing(db, &act.org)? >= limits::FAILING_RESOURCES {
                let why =
                    format!("the organization has {} resources whose release keeps failing", limits::FAILING_RESOURCES);
                return Err(Code::Conflict.with(format!("{why}: mend or abandon those first")).into());
            }
            let detail =
                json!(Detail { owner: id.clone(), shown: shown.clone(), call: vault.seal(db, id.as_str(), &destroy)? });
            resource::record(db, &act.org, id.as_str(), &[Resource { detail, ..Resource::new(KIND, &name) }])?;
            act.record(db, "resource.registered", id.as_str(), json!({"name": name, "destroy": shown}))?;
            Ok(ExternalResource { name, destroy: shown, outcome: None, error: None })
        })
        .await
    }

    pub async fn resources(&self, caller: &Caller, id: &SandboxId) -> Result<Vec<ExternalResource>> {
        let id = self.row(caller, id).await?.record.sandbox.id;
        Ok(self.host.ledger.read(move |db| registered(db, &id, KIND)).await?)
    }

    /// Stops trying to release an outside resource. The receipt says so, and who decided it.
    pub async fn abandon_resource(
        &self,
        caller: &Caller,
        id: &SandboxId,
        request: AbandonResource,
    ) -> Result<ExternalResource> {
        // The host's audit is the operator's to keep clean, whoever's sandbox spoils it.
        let entry = match self.entry(id.as_str()).filter(|_| caller.require(Need::Operate).is_ok()) {
            Some(entry) => entry,
            None => self.find(caller, id).await?,
        };
        let act = Act { org: entry.org.clone(), ..Act::by(caller, self.host.now()) };
        let AbandonResource { name, reason } = request;
        limits::filled("name", &name, limits::RESOURCE_NAME_BYTES)?;
        limits::text("reason", reason.as_deref().unwrap_or_default(), limits::METADATA_VALUE_BYTES)?;
        let because = reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
        let note = format!("abandoned by key {}, and may still exist{because}", caller.key.id);
        let id = id.clone();
        let abandon = move |db: &Connection| {
            // Objects in a bucket that has gone for good can be given up on too, once nothing needs them.
            let is_stuck = resource::open(db, id.as_str())?
                .iter()
                .any(|row| row.resource.kind == REMOTE_OBJECT && row.resource.name == name && row.error.is_some());
            let kind = if is_stuck { REMOTE_OBJECT } else { KIND };
            let was_open = resource::abandon(db, id.as_str(), &Resource::new(kind, &name), &note, act.at)?;
            if was_open {
                act.record(db, "resource.abandoned", id.as_str(), json!({"name": name, "reason": reason}))?;
            }
            let found = registered(db, &id, kind)?.into_iter().find(|resource| resource.name == name);
            Ok(found.ok_or_else(|| Code::NotFound.with(format!("the sandbox has no outside resource {name:?}")))?)
        };
        let resource = self.host.ledger.write_even_if_full("abandon", abandon).await?;
        entry.retry().await;
        Ok(resource)
    }
}

/// How many are not confirmed gone. This needs no sandbox to be able to run.
pub async fn outside_resources_left(ledger: &mayfly_ledger::Ledger) -> Result<usize> {
    Ok(ledger
        .read(mayfly_ledger::resource::all_open)
        .await?
        .iter()
        .filter(|row| [KIND, REMOTE_OBJECT].contains(&&*row.resource.kind))
        .count())
}
