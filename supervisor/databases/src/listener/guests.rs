//! Serves a sandbox that connects to its gateway's port for PostgreSQL.

use mayfly_types::{Result, SandboxId};
use tokio::net::TcpStream;

use crate::listener::relay::{LOGIN_TIMEOUT, cancel, negotiate, refuse, relay, timed_out};
use crate::service::databases::Databases;
use crate::wire::message::send;
use crate::wire::opening::{CancelKey, Opening, Startup};

enum Request {
    Session(Startup),
    Cancel(CancelKey),
}

/// Reads what the guest wants. Its connection never leaves the host, so it is not encrypted.
async fn read_request(guest: &mut TcpStream) -> Result<Request> {
    loop {
        match Opening::read(guest).await? {
            Opening::AsksForTls | Opening::AsksForGssapi => send(guest, b"N").await?,
            Opening::Cancel(key) => return Ok(Request::Cancel(key)),
            Opening::Startup(startup) => return Ok(Request::Session(startup)),
        }
    }
}

pub async fn serve_guest(databases: &Databases, sandbox: &SandboxId, mut guest: TcpStream) -> Result<()> {
    let request = tokio::time::timeout(LOGIN_TIMEOUT, read_request(&mut guest)).await;
    let startup = match request.map_err(|_| timed_out()).flatten() {
        Ok(Request::Session(startup)) => startup,
        Ok(Request::Cancel(key)) => return cancel(databases, key).await,
        Err(error) => return refuse(&mut guest, &error).await,
    };
    negotiate(&mut guest, &startup).await?;
    match databases.admit_sandbox(sandbox, startup.get("user")).await {
        Ok(admission) => relay(databases, &mut guest, startup, admission).await,
        Err(error) => refuse(&mut guest, &error).await,
    }
}
