//! Reading receipts, one or many.

use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use mayfly_types::{Code, Error, OrgId, Receipt, ReceiptFilter, Result, SandboxId, limits, metadata_filter};

use crate::records;
use crate::service::{Sandboxes, no_such_sandbox};

/// Rows read at a time, so that a long list costs neither memory nor a long hold on the ledger.
const BATCH: u32 = 200;

impl Sandboxes {
    pub async fn receipt(&self, org: &OrgId, id: &SandboxId) -> Result<Receipt> {
        let (org, id) = (org.clone(), id.clone());
        let read = move |db: &_| {
            let row = records::find(db, id.as_str())?.filter(|row| row.org == org);
            let receipt = row.ok_or_else(|| no_such_sandbox(id.as_str()))?.receipt(db)?;
            Ok(receipt
                .ok_or_else(|| Code::NotFound.with(format!("sandbox {id} has no receipt, because it has not ended")))?)
        };
        Ok(self.host.ledger.read(read).await?)
    }

    /// In the order of ending.
    pub async fn receipts(
        &self,
        org: &OrgId,
        filter: ReceiptFilter,
    ) -> Result<impl Stream<Item = Result<Receipt>> + use<>> {
        let wanted = metadata_filter(&filter.metadata)?;
        filter.limit.map(|limit| limits::within("limit", limit, limits::PAGE)).transpose()?;
        let mut from = (filter.since.map_or(i64::MIN, |since| since.as_millisecond()), String::new());
        if let Some(id) = filter.after {
            from = from.max((self.receipt(org, &id.clone().into()).await?.ended_at.as_millisecond(), id));
        }
        let until = filter.until.map_or(i64::MAX, |until| until.as_millisecond());
        let (ledger, org) = (self.host.ledger.clone(), org.clone());
        let batches = stream::try_unfold(from, move |from| {
            let (ledger, org, wanted) = (ledger.clone(), org.clone(), wanted.clone());
            let read = move |db: &_| {
                let (mut receipts, mut next) = (Vec::new(), None);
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
        Ok(batches.try_flatten().take(filter.limit.map_or(usize::MAX, |limit| limit as usize)))
    }
}
