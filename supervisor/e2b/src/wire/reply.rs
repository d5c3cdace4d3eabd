//! Requests and errors as E2B's REST routes have them.

use axum::extract::{FromRequest, FromRequestParts, Request};
use axum::http::request::Parts;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use mayfly_types::{Code, Error, limits};
use serde::de::DeserializeOwned;
use serde_json::json;

pub type Reply<T = Response> = Result<T, Failure>;

pub struct Failure(pub Error);

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self(error)
    }
}

pub fn unsupported(what: impl std::fmt::Display) -> Error {
    Code::Unsupported.with(format!("Mayfly does not support {what}"))
}

/// Refuses the first that is asked for.
pub fn refuse_any<const N: usize>(options: [(bool, &str); N]) -> mayfly_types::Result<()> {
    options.iter().find(|(is_asked, _)| *is_asked).map_or(Ok(()), |(_, name)| Err(unsupported(name)))
}

pub fn with_status(status: u16, error: &Error) -> Response {
    if matches!(error.code, Code::Internal | Code::CreateFailed) {
        tracing::error!("{error}");
    }
    let body = json!({"code": status, "message": error.error});
    let mut response =
        (StatusCode::from_u16(status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR), axum::Json(body)).into_response();
    // Unless told otherwise, the SDKs repeat what may have been started.
    match error.code.invites_retry() {
        true => response.headers_mut().insert(header::RETRY_AFTER, HeaderValue::from_static("2")),
        false => response.headers_mut().insert("should-retry", HeaderValue::from_static("false")),
    };
    response
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let status = match self.0.code {
            Code::SandboxEnded => 404,
            Code::GuestDiskFull => 507,
            // The SDKs take 409 for a sandbox that is paused already.
            Code::CannotResume => 400,
            code => code.status(),
        };
        with_status(status, &self.0)
    }
}

pub fn json(status: StatusCode, body: serde_json::Value) -> Reply {
    Ok((status, axum::Json(body)).into_response())
}

pub fn query<T: DeserializeOwned>(uri: &axum::http::Uri) -> mayfly_types::Result<T> {
    mayfly_body::parse_form("the query", uri.query().unwrap_or_default().as_bytes())
}

pub struct Query<T>(pub T);

impl<T: DeserializeOwned, S: Sync> FromRequestParts<S> for Query<T> {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Reply<Self> {
        Ok(Self(query(&parts.uri)?))
    }
}

pub struct Json<T>(pub T);

impl<T: DeserializeOwned, S: Sync> FromRequest<S> for Json<T> {
    type Rejection = Failure;

    async fn from_request(request: Request, _: &S) -> Reply<Self> {
        Ok(Self(mayfly_body::parse_json(&mayfly_body::whole(request.into_body(), limits::JSON_BODY_BYTES).await?)?))
    }
}
