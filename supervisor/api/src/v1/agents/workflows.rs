//! Workflows, and the schedules that start them.

use axum::http::StatusCode;
use jiff::Timestamp;
use mayfly_tenancy::IdempotencyKey;
use mayfly_types::{CreateSchedule, Error, PreviewSchedule, Run, SaveWorkflow, Schedule, ScheduledStart, Workflow};
use serde::{Deserialize, Serialize};

use crate::http::auth::{Manage, Review, Scope};
use crate::http::extract::{Creation, Json};
use crate::http::reply::{Created, Result, created};

/// Save the definition of a run under a name.
#[utoipa::path(post, path = "/v1/workflows", request_body = SaveWorkflow, responses((status = 201, description = "The workflow", body = Workflow)))]
pub async fn create_workflow(
    scope: Scope<Manage>,
    Creation(request, idempotency_key): Creation<SaveWorkflow>,
) -> Result<Created<Workflow>> {
    created(scope.runs.save_workflow(&scope.caller, request, false, idempotency_key).await?)
}

/// List workflows, each with its description and the schemas of its input and output.
#[utoipa::path(get, path = "/v1/workflows", responses((status = 200, description = "By name", body = Vec<Workflow>)))]
pub async fn workflows(scope: Scope<Review>) -> Result<axum::Json<Vec<Workflow>>> {
    Ok(axum::Json(scope.runs.workflows(&scope.caller).await?))
}

/// Describe a workflow.
#[utoipa::path(get, path = "/v1/workflows/{name}", params(("name" = String, Path)),
    responses((status = 200, description = "The workflow", body = Workflow)))]
pub async fn get_workflow(scope: Scope<Review>) -> Result<axum::Json<Workflow>> {
    Ok(axum::Json(scope.runs.workflow(&scope.caller, scope.name).await?))
}

/// Replace a workflow.
#[utoipa::path(put, path = "/v1/workflows/{name}", params(("name" = String, Path)), request_body = SaveWorkflow,
    responses((status = 200, description = "The workflow", body = Workflow)))]
pub async fn replace_workflow(scope: Scope<Manage>, Json(request): Json<SaveWorkflow>) -> Result<axum::Json<Workflow>> {
    scope.runs.workflow(&scope.caller, scope.name.clone()).await?;
    if !request.name.is_empty() && request.name != scope.name {
        return Err(Error::invalid("`name` differs from the path's").into());
    }
    let request = SaveWorkflow { name: scope.name, ..request };
    Ok(axum::Json(scope.runs.save_workflow(&scope.caller, request, true, IdempotencyKey::default()).await?))
}

/// Delete a workflow that no schedule starts.
#[utoipa::path(delete, path = "/v1/workflows/{name}", params(("name" = String, Path)), responses((status = 204, description = "It is gone")))]
pub async fn delete_workflow(scope: Scope<Manage>) -> Result<StatusCode> {
    scope.runs.delete_workflow(&scope.caller, scope.name).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// List the next starts of a cron pattern.
#[utoipa::path(post, path = "/v1/schedules/preview", request_body = PreviewSchedule,
    responses((status = 200, description = "In UTC", body = Vec<String>)))]
pub async fn preview_schedule(
    scope: Scope<Review>,
    Json(request): Json<PreviewSchedule>,
) -> Result<axum::Json<Vec<Timestamp>>> {
    let now = (scope.clock)();
    Ok(axum::Json(
        tokio::task::spawn_blocking(move || mayfly_runs::preview(request, now)).await.map_err(Error::internal)??,
    ))
}

/// Start a workflow by a cron pattern.
#[utoipa::path(post, path = "/v1/schedules", request_body = CreateSchedule, responses((status = 201, description = "The schedule", body = Schedule)))]
pub async fn create_schedule(
    scope: Scope<Manage>,
    Creation(request, idempotency_key): Creation<CreateSchedule>,
) -> Result<Created<Schedule>> {
    if request.name == "preview" {
        return Err(Error::invalid("`name` cannot be \"preview\", which is taken").into());
    }
    created(scope.runs.create_schedule(&scope.caller, request, idempotency_key).await?)
}

/// List schedules.
#[utoipa::path(get, path = "/v1/schedules", responses((status = 200, description = "By name", body = Vec<Schedule>)))]
pub async fn schedules(scope: Scope<Review>) -> Result<axum::Json<Vec<Schedule>>> {
    Ok(axum::Json(scope.runs.schedules(&scope.caller).await?))
}

/// Describe a schedule.
#[utoipa::path(get, path = "/v1/schedules/{name}", params(("name" = String, Path)),
    responses((status = 200, description = "The schedule", body = Schedule)))]
pub async fn get_schedule(scope: Scope<Review>) -> Result<axum::Json<Schedule>> {
    Ok(axum::Json(scope.runs.schedule(&scope.caller, &scope.name).await?))
}

/// Delete a schedule. Its runs go on.
#[utoipa::path(delete, path = "/v1/schedules/{name}", params(("name" = String, Path)), responses((status = 204, description = "It is gone")))]
pub async fn delete_schedule(scope: Scope<Manage>) -> Result<StatusCode> {
    scope.runs.delete_schedule(&scope.caller, &scope.name).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Pause a schedule.
#[utoipa::path(post, path = "/v1/schedules/{name}/pause", params(("name" = String, Path)),
    responses((status = 200, description = "The schedule", body = Schedule)))]
pub async fn pause_schedule(scope: Scope<Manage>) -> Result<axum::Json<Schedule>> {
    Ok(axum::Json(scope.runs.set_paused(&scope.caller, &scope.name, true).await?))
}

/// Resume a schedule. From now on it acts with the caller's key.
#[utoipa::path(post, path = "/v1/schedules/{name}/resume", params(("name" = String, Path)),
    responses((status = 200, description = "The schedule", body = Schedule)))]
pub async fn resume_schedule(scope: Scope<Manage>) -> Result<axum::Json<Schedule>> {
    Ok(axum::Json(scope.runs.set_paused(&scope.caller, &scope.name, false).await?))
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Nothing {}

/// Start a schedule's run now, even if it is paused or has one going.
#[utoipa::path(post, path = "/v1/schedules/{name}/run", params(("name" = String, Path)),
    responses((status = 201, description = "It is queued", body = Run)))]
pub async fn run_schedule(
    scope: Scope<Manage>,
    Creation(Nothing {}, idempotency_key): Creation<Nothing>,
) -> Result<Created<Run>> {
    created(scope.runs.run_now(&scope.caller, &scope.name, idempotency_key).await?)
}

/// List what came of a schedule's last 1,000 starts.
#[utoipa::path(get, path = "/v1/schedules/{name}/starts", params(("name" = String, Path)),
    responses((status = 200, description = "Newest first", body = Vec<ScheduledStart>)))]
pub async fn schedule_starts(scope: Scope<Review>) -> Result<axum::Json<Vec<ScheduledStart>>> {
    Ok(axum::Json(scope.runs.starts(&scope.caller, &scope.name).await?))
}
