//! At start-up: adopts the sandboxes that still run, and sends every other one down the usual way out.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::{StreamExt, TryStreamExt};
use mayfly_ledger::lock;
use mayfly_ledger::resource::{self, Resource};
use mayfly_types::{Reason, Sandbox, Status};
use tracing::Instrument;

use crate::disposal::Disposal;
use crate::entry::Entry;
use crate::life::Life;
use crate::machine::Machine;
use crate::owner::Owner;
use crate::records::{self, Record, Row};
use crate::redact::Redactor;
use crate::service::Sandboxes;

const AT_ONCE: usize = 16;
const ADOPTION_PATIENCE: Duration = Duration::from_secs(30);

impl Sandboxes {
    pub(crate) async fn recover(self: &Arc<Self>) -> Result<()> {
        let running = self.host.launcher.adopt_all().await?;
        let rows = self.host.ledger.read(records::unconfirmed).await?;
        let recoveries: Vec<_> = rows.into_iter().map(|row| self.recover_one(row, &running)).collect();
        futures_util::stream::iter(recoveries).buffer_unordered(AT_ONCE).try_collect().await
    }

    async fn recover_one(self: &Arc<Self>, row: Row, running: &[String]) -> Result<()> {
        let (host, record) = (&self.host, row.record);
        let Sandbox { id, shape, ttl_seconds, expires_at, status, .. } = record.sandbox.clone();
        let holder = id.to_string();
        let open = host.ledger.read(move |db| resource::open(db, &holder)).await?;
        let resources: Vec<Resource> = open.into_iter().map(|row| row.resource).collect();
        let mut disposal = Disposal::default();
        let fate = match row.ending {
            Some((ending, _)) => {
                disposal.committed = true;
                Err(ending.reason)
            }
            None if status == Status::Creating => Err(Reason::CreateInterrupted),
            None if record.host_boot_id != host.boot_id => Err(Reason::HostRebooted),
            None if !running.contains(&host.launcher.plan(&record.machine).name) => Err(Reason::VmmDied),
            None => self.adopt(&record, &resources).await.map_err(|error| {
                disposal.notes.push(format!("cannot adopt it: {error:#}"));
                Reason::ResourceLost
            }),
        };
        // The cgroup outlives the VMM, and still has the CPU time since the last tick.
        if fate.is_err()
            && let Ok(enclosure) = host.enclosures.among(&resources)
            && let Ok(cpu) = enclosure.cpu_time().await
        {
            disposal.reading.usage.cpu_ms = cpu.as_millis() as u64;
        }

        let (vault, owner, sealed) = (host.vault.clone(), id.to_string(), record.secrets.clone());
        let secrets =
            host.ledger.read(move |db| sealed.map_or(Ok(Vec::new()), |sealed| vault.open(db, &owner, &sealed))).await?;
        let (entry, requests) = Entry::new(row.org, record, Redactor::new(&secrets)?);
        let span = tracing::info_span!("sandbox", sandbox = %id);
        let life =
            Life::new(row.idle_since.unwrap_or(host.now()), Duration::from_secs(ttl_seconds), expires_at).adopted();
        let ticket = self.admission.admit(&entry.org, shape, |_, _| Ok(()))?;
        let owner = Owner::new(self.clone(), entry.clone(), requests, life, ticket, disposal);
        let owner = match fate {
            Ok(machine) => {
                span.in_scope(|| tracing::info!("adopted"));
                lock(&entry.published).machine = Some(Arc::new(machine));
                owner
            }
            Err(reason) => owner.ended(reason),
        };
        self.register(entry);
        self.tasks.spawn(owner.run().instrument(span));
        Ok(())
    }

    async fn adopt(&self, record: &Record, resources: &[Resource]) -> Result<Machine> {
        let adoption = Machine::adopt(&self.host, resources, record.sandbox.network.rules()?);
        tokio::time::timeout(ADOPTION_PATIENCE, adoption).await.context("its VMM does not answer")?
    }
}
