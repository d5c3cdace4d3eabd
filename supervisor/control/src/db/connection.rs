//! The pool of connections to PostgreSQL, and the running of one statement.

use std::time::Duration;

use anyhow::Context;
pub use deadpool_postgres::{GenericClient as Db, Object as Connection, Transaction};
use deadpool_postgres::{Manager, Pool, QueueMode, Runtime};
use jiff::Timestamp;
use mayfly_types::config::Config;
use mayfly_types::tls::{certificates, crypto};
use mayfly_types::{Code, Error, Result};
use serde::de::DeserializeOwned;
pub use tokio_postgres::Row;
use tokio_postgres::error::SqlState;
use tokio_postgres::types::ToSql;
use tokio_postgres_rustls::MakeRustlsConnect;

const CONNECTIONS: usize = 32;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const SILENCE_TIMEOUT: Duration = Duration::from_secs(15);
/// The first frees the locks of a control plane that has been cut off.
const OPTIONS: &str =
    "-c idle_in_transaction_session_timeout=30s -c statement_timeout=120s -c jit=off -c client_min_messages=warning";

pub type Values<'a> = &'a [&'a (dyn ToSql + Sync)];

#[derive(Clone)]
pub struct Postgres(Pool);

impl Postgres {
    /// This connects only when it is first used.
    pub fn open(config: &Config) -> anyhow::Result<Self> {
        let url = config.postgres_url.as_ref().context("a control plane needs `postgres_url`")?;
        let mut settings: tokio_postgres::Config = url.parse().context("cannot read `postgres_url`")?;
        settings.application_name("mayflyd").options(OPTIONS).connect_timeout(CONNECT_TIMEOUT);
        settings
            .tcp_user_timeout(SILENCE_TIMEOUT)
            .keepalives_idle(CONNECT_TIMEOUT)
            .keepalives_interval(CONNECT_TIMEOUT);

        let mut roots = rustls::RootCertStore::empty();
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        if let Some(file) = &config.ca_file {
            let pem = std::fs::read(file).with_context(|| format!("cannot read {}", file.display()))?;
            roots.add_parsable_certificates(certificates(&pem).context("cannot use `ca_file`")?);
        }
        let tls = rustls::ClientConfig::builder_with_provider(crypto()).with_safe_default_protocol_versions()?;
        let tls = MakeRustlsConnect::new(tls.with_root_certificates(roots).with_no_client_auth());

        let pool = Pool::builder(Manager::new(settings, tls)).runtime(Runtime::Tokio1).max_size(CONNECTIONS);
        // The connection that was used last has its statements prepared, and its server process is warm.
        let pool = pool.queue_mode(QueueMode::Lifo);
        Ok(Self(pool.wait_timeout(Some(SILENCE_TIMEOUT)).create_timeout(Some(CONNECT_TIMEOUT)).build()?))
    }

    pub async fn connection(&self) -> Result<Connection> {
        self.0.get().await.map_err(|error| unreachable(anyhow::Error::new(error)))
    }
}

fn unreachable(cause: anyhow::Error) -> Error {
    Code::NotReady.with(format!("the fleet's PostgreSQL cannot be used: {}", cause.root_cause()))
}

/// What may succeed if it is tried again is `not_ready`.
pub fn failed(error: tokio_postgres::Error) -> Error {
    // These classes are of connections, rolled-back transactions, lack of resources, and a server that is stopping.
    let is_passing = |state: &SqlState| ["08", "40", "53", "57"].contains(&&state.code()[..2]);
    match error.as_db_error() {
        Some(refusal) if *refusal.code() == SqlState::CHARACTER_NOT_IN_REPERTOIRE => {
            Error::invalid("a name contains a NUL character")
        }
        Some(refusal) if !is_passing(refusal.code()) => {
            Error::internal(format!("PostgreSQL refused: {}", refusal.message()))
        }
        _ => unreachable(anyhow::Error::new(error)),
    }
}

pub async fn begin(connection: &mut Connection) -> Result<Transaction<'_>> {
    connection.transaction().await.map_err(failed)
}

pub async fn commit(transaction: Transaction<'_>) -> Result<()> {
    transaction.commit().await.map_err(failed)
}

pub async fn rows(db: &impl Db, sql: &str, values: Values<'_>) -> Result<Vec<Row>> {
    let statement = db.prepare_cached(sql).await.map_err(failed)?;
    db.query(&statement, values).await.map_err(failed)
}

pub async fn row(db: &impl Db, sql: &str, values: Values<'_>) -> Result<Option<Row>> {
    Ok(rows(db, sql, values).await?.pop())
}

/// Runs a query that always gives one row.
pub async fn the_row(db: &impl Db, sql: &str, values: Values<'_>) -> Result<Row> {
    row(db, sql, values).await?.ok_or_else(|| Error::internal("a row is missing from PostgreSQL"))
}

/// Gives the first column, which is text, of each row.
pub async fn texts(db: &impl Db, sql: &str, values: Values<'_>) -> Result<Vec<String>> {
    Ok(rows(db, sql, values).await?.iter().map(|row| row.get(0)).collect())
}

/// Runs a statement, and tells whether it changed a row.
pub async fn change(db: &impl Db, sql: &str, values: Values<'_>) -> Result<bool> {
    let statement = db.prepare_cached(sql).await.map_err(failed)?;
    Ok(db.execute(&statement, values).await.map_err(failed)? > 0)
}

/// Reads a column of JSON.
pub fn parsed<T: DeserializeOwned>(row: &Row, column: &str) -> Result<T> {
    serde_json::from_str(row.get(column))
        .map_err(|error| Error::internal(format!("`{column}` cannot be read: {error}")))
}

pub fn time(milliseconds: i64) -> Timestamp {
    Timestamp::from_millisecond(milliseconds).unwrap_or_default()
}

pub fn signed(figure: u64) -> i64 {
    i64::try_from(figure).unwrap_or(i64::MAX)
}

/// Reads a column that is never negative.
pub fn figure(row: &Row, column: &str) -> u64 {
    row.get::<_, i64>(column).unsigned_abs()
}
