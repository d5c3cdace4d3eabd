//! Carries out the control planes' orders. Each is safe to repeat, and stays on their list until it is reported done.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use mayfly_catalog::{Catalog, Class, Item, Standing, State, kind};
use mayfly_ledger::{Connection, resource};
use mayfly_types::{Code, Error, Reference, Result, SandboxId};
use mayfly_util::lock;

use crate::db::membership::{is_foreign, set_foreign};
use crate::member::state::{Begun, Member};
use crate::protocol::calls::{Fetch, Fetched, Order, Parcel, Task};

/// How long an order that has failed is left alone.
const RETRY_PAUSE: Duration = Duration::from_secs(5);

impl Begun {
    fn is_done(&self) -> bool {
        self.outcome.peek().is_some_and(Result::is_ok)
    }

    fn has_failed(&self) -> bool {
        self.outcome.peek().is_some_and(Result::is_err)
    }

    fn is_due_again(&self) -> bool {
        self.has_failed() && self.at.elapsed() >= RETRY_PAUSE
    }
}

impl Member {
    pub(crate) fn done_orders(&self) -> Vec<i64> {
        lock(&self.orders).iter().filter(|(_, begun)| begun.is_done()).map(|(id, _)| *id).collect()
    }

    pub(crate) fn failed_orders(&self) -> Vec<i64> {
        lock(&self.orders).iter().filter(|(_, begun)| begun.has_failed()).map(|(id, _)| *id).collect()
    }

    /// Begins those of the waiting orders that are new, or have failed a while ago.
    pub(crate) fn take_orders(self: &Arc<Self>, waiting: Vec<Order>) {
        let mut begun = lock(&self.orders);
        begun.retain(|id, known| !known.is_due_again() && waiting.iter().any(|order| order.id == *id));
        for order in waiting {
            begun.entry(order.id).or_insert_with(|| self.begin(order));
        }
    }

    fn begin(self: &Arc<Self>, Order { subject, task, .. }: Order) -> Begun {
        let member = self.clone();
        let id = subject.clone();
        let work = async move {
            let _only_order = member.lock_per_subject.lock(&id).await;
            member.carry_out(&id, task).await.inspect_err(|error| tracing::warn!("an order about {id} failed: {error}"))
        };
        let outcome = work.boxed().shared();

        let member = self.clone();
        let watched = outcome.clone();
        tokio::spawn(async move {
            if watched.await.is_ok() {
                member.order_ended.notify_one();
            }
        });
        Begun { subject, at: Instant::now(), outcome }
    }

    /// Waits for the orders about these subjects that have been begun.
    pub(crate) async fn await_orders(&self, subjects: &[String]) -> Result<()> {
        let wanted = |begun: &Begun| subjects.contains(&begun.subject).then(|| begun.outcome.clone());
        let outcomes: Vec<_> = lock(&self.orders).values().filter_map(wanted).collect();
        futures_util::future::try_join_all(outcomes).await.map(drop)
    }

    async fn carry_out(&self, subject: &str, task: Task) -> Result<()> {
        let sandboxes = &self.parts.sandboxes;
        let sandbox = SandboxId::from(subject.to_owned());
        let is_sandbox = Reference::of_sandbox(subject) == Reference::Id;
        match task {
            Task::Adopt { wake, .. } if is_sandbox => self.adopt_sandbox(sandbox, wake).await,
            Task::Adopt { has_source, .. } => self.take_in(subject, Standing::Owner { has_source }).await,
            Task::Copy => self.take_in(subject, Standing::Copy).await,
            Task::Forget if is_sandbox => {
                self.mark_foreign(subject).await?;
                sandboxes.give_up(&sandbox).await
            }
            Task::Forget => self.forget_item(subject).await,
            Task::Destroy { actor, snapshots } => {
                sandboxes.destroy_as_ordered(&sandbox, actor, snapshots).await;
                Ok(())
            }
            Task::Hibernate => sandboxes.hibernate_as_ordered(&sandbox).await,
            Task::Freeze => sandboxes.freeze_volume(subject).await,
            Task::Discard => match self.ready_item(subject).await? {
                Some(cache) => self.parts.catalog.discard_cache(cache).await,
                None => Ok(()),
            },
            Task::Thaw => self.thaw(subject).await,
            Task::Keep | Task::Unknown => {
                Err(Code::Unsupported.with("this host's release does not know the order: update it"))
            }
            Task::Touch => {
                let catalog = self.parts.catalog.clone();
                let id = subject.to_owned();
                Ok(self.parts.ledger.write_even_if_full("touch", move |db| catalog.note_use_elsewhere(db, &id)).await?)
            }
        }
    }

    async fn ready_item(&self, id: &str) -> Result<Option<Item>> {
        let id = id.to_owned();
        Ok(self.parts.ledger.read(move |db| Catalog::ready_item(db, &id)).await?)
    }

    async fn mark_foreign(&self, id: &str) -> Result<()> {
        let id = id.to_owned();
        Ok(self.parts.ledger.write_even_if_full("foreign", move |db| set_foreign(db, &id, true)).await?)
    }

    async fn forget_item(&self, id: &str) -> Result<()> {
        self.mark_foreign(id).await?;
        let ledger = &self.parts.ledger;
        if let Some(item) = self.ready_item(id).await? {
            self.parts.sandboxes.give_up_item(item).await?;
        }

        // An earlier deletion may have failed, and still be due to release what is in the bucket.
        let holder = id.to_owned();
        let left = ledger.read(move |db| resource::open(db, &holder)).await?;
        if left.iter().any(|row| row.resource.kind == kind::SHARED_STATE) {
            return Err(Code::Draining.with(format!("{id} is still being deleted")));
        }
        self.parts.sandboxes.forget_usage(id.into()).await
    }

    async fn adopt_sandbox(&self, id: SandboxId, wake: bool) -> Result<()> {
        let sandboxes = self.parts.sandboxes.clone();
        let wanted = id.clone();
        let look =
            move |db: &Connection| Ok(sandboxes.describe(db, &wanted)?.is_some() && !is_foreign(db, wanted.as_str())?);
        if !self.parts.ledger.read(look).await? {
            self.take_in(id.as_str(), Standing::Owner { has_source: true }).await?;
        }

        // It has moved either way, and its next use tries again to wake it.
        if wake && let Err(error) = self.parts.sandboxes.wake_as_ordered(&id).await {
            tracing::warn!("{error}");
        }
        Ok(())
    }

    async fn thaw(&self, id: &str) -> Result<()> {
        let Some(volume) = self.ready_item(id).await?.filter(Item::is_frozen) else { return Ok(()) };
        let _claim = self.parts.link.claim_volume(volume.org, volume.id).await?;
        self.parts.catalog.thaw_volume(id).await
    }

    async fn adopt_volume(&self, volume: Item, parcel: Parcel) -> Result<()> {
        let id = volume.id.clone();
        let marked = id.clone();
        // Of a volume of its own that is not ready, the host would tell the fleet that it has been deleted.
        let mark = move |db: &Connection, state| set_foreign(db, &marked, state != State::Ready);
        let source = self.parts.shared_states.open(parcel)?;
        self.parts.sandboxes.take_in_volume(volume, &source, mark).await?;

        // It has moved either way, and the control planes order the thaw again.
        if let Err(error) = self.thaw(&id).await {
            tracing::warn!("volume {id} has arrived, and cannot be used yet: {error}");
        }
        Ok(())
    }

    /// Fetches something from the bucket and records it. There is nothing to do if it has been deleted meanwhile.
    async fn take_in(&self, subject: &str, standing: Standing) -> Result<()> {
        let parts = &self.parts;
        let Some(Fetched { portable, parcel }) = parts.link.control.call(&Fetch { subject: subject.into() }).await?
        else {
            return Ok(());
        };
        if portable.saved.item.class == Class::Volume {
            return self.adopt_volume(portable.saved.item, parcel).await;
        }
        if standing != Standing::Copy {
            parts.catalog.require_durable("what other hosts have had")?;
        }
        let writing = parts.catalog.writing(&portable.saved.item.org);
        let files = portable.saved.files();
        parts.catalog.pin_unnamed(&writing.hold, &files).await;
        let is_here = self.ready_item(&portable.saved.item.id).await?.is_some();
        if !is_here {
            let source = parts.shared_states.open(parcel)?;
            parts.catalog.fetch_to_take_in(&writing.hold, &portable.saved.item, &source).await?;
        }

        let id = subject.to_owned();
        let item = portable.saved.item.id.clone();
        let mark = move |db: &Connection| {
            if is_here && Catalog::ready_item(db, &item)?.is_none() {
                return Err(Error::internal("this host's copy of it has just been deleted").into());
            }
            set_foreign(db, &id, standing == Standing::Copy)
        };
        parts.sandboxes.take_in(portable, standing, mark).await
    }
}
