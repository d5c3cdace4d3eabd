//! The pools of spares: one task keeps each at the size that `demand` gives, and gives them up when room is short.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use mayfly_types::config::Pooling;
use mayfly_types::{Mib, OrgId, Pooled, Shape};
use mayfly_util::lock;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use crate::model::admission::{self, Promised};
use crate::model::demand::{self, Demand};
use crate::machine::job;
use crate::service::front::Sandboxes;
use crate::pool::spare::{Pattern, Spare};

const ROUND: Duration = Duration::from_secs(1);

struct Pool {
    pattern: Pattern,
    demand: Demand,
    spares: Vec<Spare>,
}

#[derive(Default)]
pub struct Pools {
    by_key: Mutex<HashMap<String, Pool>>,
    nudge: Notify,
    /// Held while a spare is made or released, so that whoever has it knows of them all.
    tending: tokio::sync::Mutex<()>,
    /// The one that is being made.
    making: Mutex<Option<(Pattern, CancellationToken)>>,
    /// The size of each spare, by its holder, until it has been taken or released.
    sizes: Arc<Mutex<HashMap<String, Shape>>>,
}

impl Pools {
    pub fn are_in_use(&self) -> bool {
        !lock(&self.by_key).is_empty() || !lock(&self.sizes).is_empty()
    }

    /// What the spares would take if they were sandboxes.
    pub fn added_to(&self, promised: Promised) -> Promised {
        let making = lock(&self.making).as_ref().map(|(pattern, _)| pattern.shape);
        lock(&self.sizes).values().copied().chain(making).fold(promised, Promised::plus)
    }

    /// Those of organizations' templates that have a pool.
    pub fn versions(&self) -> Vec<(OrgId, String)> {
        let version = |Pattern { org, template, digest, .. }: &Pattern| {
            Some((org.clone(), format!("{template}@{}", digest.as_ref()?)))
        };
        lock(&self.by_key).values().filter_map(|pool| version(&pool.pattern)).collect()
    }

    pub fn list(&self) -> Vec<Pooled> {
        let describe = |Pattern { org, template, shape, .. }: &Pattern, spare: &Spare| Pooled {
            holder: spare.holder.clone(),
            org: org.clone(),
            template: template.clone(),
            shape: *shape,
            created_at: spare.made_at,
        };
        let pools = lock(&self.by_key);
        pools.values().flat_map(|pool| pool.spares.iter().map(|spare| describe(&pool.pattern, spare))).collect()
    }

    /// For when a create has been answered: the next spare must not compete with it.
    pub fn refill(&self) {
        self.nudge.notify_one();
    }
}

impl Sandboxes {
    /// Counts a create, and gives it a spare if there is one.
    pub(crate) fn take_spare(&self, pattern: Pattern) -> Option<Spare> {
        let config = Some(&self.host.config).filter(|config| config.pool != Pooling::Off)?;
        let mut pools = lock(&self.pools.by_key);
        let empty = || Pool { pattern: pattern.clone(), demand: Demand::default(), spares: Vec::new() };
        let pool = pools.entry(pattern.key.clone()).or_insert_with(empty);
        pool.demand.note(Instant::now(), config.pool_size as usize);
        let spare = pool.spares.pop()?;
        lock(&self.pools.sizes).remove(&spare.holder);
        Some(spare)
    }

    /// Returns once those of this organization's templates, or all, have been released. New demand brings them back.
    pub(crate) async fn give_up_spares(&self, of: Option<&OrgId>) {
        let is_meant = |pattern: &Pattern| of.is_none_or(|org| pattern.org == *org);
        for pool in lock(&self.pools.by_key).values_mut().filter(|pool| is_meant(&pool.pattern)) {
            pool.demand = Demand::default();
        }
        lock(&self.pools.making)
            .iter()
            .filter(|(pattern, _)| is_meant(pattern))
            .for_each(|(_, cancel)| cancel.cancel());
        let _alone = self.pools.tending.lock().await;
        let pools: Vec<_> = lock(&self.pools.by_key).extract_if(|_, pool| is_meant(&pool.pattern)).collect();
        self.release_spares(pools.into_iter().flat_map(|(_, pool)| pool.spares).collect()).await;
    }

    pub(crate) async fn release_spares(&self, spares: Vec<Spare>) {
        // Each goes on if the caller leaves.
        let release = |Spare { holder, .. }| {
            let host = self.host.clone();
            let sizes = self.pools.sizes.clone();
            self.tasks.spawn(async move {
                job::release(&host, &holder).await;
                lock(&sizes).remove(&holder);
            })
        };
        for error in join_all(spares.into_iter().map(release)).await.into_iter().filter_map(Result::err) {
            tracing::error!("cannot release a spare: {error}");
        }
    }

    /// Whether a sandbox of this shape would fit if the spares were sandboxes too, with twice the reserve of memory free.
    pub(crate) fn has_room_beside_spares(&self, shape: Shape) -> bool {
        let config = &self.host.config;
        let promised = self.pools.added_to(self.admission.promised());
        self.room().is_ok_and(|room| {
            room.memory_available >= Mib(config.reserve_memory_mb.0.saturating_mul(2))
                && admission::check(config, room, promised, shape).is_ok()
        })
    }

    pub(crate) fn keep_pools(self: &Arc<Self>) {
        let service = self.clone();
        self.tasks.spawn(async move {
            while !service.stopping.is_cancelled() {
                if !service.tend_pools().await {
                    tokio::select! {
                        () = service.pools.nudge.notified() => {}
                        () = tokio::time::sleep(ROUND) => {}
                        () = service.stopping.cancelled() => {}
                    }
                }
            }
            service.give_up_spares(None).await;
        });
    }

    /// Takes out the spares that are dead or too many, and names the pool that lacks one most.
    fn review_pools(&self, is_pressed: bool) -> (Vec<Spare>, Option<Pattern>) {
        let config = &self.host.config;
        let mut pools = lock(&self.pools.by_key);
        let age = if is_pressed { Duration::ZERO } else { Duration::from_secs(config.pool_seconds) };
        pools.values_mut().for_each(|pool| pool.demand.forget_older(age, Instant::now()));
        let wishes: Vec<_> = pools.values().map(|pool| pool.demand.wanted()).collect();
        let mut surplus = Vec::new();
        let mut lacking = Vec::new();
        for (pool, share) in pools.values_mut().zip(demand::share(&wishes, config.pool_total as usize)) {
            surplus.extend(pool.spares.extract_if(.., |spare| self.host.launcher.has_exited(&spare.machine.name)));
            surplus.extend(pool.spares.drain(share.min(pool.spares.len())..));
            lacking.extend((pool.spares.len() < share).then(|| (pool.spares.len(), pool.pattern.clone())));
        }
        pools.retain(|_, pool| !pool.demand.is_over());
        (surplus, lacking.into_iter().min_by_key(|(has, _)| *has).map(|(_, pattern)| pattern))
    }

    /// Tells whether it made a spare, and so may have more to do.
    async fn tend_pools(&self) -> bool {
        let _alone = self.pools.tending.lock().await;
        if !self.pools.are_in_use() {
            return false;
        }
        let least = Shape { cpu: 1, memory_mb: Mib(0), disk_mb: Mib(0) };
        let (surplus, lacking) = self.review_pools(self.require_open().is_err() || !self.has_room_beside_spares(least));
        self.release_spares(surplus).await;
        let Some(pattern) = lacking else { return false };

        let cancel = self.stopping.child_token();
        *lock(&self.pools.making) = Some((pattern.clone(), cancel.clone()));
        let made = match self.has_room_beside_spares(pattern.shape) {
            true => Some(self.make_spare(&pattern, &cancel).await),
            false => None,
        };
        lock(&self.pools.sizes).extend(made.iter().flatten().map(|spare| (spare.holder.clone(), pattern.shape)));
        *lock(&self.pools.making) = None;
        // Only the holder of `tending` removes a pool.
        let mut pools = lock(&self.pools.by_key);
        let (Some(made), Some(pool)) = (made, pools.get_mut(&pattern.key)) else { return false };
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
