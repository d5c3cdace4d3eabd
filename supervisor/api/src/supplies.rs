//! What runs draw on: models, credits and connections.

use axum::http::StatusCode;
use mayfly_types::{AddCredits, CreateConnection, Credits, CreditsOf, Model, Posting, RegisterModel, SavedConnection};

use crate::auth::{Manage, Operate, Review, Scope};
use crate::extract::{Creation, Query};
use crate::reply::{Created, Result, created};

/// Register a model, for every organization of the host.
#[utoipa::path(post, path = "/v1/models", request_body = RegisterModel, responses((status = 201, description = "The model", body = Model)))]
pub async fn register_model(
    scope: Scope<Operate>,
    Creation(request, idempotency_key): Creation<RegisterModel>,
) -> Result<Created<Model>> {
    created(scope.runs.register_model(&scope.caller, request, idempotency_key).await?)
}

/// List the models that runs can use, with their prices.
#[utoipa::path(get, path = "/v1/models", responses((status = 200, description = "By name", body = Vec<Model>)))]
pub async fn models(scope: Scope<Review>) -> Result<axum::Json<Vec<Model>>> {
    Ok(axum::Json(scope.runs.models().await?))
}

/// Remove a model, and destroy its key.
#[utoipa::path(delete, path = "/v1/models/{name}", params(("name" = String, Path)), responses((status = 204, description = "It is gone")))]
pub async fn remove_model(scope: Scope<Operate>) -> Result<StatusCode> {
    scope.runs.remove_model(&scope.caller, scope.name).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Add to an organization's credits.
#[utoipa::path(post, path = "/v1/credits", request_body = AddCredits, responses((status = 201, description = "Its credits", body = Credits)))]
pub async fn add_credits(
    scope: Scope<Operate>,
    Creation(request, idempotency_key): Creation<AddCredits>,
) -> Result<Created<Credits>> {
    created(scope.runs.add_credits(&scope.caller, request, idempotency_key).await?)
}

/// Show the credits that pay for runs.
#[utoipa::path(get, path = "/v1/credits", params(CreditsOf), responses((status = 200, description = "The credits", body = Credits)))]
pub async fn credits(scope: Scope<Review>, Query(CreditsOf { org }): Query<CreditsOf>) -> Result<axum::Json<Credits>> {
    Ok(axum::Json(scope.runs.credits(&scope.caller, org).await?))
}

/// List every grant, reservation and settlement, by double entry.
#[utoipa::path(get, path = "/v1/credits/postings", params(CreditsOf),
    responses((status = 200, description = "Oldest first", body = Vec<Posting>)))]
pub async fn postings(
    scope: Scope<Review>,
    Query(CreditsOf { org }): Query<CreditsOf>,
) -> Result<axum::Json<Vec<Posting>>> {
    Ok(axum::Json(scope.runs.postings(&scope.caller, org).await?))
}

/// Save an HTTP API or an MCP server, with its credentials.
#[utoipa::path(post, path = "/v1/connections", request_body = CreateConnection,
    responses((status = 201, description = "The connection", body = SavedConnection)))]
pub async fn create_connection(
    scope: Scope<Manage>,
    Creation(request, idempotency_key): Creation<CreateConnection>,
) -> Result<Created<SavedConnection>> {
    created(scope.broker.save(&scope.caller, request, idempotency_key).await?)
}

/// List the APIs and MCP servers that a run or a sandbox can be given.
#[utoipa::path(get, path = "/v1/connections", responses((status = 200, description = "By name", body = Vec<SavedConnection>)))]
pub async fn connections(scope: Scope<Review>) -> Result<axum::Json<Vec<SavedConnection>>> {
    Ok(axum::Json(scope.broker.connections(&scope.caller).await?))
}

/// Delete a connection, and destroy its credentials.
#[utoipa::path(delete, path = "/v1/connections/{name}", params(("name" = String, Path)), responses((status = 204, description = "It is gone")))]
pub async fn delete_connection(scope: Scope<Manage>) -> Result<StatusCode> {
    scope.broker.delete(&scope.caller, scope.name).await?;
    Ok(StatusCode::NO_CONTENT)
}
