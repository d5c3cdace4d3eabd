//! The bodies and queries of requests, read within limits. Every refusal names its cause.

mod parts;

use std::time::Duration;

use axum::body::{Body, HttpBody};
use bytes::Bytes;
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use mayfly_types::{Code, Error, Result};
use serde::de::DeserializeOwned;

pub use parts::{Part, Parts};

const BODY_TIMEOUT: Duration = Duration::from_secs(60);
/// How long a client may take to send or receive the next piece of something long.
pub const STALL: Duration = Duration::from_secs(120);

/// serde quotes a string of the wrong type, and that may be a secret.
fn explain(place: &str, error: serde_path_to_error::Error<impl std::fmt::Display>) -> Error {
    let path = error.path().to_string();
    let message = error.inner().to_string();
    let message = match message.strip_prefix("invalid type: ").and_then(|rest| rest.rsplit_once(", expected ")) {
        Some((_, expected)) => format!("expected {expected}"),
        None => message,
    };
    match path.as_str() {
        "." | "?" => Error::invalid(format!("{place}: {message:.600}")),
        path => Error::invalid(format!("`{path:.200}` in {place}: {message:.600}")),
    }
}

pub fn parse_form<T: DeserializeOwned>(place: &str, form: &[u8]) -> Result<T> {
    serde_path_to_error::deserialize(serde_html_form::Deserializer::from_bytes(form))
        .map_err(|error| explain(place, error))
}

/// A body as it arrives.
pub fn pieces(body: Body) -> impl Stream<Item = Result<Bytes>> {
    body.into_data_stream().map_err(|error| Error::invalid(format!("the request's body broke off: {error}")))
}

/// Gives the pieces of a body that holds room on the host while it comes, and so must not come too slowly.
pub fn steady_pieces(body: Body) -> impl Stream<Item = Result<Bytes>> {
    let pieces = stream::unfold(Box::pin(pieces(body)), |mut pieces| async {
        let late = |_| Some(Err(Code::RequestTimeout.with(format!("the upload stalled for {STALL:?}"))));
        Some((tokio::time::timeout(STALL, pieces.next()).await.unwrap_or_else(late)?, pieces))
    });
    pieces.fuse()
}

fn too_large(limit: usize) -> Error {
    Code::TooLarge.with(format!("the body is over the limit of {limit} bytes"))
}

pub async fn gather(pieces: impl Stream<Item = Result<Bytes>>, limit: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let mut pieces = std::pin::pin!(pieces);
    while let Some(piece) = pieces.try_next().await? {
        if bytes.len() + piece.len() > limit {
            return Err(too_large(limit));
        }
        bytes.extend_from_slice(&piece);
    }
    Ok(bytes)
}

pub async fn whole(body: Body, limit: usize) -> Result<Vec<u8>> {
    whole_if_admitted(body, limit, |_| Ok(())).await
}

/// Reads a whole body, and asks `admit` for room for each piece's length.
pub async fn whole_if_admitted(
    body: Body,
    limit: usize,
    mut admit: impl FnMut(usize) -> Result<()>,
) -> Result<Vec<u8>> {
    if body.size_hint().lower() > limit as u64 {
        return Err(too_large(limit));
    }
    let late = |_| Code::RequestTimeout.with(format!("the body did not arrive within {BODY_TIMEOUT:?}"));
    let admitted = pieces(body).map(|piece| {
        let piece = piece?;
        admit(piece.len())?;
        Ok(piece)
    });
    tokio::time::timeout(BODY_TIMEOUT, gather(admitted, limit)).await.map_err(late)?
}

/// A JSON object. No body is an empty one.
pub fn parse_json<T: DeserializeOwned>(body: &[u8]) -> Result<T> {
    let body = match body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body).trim_ascii() {
        [] => b"{}",
        object @ [b'{', ..] => object,
        // serde would take an array for the fields in order.
        _ => return Err(Error::invalid("the body must be a JSON object")),
    };
    let mut json = serde_json::Deserializer::from_slice(body);
    let value = serde_path_to_error::deserialize(&mut json).map_err(|error| explain("the body", error))?;
    json.end().map(|()| value).map_err(|error| Error::invalid(format!("the body: {error}")))
}
