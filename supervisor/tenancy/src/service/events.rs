//! The log of who did what. An event commits together with the change that it tells of, and is never altered.

use futures_util::{Stream, TryStreamExt, stream};
use jiff::Timestamp;
use mayfly_ledger::{Connection, Ledger, Result};
use mayfly_types::{Error, Event, KeyId, OrgId};
use serde_json::Value;
use tokio::sync::watch;

use crate::db::events::{self, NewEvent};
use crate::model::caller::Caller;
use crate::service::tenancy::Tenancy;

/// The most events that are read from the ledger at once.
const PAGE: u32 = 500;

/// Who is acting, for which organization, and when.
#[derive(Debug, Clone)]
pub struct Act {
    pub org: OrgId,
    /// `None` is the supervisor.
    pub actor: Option<KeyId>,
    pub at: Timestamp,
}

impl Act {
    pub fn by(caller: &Caller, at: Timestamp) -> Self {
        Self { org: caller.org.id.clone(), actor: Some(caller.key.id.clone()), at }
    }

    pub fn by_supervisor(org: OrgId, at: Timestamp) -> Self {
        Self { org, actor: None, at }
    }

    /// Adds an event to the log of the actor's own organization.
    pub fn record(&self, db: &Connection, action: &str, subject: &str, detail: Value) -> Result<()> {
        self.record_in(db, &self.org, action, subject, detail)
    }

    /// Adds an event to the log of `org`, which need not be the actor's own.
    pub fn record_in(&self, db: &Connection, org: &OrgId, action: &str, subject: &str, detail: Value) -> Result<()> {
        events::insert(db, NewEvent { org, at: self.at, actor: self.actor.as_ref(), action, subject, detail })
    }
}

/// A reader's place in an organization's log.
struct Cursor {
    ledger: Ledger,
    commits: watch::Receiver<()>,
    org: OrgId,
    after: u64,
    subject: Option<String>,
    follow: bool,
}

impl Cursor {
    /// Gives the next events, of which there may be none yet, or `None` at the end.
    async fn next_page(&mut self) -> Result<Option<Vec<Event>>, Error> {
        // This comes before the read, so that no commit after the read is missed.
        self.commits.mark_unchanged();
        let org = self.org.clone();
        let after = self.after;
        let mut page = self.ledger.read(move |db| events::page(db, &org, after, PAGE)).await?;
        let Some(last) = page.last() else {
            let may_have_more = self.follow && self.commits.changed().await.is_ok();
            return Ok(may_have_more.then(Vec::new));
        };
        self.after = last.id;
        if let Some(subject) = &self.subject {
            page.retain(|event| event.subject == *subject);
        }
        Ok(Some(page))
    }
}

impl Tenancy {
    /// Records an event for something that is done outside the ledger.
    pub async fn log(
        &self,
        caller: &Caller,
        action: &'static str,
        subject: &'static str,
        detail: Value,
    ) -> Result<(), Error> {
        let act = Act::by(caller, self.now());
        self.ledger.write_even_if_full("event", move |db| act.record(db, action, subject, detail)).await?;
        Ok(())
    }

    /// Streams an organization's events after `after`, in order. With `follow`, the stream never ends.
    pub fn events(
        &self,
        org: OrgId,
        after: u64,
        subject: Option<String>,
        follow: bool,
    ) -> impl Stream<Item = Result<Event, Error>> + use<> {
        let cursor =
            Cursor { ledger: self.ledger.clone(), commits: self.ledger.commits(), org, after, subject, follow };
        let pages = stream::try_unfold(cursor, |mut cursor| async move {
            let Some(page) = cursor.next_page().await? else { return Ok::<_, Error>(None) };
            let events = stream::iter(page.into_iter().map(Ok));
            Ok(Some((events, cursor)))
        });
        pages.try_flatten()
    }
}
