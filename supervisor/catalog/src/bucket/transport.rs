//! Carries the S3 client's requests over HTTP, through stalls, throttling and cut connections.
//!
//! Each request of the bucket's may be sent twice with no harm. An answer is read to its end before it is passed on, so
//! a body that breaks off is tried again like any other failure.

use std::io;
use std::time::Duration;

use async_trait::async_trait;
use bytes::{Bytes, BytesMut};
use futures_util::TryStreamExt;
use mayfly_types::random_bytes;
use object_store::ClientOptions;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpResponseBody, HttpService,
};
use reqwest::StatusCode;
use reqwest::header::{HeaderMap, RETRY_AFTER};
use tokio::time::{Instant, sleep, timeout};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// How long the server may say nothing, before its answer or within it.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(20);
/// A transfer that is slower than this counts as stalled.
const SLOWEST_BYTES_PER_SECOND: usize = 32 << 10;
/// No attempt starts later than this after a request's first failure.
const RETRY_WINDOW: Duration = Duration::from_secs(30);
/// A server that cannot be connected to at all is down rather than busy, and callers should soon hear of that.
const CONNECT_ATTEMPTS: u32 = 3;
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

#[derive(Debug, Clone)]
pub struct Transport {
    client: reqwest::Client,
    /// An answer with a longer body is an error.
    max_body_bytes: usize,
}

/// What one attempt came to.
struct Attempt {
    outcome: Result<HttpResponse, HttpError>,
    retry: Retry,
}

#[derive(Debug, PartialEq)]
enum Retry {
    Never,
    /// No connection could be made.
    Unreachable,
    /// The failure may pass. The next attempt waits at least this long.
    After(Duration),
}

impl Transport {
    pub fn new(client: reqwest::ClientBuilder, max_body_bytes: usize) -> reqwest::Result<Self> {
        let client = client.connect_timeout(CONNECT_TIMEOUT).http1_only().build()?;
        Ok(Self { client, max_body_bytes })
    }

    async fn attempt(&self, request: HttpRequest) -> Attempt {
        match self.exchange(request).await {
            Ok(attempt) => attempt,
            Err(error) => {
                let is_unreachable = error.kind() == HttpErrorKind::Connect;
                let retry = if is_unreachable { Retry::Unreachable } else { Retry::After(Duration::ZERO) };
                Attempt { outcome: Err(error), retry }
            }
        }
    }

    /// Sends a request and reads its answer. An error is a failure of the connection.
    async fn exchange(&self, request: HttpRequest) -> Result<Attempt, HttpError> {
        let time_to_send = time_for(request.body().content_length());
        let (head, body) = within(time_to_send, self.client.call(request)).await?.into_parts();
        let Some(body) = within(time_for(self.max_body_bytes), self.read(body)).await? else {
            let error = HttpError::new(HttpErrorKind::Decode, io::Error::other("its answer is too large"));
            return Ok(Attempt { outcome: Err(error), retry: Retry::Never });
        };
        let retry = retry_for(head.status, &head.headers, &body);
        Ok(Attempt { outcome: Ok(HttpResponse::from_parts(head, body.into())), retry })
    }

    /// Reads a body to its end. Gives `None` if it is too large.
    async fn read(&self, body: HttpResponseBody) -> Result<Option<Bytes>, HttpError> {
        let mut pieces = body.bytes_stream();
        let mut whole = BytesMut::new();
        while let Some(piece) = within(SILENCE_TIMEOUT, pieces.try_next()).await? {
            if whole.len() + piece.len() > self.max_body_bytes {
                return Ok(None);
            }
            whole.extend_from_slice(&piece);
        }
        Ok(Some(whole.freeze()))
    }
}

impl HttpConnector for Transport {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(self.clone()))
    }
}

#[async_trait]
impl HttpService for Transport {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let mut first_failure = None;
        let mut failed_connects = 0;
        let mut backoff = FIRST_PAUSE;
        loop {
            let Attempt { outcome, retry } = self.attempt(request.clone()).await;
            let pause = match retry {
                Retry::Never => return outcome,
                Retry::Unreachable => {
                    failed_connects += 1;
                    backoff
                }
                Retry::After(asked) => asked.max(with_jitter(backoff)),
            };
            let failing_for = first_failure.get_or_insert_with(Instant::now).elapsed();
            if failed_connects == CONNECT_ATTEMPTS || failing_for.saturating_add(pause) > RETRY_WINDOW {
                return outcome;
            }
            tracing::debug!("sending {} {} to the bucket again in {pause:?}", request.method(), request.uri().path());
            sleep(pause).await;
            backoff = (backoff * 2).min(LONGEST_PAUSE);
        }
    }
}

/// Gives the longest that a transfer of this size may take.
fn time_for(bytes: usize) -> Duration {
    SILENCE_TIMEOUT + Duration::from_secs((bytes / SLOWEST_BYTES_PER_SECOND) as u64)
}

async fn within<T>(limit: Duration, work: impl Future<Output = Result<T, HttpError>>) -> Result<T, HttpError> {
    let stalled = |_| HttpError::new(HttpErrorKind::Timeout, io::Error::other(format!("it stalled for {limit:?}")));
    timeout(limit, work).await.map_err(stalled)?
}

/// Lengthens a pause by up to half, so that requests which were throttled together do not return together.
fn with_jitter(pause: Duration) -> Duration {
    let [random] = random_bytes();
    pause + pause * u32::from(random) / 512
}

/// Decides whether an answer is worth another attempt.
fn retry_for(status: StatusCode, headers: &HeaderMap, body: &[u8]) -> Retry {
    let may_pass = match status {
        StatusCode::REQUEST_TIMEOUT | StatusCode::TOO_MANY_REQUESTS => true,
        // This is how S3 says that an upload stalled.
        StatusCode::BAD_REQUEST => String::from_utf8_lossy(body).contains("<Code>RequestTimeout</Code>"),
        StatusCode::NOT_IMPLEMENTED | StatusCode::INSUFFICIENT_STORAGE => false,
        _ => status.is_server_error(),
    };
    if !may_pass {
        return Retry::Never;
    }
    let seconds = headers.get(RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok());
    Retry::After(Duration::from_secs(seconds.unwrap_or(0)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_failure_that_may_pass_is_tried_again() {
        let retry =
            |status, body: &str| retry_for(StatusCode::from_u16(status).unwrap(), &HeaderMap::new(), body.as_ref());
        for status in [408, 429, 500, 502, 503, 504] {
            assert_eq!(retry(status, ""), Retry::After(Duration::ZERO), "{status}");
        }
        for status in [200, 204, 301, 400, 403, 404, 501, 507] {
            assert_eq!(retry(status, ""), Retry::Never, "{status}");
        }
        assert_eq!(retry(400, "<Error><Code>RequestTimeout</Code></Error>"), Retry::After(Duration::ZERO));
    }

    #[test]
    fn a_throttled_request_waits_as_long_as_it_is_asked_to() {
        let headers = HeaderMap::from_iter([(RETRY_AFTER, 7.into())]);
        assert_eq!(retry_for(StatusCode::SERVICE_UNAVAILABLE, &headers, b""), Retry::After(Duration::from_secs(7)));
    }
}
