//! Templates and their builds.

use axum::http::StatusCode;
use axum::response::Response;
use axum::response::sse::Event;
use futures_util::{StreamExt, stream};
use mayfly_types::{Build, BuildTemplate, Keep, Template, TemplateFilter};
use serde::Deserialize;
use utoipa::IntoParams;

use crate::http::auth::{Look, Manage, Review, Scope};
use crate::http::extract::{Json, Query};
use crate::http::form::BuildForm;
use crate::http::reply::{Created, Result, created};
use crate::http::sse;

/// List templates: those that are built in, then the organization's.
#[utoipa::path(get, path = "/v1/templates", params(TemplateFilter),
    responses((status = 200, description = "The templates", body = Vec<Template>)))]
pub async fn templates(scope: Scope<Look>, Query(filter): Query<TemplateFilter>) -> Result<axum::Json<Vec<Template>>> {
    Ok(axum::Json(scope.host.templates.list(&scope.caller, filter).await?))
}

/// Describe a template's current version, or the one that `NAME@DIGEST` names.
#[utoipa::path(get, path = "/v1/templates/{name}", params(("name" = String, Path)),
    responses((status = 200, description = "The template", body = Template)))]
pub async fn get_template(scope: Scope<Review>) -> Result<axum::Json<Template>> {
    Ok(axum::Json(scope.host.templates.get(&scope.caller, &scope.name).await?))
}

/// Change the owner or expiry of a template's version.
#[utoipa::path(patch, path = "/v1/templates/{name}", params(("name" = String, Path)), request_body = Keep,
    responses((status = 200, description = "The template", body = Template)))]
pub async fn change_template(scope: Scope<Manage>, Json(keep): Json<Keep>) -> Result<axum::Json<Template>> {
    Ok(axum::Json(scope.host.templates.change(&scope.caller, &scope.name, keep).await?))
}

/// Delete every version of a template, or one. Nothing that was made from it is affected.
#[utoipa::path(delete, path = "/v1/templates/{name}", params(("name" = String, Path)),
    responses((status = 204, description = "It is confirmed gone")))]
pub async fn delete_template(scope: Scope<Manage>) -> Result<StatusCode> {
    scope.host.templates.delete(&scope.caller, &scope.name).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Start building a template. In a multipart form, each file is one of the context, named by its path.
#[utoipa::path(post, path = "/v1/templates/build",
    request_body(content((BuildTemplate = "application/x-www-form-urlencoded"), (BuildTemplate = "multipart/form-data"))),
    responses((status = 201, description = "It is queued, or done if nothing has changed", body = Build)))]
pub async fn build_template(
    scope: Scope<Manage>,
    BuildForm(form, uploads, idempotency_key): BuildForm,
) -> Result<Created<Build>> {
    created(scope.builds.build_template(&scope.caller, form, uploads, idempotency_key).await?)
}

/// List the latest 1,000 builds, newest first.
#[utoipa::path(get, path = "/v1/templates/builds", responses((status = 200, description = "The builds", body = Vec<Build>)))]
pub async fn builds(scope: Scope<Review>) -> Result<axum::Json<Vec<Build>>> {
    Ok(axum::Json(scope.builds.builds(&scope.caller).await?))
}

/// Describe a build.
#[utoipa::path(get, path = "/v1/templates/builds/{id}", params(("id" = String, Path)),
    responses((status = 200, description = "The build", body = Build)))]
pub async fn get_build(scope: Scope<Review>) -> Result<axum::Json<Build>> {
    Ok(axum::Json(scope.builds.build(&scope.caller, scope.id.as_str()).await?))
}

/// Cancel a build.
#[utoipa::path(post, path = "/v1/templates/builds/{id}/cancel", params(("id" = String, Path)),
    responses((status = 200, description = "It has ended", body = Build)))]
pub async fn cancel_build(scope: Scope<Manage>) -> Result<axum::Json<Build>> {
    Ok(axum::Json(scope.builds.cancel(&scope.caller, scope.id.as_str()).await?))
}

#[derive(Default, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct Follow {
    /// `true` or `1` goes on until the build ends.
    #[serde(deserialize_with = "mayfly_types::switch")]
    follow: bool,
}

/// Read a build's log.
#[utoipa::path(get, path = "/v1/templates/builds/{id}/logs", params(("id" = String, Path), Follow),
    responses((status = 200, description = "An event of plain text for each line, then `done`", content_type = "text/event-stream")))]
pub async fn build_log(scope: Scope<Review>, Query(Follow { follow }): Query<Follow>) -> Result<Response> {
    let lines = scope.builds.log(&scope.caller, scope.id.as_str(), follow).await?;
    // One client looks for the last event's name anywhere in an event.
    let events = lines.map(|line| Event::default().data(line.replace("event: done", "event:  done")));
    let done = Event::default().event("done").data("end");
    Ok(sse::respond(events.chain(stream::iter([done])).map(Ok)))
}
