//! An organization's prepaid credits.

use futures_util::{Stream, TryStreamExt, stream};
use mayfly_ledger::Connection;
use mayfly_tenancy::events::Act;
use mayfly_tenancy::{Caller, IdempotencyKey, credits};
use mayfly_types::{AddCredits, Credits, Error, Posting, PostingFilter, Result, limits};
use serde_json::json;

use crate::service::front::Runs;

const TRANSACTIONS_PER_READ: u64 = 200;

impl Runs {
    pub async fn add_credits(
        &self,
        caller: &Caller,
        request: AddCredits,
        idempotency_key: IdempotencyKey,
    ) -> Result<Credits> {
        let org = self.tenancy.org_for(caller, request.org).await?.id;
        let act = Act::by(caller, self.context.now());
        let add = move |db: &Connection| {
            credits::grant(db, &org, request.amount_micros, act.at)?;
            act.record_in(db, &org, "credits.added", org.as_str(), json!({"amount_micros": request.amount_micros}))?;
            let balance = credits::balance(db, &org)?;
            idempotency_key.remember(db, balance)
        };
        Ok(self.context.ledger.write("credits", add).await?)
    }

    pub async fn credits(&self, caller: &Caller, org: Option<String>) -> Result<Credits> {
        if self.sandboxes.fleet().is_some() {
            return Err(
                mayfly_types::Code::Unsupported.with("this host is in a fleet, whose address tells the credits")
            );
        }
        let org = self.tenancy.org_for(caller, org).await?.id;
        Ok(self.context.ledger.read(move |db| credits::balance(db, &org)).await?)
    }

    /// Streams one page of an organization's postings, oldest first.
    pub async fn postings(
        &self,
        caller: &Caller,
        filter: PostingFilter,
    ) -> Result<impl Stream<Item = Result<Posting>> + use<>> {
        let org = self.tenancy.org_for(caller, filter.org).await?.id;
        let start = filter.after.unwrap_or(0);
        // Transactions are numbered without gaps.
        let end = start.saturating_add(limits::page(filter.limit)? as u64);
        let ledger = self.context.ledger.clone();
        let batches = stream::try_unfold(start, move |after| {
            let ledger = ledger.clone();
            let org = org.clone();
            async move {
                let count = TRANSACTIONS_PER_READ.min(end - after);
                let batch = ledger.read_for(&org.clone(), move |db| credits::postings(db, &org, after, count)).await?;
                let has_any = !batch.is_empty();
                Ok::<_, Error>(has_any.then(|| (stream::iter(batch.into_iter().map(Ok)), after + count)))
            }
        });
        Ok(batches.try_flatten())
    }
}
