//! Creating, finding and changing sandboxes.

use axum::http::StatusCode;
use mayfly_types::{ChangeLifecycle, CreateSandbox, Lifecycle, Metrics, NetworkPolicy, Sandbox, SandboxFilter};

use crate::extract::{Json, Query, Scope, Target};
use crate::reply::Result;

/// Create a sandbox.
#[utoipa::path(post, path = "/v1/sandboxes", request_body = CreateSandbox,
    responses((status = 201, description = "It is ready for use", body = Sandbox)))]
pub async fn create(scope: Scope, Json(request): Json<CreateSandbox>) -> Result<(StatusCode, axum::Json<Sandbox>)> {
    Ok((StatusCode::CREATED, axum::Json(scope.sandboxes.create(&scope.caller, request).await?)))
}

/// List running and draining sandboxes, oldest first.
#[utoipa::path(get, path = "/v1/sandboxes", params(SandboxFilter),
    responses((status = 200, description = "The sandboxes", body = Vec<Sandbox>)))]
pub async fn list(scope: Scope, Query(filter): Query<SandboxFilter>) -> Result<axum::Json<Vec<Sandbox>>> {
    Ok(axum::Json(scope.sandboxes.list(&scope.caller.org, filter).await?))
}

/// Describe a sandbox. A destroyed one is not found.
#[utoipa::path(get, path = "/v1/sandboxes/{id}", params(("id" = String, Path)),
    responses((status = 200, description = "The sandbox", body = Sandbox)))]
pub async fn get(target: Target) -> Result<axum::Json<Sandbox>> {
    Ok(axum::Json(target.sandboxes.get(&target.org, &target.id).await?))
}

/// Read a sandbox's timers.
#[utoipa::path(get, path = "/v1/sandboxes/{id}/lifecycle", params(("id" = String, Path)),
    responses((status = 200, description = "Its timers", body = Lifecycle)))]
pub async fn lifecycle(target: Target) -> Result<axum::Json<Lifecycle>> {
    Ok(axum::Json(target.sandboxes.lifecycle(&target.org, &target.id).await?))
}

/// Change how long a sandbox may be idle.
#[utoipa::path(patch, path = "/v1/sandboxes/{id}/lifecycle", params(("id" = String, Path)), request_body = ChangeLifecycle,
    responses((status = 200, description = "Its timers", body = Lifecycle)))]
pub async fn change_lifecycle(target: Target, Json(change): Json<ChangeLifecycle>) -> Result<axum::Json<Lifecycle>> {
    Ok(axum::Json(target.sandboxes.change_lifecycle(&target.org, &target.id, change).await?))
}

/// Read what a sandbox may reach.
#[utoipa::path(get, path = "/v1/sandboxes/{id}/network", params(("id" = String, Path)),
    responses((status = 200, description = "Its policy", body = NetworkPolicy)))]
pub async fn network(target: Target) -> Result<axum::Json<NetworkPolicy>> {
    Ok(axum::Json(target.sandboxes.get(&target.org, &target.id).await?.network))
}

/// Replace what a sandbox may reach. Open connections obey the new policy too.
#[utoipa::path(put, path = "/v1/sandboxes/{id}/network", params(("id" = String, Path)), request_body = NetworkPolicy,
    responses((status = 200, description = "The policy is in force", body = NetworkPolicy)))]
pub async fn set_network(target: Target, Json(policy): Json<NetworkPolicy>) -> Result<axum::Json<NetworkPolicy>> {
    target.sandboxes.set_network(&target.org, &target.id, policy.clone()).await?;
    Ok(axum::Json(policy))
}

/// Read what a sandbox has used so far.
#[utoipa::path(get, path = "/v1/sandboxes/{id}/metrics", params(("id" = String, Path)),
    responses((status = 200, description = "The host's figures and the guest's", body = Metrics)))]
pub async fn metrics(target: Target) -> Result<axum::Json<Metrics>> {
    Ok(axum::Json(target.sandboxes.metrics(&target.org, &target.id).await?))
}
