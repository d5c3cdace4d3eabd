//! What guests are served at their gateway: git, connections, models, databases, and the hosts that connections take
//! over. Guests send no credential, and get none.

use std::convert::Infallible;
use std::sync::{Arc, Weak};
use std::time::Duration;

use anyhow::Context;
use async_trait::async_trait;
use axum::body::Body;
use axum::http::Request;
use axum::response::{IntoResponse, Response};
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use mayfly_databases::serve_guest;
use mayfly_types::{Code, DATABASE_PORT, Error, SandboxId};
use tokio::net::TcpStream;
use tokio_rustls::LazyConfigAcceptor;

use crate::backend::Services;
use crate::http::reply::{self, Failure};

const HTTPS_PORT: u16 = 443;
/// How long a guest may take over a handshake, or over the head of a request.
const HEAD_TIMEOUT: Duration = Duration::from_secs(30);

pub struct GuestGateway(Weak<Services>);

impl GuestGateway {
    pub fn new(services: &Arc<Services>) -> Self {
        Self(Arc::downgrade(services))
    }
}

/// Git shows its user a refusal that is plain text.
fn plain_refusal(error: Error) -> Response {
    (reply::status(error.code), error.error).into_response()
}

async fn answer(services: &Services, sandbox: &SandboxId, request: Request<Incoming>) -> Response {
    let target = request.uri().path_and_query().map(ToString::to_string).unwrap_or_default();
    if let Some(target) = target.strip_prefix("/connections/") {
        let relayed = services.broker.relay(sandbox, target, request.map(Body::new), &*services.runs).await;
        relayed.map_err(Failure).into_response()
    } else if let Some(target) = target.strip_prefix("/models/") {
        services.runs.relay_to_model(sandbox, target, request.map(Body::new)).await
    } else if let Some(target) = target.strip_prefix("/git/").or(target.strip_prefix("/git.git/")) {
        // Git LFS adds `.git` to a URL that lacks it.
        services.builds.relay(sandbox, target, request).await.map_err(plain_refusal).into_response()
    } else {
        Failure(Code::NotFound.with("the gateway serves /connections/NAME/, /models/NAME/ and /git/")).into_response()
    }
}

fn http_server() -> hyper::server::conn::http1::Builder {
    let mut server = hyper::server::conn::http1::Builder::new();
    server.timer(TokioTimer::new()).header_read_timeout(HEAD_TIMEOUT).max_buf_size(128 * 1024);
    server
}

async fn serve_plain(services: &Services, sandbox: &SandboxId, stream: TcpStream) -> anyhow::Result<()> {
    let service = service_fn(|request| async { Ok::<_, Infallible>(answer(services, sandbox, request).await) });
    Ok(http_server().serve_connection(TokioIo::new(stream), service).await?)
}

/// Stands in for the host that the guest's handshake names.
async fn serve_as_host(services: &Services, sandbox: &SandboxId, stream: TcpStream) -> anyhow::Result<()> {
    let hello = tokio::time::timeout(HEAD_TIMEOUT, LazyConfigAcceptor::new(Default::default(), stream)).await??;
    let host = &hello.client_hello().server_name().context("it names no host")?.to_ascii_lowercase();
    let settings = services.broker.server_for(sandbox, host).await?;
    let stream = tokio::time::timeout(HEAD_TIMEOUT, hello.into_stream(settings)).await??;

    let service = service_fn(|request: Request<Incoming>| async {
        let relayed = services.broker.relay_for_host(sandbox, host, request.map(Body::new), &*services.runs).await;
        Ok::<_, Infallible>(relayed.unwrap_or_else(plain_refusal))
    });
    Ok(http_server().serve_connection(TokioIo::new(stream), service).await?)
}

#[async_trait]
impl mayfly_interfaces::Gateway for GuestGateway {
    async fn serve(&self, sandbox: SandboxId, stream: TcpStream) {
        let Some(services) = self.0.upgrade() else { return };
        let served = match stream.local_addr().map(|address| address.port()) {
            Ok(HTTPS_PORT) => serve_as_host(&services, &sandbox, stream).await,
            Ok(DATABASE_PORT) => Box::pin(serve_guest(&services.databases, &sandbox, stream)).await.map_err(Into::into),
            _ => serve_plain(&services, &sandbox, stream).await,
        };
        if let Err(error) = served {
            tracing::debug!(%sandbox, "a connection to the gateway ended badly: {error:#}");
        }
    }

    async fn takes_over(&self, sandbox: SandboxId, host: &str) -> bool {
        let Some(services) = self.0.upgrade() else { return false };
        services.broker.takes_over(&sandbox, host).await.unwrap_or_else(|error| {
            tracing::warn!(%sandbox, "cannot tell whether a connection takes a host over: {error}");
            false
        })
    }
}
