//! Server-sent events.

use std::time::Duration;

use axum::http::{HeaderMap, HeaderValue, header};
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::Stream;
use mayfly_types::{Error, Result};
use serde::Serialize;

use crate::http::text;

/// Well within the 30 seconds of silence after which some clients give up.
pub const HEARTBEAT: Duration = Duration::from_secs(10);

/// Makes an event whose data is JSON.
pub fn event(name: &str, data: &impl Serialize) -> Result<Event> {
    Ok(Event::default().event(name).data(text::one_line(data)?))
}

/// Makes an event after which a client can resume, by sending its `id` as `Last-Event-ID`.
pub fn numbered_event(id: u64, name: &str, data: &impl Serialize) -> Result<Event> {
    Ok(Event::default().id(id.to_string()).event(name).data(text::one_line(data)?))
}

/// Gives the id of the last event that a client has, if it is coming back.
pub fn resumed(headers: &HeaderMap) -> Result<Option<u64>> {
    let resumed = headers.get("last-event-id").map(|id| id.to_str().ok().and_then(|id| id.parse().ok()));
    resumed.map(|id| id.ok_or_else(|| Error::invalid("`Last-Event-ID` must be an event's id"))).transpose()
}

/// Sends the events with heartbeats between them. An error becomes the last event.
pub fn respond(events: impl Stream<Item = Result<Event>> + Send + 'static) -> Response {
    let until_error = async_stream::stream! {
        for await next in events {
            match next {
                Ok(next) => yield Ok(next),
                Err(error) => break yield event("error", &error),
            }
        }
    };
    let mut response = Sse::new(until_error).keep_alive(KeepAlive::new().interval(HEARTBEAT)).into_response();
    let headers = response.headers_mut();
    headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("text/event-stream; charset=utf-8"));
    headers.insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response
}

#[cfg(test)]
mod tests {
    use futures_util::stream;

    use super::*;

    #[tokio::test]
    async fn events_are_framed_as_the_first_release_framed_them_and_an_error_is_the_last() {
        let events = [numbered_event(7, "text", &"a\nb"), Err(Error::invalid("no")), event("unsent", &1)];
        let response = respond(stream::iter(events));
        assert_eq!(response.headers()[header::CACHE_CONTROL], "no-cache");
        let body = axum::body::to_bytes(response.into_body(), 1000).await.unwrap();
        let expected = "id: 7\nevent: text\ndata: \"a\\nb\"\n\n\
                        event: error\ndata: {\"error\":\"no\",\"code\":\"invalid_request\"}\n\n";
        assert_eq!(body, expected);
    }
}
