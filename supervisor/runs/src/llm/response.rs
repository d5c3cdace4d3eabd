//! Reads a model server's HTTP response: a stream of events, a whole reply, or a refusal.

use std::fmt::Display;
use std::time::{Duration, Instant};

use eventsource_stream::Eventsource;
use futures_util::stream::BoxStream;
use futures_util::{StreamExt, TryStreamExt, stream};
use mayfly_types::Error;
use reqwest::Response;
use serde_json::{Value, json};

use crate::llm::dialect::{Reader, Reply};
use crate::rules::text::root_cause;
use crate::shared::journal::Journal;

const MAX_REPLY_BYTES: usize = 64 << 20;
const MAX_ERROR_BYTES: usize = 64 << 10;
/// The least time between two `text` events.
const TEXT_INTERVAL: Duration = Duration::from_millis(300);
/// How the vendors, vLLM and llama.cpp say that a prompt is too long. They have no common code for it.
const OVERFLOW_SIGNS: [&str; 5] =
    ["context_length", "context length", "context_size", "context limit", "prompt is too long"];

/// Why one call to a model gave no reply.
#[derive(Debug, PartialEq)]
pub enum CallFailure {
    /// The server has done no work, and may take the call later.
    Busy { why: String, retry_after: Option<Duration> },
    /// The prompt does not fit in the model's context.
    Overflow(String),
    /// The server will not take this call.
    Rejected(String),
    /// The call broke off, and nobody knows how much work the server has done.
    Broken(String),
}

impl CallFailure {
    fn broken_reply(why: impl Display) -> Self {
        Self::Broken(format!("the model's reply broke off: {why}"))
    }

    fn from_status(status: u16, body: &str, retry_after: Option<Duration>) -> Self {
        let json = serde_json::from_str::<Value>(body).unwrap_or_default();
        let message = json["error"]["message"].as_str().unwrap_or(body);
        let why = format!("the model's server answered {status}: {message}");
        match status {
            413 => Self::Overflow(why),
            400 if OVERFLOW_SIGNS.iter().any(|sign| body.contains(sign)) => Self::Overflow(why),
            408 | 409 | 429 | 500.. if json["error"]["code"] != "insufficient_quota" => Self::Busy { why, retry_after },
            _ => Self::Rejected(why),
        }
    }

    /// Treats an error event that comes before any of the reply as the status that the server should have sent.
    fn from_first_event(event: &Value) -> Self {
        let error = &event["error"];
        let is_invalid = error["type"] == "invalid_request_error" || error["code"] == 400;
        Self::from_status(if is_invalid { 400 } else { 500 }, &event.to_string(), None)
    }
}

/// Reads a response whose status is not a success.
pub async fn read_refusal(response: Response) -> CallFailure {
    let status = response.status().as_u16();
    let number = |name: &str| response.headers().get(name)?.to_str().ok()?.parse::<f64>().ok();
    let seconds = number("retry-after-ms").map(|ms| ms / 1000.0).or(number("retry-after"));
    let retry_after = seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());

    let mut body = Vec::new();
    let mut pieces = response.bytes_stream();
    while body.len() < MAX_ERROR_BYTES
        && let Some(Ok(piece)) = pieces.next().await
    {
        body.extend(piece);
    }
    CallFailure::from_status(status, &String::from_utf8_lossy(&body), retry_after)
}

/// Gives the data of each server-sent event. A server that does not stream gives its whole reply as one.
fn events_of(response: Response) -> BoxStream<'static, Result<Vec<u8>, String>> {
    let content_type = response.headers().get("content-type");
    let is_whole = content_type.is_some_and(|kind| kind.as_bytes().starts_with(b"application/json"));
    let mut total = 0;
    let pieces = response.bytes_stream().map_err(root_cause).and_then(move |piece| {
        total += piece.len();
        std::future::ready(if total > MAX_REPLY_BYTES { Err("it is too long".into()) } else { Ok(piece) })
    });
    if is_whole {
        stream::once(pieces.map_ok(Vec::from).try_concat()).boxed()
    } else {
        pieces.eventsource().map_ok(|event| event.data.into()).map_err(|error| error.to_string()).boxed()
    }
}

/// Reads a successful response into `reader`, and reports its text to the run as it comes.
///
/// The outer error is the ledger's, and ends the run.
pub async fn read_reply(
    journal: &Journal,
    response: Response,
    reader: &mut dyn Reader,
) -> Result<Result<Reply, CallFailure>, Error> {
    let mut events = events_of(response);
    let mut scrubbing = journal.scrubber.stream();
    let mut unreported = Vec::new();
    let mut reported_at = Instant::now();
    let mut has_begun = false;
    let failure = loop {
        let event = match events.try_next().await {
            Ok(Some(data)) if data != b"[DONE]" => serde_json::from_slice::<Value>(&data).unwrap_or_default(),
            Ok(_) => break None,
            Err(why) => break Some(CallFailure::broken_reply(why)),
        };
        if let Some(error) = event.get("error").filter(|error| !error.is_null()) {
            break Some(if has_begun {
                CallFailure::broken_reply(error)
            } else {
                CallFailure::from_first_event(&event)
            });
        }
        has_begun |= !matches!(event["type"].as_str(), Some("message_start" | "ping"));
        let text = reader.take(&event);
        unreported.extend(scrubbing.push(text.as_bytes()));
        if event["type"] == "message_stop" {
            break None;
        }
        if reported_at.elapsed() >= TEXT_INTERVAL {
            report_text(journal, std::mem::take(&mut unreported)).await?;
            reported_at = Instant::now();
        }
    };

    let reply = reader.reply();
    // What the scrubber holds back of a reply that broke off may be the start of a secret.
    if reply.is_some() {
        unreported.extend(scrubbing.finish());
    }
    report_text(journal, unreported).await?;
    Ok(reply.ok_or_else(|| failure.unwrap_or_else(|| CallFailure::broken_reply("it has no end"))))
}

/// A zero-retention run reports no text, because that is its output, which is given out only once.
async fn report_text(journal: &Journal, text: Vec<u8>) -> Result<(), Error> {
    if text.is_empty() || journal.is_zero_retention {
        return Ok(());
    }
    journal.report("text", json!({"text": String::from_utf8_lossy(&text)})).await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_status_says_whether_to_retry_trim_or_give_up() {
        let of = |status, body| CallFailure::from_status(status, body, None);
        assert!(matches!(of(429, "slow down"), CallFailure::Busy { .. }));
        assert!(matches!(of(529, "overloaded"), CallFailure::Busy { .. }));
        assert!(matches!(of(429, r#"{"error":{"code":"insufficient_quota"}}"#), CallFailure::Rejected(_)));
        assert!(matches!(of(400, "prompt is too long"), CallFailure::Overflow(_)));
        assert!(matches!(of(413, ""), CallFailure::Overflow(_)));
        let rejected = CallFailure::Rejected("the model's server answered 401: bad key".into());
        assert_eq!(of(401, r#"{"error":{"message":"bad key"}}"#), rejected);
    }
}
