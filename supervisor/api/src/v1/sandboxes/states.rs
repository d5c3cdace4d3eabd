//! Pausing, hibernating and forking sandboxes.

use axum::http::StatusCode;
use mayfly_types::{Fork, ForkTree, NewStatus, Promote, Promotion, Sandbox, Status, Wake};

use crate::http::auth::{Manage, Scope};
use crate::http::extract::{Creation, Json};
use crate::http::reply::{Created, Result, created};

/// Stop a sandbox's processors. It keeps its memory, and refuses commands until it is resumed.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/pause", params(("id" = String, Path)),
    responses((status = 204, description = "It is paused")))]
pub async fn pause(scope: Scope<Manage>) -> Result<StatusCode> {
    scope.host.sandboxes.pause(&scope.caller, &scope.id).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Let a paused or hibernated sandbox run again.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/resume", params(("id" = String, Path)),
    responses((status = 204, description = "It is running")))]
pub async fn resume(scope: Scope<Manage>) -> Result<StatusCode> {
    scope.host.sandboxes.wake(&scope.caller, &scope.id, false).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Save a sandbox and release its machine. It wakes when it is used.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/hibernate", params(("id" = String, Path)),
    responses((status = 200, description = "It is hibernated", body = NewStatus)))]
pub async fn hibernate(scope: Scope<Manage>) -> Result<axum::Json<NewStatus>> {
    scope.host.sandboxes.hibernate(&scope.caller, &scope.id).await?;
    Ok(axum::Json(NewStatus { status: Status::Hibernated }))
}

/// Wake a hibernated sandbox now.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/wake", params(("id" = String, Path)), request_body = Wake,
    responses((status = 200, description = "It is running", body = NewStatus)))]
pub async fn wake(scope: Scope<Manage>, Json(Wake { cold }): Json<Wake>) -> Result<axum::Json<NewStatus>> {
    scope.host.sandboxes.wake(&scope.caller, &scope.id, cold).await?;
    Ok(axum::Json(NewStatus { status: Status::Running }))
}

/// Make a new sandbox from this one as it is now.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/fork", params(("id" = String, Path)), request_body = Fork,
    responses((status = 201, description = "It is ready for use", body = Sandbox)))]
pub async fn fork(
    scope: Scope<Manage>,
    Creation(request, idempotency_key): Creation<Fork>,
) -> Result<Created<Sandbox>> {
    created(scope.host.sandboxes.fork(&scope.caller, &scope.id, request, idempotency_key).await?)
}

/// Make `count` sandboxes from one instant of this one. If one fails, none is left.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/fork-tree", params(("id" = String, Path)), request_body = Fork,
    responses((status = 201, description = "All are ready for use", body = ForkTree)))]
pub async fn fork_tree(
    scope: Scope<Manage>,
    Creation(request, idempotency_key): Creation<Fork>,
) -> Result<Created<ForkTree>> {
    created(scope.host.sandboxes.fork_tree(&scope.caller, &scope.id, request, idempotency_key).await?)
}

/// Choose one fork of a tree, and destroy the others if asked.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/promote", params(("id" = String, Path)), request_body = Promote,
    responses((status = 200, description = "What became of the others", body = Promotion)))]
pub async fn promote(scope: Scope<Manage>, Json(request): Json<Promote>) -> Result<axum::Json<Promotion>> {
    Ok(axum::Json(scope.host.sandboxes.promote(&scope.caller, &scope.id, request).await?))
}
