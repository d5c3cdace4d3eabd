//! What happens to databases with no request: restarts, expiry, scheduled backups, and the end of what a crash left.

use std::collections::BTreeSet;
use std::sync::{Arc, Weak};
use std::time::Duration;

use mayfly_sandbox::DatabaseProvider;
use mayfly_types::{Code, Result};
use mayfly_util::ExitOnPanic;

use crate::db::{databases, roles};
use crate::model::record::{Record, State};
use crate::service::databases::{Databases, Parts};

/// How long the supervisor's start waits for what the last one left. A bucket that is down must not hold it up.
const LEFTOVER_TIMEOUT: Duration = Duration::from_secs(15);

impl Databases {
    /// Removes what the last supervisor left unfinished, starts the databases that were awake, and starts the timers.
    pub async fn serve(self: &Arc<Self>) {
        let provider: Weak<Self> = Arc::downgrade(self);
        self.sandboxes.serve_databases(provider as Weak<dyn DatabaseProvider>);

        let first_round = tokio::spawn(self.clone().run_round("tidy the databases", Self::tidy));
        if tokio::time::timeout(LEFTOVER_TIMEOUT, first_round).await.is_err() {
            tracing::warn!("what is left of some databases is still being removed");
        }
        self.every("tidy the databases", Self::tidy);
        self.every("back up the databases", Self::take_due_backups);
        self.every("close removed people's sessions", |this| async move { this.close_sessions_of_removed().await });
        self.spawn(self.clone().keep_awake());
    }

    fn period(&self) -> Duration {
        Duration::from_secs(self.config.reconcile_seconds)
    }

    fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        let stopping = self.servers.stopping.clone();
        tokio::spawn(async move {
            let _exit_on_panic = ExitOnPanic("the upkeep of databases");
            stopping.run_until_cancelled(task).await;
        });
    }

    fn every<F: Future<Output = Result<()>> + Send + 'static>(
        self: &Arc<Self>,
        what: &'static str,
        round: fn(Arc<Self>) -> F,
    ) {
        let databases = self.clone();
        self.spawn(async move {
            loop {
                tokio::time::sleep(databases.period()).await;
                databases.clone().run_round(what, round).await;
            }
        });
    }

    /// A failure is logged, and `what` completes "cannot …".
    async fn run_round<F: Future<Output = Result<()>>>(self: Arc<Self>, what: &'static str, round: fn(Arc<Self>) -> F) {
        if let Err(error) = round(self).await {
            tracing::error!("cannot {what}: {error}");
        }
    }

    /// Starts a server again as soon as it has ended, and tries a start that has failed again in each period.
    async fn keep_awake(self: Arc<Self>) {
        loop {
            self.clone().run_round("restart the databases", Self::revive_all).await;
            tokio::select! {
                () = self.servers.has_lost_one.notified() => {}
                () = tokio::time::sleep(self.period()) => {}
            }
        }
    }

    async fn revive_all(self: Arc<Self>) -> Result<()> {
        for Record { id, state, is_awake, .. } in self.ledger.read(databases::all).await? {
            let entry = self.servers.entry(&id);
            if state != State::Ready
                || !is_awake
                || entry.server().is_some()
                || entry.is_starting()
                || !entry.admit_revival()
            {
                continue;
            }
            let servers = self.servers.clone();
            tokio::spawn(async move {
                match servers.revive(id.clone()).await {
                    Err(error) if error.code == Code::Conflict => {
                        tracing::debug!(database = id, "not started: {error}")
                    }
                    Err(error) => tracing::warn!(database = id, "cannot start it: {error}"),
                    Ok(()) => {}
                }
            });
        }
        Ok(())
    }

    /// Deletes what has expired or is unfinished. One failure stops nothing else, and the first is given.
    async fn tidy(self: Arc<Self>) -> Result<()> {
        let records = self.ledger.read(databases::all).await?;
        let mut outcome = Ok(());
        for record in &records {
            outcome = outcome.and(self.dispose_if_due(&record.id).await);
        }

        let mut sandboxes: BTreeSet<_> = records.into_iter().filter_map(|record| record.sandbox).collect();
        sandboxes.extend(self.ledger.read(roles::all).await?.into_iter().map(|role| role.sandbox));
        for sandbox in sandboxes {
            if let Some(_not_provided) = self.provisions.try_lock(sandbox.as_str()) {
                outcome = outcome.and(self.release_unclaimed(&sandbox).await);
            }
        }
        outcome
    }

    async fn dispose_if_due(&self, id: &str) -> Result<()> {
        let Some(_operating) = self.operations.try_lock(id) else { return Ok(()) };
        let record = match self.record(id).await {
            Err(error) if error.code == Code::NotFound => return Ok(()),
            record => record?,
        };
        // A restore of the host leaves no volume if the database was deleted while the backup was made.
        let volume = Parts::of(self.items(id).await?).volume;
        if record.state != State::Ready || volume.is_none_or(|volume| self.catalog.has_expired(&volume)) {
            self.dispose(&record, None).await?;
        }
        Ok(())
    }

    async fn take_due_backups(self: Arc<Self>) -> Result<()> {
        let mut outcome = Ok(());
        for record in self.ledger.read(databases::all).await? {
            if record.state == State::Ready && record.next_backup_at.is_some_and(|due| due <= self.now()) {
                outcome = outcome.and(self.take_scheduled_backup(record).await);
            }
        }
        outcome
    }
}
