//! The log of who did what. An event commits together with the change that it tells of, and is never altered.

use futures_util::stream::{self, PollNext};
use futures_util::{Stream, StreamExt, TryStreamExt};
use jiff::Timestamp;
use mayfly_ledger::{Connection, Ledger, Result};
use mayfly_types::{Error, Event, KeyId, LatestEventFilter, NamedEvent, OrgId, limits};
use serde_json::Value;
use tokio::sync::watch;

use crate::db::events::{self, NewEvent};
use crate::model::caller::Caller;
use crate::service::feeds::Latest;
use crate::service::tenancy::Tenancy;

const DEFAULT_LATEST: u64 = 100;
const MOST_LATEST: u64 = 1000;

/// Checks a search of the log, and gives the size of its page.
pub fn latest_limit(filter: &LatestEventFilter) -> Result<u64, Error> {
    let limit = filter.limit.unwrap_or(DEFAULT_LATEST);
    limits::within("limit", limit, 1..=MOST_LATEST)?;
    limits::text("search", filter.search.as_deref().unwrap_or_default(), limits::RESOURCE_NAME_BYTES)?;
    Ok(limit)
}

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
    org: OrgId,
    after: u64,
    subject: Option<String>,
    /// Without a feed, the reader stops at the end of the log.
    feed: Option<watch::Receiver<Latest>>,
}

impl Cursor {
    fn into_stream(self) -> impl Stream<Item = Result<Event, Error>> {
        let pages = stream::try_unfold(self, |mut cursor| async move {
            let Some(mut page) = cursor.next_page().await? else { return Ok::<_, Error>(None) };
            if let Some(subject) = &cursor.subject {
                page.retain(|event| event.subject == *subject);
            }
            Ok(Some((stream::iter(page.into_iter().map(Ok)), cursor)))
        });
        pages.try_flatten()
    }

    /// Gives the next events, or `None` at the end.
    async fn next_page(&mut self) -> Result<Option<Vec<Event>>, Error> {
        let after = self.after;
        let mut newest = None;
        if let Some(feed) = &mut self.feed {
            let latest = feed.wait_for(|latest| latest.newest > after).await.map_err(Error::internal)?;
            if latest.events.first().is_some_and(|first| first.id <= after + 1) {
                self.after = latest.newest;
                return Ok(Some(latest.events.iter().filter(|event| event.id > after).cloned().collect()));
            }
            newest = Some(latest.newest);
        }

        let org = self.org.clone();
        let page = self.ledger.read_for(&self.org, move |db| events::page(db, &org, after)).await?;
        // A follower finds no page if the events up to the newest have been deleted for their age.
        let Some(reached) = page.last().map(|last| last.id).or(newest) else { return Ok(None) };
        self.after = reached;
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

    /// Gives one page of an organization's events, newest first.
    pub async fn latest_events(&self, caller: &Caller, filter: LatestEventFilter) -> Result<Vec<NamedEvent>, Error> {
        let org = self.org_for(caller, filter.org.clone()).await?.id;
        let limit = latest_limit(&filter)?;
        let search = filter.search.unwrap_or_default();
        let before = filter.before.unwrap_or(u64::MAX);

        // A search may read the whole log, so it waits its turn as a report does.
        let read = move |db: &Connection| events::latest(db, &org, before, &search, limit);
        Ok(self.ledger.report(&caller.org.id, read).await?)
    }

    /// Streams an organization's events after `after`, in order, up to the newest.
    pub fn events(
        &self,
        org: OrgId,
        after: u64,
        subject: Option<String>,
    ) -> impl Stream<Item = Result<Event, Error>> + use<> {
        Cursor { ledger: self.ledger.clone(), org, after, subject, feed: None }.into_stream()
    }

    /// Streams an organization's events after `after` as they come. The stream ends in an error when the caller's key does.
    pub fn follow_events(
        &self,
        caller: &Caller,
        org: OrgId,
        after: u64,
        subject: Option<String>,
    ) -> Result<impl Stream<Item = Result<Event, Error>> + use<>, Error> {
        let feed = Some(self.feeds.follow(&org)?);
        let events = Cursor { ledger: self.ledger.clone(), org, after, subject, feed }.into_stream();
        let key_ended = stream::once(self.key_ended(&caller.key)).map(Err);
        Ok(stream::select_with_strategy(key_ended, events, |_: &mut ()| PollNext::Left))
    }
}
