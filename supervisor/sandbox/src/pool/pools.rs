//! The pools of spares. One task keeps each at the size that its demand gives, and gives them up when room is short.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use mayfly_catalog::Pressure;
use mayfly_types::config::Pooling;
use mayfly_types::{Mib, OrgId, Pooled, Shape};
use mayfly_util::lock;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use crate::host::capacity::Capacity;
use crate::host::context::Host;
use crate::host::tasks::Tasks;
use crate::images::library::Images;
use crate::machine::job;
use crate::model::admission::Promised;
use crate::model::demand::{self, Demand};
use crate::pool::spare::{Pattern, Spare};

const ROUND_INTERVAL: Duration = Duration::from_secs(1);
/// If not even this fits beside the spares, they are in the way.
const SMALLEST_SHAPE: Shape = Shape { cpu: 1, memory_mb: Mib(0), disk_mb: Mib(0) };

struct Pool {
    pattern: Pattern,
    demand: Demand,
    spares: Vec<Spare>,
}

/// The spare that is being made.
struct Making {
    pattern: Pattern,
    cancel: CancellationToken,
}

/// What a round finds to do.
struct Review {
    /// The spares that are dead or too many. They have been taken out of their pools.
    surplus: Vec<Spare>,
    /// The pattern of the pool that lacks a spare most.
    lacking: Option<Pattern>,
}

/// Every pool of spares on this host.
pub struct Pools {
    host: Arc<Host>,
    capacity: Arc<Capacity>,
    images: Arc<Images>,
    tasks: Tasks,

    by_key: Mutex<HashMap<String, Pool>>,
    /// Starts the next round early.
    refill: Notify,
    /// This is held while a spare is made or released, so that whoever has it knows of them all.
    tending: tokio::sync::Mutex<()>,
    making: Mutex<Option<Making>>,
    /// The size of each spare, by its holder, until it has been taken or released.
    sizes: Arc<Mutex<HashMap<String, Shape>>>,
}

impl Pools {
    /// Makes empty pools. They stay so until [`Self::start`] is called.
    pub fn new(host: Arc<Host>, capacity: Arc<Capacity>, images: Arc<Images>, tasks: Tasks) -> Self {
        Self {
            host,
            capacity,
            images,
            tasks,
            by_key: Mutex::default(),
            refill: Notify::new(),
            tending: tokio::sync::Mutex::default(),
            making: Mutex::default(),
            sizes: Arc::default(),
        }
    }

    pub fn are_in_use(&self) -> bool {
        !lock(&self.by_key).is_empty() || !lock(&self.sizes).is_empty()
    }

    /// Gives the versions of organizations' templates that have a pool, each with its organization.
    pub fn versions(&self) -> Vec<(OrgId, String)> {
        let mut versions = Vec::new();
        for Pool { pattern, .. } in lock(&self.by_key).values() {
            if let Some(digest) = &pattern.digest {
                versions.push((pattern.org.clone(), format!("{}@{digest}", pattern.template)));
            }
        }
        versions
    }

    /// Describes every spare that waits in a pool.
    pub fn list(&self) -> Vec<Pooled> {
        let mut listed = Vec::new();
        for Pool { pattern, spares, .. } in lock(&self.by_key).values() {
            listed.extend(spares.iter().map(|spare| Pooled {
                holder: spare.holder.clone(),
                org: pattern.org.clone(),
                template: pattern.template.clone(),
                shape: pattern.shape,
                created_at: spare.made_at,
            }));
        }
        listed
    }

    /// Tells whether a sandbox of this shape would fit if the spares were sandboxes too, with twice the reserve of
    /// memory and of disk free.
    pub fn have_room_beside(&self, shape: Shape) -> bool {
        let config = &self.host.config;
        let promised = self.promised_with_spares();
        let Ok(room) = self.capacity.room() else { return false };

        let wanted_free = Mib(config.reserve_memory_mb.0.saturating_mul(2));
        room.memory_available >= wanted_free
            && self.host.disk_pressure.now() == Pressure::Ample
            && self.capacity.require_room(promised, shape).is_ok()
    }

    fn promised_with_spares(&self) -> Promised {
        let promised = self.capacity.promised();
        let being_made = lock(&self.making).as_ref().map(|making| making.pattern.shape);
        lock(&self.sizes).values().copied().chain(being_made).fold(promised, Promised::plus)
    }

    /// Counts a create, and gives it a spare if there is one.
    pub fn take(&self, pattern: Pattern) -> Option<Spare> {
        let config = &self.host.config;
        if config.pool == Pooling::Off {
            return None;
        }

        let mut pools = lock(&self.by_key);
        let entry = pools.entry(pattern.key.clone());
        let pool = entry.or_insert_with(|| Pool { pattern, demand: Demand::default(), spares: Vec::new() });
        pool.demand.count_create(Instant::now(), config.pool_size as usize);

        let spare = pool.spares.pop()?;
        lock(&self.sizes).remove(&spare.holder);
        Some(spare)
    }

    /// Starts a round now. A create calls this when it has finished, so that the next spare does not compete with it.
    pub fn refill(&self) {
        self.refill.notify_one();
    }

    /// Releases the spares of one organization's templates, or all spares. New demand brings them back.
    pub async fn give_up(&self, org: Option<&OrgId>) {
        let is_meant = |pattern: &Pattern| org.is_none_or(|org| pattern.org == *org);
        for pool in lock(&self.by_key).values_mut() {
            if is_meant(&pool.pattern) {
                pool.demand = Demand::default();
            }
        }
        if let Some(making) = &*lock(&self.making)
            && is_meant(&making.pattern)
        {
            making.cancel.cancel();
        }

        let _tending = self.tending.lock().await;
        let mut spares = Vec::new();
        for (_, pool) in lock(&self.by_key).extract_if(|_, pool| is_meant(&pool.pattern)) {
            spares.extend(pool.spares);
        }
        self.release(spares).await;
    }

    /// Releases spares that are in no pool. Each release goes on even if the caller leaves.
    pub async fn release(&self, spares: Vec<Spare>) {
        let mut releases = Vec::new();
        for Spare { holder, .. } in spares {
            let host = self.host.clone();
            let sizes = self.sizes.clone();
            releases.push(self.tasks.spawn(async move {
                job::release(&host, &holder).await;
                lock(&sizes).remove(&holder);
            }));
        }

        for outcome in join_all(releases).await {
            if let Err(error) = outcome {
                tracing::error!("cannot release a spare: {error}");
            }
        }
    }
}

// The task that keeps the pools.
impl Pools {
    /// Keeps the pools until the supervisor stops, and then releases every spare.
    pub fn start(self: &Arc<Self>) {
        if self.host.config.pool == Pooling::Off {
            return;
        }
        let pools = self.clone();
        self.tasks.spawn(async move {
            let stopping = pools.tasks.stopping();
            while !stopping.is_cancelled() {
                let may_have_more = pools.tend().await;
                if !may_have_more {
                    tokio::select! {
                        () = pools.refill.notified() => {}
                        () = tokio::time::sleep(ROUND_INTERVAL) => {}
                        () = stopping.cancelled() => {}
                    }
                }
            }
            pools.give_up(None).await;
        });
    }

    /// Releases the surplus and makes at most one spare. Tells whether it tried to, and so may have more to do.
    async fn tend(&self) -> bool {
        let _tending = self.tending.lock().await;
        if !self.are_in_use() {
            return false;
        }

        let is_short_of_room = self.capacity.is_draining() || !self.have_room_beside(SMALLEST_SHAPE);
        let review = self.review(is_short_of_room);
        self.release(review.surplus).await;
        match review.lacking {
            Some(pattern) => self.add_spare(&pattern).await,
            None => false,
        }
    }

    fn review(&self, is_short_of_room: bool) -> Review {
        let config = &self.host.config;
        let mut pools = lock(&self.by_key);

        let longest_age = if is_short_of_room { Duration::ZERO } else { Duration::from_secs(config.pool_seconds) };
        for pool in pools.values_mut() {
            pool.demand.forget_older(longest_age, Instant::now());
        }
        let wanted: Vec<_> = pools.values().map(|pool| pool.demand.wanted()).collect();
        let shares = demand::share(&wanted, config.pool_total as usize);

        let mut surplus = Vec::new();
        for (pool, share) in pools.values_mut().zip(&shares) {
            let spares = &mut pool.spares;
            surplus.extend(spares.extract_if(.., |spare| self.host.launcher.has_exited(&spare.machine.name)));
            surplus.extend(spares.drain(spares.len().min(*share)..));
        }

        let short = pools.values().zip(shares).filter(|(pool, share)| pool.spares.len() < *share);
        let emptiest = short.min_by_key(|(pool, _)| pool.spares.len());
        let lacking = emptiest.map(|(pool, _)| pool.pattern.clone());

        pools.retain(|_, pool| !pool.demand.is_empty());
        Review { surplus, lacking }
    }

    /// Makes a spare for a pool if the host has room, and tells whether it tried. The caller holds `tending`.
    async fn add_spare(&self, pattern: &Pattern) -> bool {
        let cancel = self.tasks.stopping().child_token();
        *lock(&self.making) = Some(Making { pattern: pattern.clone(), cancel: cancel.clone() });
        if !self.have_room_beside(pattern.shape) {
            *lock(&self.making) = None;
            return false;
        }

        let made = Spare::make(&self.host, &self.images, pattern, &cancel).await;
        if let Ok(spare) = &made {
            lock(&self.sizes).insert(spare.holder.clone(), pattern.shape);
        }
        *lock(&self.making) = None;

        // Only the holder of `tending` removes a pool, so this one is still there.
        let mut pools = lock(&self.by_key);
        let Some(pool) = pools.get_mut(&pattern.key) else { return false };
        match made {
            Ok(spare) => pool.spares.push(spare),
            Err(_) if cancel.is_cancelled() => {}
            Err(error) => {
                tracing::warn!(template = pattern.template, "cannot make a spare: {error:#}");
                pool.demand = Demand::default();
            }
        }
        true
    }
}
