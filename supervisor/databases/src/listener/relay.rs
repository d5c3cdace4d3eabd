//! Joins a client that has been let in to its database's server, and passes on requests to cancel.

use std::time::Duration;

use mayfly_sandbox::Tunnel;
use mayfly_types::{Code, Describe, Error, Result, limits, random_bytes};
use mayfly_util::lock;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::model::record::DEFAULT_DATABASE;
use crate::service::access::Admission;
use crate::service::databases::{Cancellable, Databases};
use crate::wire::message::{self, Authentication, Message, send};
use crate::wire::opening::{CancelKey, Startup, encode_cancel};

/// How long a client may take from its first byte to the proof of its password.
pub const LOGIN_TIMEOUT: Duration = Duration::from_secs(15);
/// How long a server may take to begin a session.
const GREETING_TIMEOUT: Duration = Duration::from_secs(120);
const MAX_GREETING_BYTES: usize = 256 * 1024;
const BUFFER_BYTES: usize = 64 * 1024;

pub trait Stream: AsyncRead + AsyncWrite + Unpin + Send {}

impl<S: AsyncRead + AsyncWrite + Unpin + Send> Stream for S {}

/// Keeps a session among those whose queries can be cancelled, until it is dropped.
struct Registration<'a> {
    databases: &'a Databases,
    key: CancelKey,
}

impl Drop for Registration<'_> {
    fn drop(&mut self) {
        lock(&self.databases.cancellable).remove(&self.key);
    }
}

/// A session that the server has begun, or has refused.
struct Upstream<'a> {
    tunnel: Tunnel,
    /// What the server has said so far, for the client.
    greeting: Vec<u8>,
    _registration: Option<Registration<'a>>,
}

pub fn timed_out() -> Error {
    Error::invalid(format!("the client has not logged in within {LOGIN_TIMEOUT:?}"))
}

/// Tells a client why it is refused, and hangs up.
pub async fn refuse(client: &mut impl Stream, error: &Error) -> Result<()> {
    let tell = async {
        send(client, &Message::refusal(error).encode()).await?;
        Ok(client.shutdown().await?)
    };
    tokio::time::timeout(LOGIN_TIMEOUT, tell).await.map_err(Error::internal)?
}

/// Tells a client that asks for more than version 3.0 of the protocol what it gets.
pub async fn negotiate(client: &mut impl Stream, startup: &Startup) -> Result<()> {
    match startup.negotiation() {
        Some(reply) => send(client, &reply.encode()).await,
        None => Ok(()),
    }
}

/// Serves a session until either side ends it, or the client loses its access. A hibernated database is woken for it.
pub async fn relay(
    databases: &Databases,
    client: &mut impl Stream,
    startup: Startup,
    admission: Admission,
) -> Result<()> {
    let serve = async {
        let Upstream { mut tunnel, greeting, _registration } = match open(databases, startup, &admission).await {
            Ok(upstream) => upstream,
            Err(error) => return refuse(client, &error).await,
        };
        send(client, &greeting).await?;

        // PostgreSQL has no use for half a connection, so the end of either direction is the end of both.
        let (from_client, mut to_client) = tokio::io::split(client);
        let (from_server, mut to_server) = tokio::io::split(&mut tunnel);
        let mut from_client = tokio::io::BufReader::with_capacity(BUFFER_BYTES, from_client);
        let mut from_server = tokio::io::BufReader::with_capacity(BUFFER_BYTES, from_server);
        let inward = async {
            tokio::io::copy_buf(&mut from_client, &mut to_server).await?;
            to_server.shutdown().await?;
            // The server may still be carrying out what the client sent last.
            tokio::time::sleep(LOGIN_TIMEOUT).await;
            Ok(0)
        };
        tokio::select! {
            sent = inward => sent,
            received = tokio::io::copy_buf(&mut from_server, &mut to_client) => received,
        }?;
        Ok(to_client.shutdown().await?)
    };
    admission.session.closed.run_until_cancelled(serve).await.unwrap_or(Ok(()))
}

async fn open<'a>(databases: &'a Databases, mut startup: Startup, admission: &Admission) -> Result<Upstream<'a>> {
    // Clients ask for the database that is named as their user is, unless they are told otherwise.
    if startup.get("database").is_empty() || startup.get("database") == startup.get("user") {
        startup.set("database", DEFAULT_DATABASE);
    }
    startup.set("user", &admission.role);

    let server = databases.servers.wake(&admission.database).await.describe("cannot start the database")?;
    let greet = async {
        let mut tunnel = server.connect().await?;
        send(&mut tunnel, &startup.encode()).await?;
        let mut greeting = Vec::new();
        let mut registration = None;
        loop {
            let mut message = Message::read(&mut tunnel).await?;
            if message.tag == message::AUTHENTICATION && message != Message::authentication(Authentication::Done, &[]) {
                return Err(
                    Code::Conflict.with("the server asks for a password itself: its pg_hba.conf has been changed")
                );
            }
            if message.tag == message::BACKEND_KEY {
                let key =
                    CancelKey::try_from(message.body).map_err(|_| Error::internal("the server's key is malformed"))?;
                let registered = register(databases, Cancellable { server: server.clone(), key });
                message.body = registered.key.into();
                registration = Some(registered);
            }
            greeting.extend(message.encode());
            limits::at_most("the server's greeting", greeting.len(), MAX_GREETING_BYTES, "bytes")?;
            if matches!(message.tag, message::READY | message::ERROR) {
                return Ok(Upstream { tunnel, greeting, _registration: registration });
            }
        }
    };
    tokio::time::timeout(GREETING_TIMEOUT, greet).await.map_err(|_| Code::Timeout.with("the server does not answer"))?
}

/// Gives a session a key that no other has. It keeps its process id, which clients compare with `pg_backend_pid()`.
fn register(databases: &Databases, session: Cancellable) -> Registration<'_> {
    let mut all = lock(&databases.cancellable);
    loop {
        let mut key = session.key;
        key[4..].copy_from_slice(&random_bytes::<4>());
        if let std::collections::hash_map::Entry::Vacant(free) = all.entry(key) {
            free.insert(session);
            return Registration { databases, key };
        }
    }
}

/// Cancels the query of the session that has this key. As in PostgreSQL, an unknown key gets no answer.
pub async fn cancel(databases: &Databases, key: CancelKey) -> Result<()> {
    let Some(session) = lock(&databases.cancellable).get(&key).cloned() else { return Ok(()) };
    let pass_on = async {
        let mut tunnel = session.server.connect().await?;
        send(&mut tunnel, &encode_cancel(session.key)).await?;
        // The server hangs up once it has acted, and the client waits for that before its next query.
        tunnel.read(&mut [0]).await.map(drop).map_err(Error::from)
    };
    tokio::time::timeout(LOGIN_TIMEOUT, pass_on).await.map_err(Error::internal)?
}
