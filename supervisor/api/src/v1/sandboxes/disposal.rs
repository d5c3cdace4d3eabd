//! Destroying, and the proof of it.

use axum::Json;
use axum::response::{IntoResponse, Response};
use mayfly_types::{Audit, Code, Error, Outcome, PartialDestroy, Receipt, ReceiptFilter, Repair, Snapshots, Status};
use serde::Deserialize;
use utoipa::IntoParams;

use crate::http::auth::{Look, Operate, Review, Scope, Use};
use crate::http::extract::Query;
use crate::http::reply::{self, Result};

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct Options {
    /// `keep` by default.
    #[param(inline)]
    pub snapshots: Option<Snapshots>,
}

/// Destroy a sandbox. Repeating it gives the same receipt, or tries again if something survived.
#[utoipa::path(delete, path = "/v1/sandboxes/{id}", params(("id" = String, Path), Options), responses(
    (status = 200, description = "Everything is confirmed gone", body = Receipt),
    (status = 502, description = "Something survived, and will be retried", body = PartialDestroy),
))]
pub async fn destroy(scope: Scope<Use>, Query(options): Query<Options>) -> Result<Response> {
    let receipt = scope.host.sandboxes.destroy(&scope.caller, &scope.id, options.snapshots.unwrap_or_default()).await?;
    Ok(destroy_reply(receipt))
}

/// Answers a destroy, which has succeeded only if nothing has survived.
pub fn destroy_reply(receipt: Receipt) -> Response {
    if receipt.status == Status::Destroyed {
        return Json(receipt).into_response();
    }
    let survivors = receipt.resources.iter().filter(|resource| resource.outcome == Outcome::Failed);
    let survivors: Vec<_> = survivors.map(|resource| format!("{} {}", resource.kind, resource.name)).collect();
    let message =
        format!("sandbox {} is draining, and will be tried again: not gone: {}", receipt.id, survivors.join(", "));
    (reply::status(Code::Draining), Json(PartialDestroy { error: Code::Draining.with(message), receipt }))
        .into_response()
}

/// Read the receipt of a sandbox that has ended.
#[utoipa::path(get, path = "/v1/sandboxes/{id}/receipt", params(("id" = String, Path)),
    responses((status = 200, description = "The receipt", body = Receipt)))]
pub async fn receipt(scope: Scope<Look>) -> Result<Json<Receipt>> {
    Ok(Json(scope.host.reports.receipt(&scope.caller, &scope.id).await?))
}

/// List receipts, oldest first.
#[utoipa::path(get, path = "/v1/receipts", params(ReceiptFilter),
    responses((status = 200, description = "The receipts", body = Vec<Receipt>)))]
pub async fn receipts(scope: Scope<Review>, Query(filter): Query<ReceiptFilter>) -> Result<Response> {
    Ok(reply::json_array(scope.host.reports.receipts(&scope.caller, filter).await?))
}

/// Compare the ledger with what the kernel and the filesystem hold.
#[utoipa::path(get, path = "/v1/audit", responses((status = 200, description = "The findings", body = Audit)))]
pub async fn audit(scope: Scope<Operate>) -> Result<Json<Audit>> {
    Ok(Json(scope.host.admin.audit().await?))
}

/// Remove orphans, retry what is draining, and end sandboxes that have lost a resource.
#[utoipa::path(post, path = "/v1/audit/repair", responses((status = 200, description = "What was done, and the audit after it", body = Repair)))]
pub async fn repair(scope: Scope<Operate>) -> Result<Json<Repair>> {
    // Half a repair is harmless, but a caller that leaves should not cut a release short.
    Ok(Json(tokio::spawn(async move { scope.host.admin.repair(&scope.caller).await }).await.map_err(Error::internal)??))
}
