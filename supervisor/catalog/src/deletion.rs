//! Deleting snapshots, volumes and templates, on request or when they expire. Either way their resources go by the one release.

use std::sync::Arc;
use std::time::Duration;

use mayfly_ledger::Connection;
use mayfly_ledger::resource::{self, Left};
use mayfly_tenancy::events::Act;
use mayfly_tenancy::{Caller, Need};
use mayfly_types::{Code, Result, wire_name};
use serde_json::json;

use crate::catalogue::{self, Class, Item, State, by_id, find, select};
use crate::term::Due;
use crate::{Catalog, attachments, kind};
use mayfly_util::detached;

impl Catalog {
    /// Returns once all that it occupied is confirmed gone. `abandon` gives up on its objects in the bucket.
    pub async fn delete(self: &Arc<Self>, caller: &Caller, class: Class, name: &str, abandon: bool) -> Result<()> {
        if abandon {
            caller.require(Need::Administer)?;
        }
        // One whose deletion has failed is found too, so that asking again tries again.
        let act = Act::by(caller, self.now());
        let name = name.to_owned();
        let (org, condition) = (act.org.clone(), "org = ? AND kind = ? AND name = ? AND state = 'deleting'");
        let look = move |db: &Connection| {
            find(db, &org, class, &name)
                .or_else(|absent| select(db, condition, (org.as_str(), wire_name(&class), &name))?.pop().ok_or(absent))
        };
        let catalog = self.clone();
        let id = self.ledger.read(look).await?.id;
        detached(async move {
            let outcome = catalog.remove(&id, act.clone(), "requested", |_| true).await;
            if outcome.is_ok() || !abandon {
                return outcome;
            }
            let holder = id.clone();
            let actor = act.clone();
            let give_up = move |db: &Connection| {
                let mut remote =
                    resource::open(db, &holder)?.into_iter().filter(|row| row.resource.kind == kind::REMOTE_OBJECT);
                remote.try_for_each(|row| {
                    resource::abandon(db, &holder, &row.resource, "abandoned", actor.at)?;
                    actor.record(db, "resource.abandoned", &holder, json!({"name": row.resource.name}))
                })
            };
            catalog.ledger.write_even_if_full("abandon", give_up).await?;
            catalog.remove(&id, act, "requested", |_| true).await
        })
        .await
    }

    /// `still` is asked in the commit that decides it.
    async fn remove(
        self: &Arc<Self>,
        id: &str,
        act: Act,
        reason: &'static str,
        still: impl FnOnce(&Item) -> bool + Send + 'static,
    ) -> Result<()> {
        let _turn = self.turns.lock(id).await;
        let wanted = id.to_owned();
        let mark = move |db: &Connection| {
            let Some(mut item) = by_id(db, &wanted)?.filter(still) else { return Ok(false) };
            if item.state == State::Ready {
                attachments::require_detached(db, &item)?;
                item.state = State::Deleting;
                item.update(db)?;
                item.log(db, &act, "deleted", json!({"reason": reason}))?;
                if reason == "requested" {
                    Self::roll_back(db, &item)?;
                }
            }
            Ok(true)
        };
        if self.ledger.write_even_if_full("deleting", mark).await? { self.release(id).await } else { Ok(()) }
    }

    /// For an item that is not ready, and whose turn the caller has.
    pub(crate) async fn release(self: &Arc<Self>, id: &str) -> Result<()> {
        let holder = id.to_owned();
        let name = id.to_owned();
        let conclude = move |db: &Connection, _| {
            resource::forget(db, &holder)?;
            by_id(db, &holder)?.map_or(Ok(()), |item| item.remove(db))
        };
        if self.kinds().release_all(&self.ledger, id, || self.now(), conclude).await? == Left::Nothing {
            return Ok(());
        }
        let survivors = self.ledger.read(move |db| resource::open(db, &name)).await?.into_iter();
        let causes: Vec<_> =
            survivors.map(|row| format!("{}: {}", row.resource.name, row.error.unwrap_or_default())).collect();
        Err(Code::Draining.with(format!("its deletion will be tried again: not gone: {}", causes.join("; "))))
    }

    /// Finishes what a crash or a failure left half made or half deleted.
    pub async fn release_unfinished(self: &Arc<Self>) -> Result<()> {
        let mut outcome = Ok(());
        for Item { id, .. } in self.ledger.read(|db| select(db, "state != 'ready'", [])).await? {
            let (Some(_turn), again) = (self.turns.try_lock(&id), id.clone()) else { continue };
            if self.ledger.read(move |db| by_id(db, &again)).await?.is_some_and(|item| item.state != State::Ready) {
                outcome = outcome.and(self.release(&id).await);
            }
        }
        outcome
    }

    /// Warns of what is about to expire, and deletes what has. Gives the sleepers that have: their sandboxes must end.
    pub async fn expire(self: &Arc<Self>, is_in_use: impl Fn(&Item) -> bool) -> (Vec<Item>, Result<()>) {
        let now = self.now();
        let notice = Duration::from_secs(self.config.expiry_warning_seconds);
        let mut sleepers = Vec::new();
        let mut outcome = Ok(());
        for item in self.items(None).await.map_err(|error| outcome = Err(error)).unwrap_or_default() {
            let act = Act::by_supervisor(item.org.clone(), now);
            let id = item.id.clone();
            // A volume's time does not run while it is attached, and nor does it expire at a set time.
            let is_attached = item.class == Class::Volume && item.term.since.is_none();
            match item.term.due(now, notice, is_attached || is_in_use(&item)) {
                Some(Due::Warning(at)) => {
                    let warn = move |db: &Connection| {
                        catalogue::amend(db, &id, |item| item.term.warned_of = Some(at))?;
                        item.log(db, &act, "expiring", json!({}))
                    };
                    outcome = outcome.and(self.ledger.write_even_if_full("warning", warn).await.map_err(Into::into));
                }
                Some(Due::Expiry) if !self.may_delete() => {}
                Some(Due::Expiry) if item.class == Class::Hibernated => sleepers.push(item),
                Some(Due::Expiry) => {
                    let is_unchanged = move |now: &Item| now.term == item.term && now.used_at == item.used_at;
                    outcome = outcome.and(self.remove(&id, act, "expired", is_unchanged).await);
                }
                None => {}
            }
        }
        (sleepers, outcome)
    }

    /// For a host that is about to be erased: nothing else would ever remove its objects from the bucket.
    pub async fn delete_remote(self: &Arc<Self>, caller: &Caller) -> Result<()> {
        let mut outcome = Ok(());
        for item in self.items(None).await?.iter().filter(|item| item.class == Class::Snapshot && item.remote.is_some())
        {
            outcome = outcome.and(self.remove(&item.id, Act::by(caller, self.now()), "reset", |_| true).await);
        }
        outcome
    }
}
