//! The only ports of the supervisor's that a guest can reach. They listen inside the slot, so the caller is known.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result};
use async_trait::async_trait;
use futures_util::TryFutureExt;
use mayfly_protocol::{GATEWAY_ADDRESS, GATEWAY_PORT};
use mayfly_types::{DATABASE_PORT, MachineId, limits};
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

use crate::policy::firewall::HTTPS_PORT;

/// The most connections that one guest may have at a time, apart from those to its database.
const MAX_CONNECTIONS: usize = 32;
/// This is more than a database takes, so that one too many is told why, and a query can still be cancelled.
const MAX_DATABASE_CONNECTIONS: usize = limits::CONNECTIONS_PER_DATABASE + 28;

/// How long a guest has to read the end of an answer and hang up.
const READ_TIMEOUT: Duration = Duration::from_secs(60);

#[async_trait]
pub trait Gateway: Send + Sync {
    /// Serves one connection from a machine's guest. The future is dropped when the machine's slot is released.
    async fn serve(&self, machine: MachineId, stream: TcpStream);

    /// Tells whether the gateway stands in for this host name for a machine's guest.
    async fn takes_over(&self, machine: MachineId, host: &str) -> bool;
}

/// The gateway that all slots share. Until it is set, connections are closed.
pub(crate) type Shared = Arc<OnceLock<Arc<dyn Gateway>>>;

pub(crate) struct Listeners {
    plain: TcpListener,
    https: TcpListener,
    database: TcpListener,
}

impl Listeners {
    /// Binds in the calling thread's namespace.
    pub fn bind() -> Result<Self> {
        Ok(Self { plain: bind(GATEWAY_PORT)?, https: bind(HTTPS_PORT)?, database: bind(DATABASE_PORT)? })
    }

    async fn accept_http(&self) -> std::io::Result<TcpStream> {
        let (stream, _) = tokio::select! {
            accepted = self.plain.accept() => accepted?,
            accepted = self.https.accept() => accepted?,
        };
        Ok(stream)
    }

    async fn accept_database(&self) -> std::io::Result<TcpStream> {
        let (stream, _) = self.database.accept().await?;
        stream.set_nodelay(true)?;
        Ok(stream)
    }
}

fn bind(port: u16) -> Result<TcpListener> {
    let listener = std::net::TcpListener::bind((GATEWAY_ADDRESS, port)).context("cannot bind the gateway")?;
    listener.set_nonblocking(true)?;
    Ok(TcpListener::from_std(listener)?)
}

/// Serves a connection, and resets it at the end. Otherwise the kernel would go on sending what this guest has not read
/// to the slot's next guest.
async fn serve(gateway: Arc<dyn Gateway>, machine: MachineId, stream: TcpStream) -> std::io::Result<()> {
    stream.set_zero_linger()?;
    let stream = stream.into_std()?;
    let mut kept = TcpStream::from_std(stream.try_clone()?)?;
    gateway.serve(machine, TcpStream::from_std(stream)?).await;
    kept.shutdown().await?;
    let mut sink = tokio::io::sink();
    let until_hangup = tokio::io::copy(&mut kept, &mut sink);
    tokio::time::timeout(READ_TIMEOUT, until_hangup).await??;
    Ok(())
}

pub(crate) async fn listen(listeners: Listeners, machine: MachineId, gateway: Shared) {
    tokio::join!(
        serve_each(|| listeners.accept_http(), MAX_CONNECTIONS, &machine, &gateway),
        serve_each(|| listeners.accept_database(), MAX_DATABASE_CONNECTIONS, &machine, &gateway),
    );
}

/// Serves the connections that `accept` gives, up to `most` at a time.
async fn serve_each<F>(accept: impl Fn() -> F, most: usize, machine: &MachineId, gateway: &Shared)
where
    F: Future<Output = std::io::Result<TcpStream>>,
{
    let mut connections = JoinSet::new();
    loop {
        tokio::select! {
            Some(_) = connections.join_next() => {}
            accepted = accept(), if connections.len() < most => match (accepted, gateway.get()) {
                (Ok(stream), Some(gateway)) => {
                    let served = serve(gateway.clone(), machine.clone(), stream);
                    connections.spawn(served.inspect_err(|error| tracing::debug!("a call to the gateway broke: {error}")));
                }
                (Ok(_), None) => {}
                (Err(error), _) => {
                    tracing::warn!("a slot's gateway cannot accept: {error}");
                    tokio::time::sleep(Duration::from_secs(1)).await;
                }
            },
        }
    }
}
