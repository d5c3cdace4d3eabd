//! Calls to the API.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use eventsource_stream::{Event, EventStreamError, Eventsource};
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use reqwest::{Body, Certificate, Method, RequestBuilder, Response, Url};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::client::connection::{Connection, DEFAULT_URL};
use crate::client::error::{CallError, CallResult};
use crate::client::outage::{Contact, Outage};
use crate::client::pin::Pin;
use crate::ui::print;

/// The supervisor sends something on a stream every 10 seconds, so one that is silent for this long has been cut.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct Client {
    http: reqwest::Client,
    pub url: Url,
    key: Option<String>,
    /// The host of a fleet that every call is for.
    host: Option<String>,
    pin: Option<Arc<Pin>>,
    contact: Arc<Contact>,
}

impl Client {
    pub fn new(connection: Connection) -> Result<Self> {
        let address = connection.url.as_deref().unwrap_or(DEFAULT_URL);
        let url = Url::parse(address).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let url = url.with_context(|| format!("{address:?} is not a URL such as {DEFAULT_URL}"))?;
        mayfly_types::tls::install_crypto();
        let mut http = reqwest::Client::builder()
            .http1_only()
            .connect_timeout(Duration::from_secs(10))
            .redirect(reqwest::redirect::Policy::none());
        let mut pin = None;
        if let Some(fingerprint) = connection.fingerprint.as_ref().filter(|_| connection.ca_file.is_none()) {
            ensure!(url.scheme() == "https", "a fingerprint needs a URL that begins with https://");
            let trusted = Pin::parse(fingerprint)?;
            http = http.tls_backend_preconfigured(trusted.clone().tls()?);
            pin = Some(trusted);
        } else if let Some(path) = &connection.ca_file {
            let certificates =
                Certificate::from_pem_bundle(&std::fs::read(path).with_context(|| format!("cannot read {path:?}"))?)?;
            ensure!(!certificates.is_empty(), "{path:?} holds no PEM certificate");
            http = http.tls_certs_only(certificates);
        } else if url.scheme() == "http" {
            // Loading the system's authorities is most of the start-up time.
            http = http.tls_certs_only([]);
        }
        if matches!(url.host_str(), Some("localhost" | "127.0.0.1" | "[::1]")) {
            http = http.no_proxy();
        }
        let key = connection.api_key.map(|key| key.trim().to_owned()).filter(|key| !key.is_empty());
        Ok(Self { http: http.build()?, url, key, host: connection.on_host, pin, contact: Arc::default() })
    }

    /// Gives a client whose calls a fleet sends to one of its hosts.
    pub fn on_host(&self, name: &str) -> Self {
        Self { host: Some(name.into()), ..self.clone() }
    }

    /// Each part of `path` is one segment, whatever characters it has.
    pub fn outside_api(&self, method: Method, path: &[&str]) -> Call {
        let mut url = self.url.clone();
        if let Ok(mut segments) = url.path_segments_mut() {
            segments.pop_if_empty().extend(path);
        }
        let refusal =
            path.iter().find(|part| matches!(**part, "" | "." | "..")).map(|part| anyhow!("{part:?} is not an id"));
        let mut request = self.http.request(method, url);
        if let Some(host) = &self.host {
            request = request.header(mayfly_types::HOST_HEADER, host);
        }
        Call { request, url: self.url.clone(), pin: self.pin.clone(), contact: self.contact.clone(), refusal }
    }

    pub fn call(&self, method: Method, path: &[&str]) -> Call {
        self.signed(self.outside_api(method, &[&["v1"], path].concat()))
    }

    pub fn signed(&self, call: Call) -> Call {
        match &self.key {
            Some(key) => call.map(|request| request.bearer_auth(key)),
            None => Call {
                refusal: Some(anyhow!("there is no API key: set MAYFLY_API_KEY, or run `mayfly login`")),
                ..call
            },
        }
    }

    pub fn get(&self, path: &[&str]) -> Call {
        self.call(Method::GET, path)
    }

    pub fn post(&self, path: &[&str]) -> Call {
        self.call(Method::POST, path)
    }

    /// Prepares to wait through outages of up to `limit`.
    pub fn outage(&self, limit: Duration) -> Outage {
        Outage::new(self.contact.clone(), limit)
    }

    /// Makes an attempt again and again through an outage of up to `limit`. It must be safe to repeat.
    pub async fn persist<T>(&self, limit: Duration, mut attempt: impl AsyncFnMut() -> CallResult<T>) -> CallResult<T> {
        let mut outage = self.outage(limit);
        loop {
            match attempt().await {
                Ok(value) => return Ok(value),
                Err(error) => outage.wait(error).await?,
            }
        }
    }
}

pub struct Call {
    request: RequestBuilder,
    url: Url,
    pin: Option<Arc<Pin>>,
    contact: Arc<Contact>,
    /// Why the call must not be sent.
    refusal: Option<anyhow::Error>,
}

impl Call {
    fn map(self, change: impl FnOnce(RequestBuilder) -> RequestBuilder) -> Self {
        Self { request: change(self.request), ..self }
    }

    pub fn query(self, query: &impl Serialize) -> Self {
        self.map(|request| request.query(query))
    }

    pub fn repeated(self, name: &str, values: &[String]) -> Self {
        self.query(&values.iter().map(|value| (name, value)).collect::<Vec<_>>())
    }

    pub fn json(self, body: &impl Serialize) -> Self {
        self.map(|request| request.json(body))
    }

    /// With a key, a repeat of the call creates nothing more.
    pub fn idempotency_key(self, key: Option<String>) -> Self {
        self.map(|request| key.into_iter().fold(request, |request, key| request.header("idempotency-key", key)))
    }

    pub fn multipart(self, form: reqwest::multipart::Form) -> Self {
        self.map(|request| request.multipart(form))
    }

    pub fn timeout(self, limit: Duration) -> Self {
        self.map(|request| request.timeout(limit))
    }

    pub fn body(self, body: Body) -> Self {
        self.map(|request| request.body(body))
    }

    /// Gives the response whatever its status.
    pub async fn send_unchecked(self) -> CallResult<Response> {
        if let Some(refusal) = self.refusal {
            return Err(refusal.into());
        }
        let response = self.request.send().await.map_err(|error| {
            let what = if error.is_connect() { "cannot reach" } else { "lost the connection to" };
            let message = format!("{what} the supervisor at {}: {}", self.url, anyhow::Error::from(error).root_cause());
            match self.pin {
                Some(pin) if pin.has_refused() => CallError::WrongCertificate(message),
                _ => CallError::Disconnected(message),
            }
        })?;
        self.contact.note_answer(response.status());
        Ok(response)
    }

    pub async fn send(self) -> CallResult<Response> {
        let response = self.send_unchecked().await?;
        if response.status().is_success() {
            return Ok(response);
        }
        Err(CallError::from_reply(response.status(), &response.bytes().await?))
    }

    pub async fn fetch<T: DeserializeOwned>(self) -> CallResult<T> {
        let body = self.send().await?.bytes().await?;
        Ok(serde_json::from_slice(&body).context("cannot read the supervisor's reply")?)
    }

    /// Gives the connection, once it carries a sandbox's bytes.
    pub async fn tunnel(self) -> CallResult<reqwest::Upgraded> {
        let upgrade = |request: RequestBuilder| {
            request.header("connection", "upgrade").header("upgrade", mayfly_types::TUNNEL_PROTOCOL)
        };
        let response = self.map(upgrade).send_unchecked().await?;
        if response.status() == reqwest::StatusCode::SWITCHING_PROTOCOLS {
            return Ok(response.upgrade().await?);
        }
        Err(CallError::from_reply(response.status(), &response.bytes().await?))
    }

    /// Gives the server-sent events of the reply. An `error` event is given as an error.
    pub async fn events(self) -> CallResult<impl Stream<Item = CallResult<Event>> + Unpin> {
        let pieces = stream::try_unfold(self.send().await?, next_piece).boxed();
        let events = pieces.eventsource().map_err(|error| match error {
            EventStreamError::Transport(error) => error,
            malformed => anyhow!("the stream is malformed: {malformed}").into(),
        });
        Ok(events.and_then(|event| std::future::ready(unless_error(event))))
    }
}

async fn next_piece(mut response: Response) -> CallResult<Option<(impl AsRef<[u8]>, Response)>> {
    let silent = |_| CallError::Disconnected(format!("the supervisor has been silent for {SILENCE_TIMEOUT:?}"));
    let piece = tokio::time::timeout(SILENCE_TIMEOUT, response.chunk()).await.map_err(silent)??;
    Ok(piece.map(|piece| (piece, response)))
}

fn unless_error(event: Event) -> CallResult<Event> {
    if event.event != "error" {
        return Ok(event);
    }
    let refusal = serde_json::from_str(&event.data).map_err(anyhow::Error::from)?;
    Err(CallError::Refused(refusal))
}

/// Makes a call for each name. One failure does not spare the others.
pub async fn each(names: &[String], doing: &'static str, call: impl Fn(&str) -> Call) -> CallResult<()> {
    let mut outcome = Ok(());
    for name in names {
        if let Err(error) = print::with_spinner(doing, call(name).send()).await
            && let Err(earlier) = std::mem::replace(&mut outcome, Err(error))
        {
            print::error(&earlier);
        }
    }
    outcome
}
