//! Passes new events on to those who follow them.
//!
//! One task reads the ledger after a commit, however many followers there are. A follower is woken only by an event of
//! its own organization.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use mayfly_ledger::{Connection, Ledger};
use mayfly_types::{Code, Event, OrgId, Result, limits};
use mayfly_util::lock;
use tokio::sync::{Notify, watch};

use crate::db::events::{self, PAGE};

const RETRY_PAUSE: Duration = Duration::from_secs(1);

/// The end of an organization's log.
#[derive(Default)]
pub struct Latest {
    /// The id of its newest event.
    pub newest: u64,
    /// The events that lead up to that one. A follower who is further behind reads the ledger.
    pub events: Vec<Event>,
}

#[derive(Default)]
struct Followed {
    by_org: HashMap<OrgId, watch::Sender<Latest>>,
    has_task: bool,
}

pub struct Feeds {
    ledger: Ledger,
    followed: Mutex<Followed>,
    /// Has the task look at once, for an organization that has got its first follower.
    added: Notify,
}

impl Feeds {
    pub fn new(ledger: Ledger) -> Arc<Self> {
        Arc::new(Self { ledger, followed: Mutex::default(), added: Notify::new() })
    }

    pub fn follow(self: &Arc<Self>, org: &OrgId) -> Result<watch::Receiver<Latest>> {
        let mut followed = lock(&self.followed);
        let feed = followed.by_org.entry(org.clone()).or_insert_with(|| {
            self.added.notify_one();
            watch::Sender::default()
        });
        if feed.receiver_count() >= limits::FOLLOWERS_PER_ORG {
            let why = format!("{} clients follow the organization's events already", limits::FOLLOWERS_PER_ORG);
            return Err(Code::TooManyCalls.with(why));
        }
        let receiver = feed.subscribe();

        if !followed.has_task {
            followed.has_task = true;
            tokio::spawn(self.clone().run());
        }
        Ok(receiver)
    }

    /// Keeps the feeds up to date until nobody follows any.
    async fn run(self: Arc<Self>) {
        let mut commits = self.ledger.commits();
        while let Some(known) = self.newest_known() {
            // This comes before the read, so that no commit after the read is missed.
            commits.mark_unchanged();
            match self.ledger.read(move |db| read_news(db, &known)).await {
                Ok(news) => self.publish(news),
                Err(error) => {
                    tracing::error!("cannot read new events: {error}");
                    tokio::time::sleep(RETRY_PAUSE).await;
                    continue;
                }
            }
            tokio::select! {
                Ok(()) = commits.changed() => {}
                () = self.added.notified() => {}
            }
        }
    }

    /// Gives the newest event of each feed that has followers. If none has, the task must end.
    fn newest_known(&self) -> Option<HashMap<OrgId, u64>> {
        let mut followed = lock(&self.followed);
        followed.by_org.retain(|_, feed| feed.receiver_count() > 0);
        followed.has_task = !followed.by_org.is_empty();
        let known = followed.by_org.iter().map(|(org, feed)| (org.clone(), feed.borrow().newest));
        followed.has_task.then(|| known.collect())
    }

    fn publish(&self, news: HashMap<OrgId, Latest>) {
        let followed = lock(&self.followed);
        for (org, latest) in news {
            if let Some(feed) = followed.by_org.get(&org) {
                feed.send_replace(latest);
            }
        }
    }
}

/// Reads the end of each log that has grown past what is `known` of it.
fn read_news(db: &Connection, known: &HashMap<OrgId, u64>) -> mayfly_ledger::Result<HashMap<OrgId, Latest>> {
    let mut news = HashMap::new();
    for (org, known_newest) in known {
        let newest = events::newest_id(db, org)?;
        if newest > *known_newest {
            let after = newest.saturating_sub(PAGE.into()).max(*known_newest);
            news.insert(org.clone(), Latest { newest, events: events::page(db, org, after)? });
        }
    }
    Ok(news)
}
