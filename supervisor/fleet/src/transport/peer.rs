//! The client of one host, or of the control planes, and the serving of their calls.

use std::time::Duration;

use axum::body::Body;
use axum::extract::Request;
use axum::http::{Version, header};
use axum::response::{IntoResponse, Response};
use hyper_rustls::{FixedServerNameResolver, HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use mayfly_api::reply::Failure;
use mayfly_types::{Code, Error, Result};
use rustls::ClientConfig;

use crate::protocol::calls::Call;

/// The largest call or reply. The list of a terabyte's chunks fits.
const MAX_BYTES: usize = 1 << 30;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// A connection is given up when what was sent on it, a probe included, has gone unacknowledged for this long.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(10);
const PROBE_INTERVAL: Duration = Duration::from_secs(3);
/// This is less than the time after which a listener closes an unused connection.
const IDLE_TIMEOUT: Duration = Duration::from_secs(25);

#[derive(Clone)]
pub struct Peer {
    client: Client<HttpsConnector<HttpConnector>, Body>,
    pub address: String,
    /// What error messages call it.
    called: String,
}

impl Peer {
    /// `certified_as` is the name that its certificate must have.
    pub fn new(tls: ClientConfig, address: &str, certified_as: String, called: String) -> Result<Self> {
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
        tcp.set_keepalive(Some(PROBE_INTERVAL));
        tcp.set_keepalive_interval(Some(PROBE_INTERVAL));
        tcp.set_keepalive_retries(Some((SILENCE_TIMEOUT.as_secs() / PROBE_INTERVAL.as_secs()) as u32));
        tcp.set_tcp_user_timeout(Some(SILENCE_TIMEOUT));

        let name = FixedServerNameResolver::new(certified_as.try_into().map_err(Error::internal)?);
        let builder = HttpsConnectorBuilder::new().with_tls_config(tls).https_only().with_server_name_resolver(name);
        let connector = builder.enable_http1().wrap_connector(tcp);
        let client = Client::builder(TokioExecutor::new())
            .pool_timer(TokioTimer::new())
            .pool_idle_timeout(IDLE_TIMEOUT)
            .build(connector);
        Ok(Self { client, address: address.into(), called })
    }

    /// Sends a request. The error is `not_ready` only if nothing of it was sent, and otherwise `no_answer`.
    pub async fn send(&self, mut request: Request) -> Result<Response> {
        let path = request.uri().path_and_query().map_or("/", |path| path.as_str());
        *request.uri_mut() = format!("https://{}{path}", self.address).parse().map_err(Error::invalid)?;
        *request.version_mut() = Version::HTTP_11;
        match self.client.request(request).await {
            Ok(response) => Ok(response.map(Body::new)),
            Err(error) if error.is_connect() => {
                Err(Code::NotReady.with(format!("{} cannot be reached: {:#}", self.called, anyhow::Error::new(error))))
            }
            Err(error) => Err(self.broke_off(anyhow::Error::new(error))),
        }
    }

    fn broke_off(&self, cause: impl std::fmt::Display) -> Error {
        Code::NoAnswer.with(format!("{} did not answer, and may have carried the request out: {cause:#}", self.called))
    }

    pub async fn call<C: Call>(&self, call: &C) -> Result<C::Reply> {
        let body = serde_json::to_vec(call).map_err(Error::internal)?;
        let request = Request::post(C::PATH).header(header::CONTENT_TYPE, "application/json");
        let request = request.body(body.into()).map_err(Error::internal)?;
        let exchange = async { self.read_json(self.send(request).await?).await };
        let limit = Duration::from_secs(C::SECONDS);
        tokio::time::timeout(limit, exchange).await.map_err(|elapsed| self.broke_off(elapsed))?
    }

    /// Reads a reply of Mayfly's own API, or the error that it has.
    pub async fn read_json<T: serde::de::DeserializeOwned>(&self, response: Response) -> Result<T> {
        let is_success = response.status().is_success();
        let body =
            axum::body::to_bytes(response.into_body(), MAX_BYTES).await.map_err(|error| self.broke_off(error))?;
        let unreadable = |error| Error::internal(format!("the reply of {} cannot be read: {error}", self.called));
        if is_success {
            return serde_json::from_slice(&body).map_err(unreadable);
        }
        Err(serde_json::from_slice(&body).map_err(unreadable)?)
    }
}

/// Reads a call from a peer that has shown its certificate, and answers it.
pub async fn answer<C: Call, F>(body: Body, work: impl FnOnce(C) -> F) -> Response
where
    F: Future<Output = Result<C::Reply>>,
{
    answer_within(body, MAX_BYTES, work).await
}

/// Reads a call of at most `limit` bytes, and answers it.
pub async fn answer_within<C: Call, F>(body: Body, limit: usize, work: impl FnOnce(C) -> F) -> Response
where
    F: Future<Output = Result<C::Reply>>,
{
    let reply = async { work(mayfly_body::parse_json(&mayfly_body::whole(body, limit).await?)?).await };
    match reply.await {
        Ok(reply) => axum::Json(reply).into_response(),
        Err(error) => Failure(error).into_response(),
    }
}
