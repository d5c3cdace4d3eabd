//! The supervisor's own sessions in a database.

use mayfly_sandbox::Tunnel;
use mayfly_types::{Code, Error, Result, limits};

use crate::server::process::Server;
use crate::wire::message::{self, Message, send};
use crate::wire::opening::Startup;

const ADMIN_ROLE: &str = "mayfly";
/// The database in which roles are managed, and another for when its owner has dropped or closed that one.
const ADMIN_DATABASE: &str = "postgres";
const SPARE_DATABASE: &str = "template1";
/// These hold whatever defaults the database's owner has set.
const OPTIONS: &str = "--search-path=pg_catalog --lock-timeout=10s --statement-timeout=0 \
    --default-transaction-read-only=off --client-encoding=UTF8 --event-triggers=off";
/// The most messages that one reply may have, and the most bytes in its rows.
const MAX_MESSAGES: usize = 100_000;
const MAX_ROW_BYTES: usize = 4 << 20;

pub struct AdminSession(Tunnel);

impl AdminSession {
    pub async fn open(server: &Server) -> Result<Self> {
        match Self::open_in(server, ADMIN_DATABASE).await {
            Err(refusal) if refusal.code == Code::Conflict => Self::open_in(server, SPARE_DATABASE).await,
            opened => opened,
        }
    }

    pub async fn open_in(server: &Server, database: &str) -> Result<Self> {
        let mut startup = Startup::new();
        startup.set("user", ADMIN_ROLE);
        startup.set("database", database);
        startup.set("options", OPTIONS);

        let mut session = Self(server.connect().await?);
        send(&mut session.0, &startup.encode()).await?;
        session.read_reply().await?;
        Ok(session)
    }

    /// Runs statements in one transaction, and gives the rows of those that select one column.
    pub async fn run(&mut self, sql: &str) -> Result<Vec<String>> {
        send(&mut self.0, &Message::query(sql).encode()).await?;
        self.read_reply().await
    }

    pub async fn close(mut self) -> Result<()> {
        send(&mut self.0, &Message::terminate().encode()).await?;
        // The server hangs up once the session's process has let go of the database.
        Message::read(&mut self.0).await.map_or(Ok(()), |_| Err(Error::internal("PostgreSQL goes on after the end")))
    }

    /// Reads until the server is ready for the next query.
    async fn read_reply(&mut self) -> Result<Vec<String>> {
        let mut rows = Vec::new();
        let mut row_bytes = 0;
        let mut failure = None;
        for _ in 0..MAX_MESSAGES {
            let message = match Message::read(&mut self.0).await {
                Ok(message) => message,
                Err(broken) => return Err(failure.unwrap_or(broken)),
            };
            match message.tag {
                message::READY => return failure.map_or(Ok(rows), Err),
                message::ERROR => failure = Some(Code::Conflict.with(message.error_text())),
                message::DATA_ROW => {
                    row_bytes += message.body.len();
                    limits::at_most("PostgreSQL's reply", row_bytes, MAX_ROW_BYTES, "bytes")?;
                    rows.push(message.only_column());
                }
                _ => {}
            }
        }
        Err(Code::TooLarge.with(format!("PostgreSQL's reply has over {MAX_MESSAGES} messages")))
    }
}
