//! Reading receipts, one or many.

use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use mayfly_tenancy::Caller;
use mayfly_types::{Code, Error, Receipt, ReceiptFilter, Result, SandboxId, limits, metadata_filter};
use mayfly_util::lock;

use crate::db::sandboxes as records;
use crate::service::front::{Sandboxes, is_visible, no_such_sandbox};

/// Rows read at a time, so that a long list costs neither memory nor a long hold on the ledger.
const BATCH: u32 = 200;

impl Sandboxes {
    pub async fn receipt(&self, caller: &Caller, id: &SandboxId) -> Result<Receipt> {
        // An ending that the ledger could not take is still reported.
        let unrecorded = self.entry(id.as_str()).and_then(|entry| {
            let published = lock(&entry.published);
            let (mut ending, at) = published.ending.clone()?;
            ending.notes.extend(published.ledger_fault.as_ref().map(Error::to_string));
            Some((ending, at))
        });
        let caller = caller.clone();
        let id = id.clone();
        let read = move |db: &_| {
            let row = records::find(db, id.as_str())?.filter(|row| is_visible(&caller, &row.org, &id));
            let mut row = row.ok_or_else(|| no_such_sandbox(id.as_str()))?;
            row.ending = row.ending.or(unrecorded);
            let unended = || Code::NotFound.with(format!("sandbox {id} has no receipt, because it has not ended"));
            Ok(row.receipt(db)?.ok_or_else(unended)?)
        };
        Ok(self.host.ledger.read(read).await?)
    }

    /// In the order of ending.
    pub async fn receipts(
        &self,
        caller: &Caller,
        filter: ReceiptFilter,
    ) -> Result<impl Stream<Item = Result<Receipt>> + use<>> {
        let wanted = metadata_filter(&filter.metadata)?;
        let page = limits::page(filter.limit)?;
        let mut from = (filter.since.map_or(i64::MIN, |since| since.as_millisecond()), String::new());
        if let Some(id) = filter.after {
            from = from.max((self.receipt(caller, &id.clone().into()).await?.ended_at.as_millisecond(), id));
        }
        let until = filter.until.map_or(i64::MAX, |until| until.as_millisecond());
        let ledger = self.host.ledger.clone();
        let org = caller.org.id.clone();
        let batches = stream::try_unfold(from, move |from| {
            let ledger = ledger.clone();
            let org = org.clone();
            let wanted = wanted.clone();
            let read = move |db: &_| {
                let mut receipts = Vec::new();
                let mut next = None;
                for row in records::ended(db, &org, &from, until, BATCH)? {
                    let sandbox = &row.record.sandbox;
                    next = row.ending.as_ref().map(|(_, at)| (at.as_millisecond(), sandbox.id.to_string()));
                    if wanted.iter().all(|(key, value)| sandbox.metadata.get(key) == Some(value)) {
                        receipts.extend(row.receipt(db)?.map(Ok));
                    }
                }
                Ok(next.map(|next| (stream::iter(receipts), next)))
            };
            async move { ledger.read(read).await.map_err(Error::from) }
        });
        Ok(batches.try_flatten().take(page))
    }
}
