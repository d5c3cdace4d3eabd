//! Starts and stops databases' servers. Each start has a new sandbox, and each stop ends that with a receipt.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::join_all;
use mayfly_ledger::{Connection, Ledger};
use mayfly_sandbox::Sandboxes;
use mayfly_tenancy::Tenancy;
use mayfly_tenancy::events::Act;
use mayfly_types::{
    AttachVolume, Code, CreateSandbox, Egress, Error, NetworkPolicy, POSTGRESQL_TEMPLATE, Reason, Result, Sandbox,
};
use mayfly_util::{Clock, detached, failpoint, lock};
use serde_json::json;
use tokio::sync::{MutexGuard, Notify};
use tokio_util::sync::CancellationToken;

use crate::awake::entry::Entry;
use crate::db::{databases, roles, statements};
use crate::model::record::Record;
use crate::server::admin::AdminSession;
use crate::server::process::{Server, VOLUME_PATH};
use crate::server::roles::{Drops, Survivor, reconcile};

/// A server that takes longer to shut down is ended as it is. Its next start then replays its log.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(20);
const ROLES_TIMEOUT: Duration = Duration::from_secs(60);
const CHECKPOINT_TIMEOUT: Duration = Duration::from_secs(20);
const IDLE_POLL: Duration = Duration::from_millis(500);

pub struct Servers {
    pub ledger: Ledger,
    pub clock: Clock,
    pub tenancy: Arc<Tenancy>,
    pub sandboxes: Arc<Sandboxes>,
    /// This fires when the supervisor stops.
    pub stopping: CancellationToken,
    /// This is notified when a server has ended.
    pub has_lost_one: Notify,
    pub entries: Mutex<HashMap<String, Arc<Entry>>>,
}

fn sandbox_request(record: &Record) -> CreateSandbox {
    let metadata = [("mayfly.purpose", record.id.as_str()), ("mayfly.database", record.called())];
    CreateSandbox {
        template: Some(POSTGRESQL_TEMPLATE.into()),
        cpu: Some(record.settings.cpu),
        memory_mb: Some(record.settings.memory_mb),
        metadata: metadata.map(|(name, value)| (name.to_owned(), value.to_owned())).into(),
        network: Some(NetworkPolicy { egress: Egress::None, allow: Vec::new() }),
        volumes: vec![AttachVolume { name: record.id.clone(), path: Some(VOLUME_PATH.into()), ..Default::default() }],
        ..CreateSandbox::default()
    }
}

// Starting.
impl Servers {
    pub fn entry(&self, id: &str) -> Arc<Entry> {
        lock(&self.entries).entry(id.into()).or_default().clone()
    }

    pub fn forget(&self, id: &str) {
        lock(&self.entries).remove(id);
    }

    /// Gives a database's server, once it is ready. A start goes on if the caller leaves.
    pub async fn wake(self: &Arc<Self>, id: &str) -> Result<Arc<Server>> {
        match self.entry(id).server() {
            Some(server) => Ok(server),
            None => detached(self.clone().start_unless_running(id.into(), false)).await,
        }
    }

    /// Starts a database that is on record as awake, and has no server.
    pub async fn revive(self: Arc<Self>, id: String) -> Result<()> {
        self.start_unless_running(id, true).await?;
        Ok(())
    }

    async fn start_unless_running(self: Arc<Self>, id: String, only_if_awake: bool) -> Result<Arc<Server>> {
        let entry = self.entry(&id);
        let _changing = entry.changing.lock().await;
        if let Some(server) = entry.server() {
            return Ok(server);
        }
        let record = self.ledger.read(move |db| databases::require(db, &id)).await?;
        record.require_present()?;
        if only_if_awake && !record.is_awake {
            return Err(Code::Conflict.with("it has been hibernated meanwhile"));
        }

        entry.begin_start();
        // This future is large, and would otherwise be part of every connection's.
        let starting = Box::pin(self.start(&record, &entry));
        let started = self.stopping.run_until_cancelled(starting).await;
        let started = started.unwrap_or_else(|| Err(Code::NotReady.with("the supervisor is stopping")));
        if started.is_err() {
            self.sandboxes.close_internal_as(&record.id, Reason::CreateFailed).await;
        }
        entry.end_start(&started);
        if let Ok(server) = &started {
            tokio::spawn(self.clone().watch(record.id, entry.clone(), server.clone()));
        }
        started
    }

    async fn start(&self, record: &Record, entry: &Entry) -> Result<Arc<Server>> {
        // The sandbox of a server that has died must let go of the volume first.
        self.sandboxes.close_internal_as(&record.id, Reason::ResourceLost).await;
        let manager = self.tenancy.manager_of(record.whose()).await?;
        let sandbox = self.sandboxes.open_internal_for_database(&manager, &record.id, sandbox_request(record)).await?;
        let server = Server::start(sandbox, &record.settings, entry.log.clone()).await?;
        failpoint::passed("database_serving");
        match self.reconcile_roles(&server, &record.id, Drops::All).await {
            Ok(survivors) => {
                for Survivor { role, error } in survivors {
                    tracing::warn!(database = record.id, role, "cannot drop a role, which has no access: {error}");
                }
            }
            // Its owner may have caused this, and must be able to connect in order to undo it.
            Err(error) if record.has_run && !server.has_ended() => {
                entry.log.add(format!("Mayfly cannot bring the roles up to date: {error}\n").as_bytes());
            }
            Err(error) => return Err(error),
        }

        let action = match (record.has_run, record.is_awake) {
            (false, _) => "database.started",
            (true, false) => "database.woken",
            (true, true) => "database.restarted",
        };
        let awake = self.set_awake(&record.id, true, action).await?;
        entry.set_idle_limit(awake.idle_limit());
        Ok(Arc::new(server))
    }

    async fn set_awake(&self, id: &str, is_awake: bool, action: &'static str) -> Result<Record> {
        let id = id.to_owned();
        let now = (self.clock)();
        let write = move |db: &Connection| {
            let record = databases::amend(db, &id, |record| {
                record.is_awake = is_awake;
                record.has_run |= is_awake;
            })?;
            Act::by_supervisor(record.org.clone(), now).record(db, action, &id, json!({"name": record.name}))?;
            Ok(record)
        };
        Ok(self.ledger.write_even_if_full("database_awake", write).await?)
    }

    /// Hibernates a server's database once that is idle, and reports the server's end.
    async fn watch(self: Arc<Self>, id: String, entry: Arc<Entry>, server: Arc<Server>) {
        while tokio::time::timeout(IDLE_POLL, server.ended()).await.is_err() {
            if !entry.is_idle() {
                continue;
            }
            let _changing = entry.changing.lock().await;
            let Some(idle) = entry.take_server_if_idle() else { continue };
            self.shut_down(&id, Some(idle), Reason::Idle).await;
            if let Err(error) = self.set_awake(&id, false, "database.hibernated").await {
                tracing::error!(database = id, "cannot record a hibernation: {error}");
            }
        }
        self.has_lost_one.notify_one();
    }
}

// Stopping.
impl Servers {
    pub async fn hibernate(&self, id: &str) -> Result<()> {
        let entry = self.entry(id);
        let _changing = self.lock_to_stop(id, &entry).await;
        self.stop(id, &entry, Reason::Requested).await;
        self.set_awake(id, false, "database.hibernated").await?;
        Ok(())
    }

    /// Takes `entry.changing`. A start that is under way holds that for any time, so it is ended first.
    pub async fn lock_to_stop<'a>(&self, id: &str, entry: &'a Entry) -> MutexGuard<'a, ()> {
        let mut locking = std::pin::pin!(entry.changing.lock());
        loop {
            if entry.is_starting() {
                self.sandboxes.close_internal_as(id, Reason::Requested).await;
            }
            if let Ok(changing) = tokio::time::timeout(IDLE_POLL, &mut locking).await {
                return changing;
            }
        }
    }

    /// Stops a database's server, and leaves its record as it is. The caller must hold `entry.changing`.
    pub async fn stop(&self, id: &str, entry: &Entry, reason: Reason) {
        self.shut_down(id, entry.take_server(), reason).await;
    }

    /// Ends a database's sandboxes without waiting for PostgreSQL, and gives them as they are afterwards.
    pub async fn kill(&self, id: &str) -> Vec<Sandbox> {
        let entry = self.entry(id);
        entry.close_sessions(None);
        let mut ended = self.sandboxes.close_internal_as(id, Reason::Requested).await;
        let _changing = self.lock_to_stop(id, &entry).await;
        drop(entry.take_server());
        let later = self.sandboxes.close_internal_as(id, Reason::Requested).await;
        ended.retain(|sandbox| later.iter().all(|again| again.id != sandbox.id));
        ended.extend(later);
        ended
    }

    async fn shut_down(&self, id: &str, server: Option<Arc<Server>>, reason: Reason) {
        if let Some(server) = server.filter(|server| !server.has_ended()) {
            let outcome = tokio::time::timeout(SHUTDOWN_TIMEOUT, server.shut_down()).await;
            if let Err(error) = outcome.map_err(Error::internal).flatten() {
                tracing::warn!(database = id, "PostgreSQL has not shut down, so its next start is a recovery: {error}");
            }
        }
        self.sandboxes.close_internal_as(id, reason).await;
    }

    /// Stops every server. The next supervisor starts those that were awake.
    pub async fn stop_all(&self) {
        self.stopping.cancel();
        let entries = lock(&self.entries).clone();
        let stop = async |(id, entry): (String, Arc<Entry>)| {
            let _changing = entry.changing.lock().await;
            self.stop(&id, &entry, Reason::SupervisorStopped).await;
        };
        join_all(entries.into_iter().map(stop)).await;
    }
}

// Work in a running server.
impl Servers {
    /// Brings a database's roles up to date if it is running. One that is not has that done before it next serves.
    pub async fn update_roles(&self, id: &str, drops: Drops<'_>) -> Result<Vec<Survivor>> {
        let entry = self.entry(id);
        let update = async {
            let locked = tokio::time::timeout(ROLES_TIMEOUT, entry.changing.lock()).await;
            let _changing = locked.map_err(|_| Code::Timeout.with("the database is still starting"))?;
            let Some(server) = entry.server() else { return Ok(Vec::new()) };
            self.reconcile_roles(&server, id, drops).await
        };
        // Once the supervisor is stopping, no database serves again before its next start.
        self.stopping.run_until_cancelled(update).await.unwrap_or(Ok(Vec::new()))
    }

    async fn reconcile_roles(&self, server: &Server, id: &str, drops: Drops<'_>) -> Result<Vec<Survivor>> {
        let id = id.to_owned();
        let read = move |db: &Connection| Ok((databases::require(db, &id)?, roles::of_database(db, &id)?));
        let (record, wanted) = self.ledger.read(read).await?;
        let outcome = tokio::time::timeout(ROLES_TIMEOUT, reconcile(server, &record, &wanted, drops)).await;
        outcome.map_err(|_| Code::Timeout.with(format!("PostgreSQL has not changed its roles in {ROLES_TIMEOUT:?}")))?
    }

    /// Has a running database write what it has in memory, so that a copy of its volume has little to replay.
    ///
    /// The copy is whole without this, so a failure is only logged.
    pub async fn checkpoint(&self, id: &str) {
        let Some(server) = self.entry(id).server() else { return };
        let checkpoint = async {
            let mut session = AdminSession::open(&server).await?;
            session.run(statements::CHECKPOINT).await?;
            session.close().await
        };
        if let Err(error) =
            tokio::time::timeout(CHECKPOINT_TIMEOUT, checkpoint).await.map_err(Error::internal).flatten()
        {
            tracing::info!(database = id, "a copy is made without a checkpoint: {error}");
        }
    }
}
