//! Accepts connections and bounds what each may cost before it has shown a key.

use std::future::poll_fn;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::http::StatusCode;
use axum::response::Response;
use axum::{BoxError, Router};
use futures_util::TryFutureExt;
use futures_util::future::OptionFuture;
use http_body_util::BodyExt;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use mayfly_databases::is_first_byte_of_client;
use mayfly_preview::Takeover;
use mayfly_tenancy::Tenancy;
use rustls::pki_types::CertificateDer;

use nix::sys::resource::{Resource, getrlimit};
use nix::sys::socket::{setsockopt, sockopt};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::backend::Backend;
use crate::listener::connections::{Connection, Connections};

const MAX_HEAD_BYTES: usize = 128 * 1024;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a request's head may take to arrive, and so how long an unused connection stays open.
const HEAD_TIMEOUT: Duration = Duration::from_secs(120);
/// A client that is still sending would lose an early refusal to a reset, so its bytes are read for this long.
const LINGER: Duration = Duration::from_secs(5);
/// How long replies that are under way get to finish, once the supervisor stops.
const STOP_GRACE: Duration = Duration::from_secs(2);

/// The sockets on which clients are accepted.
pub struct Listeners {
    /// The API and databases are both served here.
    pub main: TcpListener,
    pub only_databases: Option<TcpListener>,
}

/// A connection that has been accepted.
struct Accepted {
    stream: TcpStream,
    peer: SocketAddr,
    serves_http: bool,
}

impl Listeners {
    async fn accept(&self) -> std::io::Result<Accepted> {
        let apart = OptionFuture::from(self.only_databases.as_ref().map(TcpListener::accept));
        let (accepted, serves_http) = tokio::select! {
            accepted = self.main.accept() => (accepted, true),
            Some(accepted) = apart => (accepted, false),
        };
        let (stream, peer) = accepted?;
        tune(&stream)?;
        Ok(Accepted { stream, peer, serves_http })
    }
}

/// Serves the clients that speak PostgreSQL's protocol.
#[async_trait::async_trait]
pub trait DatabaseDoor: Send + Sync {
    async fn serve_database_client(&self, client: TcpStream) -> mayfly_types::Result<()>;
}

#[async_trait::async_trait]
impl DatabaseDoor for Backend {
    async fn serve_database_client(&self, client: TcpStream) -> mayfly_types::Result<()> {
        let databases = self.services().map(|services| services.databases.clone());
        self.database_listener.serve(databases, client).await
    }
}

/// What a listener serves.
pub struct Front {
    pub router: Router,
    pub tls: Option<Arc<rustls::ServerConfig>>,
    /// It tells when the key of a request under way has ended.
    pub tenancy: Arc<Tenancy>,
    pub databases: Option<Arc<dyn DatabaseDoor>>,
}

/// The certificate that a request's client has proved to be its own.
#[derive(Clone)]
pub struct PeerCertificate(pub CertificateDer<'static>);

/// Serves until `stop`.
pub async fn serve(listeners: Listeners, front: Front, stop: CancellationToken) {
    let front = Arc::new(front);
    let tasks = TaskTracker::new();
    let descriptors = getrlimit(Resource::RLIMIT_NOFILE).map_or(u64::MAX, |(soft, _)| soft);
    let connections = Connections::new(descriptors);
    while let Some(accepted) = stop.run_until_cancelled(listeners.accept()).await {
        match accepted {
            Ok(accepted) => {
                let connection = connections.accept(accepted.peer.ip());
                let client = Client { connection, front: front.clone(), stop: stop.clone() };
                tasks.spawn(client.serve(accepted));
            }
            Err(error) => {
                tracing::warn!("cannot accept a connection: {error}");
                connections.close_one();
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        }
    }
    drop(listeners);
    tasks.close();
    if timeout(STOP_GRACE, tasks.wait()).await.is_err() {
        tracing::info!("closing {} connections that are still in use", tasks.len());
    }
}

/// Sets a connection's options. Without probes, an upload whose client vanished would keep its sandbox active for ever.
fn tune(stream: &TcpStream) -> std::io::Result<()> {
    setsockopt(stream, sockopt::KeepAlive, &true)?;
    setsockopt(stream, sockopt::TcpKeepIdle, &60)?;
    setsockopt(stream, sockopt::TcpKeepInterval, &10)?;
    stream.set_nodelay(true)
}

/// Gives up a connection's claim when its request has been answered, or abandoned.
struct Answering(Arc<Connection>);

impl Drop for Answering {
    fn drop(&mut self) {
        self.0.unclaim();
    }
}

/// Keeps a connection claimed until its response has been sent. One that changes protocols stays claimed.
fn claimed_until_sent(response: Response, connection: Arc<Connection>) -> Response {
    if response.status() == StatusCode::SWITCHING_PROTOCOLS {
        return response;
    }
    let answering = Answering(connection);
    // This is the one adapter that passes the body's length on.
    let hold = move |error| {
        let _answering = &answering;
        error
    };
    response.map(|body| Body::new(body.map_err(hold)))
}

/// What serves one client.
struct Client {
    connection: Arc<Connection>,
    front: Arc<Front>,
    stop: CancellationToken,
}

impl Client {
    async fn serve(self, accepted: Accepted) {
        let tenancy = self.front.tenancy.clone();
        let connection = self.connection.clone();
        let served = tokio::select! {
            served = mayfly_tenancy::client::serve(connection.clone(), self.greet(accepted)) => served,
            () = connection.must_close(&tenancy) => return,
        };
        if let Err(error) = served {
            tracing::debug!("a connection ended badly: {error}");
        }
    }

    /// Tells by its first byte which protocol the client speaks, and serves that.
    async fn greet(self, accepted: Accepted) -> Result<(), BoxError> {
        let tls = self.front.tls.clone();
        let Accepted { stream, serves_http, .. } = accepted;
        let mut first = [0];
        let patience = if tls.is_some() || !serves_http { HANDSHAKE_TIMEOUT } else { HEAD_TIMEOUT };
        let Some(peeked) = self.stop.run_until_cancelled(timeout(patience, stream.peek(&mut first))).await else {
            return Ok(());
        };
        if peeked?? == 0 {
            return Ok(());
        }
        if let Some(databases) = &self.front.databases
            && (!serves_http || is_first_byte_of_client(first[0]))
        {
            return Ok(databases.serve_database_client(stream).await?);
        }

        let Some(tls) = tls else { return converse(stream, self, None).await };
        let stream = timeout(HANDSHAKE_TIMEOUT, tokio_rustls::TlsAcceptor::from(tls).accept(stream)).await??;
        let (_, session) = stream.get_ref();
        let peer = session.peer_certificates().and_then(<[_]>::first).cloned().map(PeerCertificate);
        converse(stream, self, peer).await
    }
}

async fn converse<S>(stream: S, client: Client, peer: Option<PeerCertificate>) -> Result<(), BoxError>
where
    S: AsyncRead + AsyncWrite + Unpin + 'static,
{
    let Client { connection: counted, front, stop } = client;
    let takeover = Takeover::default();
    let router = TowerToHyperService::new(front.router.clone());
    let offered = takeover.clone();
    let service = hyper::service::service_fn(move |mut request: hyper::Request<hyper::body::Incoming>| {
        request.extensions_mut().insert(offered.clone());
        if let Some(peer) = &peer {
            request.extensions_mut().insert(peer.clone());
        }
        let counted = counted.clone();
        counted.unclaim();
        hyper::service::Service::call(&router, request).map_ok(|response| claimed_until_sent(response, counted))
    });
    let mut connection = hyper::server::conn::http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(HEAD_TIMEOUT)
        .max_buf_size(MAX_HEAD_BYTES)
        .serve_connection(TokioIo::new(stream), service);
    match stop.run_until_cancelled(poll_fn(|cx| connection.poll_without_shutdown(cx))).await {
        Some(finished) => finished?,
        None => {
            std::pin::Pin::new(&mut connection).graceful_shutdown();
            return Ok(connection.await?);
        }
    }
    let (mut stream, early) = {
        let parts = connection.into_parts();
        (parts.io.into_inner(), parts.read_buf)
    };
    if stop.run_until_cancelled(takeover.run(&mut stream, &early)).await.unwrap_or(Ok(true))? {
        return Ok(());
    }
    stream.shutdown().await?;
    timeout(LINGER, tokio::io::copy(&mut stream, &mut tokio::io::sink())).await??;
    Ok(())
}
