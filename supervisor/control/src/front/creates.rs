//! Places a create. Another host is tried only after a definite refusal, so no create makes two sandboxes.

use std::collections::BTreeMap;

use axum::body::{Body, Bytes};
use axum::response::Response;
use mayfly_catalog::versions;
use mayfly_fleet::protocol::changes::Kind;
use mayfly_tenancy::{Caller, Need};
use mayfly_types::{CreateSandbox, DEFAULT_TAG, Error, Mib, Result, Sandbox, limits};
use serde::Deserialize;

use crate::db::directory::{self, Located};
use crate::db::{attempts, hosts, orders};
use crate::front::finding;
use crate::front::head::{Head, amend, was_not_started};
use crate::front::storage::Storage;
use crate::model::host::{Demand, Host};
use crate::operations::moves;
use crate::operations::placement::Placement;
use crate::state::control::Control;

/// How many hosts are asked before a create is refused.
const MOST_HOSTS: usize = 8;

/// What a create says about where it can run.
#[derive(Default)]
struct Wishes {
    /// The template or the snapshot, as the request calls it.
    source_name: String,
    /// This is `None` for a built-in template, and for a name that means nothing.
    source: Option<Located>,
    is_cold: bool,
    cpu: Option<u64>,
    memory_mb: Option<Mib>,
    storage: Storage,
    labels: BTreeMap<String, String>,
}

async fn read_body(caller: &Caller, body: Body) -> Result<Bytes> {
    caller.require(Need::Manage)?;
    Ok(mayfly_body::whole(body, limits::JSON_BODY_BYTES).await?.into())
}

pub async fn create(head: &Head<'_>, caller: &Caller, body: Body) -> Result<Response> {
    let body = read_body(caller, body).await?;
    let request: CreateSandbox = mayfly_body::parse_json(&body)?;
    request.validate()?;
    let source = match &request.from_snapshot {
        Some(name) => finding::find(head.control, caller, Kind::Snapshot, name).await?,
        None => finding::template(head.control, caller, request.template()).await?,
    };
    let wishes = Wishes {
        source_name: request.from_snapshot.clone().unwrap_or(request.template().into()),
        source,
        is_cold: request.cold == Some(true),
        cpu: request.cpu,
        memory_mb: request.memory_mb,
        storage: Storage {
            volumes: request.volumes.into_iter().map(|volume| volume.name).collect(),
            database: request.database.map(|database| database.name),
        },
        labels: request.host_labels,
    };
    let add_standing = async |sandbox: &mut Sandbox| {
        sandbox.survives_host_loss = Some(false);
        Ok(())
    };
    amend(place(head, caller, wishes, body).await?, add_standing).await
}

/// The part of E2B's create that bears on placement. The host checks all of it.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct E2bCreate {
    #[serde(rename = "templateID")]
    template: String,
    cpu_count: Option<u64>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<Mib>,
    volume_mounts: Option<Vec<VolumeMount>>,
}

#[derive(Deserialize)]
struct VolumeMount {
    name: String,
}

/// Takes off the tag that E2B's SDKs add to a name which has none.
pub fn untagged(name: &str) -> &str {
    name.strip_suffix(DEFAULT_TAG).and_then(|rest| rest.strip_suffix(':')).unwrap_or(name)
}

pub async fn create_for_e2b(head: &Head<'_>, caller: &Caller, body: Body) -> Result<Response> {
    let body = read_body(caller, body).await?;
    let request: E2bCreate = mayfly_body::parse_json(&body)?;
    let name = untagged(&request.template);
    let mut source = finding::template(head.control, caller, name).await?;
    if source.is_none() {
        source = finding::all_called(head.control, caller, Kind::Snapshot, name).await?.into_iter().next();
    }
    let wishes = Wishes {
        source_name: name.into(),
        source,
        cpu: request.cpu_count,
        memory_mb: request.memory_mb,
        storage: Storage {
            volumes: request.volume_mounts.into_iter().flatten().map(|mount| mount.name).collect(),
            database: None,
        },
        ..Wishes::default()
    };
    place(head, caller, wishes, body).await
}

async fn demand_of(control: &Control, wishes: &Wishes) -> Result<Demand> {
    let mut demand = Demand {
        template: versions::name_in(&wishes.source_name).into(),
        cpu: wishes.cpu.unwrap_or(1),
        memory_mb: wishes.memory_mb.unwrap_or_default(),
        ..Demand::default()
    };
    if let Some(snapshot) = wishes.source.as_ref().filter(|source| source.kind == Kind::Snapshot && !wishes.is_cold) {
        let portable = directory::portable(&control.db().await?, &control.vault, &snapshot.id).await?;
        demand.platform = portable.and_then(|portable| portable.saved.item.contents).map(|contents| contents.platform);
    }
    Ok(demand)
}

/// Gives the host that may have carried out this create before.
async fn host_of_earlier_attempt(head: &Head<'_>, caller: &Caller) -> Result<Option<Host>> {
    let Some(key) = head.attempt_key(caller)? else { return Ok(None) };
    let db = head.control.db().await?;
    match attempts::host_of(&db, &key).await? {
        Some(id) => hosts::by_id(&db, &id).await,
        None => Ok(None),
    }
}

async fn place(head: &Head<'_>, caller: &Caller, mut wishes: Wishes, body: Bytes) -> Result<Response> {
    let control = head.control;
    if let Some(host) = host_of_earlier_attempt(head, caller).await? {
        return try_on(head, caller, &wishes, host, &body).await;
    }
    if let Some(host) = wishes.storage.gather(control, caller).await? {
        if wishes.labels.is_empty() {
            return try_on(head, caller, &wishes, host, &body).await;
        }
        if wishes.labels.insert("host".into(), host.name.clone()).is_some_and(|asked| asked != host.name) {
            return Err(Error::invalid(format!(
                "its storage is on host {}, and `host_labels` names another",
                host.name
            )));
        }
    }

    let thing = wishes.source.as_ref().map(|source| source.id.clone());
    let mut placement = Placement::new(demand_of(control, &wishes).await?, wishes.labels.clone(), thing);
    let mut refusal = None;
    for _ in 0..MOST_HOSTS {
        let Some(host) = placement.next(control).await? else { break };
        let outcome = try_on(head, caller, &wishes, host, &body).await;
        if !was_not_started(&outcome) {
            return outcome;
        }
        // The best host's reason is the one that is given.
        refusal.get_or_insert(outcome);
    }
    match refusal {
        Some(refusal) => refusal,
        None => Err(placement.refusal(control).await?),
    }
}

async fn try_on(head: &Head<'_>, caller: &Caller, wishes: &Wishes, host: Host, body: &Bytes) -> Result<Response> {
    let control = head.control;
    match &wishes.source {
        Some(source) => moves::provide(control, &host, source, &wishes.source_name).await?,
        // The host may still have a copy of something of that name which has been deleted.
        None => {
            let name = versions::name_in(&wishes.source_name);
            let subjects = orders::about(&control.db().await?, &host.id, &caller.org.id, name).await?;
            moves::settle(control, &host, subjects).await?;
        }
    }
    head.send_once(caller, host, body.clone().into()).await
}
