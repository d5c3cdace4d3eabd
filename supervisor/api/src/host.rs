//! The supervisor itself.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use mayfly_types::{Check, Ready, Template};

use crate::Backend;
use crate::extract::Scope;
use crate::reply::Result;

/// Tell whether sandboxes can be created, and on what.
#[utoipa::path(get, path = "/readyz", security(()), responses((status = 200, description = "Ready", body = Ready)))]
pub async fn ready(State(backend): State<Arc<Backend>>) -> Result<Json<Ready>> {
    Ok(Json(backend.sandboxes()?.ready()))
}

/// Check the host.
#[utoipa::path(get, path = "/v1/doctor", responses((status = 200, description = "The checks", body = Vec<Check>)))]
pub async fn doctor(scope: Scope) -> Json<Vec<Check>> {
    Json(scope.sandboxes.doctor().await)
}

/// Describe the caller's key.
#[utoipa::path(get, path = "/v1/me", responses((status = 200, description = "The caller", body = Object)))]
pub async fn me(Scope { caller, .. }: Scope) -> Json<serde_json::Value> {
    Json(serde_json::json!({"key": caller.key, "org": caller.org, "org_name": caller.org_name}))
}

/// List templates.
#[utoipa::path(get, path = "/v1/templates", responses((status = 200, description = "The templates", body = Vec<Template>)))]
pub async fn templates(scope: Scope) -> Json<Vec<Template>> {
    Json(scope.sandboxes.templates())
}
