//! At start-up: adopts the sandboxes that still run, and sends every other one down the usual way out.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::{StreamExt, TryStreamExt};
use mayfly_ledger::resource::{self, Resource};
use mayfly_types::{Reason, Sandbox, Status};
use mayfly_util::lock;
use tracing::Instrument;

use crate::lifecycle::create::footprint;
use crate::instance::disposal::Disposal;
use crate::instance::handle::Entry;
use crate::lifecycle::fork;
use crate::model::state_machine::Life;
use crate::machine::plan::Machine;
use crate::instance::driver::Owner;
use crate::db::sandboxes::{self, Record, Row};
use crate::model::redact::Redactor;
use crate::service::front::Sandboxes;
use crate::lifecycle::hibernation::is_of_machine;
use crate::internal::sandbox::ending_of;

const AT_ONCE: usize = 16;
const ADOPTION_TIMEOUT: Duration = Duration::from_secs(30);

impl Sandboxes {
    pub(crate) async fn recover(self: &Arc<Self>) -> Result<()> {
        let running = self.host.launcher.adopt_all().await?;
        let trees = self.host.ledger.write_even_if_full("trees", fork::unanswered).await?;
        let rows = self.host.ledger.read(records::unconfirmed).await?;
        let recoveries: Vec<_> = rows.into_iter().map(|row| self.recover_one(row, &running, &trees)).collect();
        futures_util::stream::iter(recoveries).buffer_unordered(AT_ONCE).try_collect().await
    }

    async fn recover_one(self: &Arc<Self>, row: Row, running: &[String], unanswered: &HashSet<String>) -> Result<()> {
        let host = &self.host;
        let record = row.record;
        let Sandbox { id, status, tree_id, purpose, .. } = record.sandbox.clone();
        let holder = id.to_string();
        let open = host.ledger.read(move |db| resource::open(db, &holder)).await?;
        let resources: Vec<Resource> = open.into_iter().filter(|row| !row.retired).map(|row| row.resource).collect();
        let mut disposal = Disposal::default();
        let fate = match row.ending {
            Some((ending, _)) => {
                disposal.committed = true;
                Err(ending.reason)
            }
            None if purpose.is_some() => Err(ending_of(&purpose.unwrap_or_default())),
            None if status == Status::Creating => Err(Reason::CreateInterrupted),
            None if tree_id.is_some_and(|tree| unanswered.contains(&tree)) => Err(Reason::CreateInterrupted),
            None if status == Status::Hibernated => {
                // It may have been about to wake.
                if resources.iter().any(is_of_machine) {
                    let holder = id.to_string();
                    host.ledger
                        .write_even_if_full("unplanned", move |db| resource::retire(db, &holder, is_of_machine))
                        .await?;
                }
                Ok(None)
            }
            None if record.host_boot_id != host.boot_id => Err(Reason::HostRebooted),
            None if !running.contains(&host.launcher.plan(&record.machine).name) => Err(Reason::VmmDied),
            None => self.adopt(&record, &resources).await.map(Some).map_err(|error| {
                disposal.notes.push(format!("cannot adopt it: {error:#}"));
                Reason::ResourceLost
            }),
        };
        // The cgroup outlives the VMM, and still has the CPU time since the last tick.
        if fate.is_err()
            && let Ok(enclosure) = host.enclosures.among(&resources)
            && let Ok(cpu) = enclosure.cpu_time().await
        {
            let used = (cpu.as_millis() as u64).saturating_sub(record.cpu_ms_before);
            disposal.reading.usage.cpu_ms = record.woken.map_or(0, |(_, before)| before.cpu_ms) + used;
        }

        let secrets = Vec::from_iter(record.environment(host).await?.secrets);
        let ticket = (status != Status::Hibernated)
            .then(|| self.admission.admit(&row.org, footprint(&record.sandbox), |_, _| Ok(())));
        let life = Life::of(&record.sandbox, row.idle_since.unwrap_or(host.now())).adopted(record.status());
        let (entry, requests) = Entry::new(row.org, record, Redactor::new(&secrets)?, ticket.transpose()?);
        let span = tracing::info_span!("sandbox", sandbox = %id);
        let life = match fate {
            Ok(machine) => {
                span.in_scope(|| tracing::info!("adopted"));
                lock(&entry.published).machine = machine.map(Arc::new);
                life
            }
            Err(reason) => life.found_ended(reason),
        };
        let owner = Owner::new(self.clone(), entry.clone(), requests, life, disposal);
        self.register(entry);
        self.tasks.spawn(owner.run().instrument(span));
        Ok(())
    }

    async fn adopt(&self, record: &Record, resources: &[Resource]) -> Result<Machine> {
        let adoption = async {
            let machine = Machine::adopt(&self.host, resources, record.sandbox.network.rules()?).await?;
            // The last supervisor may have stopped it, and died before it could let it go on.
            if record.paused.is_none() {
                drop(machine.go_on(&self.host.clock, Vec::new()).await?);
            }
            Ok(machine)
        };
        tokio::time::timeout(ADOPTION_TIMEOUT, adoption).await.context("its VMM does not answer")?
    }
}
