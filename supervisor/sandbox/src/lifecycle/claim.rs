//! A create that a spare serves. Its resources are on record already, so one commit, the last step, makes it a sandbox.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use mayfly_ledger::{Connection, resource};
use mayfly_types::{BootMode, Result, Status};
use mayfly_util::lock;

use crate::lifecycle::create::{Order, conclude};
use crate::machine::plan::Machine;
use crate::db::sandboxes::Record;
use crate::service::front::Sandboxes;
use crate::pool::spare::{Pattern, Spare};
use crate::model::trace::Trace;

/// After this, a new machine is the better hope.
const TIMEOUT: Duration = Duration::from_secs(30);

impl Sandboxes {
    /// `None` if no spare could serve it. The ledger then knows nothing of the order.
    pub(crate) async fn claim(&self, order: &Order, trace: &mut Trace) -> Result<Option<(Record, Arc<Machine>)>> {
        let Some(spare) = Pattern::of(order).and_then(|pattern| self.take_spare(pattern)) else { return Ok(None) };
        let prepared = tokio::time::timeout(TIMEOUT, self.prepare(order, &spare, trace)).await;
        let claimed = match prepared.context("its guest does not answer").flatten() {
            Ok(record) => self.hand_over(order, &spare, record).await.map(Some),
            Err(error) => {
                tracing::warn!(holder = spare.holder, "discarding a spare: {error:#}");
                Ok(None)
            }
        };
        match claimed {
            Ok(Some(record)) => {
                lock(&self.host.jobs).remove(&spare.holder);
                trace.lap("commit");
                Ok(Some((record, spare.machine)))
            }
            unclaimed => {
                self.release_spares(vec![spare]).await;
                trace.lap("discard");
                unclaimed.map(|_| None)
            }
        }
    }

    async fn prepare(&self, order: &Order, spare: &Spare, trace: &mut Trace) -> anyhow::Result<Record> {
        let machine = &spare.machine;
        let sandbox = &order.sandbox;
        let mut record = Record::new(sandbox.clone(), order.caller.key.id.clone(), &spare.plan, &self.host);
        record.traffic_before = machine.slot.traffic().await?;
        record.cpu_ms_before = machine.enclosure.cpu_time().await?.as_millis() as u64;
        machine.slot.set_policy(sandbox.network.rules()?).await?;
        trace.lap("network");
        self.identify(machine, sandbox, order.environment.clone(), Vec::new()).await?;
        trace.lap("identify");
        record.sandbox.status = Status::Running;
        record.sandbox.boot_mode = Some(BootMode::Snapshot);
        Ok(Record { origin: Some(spare.origin.clone()), ..record })
    }

    async fn hand_over(&self, order: &Order, spare: &Spare, record: Record) -> Result<Record> {
        // Whoever began a drain meanwhile has not seen this sandbox.
        self.require_open()?;
        let enter = self.entering(order, &spare.plan);
        let holder = spare.holder.clone();
        let finish = conclude(&self.host, &order.caller.org.id, order.began, order.idempotency_key.clone());
        let commit = move |db: &Connection| {
            let record = enter(db, record)?;
            resource::disown(db, &holder)?;
            finish(db, record)
        };
        Ok(self.host.ledger.write("claimed", commit).await?)
    }
}
