//! Serves a create from a spare. The spare's resources are on record already, so one commit, which is the last step,
//! makes it a sandbox.

use std::sync::Arc;
use std::time::Duration;

use mayfly_ledger::{Connection, resource};
use mayfly_types::{BootMode, Error, Result, Status};

use crate::host::capacity::Capacity;
use crate::host::context::Host;
use crate::images::library::Images;
use crate::instance::published::Running;
use crate::machine::recipe::Beginning;
use crate::model::record::Record;
use crate::model::trace::Trace;
use crate::pool::pools::Pools;
use crate::pool::spare::{Pattern, Spare};
use crate::service::lifecycle::commits::{self, Completion, Insertion};
use crate::service::lifecycle::order::{Order, Start};

/// If a spare takes longer than this to become a sandbox, a new machine is likely to be quicker.
const PREPARE_TIMEOUT: Duration = Duration::from_secs(30);

/// Turns spares into sandboxes.
pub struct SpareClaimer {
    pub host: Arc<Host>,
    pub capacity: Arc<Capacity>,
    pub images: Arc<Images>,
    pub pools: Arc<Pools>,
}

impl SpareClaimer {
    /// Gives the running sandbox, or `None` if no spare could serve the order. The ledger then knows nothing of it.
    pub async fn claim(&self, order: &Order, trace: &mut Trace) -> Result<Option<Running>> {
        let Some(pattern) = pattern_of(order) else { return Ok(None) };
        let Some(spare) = self.pools.take(pattern) else { return Ok(None) };

        let preparing = tokio::time::timeout(PREPARE_TIMEOUT, self.prepare(order, &spare, trace));
        let prepared = preparing.await.unwrap_or_else(|_| Err(Error::internal("its guest does not answer")));
        let record = match prepared {
            Ok(record) => record,
            Err(error) => {
                tracing::warn!(holder = spare.holder, "discarding a spare: {error}");
                self.discard(spare, trace).await;
                return Ok(None);
            }
        };

        match self.commit(order, &spare, record).await {
            Ok(record) => {
                self.host.jobs.remove(&spare.holder);
                trace.lap("commit");
                Ok(Some(Running { record, machine: spare.machine }))
            }
            Err(error) => {
                self.discard(spare, trace).await;
                Err(error)
            }
        }
    }

    /// Gives the spare the sandbox's network policy and identity, and gives the record that is to be committed.
    async fn prepare(&self, order: &Order, spare: &Spare, trace: &mut Trace) -> Result<Record> {
        let machine = &spare.machine;
        let mut record = commits::new_record(&self.host, order, &spare.plan);

        record.machine.traffic_before = machine.slot.traffic().await?;
        record.machine.cpu_ms_before = machine.enclosure.cpu_time().await?.as_millis() as u64;
        machine.slot.set_policy(order.sandbox.network.rules()?).await?;
        trace.lap("network");

        machine.start_as(&self.host, &order.sandbox, Beginning::Resume, order.environment.clone(), Vec::new()).await?;
        trace.lap("identify");

        record.sandbox.status = Status::Running;
        record.sandbox.boot_mode = Some(BootMode::Snapshot);
        record.origin = Some(spare.origin.clone());
        Ok(record)
    }

    async fn commit(&self, order: &Order, spare: &Spare, record: Record) -> Result<Record> {
        // Whoever began a drain meanwhile has not seen this sandbox.
        self.capacity.require_open()?;

        let insertion = Insertion::new(&self.host, &self.images, order, &spare.plan);
        let completion = Completion::now(&self.host, &order.caller.org.id, order.began, order.idempotency_key.clone());
        let holder = spare.holder.clone();
        let write = move |db: &Connection| {
            let record = insertion.write(db, record)?;
            resource::disown(db, &holder)?;
            completion.write(db, record)
        };
        Ok(self.host.ledger.write("claimed", write).await?)
    }

    async fn discard(&self, spare: Spare, trace: &mut Trace) {
        self.pools.release(vec![spare]).await;
        trace.lap("discard");
    }
}

/// Gives the pattern of the spares that could serve an order, if any could.
fn pattern_of(order: &Order) -> Option<Pattern> {
    match &order.start {
        Start::Bake(template) => Pattern::of_built_in(&order.sandbox, template),
        Start::Saved(saved) => Pattern::of_saved(&order.sandbox, &order.caller.org.id, saved),
        Start::Boot { .. } => None,
    }
}
