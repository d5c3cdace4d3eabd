//! The pool of slots, and the resource kind for a slot in a machine's hands.
//!
//! Such a resource is named `LINK@MACHINE`. The link's alias holds the machine's id, so a release that is repeated
//! after the slot has gone to another machine finds it already absent.

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use ipnet::Ipv4Net;
use mayfly_ledger::Ledger;
use mayfly_ledger::resource::{Gone, Kind, Resource};
use mayfly_types::config::Config;
use mayfly_types::{Code, EgressRules, InstanceId, MachineId};
use mayfly_util::lock;

use crate::kernel::links::{Link, Netlink};
use crate::policy::firewall::{self, Firewall};
use crate::policy::forwarding::Forwarding;
use crate::policy::pace::Pace;
use crate::policy::range::Range;
use crate::probe::{self, Passage};
use crate::servers::gateway::Gateway;
use crate::servers::name_servers::NameServers;
use crate::slot::{Site, Slot};

pub const KIND: &str = "network_slot";
const RANGE_SETTING: &str = "slot_range";
/// How long the kernel may go without removing any more of the links that it has been left.
const REMOVAL_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Default)]
struct Slots {
    free: Vec<Arc<Slot>>,
    /// The slots that machines have, by resource name.
    held: HashMap<String, Arc<Slot>>,
    /// The numbers of the slots that are free, held, or being built.
    pooled: BTreeSet<u16>,
    /// Numbers that a link outside the pool may still have.
    barred: BTreeSet<u16>,
}

impl Slots {
    /// Claims the lowest number below `count` that is neither in the pool nor barred.
    fn claim_number(&mut self, count: u16) -> Option<u16> {
        let index = (0..count).find(|index| !self.barred.contains(index) && !self.pooled.contains(index))?;
        self.pooled.insert(index);
        Some(index)
    }
}

/// A slot that has been set aside for a machine.
pub struct Reservation {
    /// What the ledger records, and what releases the slot again.
    pub resource: Resource,
    pub slot: Arc<Slot>,
}

/// Why no slot could be set aside.
#[derive(Debug, thiserror::Error)]
pub enum ReserveError {
    /// Every slot is in use. The error has the code `host_full`.
    #[error(transparent)]
    Refused(mayfly_types::Error),
    /// A failure of the host, which has no code.
    #[error(transparent)]
    Failed(#[from] anyhow::Error),
}

pub struct Network {
    site: Arc<Site>,
    slots: Mutex<Slots>,
    /// How many free slots are kept ready.
    spare: usize,
    /// Held while spares are built. False once the pool has been closed.
    refilling: tokio::sync::Mutex<bool>,
    /// Held during a probe, so that probes take only one slot between them.
    probing: tokio::sync::Mutex<()>,
    pub firewall: Firewall,
    forwarding: Forwarding,
    ledger: Ledger,
}

fn resource_name(link: &str, machine: &str) -> String {
    if machine.is_empty() { link.into() } else { format!("{link}@{machine}") }
}

/// Gives the range that slots in use have their addresses in, or else chooses one and records it.
async fn settle_range(
    config: &Config,
    instance: &InstanceId,
    ledger: &Ledger,
    has_open_slots: bool,
    other_routes: &[Ipv4Net],
) -> Result<Range> {
    let recorded = ledger.setting(RANGE_SETTING).await?;
    if has_open_slots && let Some(recorded) = recorded {
        let in_use: Ipv4Net = recorded.parse()?;
        let is_unchanged = config.slot_range.is_none_or(|wanted| wanted.trunc() == in_use);
        ensure!(is_unchanged, "`slot_range` cannot change while sandboxes use {in_use}: destroy them first");
        return Ok(Range(in_use));
    }
    let range = Range::choose(config.slot_range, other_routes, instance.number())?;
    ledger.set(RANGE_SETTING, range.0.to_string()).await?;
    Ok(range)
}

impl Network {
    /// Loads the firewall, and starts an empty pool. `has_open_slots` says whether the ledger has slots open.
    pub async fn open(
        config: &Config,
        instance: &InstanceId,
        ledger: &Ledger,
        has_open_slots: bool,
    ) -> Result<Arc<Self>> {
        let netlink = Netlink::open()?;
        let link_prefix = format!("mf{instance}-");
        let links = netlink.links().await?;
        let (own_links, other_links): (Vec<_>, Vec<_>) =
            links.into_iter().partition(|link| link.name.starts_with(&link_prefix));

        let mut routes = netlink.routes().await?;
        routes.retain(|route| !own_links.iter().any(|link| Some(link.index) == route.link));
        let other_routes: Vec<_> = routes.into_iter().map(|route| route.destination).collect();
        let range = settle_range(config, instance, ledger, has_open_slots, &other_routes).await?;

        let name_servers = Arc::new(NameServers::new(config)?);
        let other_names = other_links.into_iter().map(|link| link.name).collect();
        let forwarding = Forwarding::record(ledger, other_names).await?;
        let firewall = Firewall::new(instance, &link_prefix, range, &forwarding, config);
        firewall.install().await?;
        let rules = firewall::slot_rules(config);
        let pace = Pace::of(config);
        let site = Site { netlink, link_prefix, range, rules, pace, name_servers, gateway: Arc::default() };

        let mut slots = Slots::default();
        for link in own_links {
            if link.alias.is_empty() {
                // The last supervisor's free slots died with it, and the kernel may not have finished removing them.
                site.netlink.delete(&link).await?;
            } else {
                slots.barred.extend(site.index_of(&link.name));
            }
        }
        Ok(Arc::new(Self {
            site: Arc::new(site),
            slots: Mutex::new(slots),
            spare: config.spare_slots as usize,
            refilling: true.into(),
            probing: tokio::sync::Mutex::default(),
            firewall,
            forwarding,
            ledger: ledger.clone(),
        }))
    }

    /// Sets the gateway that serves every guest. Only the first call has an effect.
    pub fn open_gateway(&self, gateway: Arc<dyn Gateway>) {
        self.site.gateway.get_or_init(|| gateway);
    }

    pub fn range(&self) -> Ipv4Net {
        self.site.range.0
    }

    /// How many machines can have a slot at once.
    pub fn capacity(&self) -> usize {
        self.site.range.slots().into()
    }

    /// Sets a free slot aside for a machine. Nothing on the host changes until the slot is leased.
    pub async fn reserve_slot(self: &Arc<Self>, machine: &MachineId) -> Result<Reservation, ReserveError> {
        let slot = self.take_slot().await?;
        let name = resource_name(&slot.link(), machine.as_str());
        lock(&self.slots).held.insert(name.clone(), slot.clone());
        let network = self.clone();
        tokio::spawn(async move {
            if let Err(error) = network.refill().await {
                tracing::warn!("cannot build a spare network slot: {error:#}");
            }
        });
        Ok(Reservation { resource: Resource::new(KIND, name), slot })
    }

    /// Finds out whether a guest's packet would get through the host. Nothing leaves the host.
    pub async fn probe(self: &Arc<Self>) -> Result<Passage, ReserveError> {
        if let Some(passage) = probe::precheck()? {
            return Ok(passage);
        }
        // The slot must come back even if the caller leaves.
        let network = self.clone();
        tokio::spawn(async move { network.probe_from_free_slot().await }).await.context("the probe crashed")?
    }

    async fn probe_from_free_slot(&self) -> Result<Passage, ReserveError> {
        let _only_probe = self.probing.lock().await;
        let slot = self.take_slot().await?;
        let passage = probe::send(&slot, &self.firewall).await;
        if let Err(error) = slot.scrub_probe().await {
            let link = self.site.netlink.find(&slot.link()).await?;
            self.destroy(link, Some(slot.index())).await?;
            self.bar(slot.index());
            return Err(error.into());
        }
        lock(&self.slots).free.push(slot);
        Ok(passage?)
    }

    /// Takes a free slot, or builds one.
    async fn take_slot(&self) -> Result<Arc<Slot>, ReserveError> {
        loop {
            if let Some(slot) = lock(&self.slots).free.pop() {
                return Ok(slot);
            }
            if let Some(slot) = self.build().await? {
                return Ok(slot);
            }
            // The last numbers may be with spares that are being built, or barred for links that have gone since.
            let refill_is_over = self.refilling.lock().await;
            drop(refill_is_over);
            let links = self.site.netlink.links().await?;
            let mut slots = lock(&self.slots);
            let barred_before = slots.barred.len();
            slots.barred.retain(|index| links.iter().any(|link| self.site.index_of(&link.name) == Some(*index)));
            if slots.free.is_empty() && slots.barred.len() == barred_before {
                let message = format!("the host is full: every network slot in {} is in use", self.range());
                return Err(ReserveError::Refused(Code::HostFull.with(message)));
            }
        }
    }

    /// Builds slots until there are enough spare ones.
    pub async fn refill(&self) -> Result<()> {
        let Ok(open) = self.refilling.try_lock() else { return Ok(()) };
        // Slots come back as sandboxes end, so the pool grows only when half its spares are out.
        if !*open || lock(&self.slots).free.len() * 2 > self.spare {
            return Ok(());
        }
        while lock(&self.slots).free.len() < self.spare
            && let Some(slot) = self.build().await?
        {
            lock(&self.slots).free.push(slot);
        }
        Ok(())
    }

    /// Builds a slot, unless every number is taken.
    async fn build(&self) -> Result<Option<Arc<Slot>>> {
        let claimed = lock(&self.slots).claim_number(self.site.range.slots());
        let Some(index) = claimed else { return Ok(None) };
        match Slot::build(self.site.clone(), index).await {
            Ok(slot) => Ok(Some(Arc::new(slot))),
            Err(error) => {
                self.bar(index);
                Err(error.context("cannot build a network slot"))
            }
        }
    }

    fn bar(&self, index: u16) {
        let mut slots = lock(&self.slots);
        slots.pooled.remove(&index);
        slots.barred.insert(index);
    }

    /// Takes over the slot of a VMM that an earlier supervisor started.
    pub async fn adopt(&self, resource: &Resource, namespace: File, rules: EgressRules) -> Result<Arc<Slot>> {
        let link = self.find(resource).await?.with_context(|| format!("{} is gone", resource.name))?;
        let index = self.site.index_of(&link.name).context("the slot has no number")?;
        let machine = MachineId::from(link.alias);
        let slot = Arc::new(Slot::adopt(self.site.clone(), index, namespace, &machine, rules).await?);
        let mut slots = lock(&self.slots);
        slots.barred.remove(&index);
        slots.pooled.insert(index);
        slots.held.insert(resource.name.clone(), slot.clone());
        Ok(slot)
    }

    /// Finds a resource's link, if it still belongs to the resource's machine.
    async fn find(&self, resource: &Resource) -> Result<Option<Link>> {
        let (name, machine) = resource.name.split_once('@').unwrap_or((&resource.name, ""));
        let link = self.site.netlink.find(name).await?;
        Ok(link.filter(|link| link.alias == machine))
    }

    async fn release_held(&self, name: &str, slot: Arc<Slot>) -> Result<Gone> {
        let link = self.site.netlink.find(&slot.link()).await?;
        if link.is_some() && slot.reclaim_tap().await? {
            slot.scrub().await?;
            let mut slots = lock(&self.slots);
            let scrubbed = slots.held.remove(name);
            slots.free.extend(scrubbed);
            return Ok(Gone::Released);
        }
        // Something else has broken the slot, or a VMM that would not die still has the tap and the uid. Either way
        // the slot cannot be used again.
        let gone = self.destroy(link, Some(slot.index())).await?;
        lock(&self.slots).held.remove(name);
        self.bar(slot.index());
        Ok(gone)
    }

    async fn destroy(&self, link: Option<Link>, index: Option<u16>) -> Result<Gone> {
        if let Some(link) = &link {
            self.site.netlink.delete(link).await?;
        }
        if let Some(index) = index.filter(|index| *index < self.site.range.slots()) {
            self.site.forget_connections(index).await?;
        }
        Ok(if link.is_some() { Gone::Released } else { Gone::AlreadyAbsent })
    }

    /// Gives up the free slots, and the firewall too unless a guest still needs it.
    pub async fn close(&self) -> Result<()> {
        let _no_probe = self.probing.lock().await;
        *self.refilling.lock().await = false;
        let free = std::mem::take(&mut lock(&self.slots).free);
        let free_links: BTreeSet<String> = free.iter().map(|slot| slot.link()).collect();
        // The kernel removes dropped namespaces together, far faster than their links one by one.
        drop(free);
        let remaining = self.wait_for_removal(&free_links).await?;

        let is_in_use = remaining.iter().any(|name| name.starts_with(&self.site.link_prefix));
        if is_in_use {
            return Ok(());
        }
        self.forwarding.restore(&self.ledger, &remaining).await?;
        self.firewall.remove().await
    }

    /// Waits until the host has none of the links in `removed`, and gives the names of those that it has then.
    async fn wait_for_removal(&self, removed: &BTreeSet<String>) -> Result<Vec<String>> {
        let mut fewest_left = removed.len();
        let mut last_progress = Instant::now();
        loop {
            let links = self.site.netlink.links().await?;
            let names: Vec<_> = links.into_iter().map(|link| link.name).collect();
            let left = names.iter().filter(|name| removed.contains(*name)).count();
            if left == 0 {
                return Ok(names);
            }
            if left < fewest_left {
                fewest_left = left;
                last_progress = Instant::now();
            }
            ensure!(last_progress.elapsed() < REMOVAL_TIMEOUT, "the kernel has not removed {left} free slots' links");
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }
}

#[async_trait]
impl Kind for Network {
    fn name(&self) -> &'static str {
        KIND
    }

    async fn release(&self, resource: &Resource) -> Result<Gone> {
        let held = lock(&self.slots).held.get(&resource.name).cloned();
        if let Some(slot) = held {
            return self.release_held(&resource.name, slot).await;
        }
        let index = resource.name.split('@').next().and_then(|link| self.site.index_of(link));
        let pooled = index.is_some_and(|index| lock(&self.slots).pooled.contains(&index));
        match self.find(resource).await? {
            // The number has a new slot, whose connections are not this resource's.
            None if pooled => Ok(Gone::AlreadyAbsent),
            Some(link) if pooled => {
                ensure!(!link.alias.is_empty(), "link {} is a spare of the pool", link.name);
                self.site.netlink.set_alias(link.index, "").await?;
                Ok(Gone::Released)
            }
            link => self.destroy(link, index).await,
        }
    }

    async fn observe(&self) -> Result<Vec<Resource>> {
        let links = self.site.netlink.links().await?;
        let slots = lock(&self.slots);
        let is_spare = |link: &Link| {
            link.alias.is_empty() && self.site.index_of(&link.name).is_some_and(|index| slots.pooled.contains(&index))
        };
        let ours = links.iter().filter(|link| link.name.starts_with(&self.site.link_prefix) && !is_spare(link));
        Ok(ours.map(|link| Resource::new(KIND, resource_name(&link.name, &link.alias))).collect())
    }
}
