//! Reads requests strictly: every refusal is our own error, and names its cause.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::{FromRequest, FromRequestParts, Request};
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use mayfly_body::parse_json;
pub use mayfly_body::{STALL, gather, parse_form, pieces, steady_pieces, whole};
use mayfly_tenancy::{Attempt, Caller, IdempotencyKey};
use mayfly_types::limits;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::backend::Backend;
use crate::http::reply::{Failure, Result};

pub struct Query<T>(pub T);

impl<T: DeserializeOwned, S: Sync> FromRequestParts<S> for Query<T> {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        Ok(Self(parse_form("the query", parts.uri.query().unwrap_or_default().as_bytes())?))
    }
}

/// A JSON object, whatever the content type says. No body is an empty object.
pub struct Json<T>(pub T);

impl<T: DeserializeOwned, S: Sync> FromRequest<S> for Json<T> {
    type Rejection = Failure;

    async fn from_request(request: Request, _: &S) -> Result<Self> {
        Ok(Self(parse_json(&whole(request.into_body(), limits::JSON_BODY_BYTES).await?)?))
    }
}

/// The body of a request that creates something, and the right to do so. A repeat of an earlier request never reaches
/// the handler: it gets the first reply. This comes after a `Scope`, which has checked the caller.
pub struct Creation<T>(pub T, pub IdempotencyKey);

impl<T: DeserializeOwned + Serialize + Send> FromRequest<Arc<Backend>> for Creation<T> {
    type Rejection = Response;

    async fn from_request(request: Request, backend: &Arc<Backend>) -> std::result::Result<Self, Response> {
        let (parts, body) = request.into_parts();
        let Json(body) = Json::<T>::from_request(Request::new(body), backend).await.map_err(Failure::into_response)?;
        let same = serde_json::json!([parts.uri.path(), body]);
        Ok(Self(body, claim(&parts, backend, same).await.map_err(|reply| *reply)?))
    }
}

/// A request that creates something from a streamed body. It repeats another if their queries and lengths are the same.
pub struct Upload<T>(pub T, pub IdempotencyKey, pub Body);

impl<T: DeserializeOwned + Send> FromRequest<Arc<Backend>> for Upload<T> {
    type Rejection = Response;

    async fn from_request(request: Request, backend: &Arc<Backend>) -> std::result::Result<Self, Response> {
        let (mut parts, body) = request.into_parts();
        let Query(query) = Query::from_request_parts(&mut parts, backend).await.map_err(Failure::into_response)?;
        let same = serde_json::json!([parts.uri.to_string(), hyper::body::Body::size_hint(&body).exact()]);
        Ok(Self(query, claim(&parts, backend, same).await.map_err(|reply| *reply)?, body))
    }
}

/// `same` is all that makes two requests the same.
pub async fn claim(
    parts: &Parts,
    backend: &Backend,
    same: serde_json::Value,
) -> std::result::Result<IdempotencyKey, Box<Response>> {
    let key = parts.headers.get("idempotency-key").map(|key| String::from_utf8_lossy(key.as_bytes()));
    let Some((key, caller)) = key.zip(parts.extensions.get::<Caller>()) else { return Ok(IdempotencyKey::default()) };
    Err(Box::new(match backend.tenancy.attempt(caller, &key, same.to_string().as_bytes()).await {
        Ok(Attempt::First(idempotency_key)) => return Ok(idempotency_key),
        Ok(Attempt::Repeat(reply)) => {
            (StatusCode::CREATED, [("idempotent-replayed", "true")], axum::Json(reply)).into_response()
        }
        Err(error) => Failure(error).into_response(),
    }))
}
