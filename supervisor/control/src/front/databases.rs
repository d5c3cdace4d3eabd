//! Passes the clients of databases on to their hosts, which check their passwords.

use std::sync::{Arc, OnceLock};

use async_trait::async_trait;
use axum::body::Body;
use axum::extract::Request;
use axum::http::header;
use futures_util::future::join_all;
use hyper_util::rt::TokioIo;
use mayfly_api::DatabaseDoor;
use mayfly_databases::{DatabaseHosts, LOGIN_TIMEOUT, Listener, Stream};
use mayfly_fleet::protocol::DATABASE_PATH;
use mayfly_fleet::protocol::changes::Kind;
use mayfly_types::{Code, Error, OrgId, Result, TUNNEL_PROTOCOL};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::db::{directory, hosts};
use crate::model::host::Host;
use crate::state::control::Control;

pub struct Databases {
    pub control: Arc<Control>,
    pub listener: Listener,
}

/// One client's connection.
struct Session<'a> {
    control: &'a Control,
    /// The organization of the database that it has asked for.
    org: OnceLock<OrgId>,
}

#[async_trait]
impl DatabaseDoor for Databases {
    async fn serve_database_client(&self, client: TcpStream) -> Result<()> {
        let session = Session { control: &self.control, org: OnceLock::new() };
        let forward = self.listener.forward(&session, client);
        tokio::pin!(forward);
        // A host hangs up on a client that has not shown its password by then, so one that is still there has.
        if let Ok(outcome) = tokio::time::timeout(2 * LOGIN_TIMEOUT, &mut forward).await {
            return outcome;
        }
        session.org.get().map_or(Ok(()), mayfly_tenancy::client::admit_database_client)?;
        forward.await
    }
}

impl Session<'_> {
    async fn connect_to(&self, host: &Host) -> Result<Box<dyn Stream>> {
        let request =
            Request::get(DATABASE_PATH).header(header::CONNECTION, "upgrade").header(header::UPGRADE, TUNNEL_PROTOCOL);
        let response = self.control.peer(host)?.send(request.body(Body::empty()).map_err(Error::internal)?).await?;
        Ok(Box::new(TokioIo::new(hyper::upgrade::on(response).await.map_err(Error::internal)?)))
    }

    async fn send_to(&self, host: &Host, message: &[u8]) -> Result<()> {
        let mut stream = self.connect_to(host).await?;
        stream.write_all(message).await?;
        stream.flush().await?;
        Ok(stream.read(&mut [0]).await.map(drop)?)
    }
}

#[async_trait]
impl DatabaseHosts for Session<'_> {
    async fn connect(&self, user: &str) -> Result<Box<dyn Stream>> {
        let db = self.control.db().await?;
        let database = directory::by_id(&db, user).await?.filter(|thing| thing.kind == Kind::Database);
        let host = match database {
            Some(database) => {
                self.org.get_or_init(|| database.org);
                database.host
            }
            // Any host refuses an unknown user just as it does a wrong password.
            None => hosts::eldest(&db).await?.into_iter().next(),
        };
        drop(db);
        self.connect_to(&host.ok_or_else(|| Code::NotReady.with("the fleet has no host that is ready"))?).await
    }

    async fn send_to_all(&self, message: &[u8]) -> Result<()> {
        let mut hosts = hosts::having(&self.control.db().await?, None, Some("database")).await?;
        hosts.retain(|host| host.is_reachable);
        join_all(Vec::from_iter(hosts.iter().map(|host| self.send_to(host, message)))).await.into_iter().collect()
    }
}
