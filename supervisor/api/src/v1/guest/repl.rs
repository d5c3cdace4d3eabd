//! Code contexts: stateful interpreters in a sandbox of the template `code-interpreter`.

use std::sync::Arc;
use std::time::Duration;

use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use mayfly_types::{CodeContext, CreateCodeContext, Error, Execution, RunCode};
use tokio::time::{Instant, timeout, timeout_at};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::backend::Backend;
use crate::http::auth::{Scope, Use};
use crate::http::extract::{Creation, Json};
use crate::http::reply::{self, Created, Result, created};
use crate::http::sse;

/// How long the status waits for the result. Some clients give up after 30 silent seconds.
const STATUS_TIMEOUT: Duration = Duration::from_secs(25);

pub fn routes() -> OpenApiRouter<Arc<Backend>> {
    OpenApiRouter::new()
        .routes(routes!(create_code_context, code_contexts))
        .routes(routes!(remove_code_context))
        .routes(routes!(run_code))
}

/// Start an interpreter that keeps its variables from one call to the next.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/repl/sessions", params(("id" = String, Path)),
    request_body = CreateCodeContext, responses((status = 201, description = "The context", body = CodeContext)))]
async fn create_code_context(
    scope: Scope<Use>,
    Creation(request, idempotency_key): Creation<CreateCodeContext>,
) -> Result<Created<CodeContext>> {
    created(scope.host.guests.create_code_context(&scope.caller, &scope.id, request, idempotency_key).await?)
}

/// List a sandbox's code contexts. It starts with one, `default`.
#[utoipa::path(get, path = "/v1/sandboxes/{id}/repl/sessions", params(("id" = String, Path)),
    responses((status = 200, description = "The contexts", body = Vec<CodeContext>)))]
async fn code_contexts(scope: Scope<Use>) -> Result<axum::Json<Vec<CodeContext>>> {
    Ok(axum::Json(scope.access().await?.code_contexts().await?))
}

/// End a code context, with whatever it is running.
#[utoipa::path(delete, path = "/v1/sandboxes/{id}/repl/sessions/{name}",
    params(("id" = String, Path), ("name" = String, Path, description = "The context's id")),
    responses((status = 204, description = "Its process has been killed")))]
async fn remove_code_context(scope: Scope<Use>) -> Result<StatusCode> {
    scope.access().await?.remove_code_context(&scope.name).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Run code in a context and wait for its results. Hanging up interrupts it.
///
/// Code that is still running after 25 seconds gets status 200 and whitespace until it ends. A timeout or failure after
/// that is in the body alone: `error`, `code`, and an `exit_code` of 124 or -1.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/repl/sessions/{name}/run",
    params(("id" = String, Path), ("name" = String, Path, description = "The context's id")), request_body = RunCode,
    responses((status = 200, description = "It ended, or raised", body = Execution)))]
async fn run_code(scope: Scope<Use>, Json(request): Json<RunCode>) -> Result<Response> {
    let deadline = Instant::now() + STATUS_TIMEOUT;
    let mut finishing = Box::pin(scope.access().await?.run_code(&scope.name, request).await?.finish());
    if let Ok(execution) = timeout_at(deadline, &mut finishing).await {
        return Ok((execution.code.map(reply::status).unwrap_or_default(), axum::Json(execution)).into_response());
    }
    let body = async_stream::stream! {
        loop {
            yield Ok(" ".to_owned());
            if let Ok(execution) = timeout(sse::HEARTBEAT, &mut finishing).await {
                break yield serde_json::to_string(&execution).map_err(Error::internal);
            }
        }
    };
    Ok(reply::streamed("application/json", body))
}
