//! Puts /v1, MCP, the console and the other front doors on one listener.

use std::sync::Arc;

use axum::Router;
use axum::http::{Method, Uri};
use axum::routing::get;
use mayfly_types::Code;

use crate::backend::Backend;
use crate::http::reply::Failure;
use crate::listener::divert::divert;
use crate::mcp::{oauth, server};
use crate::sign_in;
use crate::v1::routes::{openapi, routes};

/// In a fleet, `fleet_api` is where MCP's tools send their requests, since their subjects may be on any host.
pub fn router(backend: Arc<Backend>, fleet_api: Option<Router>) -> Router {
    let describe = |method: Method, uri: Uri| format!("{method} {:.200}", uri.path());
    let v1 = Router::from(routes());
    let for_tools = fleet_api.unwrap_or_else(|| v1.clone().with_state(backend.clone()));
    let api = (v1.merge(server::routes(for_tools)).merge(oauth::routes()))
        .merge(sign_in::routes::routes())
        .merge(mayfly_console::routes())
        .route("/v1/openapi.json", get(async || axum::Json(openapi())))
        .fallback(async move |method, uri| {
            Failure(Code::NotFound.with(format!("there is no route {}", describe(method, uri))))
        })
        .method_not_allowed_fallback(async move |method, uri| {
            Failure(Code::MethodNotAllowed.with(format!("{} is not allowed", describe(method, uri))))
        })
        .with_state(backend.clone());
    // Outside the routing, so that nothing of a route is added to what a guest answers.
    Router::new().fallback_service(api).layer(axum::middleware::from_fn_with_state(backend, divert))
}
