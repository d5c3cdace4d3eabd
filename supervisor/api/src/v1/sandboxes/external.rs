//! What dies with a sandbox: outside resources, and keys of its own.

use mayfly_types::{AbandonResource, CreateKey, ExternalResource, NewKey, RegisterResource};

use crate::http::auth::{Administer, Look, Manage, Scope};
use crate::http::extract::{Creation, Json};
use crate::http::reply::{Created, Result, created};

/// Register something outside that must be destroyed with the sandbox.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/resources", params(("id" = String, Path)), request_body = RegisterResource,
    responses((status = 201, description = "It is recorded", body = ExternalResource)))]
pub async fn register(
    scope: Scope<Manage>,
    Creation(request, idempotency_key): Creation<RegisterResource>,
) -> Result<Created<ExternalResource>> {
    created(scope.host.external_resources.register(&scope.caller, &scope.id, request, idempotency_key).await?)
}

/// List a sandbox's outside resources.
#[utoipa::path(get, path = "/v1/sandboxes/{id}/resources", params(("id" = String, Path)),
    responses((status = 200, description = "In the order of registration", body = Vec<ExternalResource>)))]
pub async fn resources(scope: Scope<Look>) -> Result<axum::Json<Vec<ExternalResource>>> {
    Ok(axum::Json(scope.host.external_resources.list(&scope.caller, &scope.id).await?))
}

/// Give up on destroying an outside resource.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/resources/abandon", params(("id" = String, Path)), request_body = AbandonResource,
    responses((status = 200, description = "The resource", body = ExternalResource)))]
pub async fn abandon(
    scope: Scope<Administer>,
    Json(request): Json<AbandonResource>,
) -> Result<axum::Json<ExternalResource>> {
    Ok(axum::Json(scope.host.external_resources.abandon(&scope.caller, &scope.id, request).await?))
}

/// Make a key that can use only this sandbox, and is revoked by its destroy.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/keys", params(("id" = String, Path)), request_body = CreateKey,
    responses((status = 201, description = "The key, with its secret", body = NewKey)))]
pub async fn create_sandbox_key(
    scope: Scope<Manage>,
    Creation(request, idempotency_key): Creation<CreateKey>,
) -> Result<Created<NewKey>> {
    created(scope.host.external_resources.create_key(&scope.caller, &scope.id, request, idempotency_key).await?)
}
