//! Warns of what is about to expire, and deletes what has. Downtime and a wrong clock take nothing from the notice.

use std::sync::Arc;
use std::time::{Duration, Instant};

use mayfly_ledger::{Connection, set_setting};
use mayfly_tenancy::events::Act;
use mayfly_types::{Error, Result};
use mayfly_util::lock;
use serde_json::json;

use crate::db::items;
use crate::model::item::{Class, Item};
use crate::model::term::{Amended, Due};
use crate::model::watch::{Gap, Look, Watch};
use crate::service::catalog::Catalog;

const WATCH_SETTING: &str = "expiry_watch";

/// Gives every item back the notice that it lost in a gap.
fn make_up_for(db: &Connection, gap: Gap, notice: Duration) -> mayfly_ledger::Result<()> {
    for mut item in items::ready(db, None)? {
        let amended = item.term.make_up_for(gap, notice);
        if amended != Amended::No {
            item.update(db)?;
        }
        if amended == Amended::WithWarning {
            item.log(db, &Act::by_supervisor(item.org.clone(), gap.to), "expiring", json!({}))?;
        }
    }
    Ok(())
}

impl Catalog {
    fn notice(&self) -> Duration {
        Duration::from_secs(self.config.expiry_warning_seconds)
    }

    /// Records that the host is watching over expiries now, and makes up for any gap since it last was.
    pub async fn keep_watch(&self) -> Result<()> {
        let last_look = *lock(&self.last_look);
        let earlier = match last_look {
            Some(look) => Some(look.watch),
            None => self.stored_watch().await?,
        };
        let now = self.now();
        let at = Instant::now();
        let gap = match last_look {
            Some(look) => look.gap_until(now, at),
            None => Some(Gap { from: earlier.map(|watch| watch.until), to: now }),
        };

        let notice = self.notice();
        let watch = Watch::after(earlier, now, gap, notice);
        let record = move |db: &Connection| {
            if let Some(gap) = gap {
                make_up_for(db, gap, notice)?;
            }
            set_setting(db, WATCH_SETTING, &json!(watch).to_string())
        };
        self.ledger.write_even_if_full("watch.expiry", record).await?;
        *lock(&self.last_look) = Some(Look { watch, at });
        Ok(())
    }

    async fn stored_watch(&self) -> Result<Option<Watch>> {
        let Some(text) = self.ledger.setting(WATCH_SETTING).await? else { return Ok(None) };
        serde_json::from_str(&text).map_err(Error::internal)
    }

    /// Tells whether records may be deleted for their age. They may not just after a long gap in the watch.
    pub fn may_delete_old_records(&self) -> bool {
        let Some(look) = *lock(&self.last_look) else { return false };
        let now = self.now();
        self.may_delete() && look.gap_until(now, Instant::now()).is_none() && look.watch.records_held_until <= now
    }

    /// Tells whether an item's time is over and its notice has been given, whether or not it is in use.
    pub fn has_expired(&self, item: &Item) -> bool {
        let Some(look) = *lock(&self.last_look) else { return false };
        let now = self.now();
        let is_watched = look.gap_until(now, Instant::now()).is_none();
        self.may_delete() && is_watched && matches!(item.term.due(now, self.notice(), false), Some(Due::Expiry))
    }

    /// Warns of what is about to expire, and deletes what has.
    ///
    /// Gives the hibernated sandboxes that have expired, which the caller must end, and the first failure.
    pub async fn expire(self: &Arc<Self>, is_in_use: impl Fn(&Item) -> bool) -> (Vec<Item>, Result<()>) {
        let now = self.now();
        let notice = self.notice();
        let mut hibernated = Vec::new();
        let mut outcome = Ok(());
        let watched = self.keep_watch().await;
        let items = match watched.and(self.items(None).await) {
            Ok(items) => items,
            Err(error) => return (hibernated, Err(error)),
        };
        for item in items {
            let act = Act::by_supervisor(item.org.clone(), now);
            let id = item.id.clone();
            // A volume's time does not run while it is attached, and nor does it expire at a set time.
            let is_attached = item.class == Class::Volume && item.term.since.is_none();
            match item.term.due(now, notice, is_attached || is_in_use(&item)) {
                Some(Due::Warning(at)) => {
                    let warn = move |db: &Connection| {
                        items::amend(db, &id, |item| item.term.warn_of(at))?;
                        item.log(db, &act, "expiring", json!({}))
                    };
                    outcome = outcome.and(self.ledger.write_even_if_full("warning", warn).await.map_err(Into::into));
                }
                Some(Due::Expiry) if !self.may_delete() => {}
                // The database is deleted as a whole, once `has_expired` says so.
                Some(Due::Expiry) if item.class == Class::Volume && item.database.is_some() => {}
                Some(Due::Expiry) if item.class == Class::Hibernated => hibernated.push(item),
                Some(Due::Expiry) => {
                    let is_unchanged = move |now: &Item| now.term == item.term && now.used_at == item.used_at;
                    outcome = outcome.and(self.remove(&id, act, "expired", is_unchanged).await);
                }
                None => {}
            }
        }
        (hibernated, outcome)
    }
}
