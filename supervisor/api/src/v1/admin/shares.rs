//! Sharing a sandbox, a snapshot, a volume, a database or a connection with developers.

use mayfly_types::{Code, OfKind, Shareable, SharedKind, Shares, wire_name};

use crate::http::auth::{Manage, Review, Scope};
use crate::http::extract::{Json, Query};
use crate::http::reply::Result;

const KINDS: [SharedKind; 5] =
    [SharedKind::Sandbox, SharedKind::Snapshot, SharedKind::Volume, SharedKind::Database, SharedKind::Connection];

async fn find_of_kind<G>(scope: &Scope<G>, kind: SharedKind) -> mayfly_types::Result<Shareable> {
    let Scope { host, caller, given_id: named, .. } = scope;
    match kind {
        SharedKind::Sandbox => {
            let id = host.sandboxes.resolve(caller, named).await?;
            let sandbox = host.sandboxes.get(caller, &id).await?;
            Ok(Shareable { id: id.to_string(), owner: sandbox.owner })
        }
        SharedKind::Snapshot => {
            let id = host.snapshots.resolve(caller, named).await?;
            let snapshot = host.snapshots.get(caller, &id).await?;
            Ok(Shareable { id, owner: snapshot.owner })
        }
        SharedKind::Volume => host.volumes.shareable(caller, named).await,
        SharedKind::Database => scope.databases.shareable(caller, named).await,
        SharedKind::Connection => {
            let all = scope.broker.connections(caller).await?;
            let saved = all.into_iter().find(|saved| saved.name == *named || saved.id == *named);
            let saved = saved.ok_or_else(|| Code::NotFound.with(format!("there is no connection {named:?}")))?;
            Ok(Shareable { id: saved.id, owner: saved.owner })
        }
    }
}

/// Finds the one thing that the path names.
async fn find<G>(scope: &Scope<G>, kind: Option<SharedKind>) -> mayfly_types::Result<Shareable> {
    if let Some(kind) = kind {
        return find_of_kind(scope, kind).await;
    }
    let named = &scope.given_id;
    let mut found = None;
    let mut kinds = Vec::new();
    for kind in KINDS {
        match find_of_kind(scope, kind).await {
            Err(error) if error.code == Code::NotFound => continue,
            thing => found = Some(thing?),
        }
        kinds.push(wire_name(&kind));
    }
    if kinds.len() > 1 {
        return Err(Code::Conflict.with(format!("{named:?} names a {}: give `kind`", kinds.join(" and a "))));
    }
    found.ok_or_else(|| {
        Code::NotFound.with(format!("there is no sandbox, snapshot, volume, database or connection {named:?}"))
    })
}

/// List the people with whom a sandbox, a snapshot, a volume, a database or a connection is shared.
#[utoipa::path(get, path = "/v1/shares/{id}", params(("id" = String, Path, description = "Its name or id"), OfKind),
    responses((status = 200, description = "By name", body = Shares)))]
pub async fn shares(scope: Scope<Review>, Query(OfKind { kind }): Query<OfKind>) -> Result<axum::Json<Shares>> {
    let thing = find(&scope, kind).await?;
    Ok(axum::Json(scope.tenancy.shares(thing.id).await?))
}

/// Replace the people with whom something is shared. They can do all that its owner can, but not share it or take it.
#[utoipa::path(put, path = "/v1/shares/{id}", params(("id" = String, Path, description = "Its name or id"), OfKind),
    request_body = Shares, responses((status = 200, description = "By name", body = Shares)))]
pub async fn share(
    scope: Scope<Manage>,
    Query(OfKind { kind }): Query<OfKind>,
    Json(request): Json<Shares>,
) -> Result<axum::Json<Shares>> {
    let thing = find(&scope, kind).await?;
    scope.caller.require_owner(&thing.owner, &scope.given_id)?;
    Ok(axum::Json(scope.tenancy.share(&scope.caller, thing.id, request).await?))
}
