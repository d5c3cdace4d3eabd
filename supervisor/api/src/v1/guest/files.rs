//! Files in a sandbox.

use axum::Json;
use axum::body::Body;
use axum::http::StatusCode;
use axum::response::Response;
use mayfly_types::{Directory, Drift, FileInfo, FilePath, WriteFile};

use crate::http::auth::{Scope, Use};
use crate::http::extract::{Query, pieces};
use crate::http::reply::{self, Result};

/// Read a file.
#[utoipa::path(get, path = "/v1/sandboxes/{id}/fs", params(("id" = String, Path), FilePath),
    responses((status = 200, description = "Its bytes", content_type = "application/octet-stream")))]
pub async fn read(scope: Scope<Use>, Query(FilePath { path }): Query<FilePath>) -> Result<Response> {
    Ok(reply::streamed("application/octet-stream", scope.access().await?.read_file(path).await?))
}

/// Write a file. It replaces the old one only once all of it has arrived.
#[utoipa::path(put, path = "/v1/sandboxes/{id}/fs", params(("id" = String, Path), WriteFile),
    request_body(content = String, content_type = "application/octet-stream"),
    responses((status = 200, description = "The file", body = FileInfo)))]
pub async fn write(scope: Scope<Use>, Query(file): Query<WriteFile>, body: Body) -> Result<Json<FileInfo>> {
    Ok(Json(scope.access().await?.write_file(file, pieces(body)).await?))
}

/// Remove a file, or a directory with all in it.
#[utoipa::path(delete, path = "/v1/sandboxes/{id}/fs", params(("id" = String, Path), FilePath),
    responses((status = 204, description = "It is gone")))]
pub async fn remove(scope: Scope<Use>, Query(FilePath { path }): Query<FilePath>) -> Result<StatusCode> {
    scope.access().await?.remove(path).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// List a directory.
#[utoipa::path(get, path = "/v1/sandboxes/{id}/fs/dir", params(("id" = String, Path), FilePath),
    responses((status = 200, description = "Its entries, by name", body = Directory)))]
pub async fn list_directory(scope: Scope<Use>, Query(FilePath { path }): Query<FilePath>) -> Result<Json<Directory>> {
    Ok(Json(scope.access().await?.list_directory(path).await?))
}

/// Describe a file or directory.
#[utoipa::path(get, path = "/v1/sandboxes/{id}/fs/stat", params(("id" = String, Path), FilePath),
    responses((status = 200, description = "The file", body = FileInfo)))]
pub async fn stat(scope: Scope<Use>, Query(FilePath { path }): Query<FilePath>) -> Result<Json<FileInfo>> {
    Ok(Json(scope.access().await?.stat(path).await?))
}

/// List what the sandbox holds that its template does not, and its uncommitted work.
#[utoipa::path(get, path = "/v1/sandboxes/{id}/diff", params(("id" = String, Path)),
    responses((status = 200, description = "The differences", body = Drift)))]
pub async fn diff(scope: Scope<Use>) -> Result<Json<Drift>> {
    Ok(Json(scope.host.guests.drift(&scope.caller, &scope.id).await?))
}
