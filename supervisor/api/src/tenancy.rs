//! Organizations and keys.

use mayfly_types::{CreateKey, CreateOrg, InOrg, Key, NewKey, Org, Quota};

use crate::auth::{Administer, Operate, Scope};
use crate::extract::{Creation, Json, Query};
use crate::reply::{Created, Result, created};

/// Create an organization. Give it a key with `POST /v1/keys`.
#[utoipa::path(post, path = "/v1/orgs", request_body = CreateOrg, responses((status = 201, description = "The organization", body = Org)))]
pub async fn create_org(scope: Scope<Operate>, Creation(request, once): Creation<CreateOrg>) -> Result<Created<Org>> {
    created(scope.tenancy.create_org(&scope.caller, request, once).await?)
}

/// List organizations.
#[utoipa::path(get, path = "/v1/orgs", responses((status = 200, description = "By name", body = Vec<Org>)))]
pub async fn orgs(scope: Scope<Operate>) -> Result<axum::Json<Vec<Org>>> {
    Ok(axum::Json(scope.tenancy.orgs().await?))
}

/// Replace an organization's quota.
#[utoipa::path(put, path = "/v1/orgs/{name}/quota", params(("name" = String, Path, description = "Its name or id")), request_body = Quota,
    responses((status = 200, description = "The organization", body = Org)))]
pub async fn set_quota(scope: Scope<Operate>, Json(quota): Json<Quota>) -> Result<axum::Json<Org>> {
    Ok(axum::Json(scope.tenancy.set_quota(&scope.caller, scope.name, quota).await?))
}

/// Create a key.
#[utoipa::path(post, path = "/v1/keys", request_body = CreateKey, responses((status = 201, description = "The key, with its secret", body = NewKey)))]
pub async fn create_key(
    scope: Scope<Administer>,
    Creation(request, once): Creation<CreateKey>,
) -> Result<Created<NewKey>> {
    created(scope.tenancy.create_key(&scope.caller, request, once).await?)
}

/// List keys, without their secrets.
#[utoipa::path(get, path = "/v1/keys", params(InOrg), responses((status = 200, description = "Oldest first", body = Vec<Key>)))]
pub async fn keys(scope: Scope<Administer>, Query(InOrg { org }): Query<InOrg>) -> Result<axum::Json<Vec<Key>>> {
    let org = scope.tenancy.org_for(&scope.caller, org).await?;
    Ok(axum::Json(scope.tenancy.keys(&org.id).await?))
}

/// Revoke a key.
#[utoipa::path(delete, path = "/v1/keys/{name}", params(("name" = String, Path, description = "Its id")),
    responses((status = 200, description = "The key", body = Key)))]
pub async fn revoke_key(scope: Scope<Administer>) -> Result<axum::Json<Key>> {
    Ok(axum::Json(scope.tenancy.revoke_key(&scope.caller, scope.name).await?))
}
