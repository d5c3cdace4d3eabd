//! Accepts connections and bounds what each may cost before it has shown a key.

use std::future::poll_fn;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use mayfly_preview::Takeover;
use nix::sys::socket::{setsockopt, sockopt};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::backend::Backend;
use crate::listener::router::router;

const MAX_CONNECTIONS: usize = 8192;
const MAX_HEAD_BYTES: usize = 128 * 1024;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a request's head may take to arrive, and so how long an unused connection stays open.
const HEAD_TIMEOUT: Duration = Duration::from_secs(120);
/// A client that is still sending would lose an early refusal to a reset, so its bytes are read for this long.
const LINGER: Duration = Duration::from_secs(5);
/// How long replies that are under way get to finish, once the supervisor stops.
const STOP_GRACE: Duration = Duration::from_secs(2);

/// Serves until `stop`.
pub async fn serve(
    listener: TcpListener,
    tls: Option<Arc<rustls::ServerConfig>>,
    backend: Arc<Backend>,
    stop: CancellationToken,
) {
    let router = router(backend);
    let connections = TaskTracker::new();
    let room = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    let accept = || async { (room.clone().acquire_owned().await, listener.accept().await) };
    while let Some((permit, accepted)) = stop.run_until_cancelled(accept()).await {
        match accepted.and_then(|(stream, _)| tune(&stream).map(|()| stream)) {
            Ok(stream) => {
                let router = router.clone();
                let tls = tls.clone();
                let stop = stop.clone();
                connections.spawn(async move {
                    if let Err(error) = greet(stream, tls, router, stop).await {
                        tracing::debug!("a connection ended badly: {error}");
                    }
                    drop(permit);
                });
            }
            Err(error) => {
                tracing::warn!("cannot accept a connection: {error}");
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        }
    }
    drop(listener);
    connections.close();
    if timeout(STOP_GRACE, connections.wait()).await.is_err() {
        tracing::info!("closing {} connections that are still in use", connections.len());
    }
}

/// Sets a connection's options. Without probes, an upload whose client vanished would keep its sandbox active for ever.
fn tune(stream: &TcpStream) -> std::io::Result<()> {
    setsockopt(stream, sockopt::KeepAlive, &true)?;
    setsockopt(stream, sockopt::TcpKeepIdle, &60)?;
    setsockopt(stream, sockopt::TcpKeepInterval, &10)?;
    stream.set_nodelay(true)
}

async fn greet(
    stream: TcpStream,
    tls: Option<Arc<rustls::ServerConfig>>,
    router: Router,
    stop: CancellationToken,
) -> Result<(), Box<dyn std::error::Error>> {
    let Some(tls) = tls else { return converse(stream, router, stop).await };
    let stream = timeout(HANDSHAKE_TIMEOUT, tokio_rustls::TlsAcceptor::from(tls).accept(stream)).await??;
    converse(stream, router, stop).await
}

async fn converse<S>(stream: S, router: Router, stop: CancellationToken) -> Result<(), Box<dyn std::error::Error>>
where
    S: AsyncRead + AsyncWrite + Unpin + 'static,
{
    let takeover = Takeover::default();
    let router = TowerToHyperService::new(router);
    let offered = takeover.clone();
    let service = hyper::service::service_fn(move |mut request: hyper::Request<hyper::body::Incoming>| {
        request.extensions_mut().insert(offered.clone());
        hyper::service::Service::call(&router, request)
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
