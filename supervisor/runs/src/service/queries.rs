//! Looking at runs, waiting for them, and cancelling them.

use std::sync::Arc;
use std::time::Duration;

use futures_util::{Stream, TryStreamExt, stream};
use mayfly_ledger::Connection;
use mayfly_tenancy::{Caller, Need};
use mayfly_types::{Error, OrgId, Result, Run, RunContent, RunEvent, RunFilter, limits, wire_name};
use mayfly_util::lock;

use crate::journal::Journal;
use crate::{Runs, records};

const BATCH: u32 = 200;
const WAIT_SECONDS: std::ops::RangeInclusive<u64> = 0..=600;

impl Runs {
    fn journal(&self, org: &OrgId, id: &str) -> Option<Arc<Journal>> {
        lock(&self.live).get(id).filter(|journal| journal.org == *org).cloned()
    }

    async fn until_ended(&self, org: &OrgId, id: &str) -> Result<()> {
        let Some(journal) = self.journal(org, id) else { return Ok(()) };
        journal.progress.subscribe().wait_for(|has_ended| *has_ended).await.map(drop).map_err(Error::internal)
    }

    /// Waits up to `wait` seconds for its end. A zero-retention run gives its output to the first who may start runs.
    pub async fn get(&self, caller: &Caller, id: &str, wait: u64) -> Result<Run> {
        limits::within("wait", wait, WAIT_SECONDS)?;
        tokio::time::timeout(Duration::from_secs(wait), self.until_ended(&caller.org.id, id))
            .await
            .unwrap_or(Ok(()))?;
        let org = caller.org.id.clone();
        let id = id.to_owned();
        let vault = self.host.vault.clone();
        let read = move |db: &Connection| {
            let record = records::find(db, &org, &id)?;
            record.content(db, &vault).map(|content| (record, content))
        };
        let (record, content) = self.host.ledger.read(read.clone()).await?;
        if !record.run.zero_data_retention || content == RunContent::default() {
            return Ok(record.with(content));
        }
        if caller.require(Need::Manage).is_err() {
            return Ok(record.with(RunContent::default()));
        }
        let take = move |db: &Connection| {
            let (record, content) = read(db)?;
            record.forget_content(db).map(|()| record.with(content))
        };
        Ok(self.host.ledger.write_even_if_full("run_read", take).await?)
    }

    /// Newest first, and without their content.
    pub async fn list(
        &self,
        caller: &Caller,
        RunFilter { status, workflow, limit, after }: RunFilter,
    ) -> Result<Vec<Run>> {
        let org = caller.org.id.clone();
        let page = i64::try_from(limits::page(limit)?).unwrap_or(-1);
        let read = move |db: &Connection| {
            after.iter().try_for_each(|id| records::find(db, &org, id).map(drop))?;
            let condition = "org = ? AND coalesce(rowid < (SELECT rowid FROM runs WHERE id = ?), 1) \
                             AND (?3 IS NULL OR record ->> '$.run.status' = ?3) \
                             AND (?4 IS NULL OR record ->> '$.run.workflow' = ?4) ORDER BY rowid DESC LIMIT ?5";
            records::select(db, condition, (org.as_str(), after, status.as_ref().map(wire_name), workflow, page))
        };
        Ok(self.host.ledger.read(read).await?.into_iter().map(|record| record.with(RunContent::default())).collect())
    }

    /// Returns once it has ended, which it may have done already. That does not use up a zero-retention run's output.
    pub async fn cancel(&self, caller: &Caller, id: &str) -> Result<Run> {
        self.journal(&caller.org.id, id).iter().for_each(|journal| journal.cancel.cancel());
        self.until_ended(&caller.org.id, id).await?;
        let org = caller.org.id.clone();
        let id = id.to_owned();
        Ok(self.host.ledger.read(move |db| records::find(db, &org, &id)).await?.with(RunContent::default()))
    }

    /// Those after `after`, up to the run's end.
    pub async fn events(
        &self,
        caller: &Caller,
        id: &str,
        after: u64,
    ) -> Result<impl Stream<Item = Result<RunEvent>> + use<>> {
        let host = self.host.clone();
        let progress = self.journal(&caller.org.id, id).map(|journal| journal.progress.subscribe());
        let org = caller.org.id.clone();
        let id = id.to_owned();
        let find = move |db: &Connection| records::find(db, &org, &id);
        if self.host.ledger.read(find.clone()).await?.run.zero_data_retention {
            caller.require(Need::Manage)?;
        }
        let batches = stream::try_unfold((after, progress), move |(after, mut progress)| {
            let (host, find, vault) = (host.clone(), find.clone(), host.vault.clone());
            async move {
                let is_going = progress.as_mut().is_some_and(|progress| !*progress.borrow_and_update());
                let batch = host.ledger.read(move |db| find(db)?.events_after(db, &vault, after, BATCH)).await?;
                if batch.is_empty() {
                    let Some(changes) = progress.as_mut().filter(|_| is_going) else { return Ok::<_, Error>(None) };
                    changes.changed().await.map_err(Error::internal)?;
                }
                let after = batch.last().map_or(after, |last| last.id);
                Ok(Some((stream::iter(batch.into_iter().map(Ok)), (after, progress))))
            }
        });
        Ok(batches.try_flatten())
    }
}
