//! Managed PostgreSQL databases and their backups.

use axum::body::Body;
use axum::http::{HeaderMap, StatusCode};
use mayfly_databases::Endpoint;
use mayfly_types::{
    ChangeDatabase, CreateDatabase, CreateDatabaseBackup, Database, DatabaseBackup, DatabaseConnection,
    DatabaseDeletion, DatabaseFilter, DatabaseLog, DatabaseReceipt,
};

use crate::backend::host_of;
use crate::http::auth::{Manage, Review, Scope};
use crate::http::extract::{Creation, Json, Query, pieces};
use crate::http::reply::{Created, Result, created};

fn endpoint<G>(scope: &Scope<G>, headers: &HeaderMap) -> Result<Endpoint> {
    Ok(scope.databases.endpoint(host_of(headers))?)
}

/// Create an empty database, or restore a backup as a new one.
#[utoipa::path(post, path = "/v1/databases", request_body = CreateDatabase,
    responses((status = 201, description = "The database, whose URL works at once", body = Database)))]
pub async fn create_database(
    scope: Scope<Manage>,
    headers: HeaderMap,
    Creation(request, idempotency_key): Creation<CreateDatabase>,
) -> Result<Created<Database>> {
    created(scope.databases.create(&scope.caller, request, endpoint(&scope, &headers)?, idempotency_key).await?)
}

/// List databases, without their credentials.
#[utoipa::path(get, path = "/v1/databases", params(DatabaseFilter),
    responses((status = 200, description = "Oldest first", body = Vec<Database>)))]
pub async fn databases(
    scope: Scope<Review>,
    Query(filter): Query<DatabaseFilter>,
) -> Result<axum::Json<Vec<Database>>> {
    Ok(axum::Json(scope.databases.list(&scope.caller, filter).await?))
}

/// Describe a database. This does not wake it.
#[utoipa::path(get, path = "/v1/databases/{id}", params(("id" = String, Path)),
    responses((status = 200, description = "The database", body = Database)))]
pub async fn get_database(scope: Scope<Review>, headers: HeaderMap) -> Result<axum::Json<Database>> {
    Ok(axum::Json(scope.databases.get(&scope.caller, &scope.given_id, endpoint(&scope, &headers)?).await?))
}

/// Change a database's sizes, timers, owner or expiry.
#[utoipa::path(patch, path = "/v1/databases/{id}", params(("id" = String, Path)), request_body = ChangeDatabase,
    responses((status = 200, description = "The database", body = Database)))]
pub async fn change_database(
    scope: Scope<Manage>,
    headers: HeaderMap,
    Json(change): Json<ChangeDatabase>,
) -> Result<axum::Json<Database>> {
    Ok(axum::Json(scope.databases.change(&scope.caller, &scope.given_id, change, endpoint(&scope, &headers)?).await?))
}

/// Delete a database and its backups. If anything survives, this fails with `draining`, and it is tried again.
#[utoipa::path(delete, path = "/v1/databases/{id}", params(("id" = String, Path)),
    responses((status = 200, description = "All of it is confirmed gone", body = DatabaseReceipt)))]
pub async fn delete_database(scope: Scope<Manage>) -> Result<axum::Json<DatabaseReceipt>> {
    Ok(axum::Json(scope.databases.delete(&scope.caller, &scope.given_id).await?))
}

/// Say what a database's deletion would take with it.
#[utoipa::path(get, path = "/v1/databases/{id}/deletion", params(("id" = String, Path)),
    responses((status = 200, description = "What would go, and what would stay", body = DatabaseDeletion)))]
pub async fn database_deletion(scope: Scope<Manage>) -> Result<axum::Json<DatabaseDeletion>> {
    Ok(axum::Json(scope.databases.deletion(&scope.caller, &scope.given_id).await?))
}

/// Give a database's URL.
#[utoipa::path(get, path = "/v1/databases/{id}/connection", params(("id" = String, Path)),
    responses((status = 200, description = "The URL, with the password in it", body = DatabaseConnection)))]
pub async fn database_connection(scope: Scope<Manage>, headers: HeaderMap) -> Result<axum::Json<DatabaseConnection>> {
    Ok(axum::Json(scope.databases.connection(&scope.caller, &scope.given_id, endpoint(&scope, &headers)?).await?))
}

/// Take a branch: a new database that is a copy of this one as it is now.
#[utoipa::path(post, path = "/v1/databases/{id}/clone", params(("id" = String, Path)), request_body = CreateDatabase,
    responses((status = 201, description = "The branch, with credentials of its own", body = Database)))]
pub async fn clone_database(
    scope: Scope<Manage>,
    headers: HeaderMap,
    Creation(request, idempotency_key): Creation<CreateDatabase>,
) -> Result<Created<Database>> {
    let endpoint = endpoint(&scope, &headers)?;
    created(scope.databases.branch(&scope.caller, &scope.given_id, request, endpoint, idempotency_key).await?)
}

/// Wake a database ahead of its next connection.
#[utoipa::path(post, path = "/v1/databases/{id}/wake", params(("id" = String, Path)),
    responses((status = 200, description = "The database", body = Database)))]
pub async fn wake_database(scope: Scope<Manage>, headers: HeaderMap) -> Result<axum::Json<Database>> {
    Ok(axum::Json(scope.databases.wake(&scope.caller, &scope.given_id, endpoint(&scope, &headers)?).await?))
}

/// Hibernate a database now. Its sessions end.
#[utoipa::path(post, path = "/v1/databases/{id}/hibernate", params(("id" = String, Path)),
    responses((status = 200, description = "The database", body = Database)))]
pub async fn hibernate_database(scope: Scope<Manage>, headers: HeaderMap) -> Result<axum::Json<Database>> {
    Ok(axum::Json(scope.databases.hibernate(&scope.caller, &scope.given_id, endpoint(&scope, &headers)?).await?))
}

/// Give a database a new password. The sessions that were opened with the old one are cut.
#[utoipa::path(post, path = "/v1/databases/{id}/reset-credentials", params(("id" = String, Path)),
    responses((status = 200, description = "The database", body = Database)))]
pub async fn reset_database_credentials(scope: Scope<Manage>, headers: HeaderMap) -> Result<axum::Json<Database>> {
    let endpoint = endpoint(&scope, &headers)?;
    Ok(axum::Json(scope.databases.reset_credentials(&scope.caller, &scope.given_id, endpoint).await?))
}

/// Not served: this is refused with `unsupported`.
#[utoipa::path(post, path = "/v1/databases/{id}/failover", params(("id" = String, Path)),
    responses((status = 200, description = "Never", body = Database)))]
pub async fn fail_over_database(scope: Scope<Manage>) -> Result<axum::Json<Database>> {
    Ok(axum::Json(scope.databases.fail_over(&scope.caller, &scope.given_id).await?))
}

/// Run an SQL script in a database, or restore an archive of `pg_dump`'s into it. Either may be compressed by gzip.
#[utoipa::path(post, path = "/v1/databases/{id}/seed", params(("id" = String, Path)),
    request_body(content = String, content_type = "application/octet-stream"),
    responses((status = 204, description = "All of it has run")))]
pub async fn seed_database(scope: Scope<Manage>, body: Body) -> Result<StatusCode> {
    scope.databases.seed(&scope.caller, &scope.given_id, pieces(body)).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Give the end of PostgreSQL's log.
#[utoipa::path(get, path = "/v1/databases/{id}/logs", params(("id" = String, Path)),
    responses((status = 200, description = "The log", body = DatabaseLog)))]
pub async fn database_log(scope: Scope<Manage>) -> Result<axum::Json<DatabaseLog>> {
    Ok(axum::Json(scope.databases.log(&scope.caller, &scope.given_id).await?))
}

/// Back a database up now. This does not wake it.
#[utoipa::path(post, path = "/v1/databases/{id}/backups", params(("id" = String, Path)), request_body = CreateDatabaseBackup,
    responses((status = 201, description = "The backup", body = DatabaseBackup)))]
pub async fn back_up_database(
    scope: Scope<Manage>,
    Creation(request, idempotency_key): Creation<CreateDatabaseBackup>,
) -> Result<Created<DatabaseBackup>> {
    created(scope.databases.back_up(&scope.caller, &scope.given_id, request, idempotency_key).await?)
}

/// List a database's backups.
#[utoipa::path(get, path = "/v1/databases/{id}/backups", params(("id" = String, Path)),
    responses((status = 200, description = "Newest first", body = Vec<DatabaseBackup>)))]
pub async fn database_backups(scope: Scope<Review>) -> Result<axum::Json<Vec<DatabaseBackup>>> {
    Ok(axum::Json(scope.databases.backups(&scope.caller, &scope.given_id).await?))
}

/// Delete a backup.
#[utoipa::path(delete, path = "/v1/databases/{id}/backups/{name}",
    params(("id" = String, Path), ("name" = String, Path, description = "The backup's id")),
    responses((status = 204, description = "It is confirmed gone")))]
pub async fn delete_database_backup(scope: Scope<Manage>) -> Result<StatusCode> {
    scope.databases.delete_backup(&scope.caller, &scope.given_id, &scope.name).await?;
    Ok(StatusCode::NO_CONTENT)
}
