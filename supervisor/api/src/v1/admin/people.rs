//! An organization's people, and what each owns.

use mayfly_tenancy::Caller;
use mayfly_types::{
    ChangePerson, CreatePerson, DatabaseFilter, InOrg, Org, Owned, Person, Removal, RunFilter, SandboxFilter,
    SnapshotFilter, TemplateFilter, VolumeFilter,
};

use crate::http::auth::{Administer, Review, Scope, Who};
use crate::http::extract::{Creation, Json, Query};
use crate::http::reply::{Created, Result, created};

/// Add a person. Give them a key with `POST /v1/keys`.
#[utoipa::path(post, path = "/v1/people", request_body = CreatePerson, responses((status = 201, description = "The person", body = Person)))]
pub async fn create_person(
    who: Who<Administer>,
    Creation(request, idempotency_key): Creation<CreatePerson>,
) -> Result<Created<Person>> {
    created(who.tenancy.create_person(&who.caller, request, idempotency_key).await?)
}

/// List people, those who have been removed too.
#[utoipa::path(get, path = "/v1/people", params(InOrg), responses((status = 200, description = "By name", body = Vec<Person>)))]
pub async fn people(who: Who<Review>, Query(InOrg { org }): Query<InOrg>) -> Result<axum::Json<Vec<Person>>> {
    let org = who.tenancy.org_for(&who.caller, org).await?;
    Ok(axum::Json(who.tenancy.people(org.id).await?))
}

/// Change a person's role or quota.
#[utoipa::path(patch, path = "/v1/people/{name}", params(("name" = String, Path), InOrg), request_body = ChangePerson,
    responses((status = 200, description = "The person", body = Person)))]
pub async fn change_person(
    who: Who<Administer>,
    Query(InOrg { org }): Query<InOrg>,
    Json(change): Json<ChangePerson>,
) -> Result<axum::Json<Person>> {
    let org = who.tenancy.org_for(&who.caller, org).await?;
    Ok(axum::Json(who.tenancy.change_person(&who.caller, org.id, who.name, change).await?))
}

/// Remove a person. Their keys end at once, with all that those have open. Their things stay.
#[utoipa::path(delete, path = "/v1/people/{name}", params(("name" = String, Path), InOrg),
    responses((status = 200, description = "What they leave", body = Removal)))]
pub async fn remove_person(
    scope: Scope<Administer>,
    Query(InOrg { org }): Query<InOrg>,
) -> Result<axum::Json<Removal>> {
    let org = scope.tenancy.org_for(&scope.caller, org).await?;
    let person = scope.tenancy.remove_person(&scope.caller, org.id.clone(), scope.name.clone()).await?;
    scope.databases.close_sessions_of_removed().await?;
    let left = owned_by(&scope, org, &person.name).await?;
    Ok(axum::Json(Removal { person, left }))
}

/// List what a person owns. Of runs, it has those that have not ended.
#[utoipa::path(get, path = "/v1/people/{name}/owned", params(("name" = String, Path), InOrg),
    responses((status = 200, description = "By kind", body = Vec<Owned>)))]
pub async fn owned(scope: Scope<Administer>, Query(InOrg { org }): Query<InOrg>) -> Result<axum::Json<Vec<Owned>>> {
    let org = scope.tenancy.org_for(&scope.caller, org).await?;
    let person = scope.tenancy.person(org.id.clone(), scope.name.clone()).await?;
    Ok(axum::Json(owned_by(&scope, org, &person.name).await?))
}

async fn owned_by(scope: &Scope<Administer>, org: Org, person: &str) -> Result<Vec<Owned>> {
    let caller = &Caller { org, ..scope.caller.clone() };
    let mut all = Vec::new();
    let mut add = |kind: &str, owner: String, id: String, name: Option<String>| {
        if owner == person {
            all.push(Owned { kind: kind.into(), id, name });
        }
    };

    for sandbox in scope.host.sandboxes.list(caller, SandboxFilter::default()).await? {
        add("sandbox", sandbox.owner, sandbox.id.to_string(), sandbox.name);
    }
    for snapshot in scope.host.snapshots.list(caller, SnapshotFilter::default()).await? {
        add("snapshot", snapshot.owner, snapshot.id, snapshot.name);
    }
    for volume in scope.host.volumes.list(caller, VolumeFilter::default()).await? {
        add("volume", volume.owner, volume.name, None);
    }
    for database in scope.databases.list(caller, DatabaseFilter::default()).await? {
        add("database", database.owner, database.id, database.name);
    }
    for template in scope.host.templates.list(caller, TemplateFilter { versions: true }).await? {
        add("template", template.owner, format!("{}@{}", template.name, template.digest), Some(template.name));
    }
    for repository in scope.builds.repositories(caller).await? {
        add("repository", repository.owner, repository.id, Some(repository.name));
    }
    for connection in scope.broker.connections(caller).await? {
        add("connection", connection.owner, connection.id, Some(connection.name));
    }
    for run in scope.runs.list(caller, RunFilter::default()).await? {
        if run.ended_at.is_none() {
            add("run", run.owner, run.id, None);
        }
    }
    for file in scope.runs.files(caller).await? {
        add("file", file.owner, file.id, Some(file.name));
    }
    for workflow in scope.runs.workflows(caller).await? {
        add("workflow", workflow.owner, workflow.definition.name, None);
    }
    for schedule in scope.runs.schedules(caller).await? {
        add("schedule", schedule.owner, schedule.definition.name, None);
    }
    Ok(all)
}
