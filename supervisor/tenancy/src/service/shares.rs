//! Sharing a thing with other people. The caller of these has found the thing, and has checked who owns it.

use std::collections::BTreeSet;

use mayfly_ledger::Connection;
use mayfly_types::{EVERYBODY, Result, Shares, limits};
use serde_json::json;

use crate::db::shares;
use crate::model::caller::Caller;
use crate::service::client::UsedShare;
use crate::service::events::Act;
use crate::service::people::present;
use crate::service::tenancy::Tenancy;

impl Tenancy {
    pub async fn shares(&self, thing: String) -> Result<Shares> {
        let people = self.ledger.read(move |db| shares::of_thing(db, &thing)).await?;
        Ok(Shares { people })
    }

    /// Replaces the people with whom a thing is shared.
    pub async fn share(&self, caller: &Caller, thing: String, request: Shares) -> Result<Shares> {
        limits::at_most("people", request.people.len(), limits::SHARES_PER_THING, "entries")?;
        let act = Act::by(caller, self.now());
        let replace = move |db: &Connection| {
            let mut people = BTreeSet::new();
            for name in request.people {
                people.insert(if name == EVERYBODY { name } else { present(db, &act.org, &name)?.name });
            }
            shares::replace(db, &act.org, &thing, &people)?;
            act.record(db, "shares.changed", &thing, json!({"people": people}))?;
            Ok(Shares { people: people.into_iter().collect() })
        };
        let ledger = self.ledger.clone();
        let changes = self.share_changes.clone();
        // A change that commits must be announced, even if its client has left.
        mayfly_util::detached(async move {
            let shares = ledger.write_even_if_full("shares", replace).await?;
            changes.send_replace(());
            Ok(shares)
        })
        .await
    }

    /// Completes when a share has been taken away.
    pub async fn share_ended(&self, share: UsedShare) {
        let mut changes = self.share_changes.subscribe();
        loop {
            match self.shares(share.thing.clone()).await {
                Ok(Shares { people }) => {
                    if !people.iter().any(|name| *name == share.person || name == EVERYBODY) {
                        return;
                    }
                }
                Err(error) => tracing::warn!("cannot tell whether {} is still shared: {error}", share.thing),
            }
            if changes.changed().await.is_err() {
                return;
            }
        }
    }
}
