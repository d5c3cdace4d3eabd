//! Hands a request to the other front doors on the listener, if it is for one. Then it reaches no route of the API.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use mayfly_preview::error_page;
use mayfly_types::Error;

use crate::backend::Backend;
use crate::http::auth;
use crate::http::reply::Failure;
use crate::sign_in;

pub fn refuse_visitor(error: Error, wants_page: bool) -> Response {
    let refusal = Failure(error.clone()).into_response();
    if wants_page { error_page::as_page(refusal, &error) } else { refusal }
}

pub async fn divert(State(backend): State<Arc<Backend>>, request: Request, next: Next) -> Response {
    let wants_page = error_page::wants_page(request.headers());
    match (backend.previews.target(request.headers()), backend.services()) {
        (None, _) if !mayfly_e2b::is_addressed(&request) => next.run(request).await,
        (None, Err(error)) => mayfly_e2b::Failure(error).into_response(),
        (Some(_), Err(error)) => refuse_visitor(error, wants_page),
        (Some(target), Ok(services)) if !services.e2b.intercepts(&target, &request) => {
            let served = sign_in::preview::serve(&backend, &services, target, request).await;
            served.unwrap_or_else(|error| refuse_visitor(error, wants_page))
        }
        (_, Ok(services)) => {
            if let Some(secret) = backend.console_key.as_ref().and_then(|_| mayfly_e2b::api_key(request.headers()))
                && let Ok(caller) = backend.tenancy.authenticate(&secret).await
            {
                auth::note_use(&backend, &caller, &secret);
            }
            services.e2b.serve(request).await
        }
    }
}
