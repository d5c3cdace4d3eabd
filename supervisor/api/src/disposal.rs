//! Destroying, and the proof of it.

use axum::Json;
use axum::response::{IntoResponse, Response};
use mayfly_types::{Audit, Code, Outcome, PartialDestroy, Receipt, ReceiptFilter, Status};
use serde::Deserialize;
use utoipa::{IntoParams, ToSchema};

use crate::extract::{Query, Scope, Target};
use crate::reply::{self, Result};

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
enum Snapshots {
    Keep,
    Delete,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct Options {
    #[param(inline)]
    #[expect(dead_code, reason = "a sandbox has no snapshots, so both choices leave none")]
    snapshots: Option<Snapshots>,
}

/// Destroy a sandbox. Repeating it gives the same receipt, or tries again if something survived.
#[utoipa::path(delete, path = "/v1/sandboxes/{id}", params(("id" = String, Path), Options), responses(
    (status = 200, description = "Everything is confirmed gone", body = Receipt),
    (status = 502, description = "Something survived, and will be retried", body = PartialDestroy),
))]
pub async fn destroy(target: Target, Query(_): Query<Options>) -> Result<Response> {
    let receipt = target.sandboxes.destroy(&target.org, &target.id).await?;
    if receipt.status == Status::Destroyed {
        return Ok(Json(receipt).into_response());
    }
    let survivors = receipt.resources.iter().filter(|resource| resource.outcome == Outcome::Failed);
    let survivors: Vec<_> = survivors.map(|resource| format!("{} {}", resource.kind, resource.name)).collect();
    let message =
        format!("sandbox {} is draining, and will be tried again: not gone: {}", receipt.id, survivors.join(", "));
    Ok((reply::status(Code::Draining), Json(PartialDestroy { error: Code::Draining.with(message), receipt }))
        .into_response())
}

/// Read the receipt of a sandbox that has ended.
#[utoipa::path(get, path = "/v1/sandboxes/{id}/receipt", params(("id" = String, Path)),
    responses((status = 200, description = "The receipt", body = Receipt)))]
pub async fn receipt(target: Target) -> Result<Json<Receipt>> {
    Ok(Json(target.sandboxes.receipt(&target.org, &target.id).await?))
}

/// List receipts, oldest first.
#[utoipa::path(get, path = "/v1/receipts", params(ReceiptFilter),
    responses((status = 200, description = "The receipts", body = Vec<Receipt>)))]
pub async fn receipts(scope: Scope, Query(filter): Query<ReceiptFilter>) -> Result<Response> {
    Ok(reply::json_array(scope.sandboxes.receipts(&scope.caller.org, filter).await?))
}

/// Compare the ledger with what the kernel and the filesystem hold.
#[utoipa::path(get, path = "/v1/audit", responses((status = 200, description = "The findings", body = Audit)))]
pub async fn audit(scope: Scope) -> Result<Json<Audit>> {
    Ok(Json(scope.sandboxes.audit().await?))
}
