//! A client's request less its body: who has made it, and how it is sent to a host.

use axum::body::{Body, HttpBody};
use axum::extract::Request;
use axum::http::request::Parts;
use axum::http::{HeaderName, HeaderValue, Method, StatusCode, header};
use axum::response::Response;
use hyper_util::rt::TokioIo;
use mayfly_api::Vouched;
use mayfly_fleet::protocol::calls::StorageNote;
use mayfly_fleet::protocol::{DEFINITIONS_HEADER, OWN_HEADERS, STORAGE_HEADER, VOUCHED_HEADER};
use mayfly_preview::Takeover;
use mayfly_tenancy::Caller;
use mayfly_types::{Code, Error, Result, limits};
use serde::de::DeserializeOwned;
use serde_json::json;
use sha2::{Digest, Sha256};

use crate::db::{attempts, directory, hosts};
use crate::model::host::Host;
use crate::state::control::Control;

/// A request with a body up to this size can be sent again, if the first host cannot be reached.
const REPEATABLE_BYTES: usize = 64 * 1024;
/// These are about the client's own connection.
const HOP_HEADERS: [&str; 4] = ["connection", "keep-alive", "transfer-encoding", "expect"];

#[derive(Clone)]
pub struct Head<'a> {
    pub control: &'a Control,
    pub parts: Parts,
}

impl Head<'_> {
    pub fn query<T: DeserializeOwned>(&self) -> Result<T> {
        mayfly_body::parse_form("the query", self.parts.uri.query().unwrap_or_default().as_bytes())
    }

    /// Gives one parameter of the query, whatever others it has.
    pub fn parameter(&self, wanted: &str) -> Option<String> {
        let mut pairs = url::form_urlencoded::parse(self.parts.uri.query()?.as_bytes());
        pairs.find(|(name, _)| name == wanted).map(|(_, value)| value.into_owned())
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.parts.headers.get(name)?.to_str().ok()
    }

    pub fn is_v1(&self) -> bool {
        self.parts.uri.path().starts_with("/v1/") || self.parts.uri.path() == "/metrics"
    }

    pub async fn caller(&self) -> Result<Caller> {
        if let Some(Vouched(caller)) = self.parts.extensions.get() {
            return Ok(caller.clone());
        }
        let secret = if self.is_v1() {
            mayfly_api::bearer(&self.parts.headers)?
        } else {
            mayfly_e2b::api_key(&self.parts.headers)
                .ok_or_else(|| Code::Unauthorized.with("send an API key as `X-API-Key`"))?
        };
        self.control.replica.tenancy.authenticate(&secret).await
    }

    /// Gives the head of another request by the same caller, which has no body.
    pub fn with_target(&self, method: Method, target: &str) -> Result<Self> {
        let mut other = self.clone();
        other.parts.method = method;
        other.parts.uri = target.parse().map_err(Error::invalid)?;
        other.parts.headers.remove(header::CONTENT_LENGTH);
        Ok(other)
    }

    fn request(&self, body: Body) -> Result<Request> {
        let mut request = Request::new(body);
        *request.method_mut() = self.parts.method.clone();
        *request.uri_mut() = self.parts.uri.clone();
        let headers = request.headers_mut();
        headers.clone_from(&self.parts.headers);
        for name in HOP_HEADERS.iter().chain(&OWN_HEADERS) {
            headers.remove(*name);
        }

        if headers.contains_key(header::UPGRADE) {
            headers.insert(header::CONNECTION, HeaderValue::from_static("upgrade"));
        }
        if self.control.config.tls_cert.is_some() {
            headers.insert("x-forwarded-proto", HeaderValue::from_static("https"));
        }
        headers.insert(DEFINITIONS_HEADER, self.control.replica.version().into());
        if let Some(Vouched(caller)) = self.parts.extensions.get() {
            headers.insert(VOUCHED_HEADER, caller.key.id.as_str().try_into().map_err(Error::internal)?);
        }
        if let Some(StorageHeader(note)) = self.parts.extensions.get() {
            headers.insert(HeaderName::from_static(STORAGE_HEADER), note.clone());
        }
        Ok(request)
    }

    /// Sends the request to a host, and gives its reply. If that changes protocols, the two connections are joined.
    pub async fn send(&self, host: &Host, body: Body) -> Result<Response> {
        let mut response = self.control.peer(host)?.send(self.request(body)?).await?;
        if response.status() != StatusCode::SWITCHING_PROTOCOLS {
            for name in HOP_HEADERS {
                response.headers_mut().remove(name);
            }
        } else if let Some(takeover) = self.parts.extensions.get::<Takeover>() {
            takeover.join(TokioIo::new(hyper::upgrade::on(&mut response).await.map_err(Error::internal)?));
        }
        Ok(response)
    }

    /// Sends the request with no body, and reads the reply.
    pub async fn ask<T: DeserializeOwned>(&self, host: &Host) -> Result<T> {
        self.control.peer(host)?.read_json(self.send(host, Body::empty()).await?).await
    }

    /// Sends a request that may take storage, and tells the host how much of the caller's quota other hosts have.
    pub async fn send_storing(&self, caller: &Caller, host: &Host, body: Body) -> Result<Response> {
        let is_limited = caller.org.quota.storage_mb.or(caller.own_quota().storage_mb).is_some();
        if self.parts.method.is_safe() || !is_limited {
            return self.send(host, body).await;
        }
        let stored =
            directory::stored_elsewhere(&self.control.db().await?, &caller.org.id, &caller.name(), &host.id).await?;
        let note = json!(StorageNote { key: caller.key.id.clone(), stored }).to_string();
        let mut noted = self.clone();
        noted.parts.extensions.insert(StorageHeader(note.try_into().map_err(Error::internal)?));
        noted.send(host, body).await
    }

    /// Sends the request to the eldest host that can be reached. So all changes of definitions meet on one host.
    pub async fn send_to_eldest(&self, caller: Option<&Caller>, body: Body) -> Result<Response> {
        let mut hosts = hosts::eldest(&self.control.db().await?).await?;
        let send = async |host: Host, body| match caller {
            Some(caller) => self.send_once(caller, host, body).await,
            None => self.send(&host, body).await,
        };
        let none = || Code::NotReady.with("the fleet has no host that is ready");
        if body.size_hint().upper().is_none_or(|length| length > REPEATABLE_BYTES as u64) {
            hosts.truncate(1);
            return send(hosts.pop().ok_or_else(none)?, body).await;
        }

        let bytes = mayfly_body::whole(body, REPEATABLE_BYTES).await?;
        let mut outcome = Err(none());
        for host in hosts {
            outcome = send(host, bytes.clone().into()).await;
            if !was_not_started(&outcome) {
                break;
            }
        }
        outcome
    }

    /// Gives what the request's Idempotency-Key is known by. Two callers share a key here exactly if they do on a host.
    pub fn attempt_key(&self, caller: &Caller) -> Result<Option<Vec<u8>>> {
        let Some(key) = self.parts.headers.get("idempotency-key") else { return Ok(None) };
        limits::at_most("Idempotency-Key", key.len(), limits::IDEMPOTENCY_KEY_BYTES, "bytes")?;
        let named = [caller.idempotency_namespace().as_bytes(), b":", key.as_bytes()].concat();
        Ok(Some(Sha256::digest(named).to_vec()))
    }

    /// Sends the request to `host`, unless another may have carried out an earlier request with its Idempotency-Key.
    pub async fn send_once(&self, caller: &Caller, mut host: Host, body: Body) -> Result<Response> {
        let control = self.control;
        let Some(key) = self.attempt_key(caller)? else { return self.send_storing(caller, &host, body).await };
        let db = control.db().await?;
        let chosen = attempts::begin(&db, &key, &host.id, control.now()).await?;
        if chosen != host.id {
            host = hosts::by_id(&db, &chosen).await?.ok_or_else(|| Error::internal("an attempt's host is gone"))?;
        }
        drop(db);

        let outcome = self.send_storing(caller, &host, body).await;
        if was_not_started(&outcome) || outcome.as_ref().is_ok_and(|response| response.status().is_client_error()) {
            attempts::refuse(&control.db().await?, &key).await?;
        }
        outcome
    }
}

#[derive(Clone)]
struct StorageHeader(HeaderValue);

/// Tells whether a host has certainly done nothing of a request, so that another may be asked.
pub fn was_not_started(outcome: &Result<Response>) -> bool {
    match outcome {
        Ok(response) => response.status() == StatusCode::SERVICE_UNAVAILABLE,
        Err(error) => error.code.status() == StatusCode::SERVICE_UNAVAILABLE,
    }
}

/// Changes the JSON of a reply that has succeeded.
pub async fn amend<T>(response: Response, change: impl AsyncFnOnce(&mut T) -> Result<()>) -> Result<Response>
where
    T: DeserializeOwned + serde::Serialize,
{
    if !response.status().is_success() {
        return Ok(response);
    }
    let (mut parts, body) = response.into_parts();
    let bytes = axum::body::to_bytes(body, usize::MAX).await.map_err(|error| Code::NoAnswer.with(error))?;
    let mut value = serde_json::from_slice(&bytes).map_err(Error::internal)?;
    // The host has carried the request out, so no error may invite a repeat.
    change(&mut value)
        .await
        .map_err(|error| Code::NoAnswer.with(format!("it is done, but the reply is not whole: {error}")))?;
    parts.headers.remove(header::CONTENT_LENGTH);
    Ok(Response::from_parts(parts, serde_json::to_vec(&value).map_err(Error::internal)?.into()))
}
