//! The Connect protocol, with its JSON codec: calls of one message, and streams of messages in envelopes.

use std::time::Duration;

use axum::body::Body;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use bytes::{Buf, BufMut, Bytes, BytesMut};
use futures_util::stream::BoxStream;
use futures_util::{Stream, StreamExt, TryStreamExt};
use mayfly_types::{Code, Error, Result, limits};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::time::{Instant, timeout_at};

use crate::wire::reply::unsupported;
use crate::wire::values::text;

const HEAD_BYTES: usize = 5;
const END_OF_STREAM: u8 = 2;
/// Standard input comes in base64.
const MAX_MESSAGE_BYTES: usize = 4 * limits::JSON_BODY_BYTES;
const KEEPALIVE_SECONDS: u64 = 50;

fn describe(error: &Error) -> (u16, Value) {
    let (status, code) = match error.code {
        Code::InvalidRequest | Code::CommandNotFound | Code::TooLarge => (400, "invalid_argument"),
        Code::Unauthorized => (401, "unauthenticated"),
        Code::Forbidden => (403, "permission_denied"),
        Code::NotFound => (404, "not_found"),
        Code::Conflict if error.error.ends_with("already exists") => (409, "already_exists"),
        Code::Conflict => (400, "failed_precondition"),
        Code::Unsupported => (501, "unimplemented"),
        Code::GuestDiskFull | Code::GuestExhausted | Code::TooManyCalls | Code::QuotaExceeded => {
            (429, "resource_exhausted")
        }
        Code::SandboxEnded | Code::GuestUnresponsive | Code::HostFull | Code::NotReady | Code::NoAnswer => {
            (502, "unavailable")
        }
        Code::Timeout | Code::RequestTimeout => (504, "deadline_exceeded"),
        _ => (500, "internal"),
    };
    (status, json!({"code": code, "message": error.error}))
}

pub fn is_stream(headers: &HeaderMap) -> bool {
    text(headers, "content-type").is_some_and(|kind| kind.starts_with("application/connect+"))
}

pub fn require_plain_json(headers: &HeaderMap) -> Result<()> {
    let kind = text(headers, "content-type").unwrap_or_default().split(';').next().unwrap_or_default();
    if !["application/json", "application/connect+json"].contains(&kind) {
        return Err(unsupported(format!("the content type {kind:.64?} here: use Connect's JSON codec")));
    }
    match text(headers, "content-encoding").filter(|encoding| *encoding != "identity") {
        Some(encoding) => Err(unsupported(format!("the encoding {encoding:.64?} here"))),
        None => Ok(()),
    }
}

/// How long the caller allows.
pub fn limit(headers: &HeaderMap) -> Result<Option<Duration>> {
    let Some(given) = text(headers, "connect-timeout-ms") else { return Ok(None) };
    let ms = given.parse().map_err(|_| Error::invalid("`Connect-Timeout-Ms` is not a number"))?;
    limits::within("Connect-Timeout-Ms", ms, 0..=limits::SECONDS.end() * 1000)?;
    Ok(Some(Duration::from_millis(ms)).filter(|limit| !limit.is_zero()))
}

pub async fn message<T: DeserializeOwned>(body: Body) -> Result<T> {
    mayfly_body::parse_json(&mayfly_body::whole(body, MAX_MESSAGE_BYTES).await?)
}

pub fn unary(outcome: Result<Value>) -> Response {
    let (status, body) = outcome.map_or_else(|error| describe(&error), |reply| (200, reply));
    (StatusCode::from_u16(status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR), axum::Json(body)).into_response()
}

/// The messages of a request, as they come.
pub struct Messages {
    pieces: BoxStream<'static, Result<Bytes>>,
    held: BytesMut,
}

impl Messages {
    pub fn new(pieces: impl Stream<Item = Result<Bytes>> + Send + 'static) -> Self {
        Self { pieces: pieces.fuse().boxed(), held: BytesMut::new() }
    }

    pub async fn next<T: DeserializeOwned>(&mut self) -> Result<Option<T>> {
        loop {
            if let Some(&[flags, a, b, c, d]) = self.held.first_chunk() {
                let length = u32::from_be_bytes([a, b, c, d]) as usize;
                limits::at_most("a message", length, MAX_MESSAGE_BYTES, "bytes")?;
                if flags != 0 {
                    return Err(unsupported("compressed messages"));
                } else if self.held.len() >= HEAD_BYTES + length {
                    self.held.advance(HEAD_BYTES);
                    return mayfly_body::parse_json(&self.held.split_to(length)).map(Some);
                }
            }
            match self.pieces.try_next().await? {
                Some(piece) => self.held.put(piece),
                None if self.held.is_empty() => return Ok(None),
                None => return Err(Error::invalid("the body ends within a message")),
            }
        }
    }

    pub async fn first<T: DeserializeOwned>(&mut self) -> Result<T> {
        let late = |_| Code::RequestTimeout.with("the request's first message has not come");
        let first = tokio::time::timeout(mayfly_body::STALL, self.next()).await.map_err(late)?;
        first?.ok_or_else(|| Error::invalid("the request has no message"))
    }
}

fn envelope(flags: u8, message: &Value) -> Bytes {
    let text = message.to_string();
    [&[flags][..], &(text.len() as u32).to_be_bytes(), text.as_bytes()].concat().into()
}

pub type Replies = BoxStream<'static, Result<Value>>;

/// The terms on which a reply is streamed.
#[derive(Default)]
pub struct Pace {
    deadline: Option<Instant>,
    /// What is sent when there has been nothing else to send for so long.
    keepalive: Option<(Duration, Value)>,
}

impl Pace {
    pub fn of(headers: &HeaderMap, keepalive: Value) -> Result<Self> {
        let seconds = text(headers, "keepalive-ping-interval").and_then(|seconds| seconds.parse().ok());
        let period = Duration::from_secs(seconds.unwrap_or(KEEPALIVE_SECONDS).clamp(1, KEEPALIVE_SECONDS));
        Ok(Self { deadline: limit(headers)?.map(|limit| Instant::now() + limit), keepalive: Some((period, keepalive)) })
    }
}

/// An error, early or late, is in the last envelope.
pub fn streamed(pace: Pace, mut replies: Replies) -> Response {
    let body = async_stream::stream! {
        let outcome = loop {
            let ping = pace.keepalive.as_ref().map(|(period, _)| Instant::now() + *period);
            let next = match ping.into_iter().chain(pace.deadline).min() {
                Some(wake) => timeout_at(wake, replies.next()).await,
                None => Ok(replies.next().await),
            };
            match (next, &pace.keepalive) {
                (Ok(None), _) => break json!({}),
                (Ok(Some(Err(error))), _) => break json!({"error": describe(&error).1}),
                (Ok(Some(Ok(reply))), _) => yield Ok::<_, Error>(envelope(0, &reply)),
                (Err(_), Some((_, ping))) => yield Ok(envelope(0, ping)),
                (Err(_), None) => {}
            }
            if pace.deadline.is_some_and(|deadline| deadline <= Instant::now()) {
                break json!({"error": describe(&Code::Timeout.with("the call has passed its deadline")).1});
            }
        };
        yield Ok(envelope(END_OF_STREAM, &outcome));
    };
    ([(header::CONTENT_TYPE, "application/connect+json")], Body::from_stream(body)).into_response()
}

#[cfg(test)]
mod tests {
    use futures_util::{FutureExt, stream};
    use proptest::prelude::*;

    use super::*;

    fn read(bytes: &[u8], size: usize) -> Result<Vec<Value>> {
        let pieces: Vec<_> = bytes.chunks(size).map(|piece| Ok(Bytes::copy_from_slice(piece))).collect();
        let mut messages = Messages::new(stream::iter(pieces));
        std::iter::from_fn(|| messages.next().now_or_never().unwrap().transpose()).collect()
    }

    proptest! {
        #[test]
        fn messages_come_whole_however_they_are_cut(texts in prop::collection::vec(".{0,20}", 1..5), size in 1..40usize) {
            let messages: Vec<_> = texts.iter().map(|text| json!({"text": text})).collect();
            let bytes: Vec<u8> = messages.iter().flat_map(|message| envelope(0, message)).collect();
            prop_assert_eq!(read(&bytes, size), Ok(messages));
            prop_assert!(read(&bytes[..bytes.len() - 1], size).is_err());
        }
    }

    #[test]
    fn a_message_that_would_be_too_long_is_refused_before_it_comes() {
        assert!(read(&[0, 255, 255, 255, 255], 5).unwrap_err().error.contains("the limit is"));
    }
}
