//! Sends a call about a snapshot, a volume, a database, a template, a build or a run to the host that has it.

use axum::body::Body;
use axum::http::Method;
use axum::response::Response;
use mayfly_fleet::protocol::changes::Kind;
use mayfly_tenancy::{Caller, Need};
use mayfly_types::{Code, Result, SharedKind, Snapshot, limits, wire_name};

use crate::db::directory::{self, Located};
use crate::db::orders;
use crate::front::creates::untagged;
use crate::front::finding;
use crate::front::head::{Head, amend};
use crate::model::host::Host;
use crate::operations::{homes, moves};
use crate::state::control::Control;

async fn host_of(control: &Control, thing: Located) -> Result<Host> {
    let id = thing.id.clone();
    moves::reach(control, thing).await?.host.ok_or_else(|| Code::NotFound.with(format!("{id} has ended with its host")))
}

pub async fn to_home(head: &Head<'_>, caller: &Caller, body: Body) -> Result<Response> {
    head.send_once(caller, homes::home(head.control, &caller.org.id).await?, body).await
}

pub async fn to_home_with_templates(head: &Head<'_>, caller: &Caller, body: Body) -> Result<Response> {
    head.send_once(caller, homes::home_with_templates(head.control, &caller.org.id).await?, body).await
}

/// Has the organization's home word the refusal of a name that means nothing, once it has no copy of that name left.
async fn to_home_without(head: &Head<'_>, caller: &Caller, name: &str, body: Body) -> Result<Response> {
    let control = head.control;
    let home = homes::home(control, &caller.org.id).await?;
    let subjects = orders::about(&control.db().await?, &home.id, &caller.org.id, name).await?;
    moves::settle(control, &home, subjects).await?;
    head.send(&home, body).await
}

pub async fn call(head: &Head<'_>, caller: &Caller, kind: Kind, name: &str, body: Body) -> Result<Response> {
    let control = head.control;
    let Some(thing) = finding::find(control, caller, kind, name).await? else {
        return to_home_without(head, caller, name, body).await;
    };
    let is_saved = thing.is_saved;
    let response = head.send_storing(caller, &host_of(control, thing).await?, body).await?;

    let is_description = head.parts.uri.path().matches('/').count() == 3 && head.parts.method != Method::DELETE;
    if kind != Kind::Snapshot || !is_description || head.parts.method == Method::HEAD {
        return Ok(response);
    }
    let add_standing = async |snapshot: &mut Snapshot| {
        snapshot.survives_host_loss = Some(is_saved);
        Ok(())
    };
    amend(response, add_standing).await
}

/// Makes a named thing at the organization's home, or a volume's clone beside its original.
///
/// If a host has a thing of that name, it is asked, and refuses.
pub async fn create_named(head: &Head<'_>, caller: &Caller, kind: Kind, mut body: Body) -> Result<Response> {
    let mut name = head.parameter("name");
    let mut original = None;
    if !head.parts.uri.path().starts_with("/v1/imports/") {
        let bytes = mayfly_body::whole(body, limits::JSON_BODY_BYTES).await?;
        name = finding::name_in(&bytes);
        original = finding::original_in(&bytes).filter(|_| kind == Kind::Volume);
        body = bytes.into();
    }
    let mut existing = None;
    if let Some(name) = &name {
        existing = directory::named(&head.control.db().await?, &caller.org.id, kind, name).await?.into_iter().next();
    }
    if let (None, Some(original)) = (&existing, original) {
        existing = finding::find(head.control, caller, kind, &original).await?;
    }
    match existing {
        Some(thing) => head.send_once(caller, host_of(head.control, thing).await?, body).await,
        None => to_home(head, caller, body).await,
    }
}

/// Branches a database on its own host, unless another host has one of the new name.
pub async fn branch(head: &Head<'_>, caller: &Caller, source: &str, body: Body) -> Result<Response> {
    let control = head.control;
    let body = mayfly_body::whole(body, limits::JSON_BODY_BYTES).await?;
    let found = finding::find(control, caller, Kind::Database, source).await?;
    if let (Some(name), Some(source)) = (finding::name_in(&body), found) {
        let host_id = |thing: &Located| thing.host.as_ref().map(|host| host.id.clone());
        let same = directory::named(&control.db().await?, &caller.org.id, Kind::Database, &name).await?;
        if same.iter().any(|other| host_id(other) != host_id(&source)) {
            caller.require(Need::Manage)?;
            return Err(Code::Conflict.with(format!("there is a database {name:?} already")));
        }
    }
    call(head, caller, Kind::Database, source, body.into()).await
}

pub async fn shares(head: &Head<'_>, caller: &Caller, name: &str, body: Body) -> Result<Response> {
    let asked = head.parameter("kind");
    let kinds = [
        (SharedKind::Sandbox, Kind::Sandbox),
        (SharedKind::Snapshot, Kind::Snapshot),
        (SharedKind::Volume, Kind::Volume),
        (SharedKind::Database, Kind::Database),
    ];
    let mut found = Vec::new();
    for (shared, kind) in kinds {
        if asked.as_ref().is_none_or(|asked| *asked == wire_name(&shared)) {
            found.extend(finding::find(head.control, caller, kind, name).await?.filter(|thing| !thing.has_ended));
        }
    }
    if found.len() > 1 {
        let kinds = Vec::from_iter(found.iter().map(|thing| wire_name(&thing.kind)));
        return Err(Code::Conflict.with(format!("{name:?} names a {}: give `kind`", kinds.join(" and a "))));
    }
    match found.pop() {
        Some(thing) => head.send(&host_of(head.control, thing).await?, body).await,
        None => head.send_to_eldest(None, body).await,
    }
}

/// Looks a name up, or deletes it, on the host of the template or on each host that has a snapshot of that name.
pub async fn e2b_template(head: &Head<'_>, caller: &Caller, name: &str, body: Body) -> Result<Response> {
    let control = head.control;
    let name = untagged(name);
    if finding::template(control, caller, name).await?.is_some() {
        return to_home_with_templates(head, caller, body).await;
    }
    let mut hosts: Vec<Host> = Vec::new();
    for snapshot in finding::all_called(control, caller, Kind::Snapshot, name).await? {
        let host = host_of(control, snapshot).await?;
        if hosts.iter().all(|other| other.id != host.id) {
            hosts.push(host);
        }
    }
    if hosts.is_empty() {
        return to_home_without(head, caller, name, body).await;
    }

    let newest = hosts.remove(0);
    if head.parts.method == Method::DELETE {
        for host in &hosts {
            let response = head.send(host, Body::empty()).await?;
            if !response.status().is_success() {
                return Ok(response);
            }
        }
    }
    head.send(&newest, body).await
}
