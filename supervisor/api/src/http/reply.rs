//! Replies that several routes share.

use axum::Json;
use axum::body::Body;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use futures_util::{Stream, StreamExt, stream};
use mayfly_types::{Code, Error};
use serde::Serialize;

pub type Result<T> = std::result::Result<T, Failure>;

pub type Created<T> = (StatusCode, Json<T>);

pub fn created<T>(value: T) -> Result<Created<T>> {
    Ok((StatusCode::CREATED, Json(value)))
}

pub struct Failure(pub Error);

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self(error)
    }
}

pub fn status(code: Code) -> StatusCode {
    StatusCode::from_u16(code.status()).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR)
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let Self(error) = self;
        if matches!(error.code, Code::Internal | Code::CreateFailed) {
            tracing::error!("{error}");
        }
        let mut response = (status(error.code), Json(&error)).into_response();
        if error.code.invites_retry() {
            response.headers_mut().insert(header::RETRY_AFTER, HeaderValue::from_static("2"));
        } else if error.code == Code::Unauthorized {
            response.headers_mut().insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        }
        response
    }
}

/// A body that is sent as it is made. An error cuts the connection, so that a part is never taken for the whole.
pub fn streamed<T>(
    content_type: &'static str,
    body: impl Stream<Item = mayfly_types::Result<T>> + Send + 'static,
) -> Response
where
    T: Into<bytes::Bytes> + 'static,
{
    let headers = [(header::CONTENT_TYPE, content_type), (header::X_CONTENT_TYPE_OPTIONS, "nosniff")];
    (headers, Body::from_stream(body)).into_response()
}

pub fn json_array<T: Serialize>(items: impl Stream<Item = mayfly_types::Result<T>> + Send + 'static) -> Response {
    let items = items.enumerate().map(|(index, item)| {
        let json = serde_json::to_string(&item?).map_err(Error::internal)?;
        Ok(if index == 0 { json } else { format!(",{json}") })
    });
    let just = |text: &str| stream::iter([Ok(text.to_owned())]);
    streamed("application/json", just("[").chain(items).chain(just("]")))
}
