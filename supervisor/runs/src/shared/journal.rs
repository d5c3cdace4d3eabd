//! A run that is going, as its work sees it. Each charge commits with the event that tells of it.

use std::sync::Arc;

use mayfly_broker::Scrubber;
use mayfly_ledger::Connection;
use mayfly_types::{Code, OrgId, Result};
use serde_json::Value;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use crate::budget::Part;
use crate::context::Context;
use crate::records::{self, Record};

pub type Event = Option<(&'static str, Value)>;

pub struct Journal {
    pub id: String,
    pub org: OrgId,
    pub host: Arc<Context>,
    /// Knows every secret that the run has to do with.
    pub scrubber: Scrubber,
    pub is_zero_retention: bool,
    pub cancel: CancellationToken,
    /// Changes with each event, and is true once the run has ended.
    pub progress: watch::Sender<bool>,
}

impl Journal {
    pub async fn commit<T: Send + 'static>(
        &self,
        step: &str,
        change: impl FnOnce(&mut Record) -> (T, Event) + Send + 'static,
    ) -> Result<T> {
        let id = self.id.clone();
        let org = self.org.clone();
        let scrubber = self.scrubber.clone();
        let vault = self.host.vault.clone();
        let now = self.host.now();
        let write = move |db: &Connection| {
            let mut record = records::find(db, &org, &id)?;
            if record.run.ended_at.is_some() {
                return Err(Code::Conflict.with("the run has ended").into());
            }
            let (value, event) = change(&mut record);
            event
                .into_iter()
                .try_for_each(|(kind, data)| record.add_event(db, &vault, now, kind, scrubber.json(data)))?;
            record.save(db).map(|()| value)
        };
        let value = self.host.ledger.write(step, write).await?;
        self.progress.send_modify(|_| {});
        Ok(value)
    }

    pub async fn tell(&self, kind: &'static str, data: Value) -> Result<()> {
        self.commit("run_event", move |_| ((), Some((kind, data)))).await
    }

    /// For a tool's call that is about to be sent.
    pub async fn charge_tool(&self, price: u64) -> Result<()> {
        let charge = move |record: &mut Record| (record.budget.charge(Part::Tools, price), None);
        match price == 0 || self.commit("run_charge", charge).await? {
            true => Ok(()),
            false => {
                Err(Code::Forbidden.with(format!("it costs {price} micros, and too little is left of the budget")))
            }
        }
    }
}
