//! An organization's prepaid credits.

use mayfly_ledger::Connection;
use mayfly_tenancy::events::Act;
use mayfly_tenancy::{Caller, IdempotencyKey};
use mayfly_types::{AddCredits, Credits, Posting, Result};
use serde_json::json;

use crate::db::credits;
use crate::service::front::Runs;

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
        let org = self.tenancy.org_for(caller, org).await?.id;
        Ok(self.context.ledger.read(move |db| credits::balance(db, &org)).await?)
    }

    /// Lists an organization's postings, oldest first.
    pub async fn postings(&self, caller: &Caller, org: Option<String>) -> Result<Vec<Posting>> {
        let org = self.tenancy.org_for(caller, org).await?.id;
        Ok(self.context.ledger.read(move |db| credits::postings(db, &org)).await?)
    }
}
