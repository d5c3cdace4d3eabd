//! A slot's policy, kept as routes: the guest can reach what the slot has a route to, and nothing else.
//!
//! Removing a route cuts open connections too. The reverse-path filter does the same for packets coming in.

use std::collections::{BTreeSet, VecDeque};
use std::net::Ipv4Addr;

use anyhow::{Context, Result, ensure};
use hickory_proto::rr::Name;
use ipnet::Ipv4Net;
use mayfly_types::EgressRules;
use rtnetlink::RouteMessageBuilder;
use rtnetlink::packet_route::route::RouteMessage;
use tokio::sync::Mutex;

use crate::kernel::links::{Netlink, unless_absent};

/// The most addresses that allowed names keep open. Past this many, the one resolved longest ago is closed again.
const MAX_LEARNED: usize = 1024;
/// This metric keeps the route of a user's range from replacing the route of one of the slot's own links.
const ROUTE_METRIC: u32 = 100;

/// An address that is open because an allowed name resolved to it.
struct Learned {
    address: Ipv4Addr,
    /// The root name if an earlier supervisor learned the address, since the real name is then lost.
    name: Name,
}

#[derive(Default)]
struct State {
    rules: EgressRules,
    /// The oldest is first.
    learned: VecDeque<Learned>,
}

pub struct Egress {
    /// A connection to the slot's namespace.
    pub netlink: Netlink,
    gateway: Ipv4Addr,
    state: Mutex<State>,
}

fn allows(rules: &EgressRules, name: &Name) -> bool {
    rules.allows_name(&name.iter().collect::<Vec<_>>())
}

impl Egress {
    pub fn new(netlink: Netlink, gateway: Ipv4Addr) -> Self {
        Self { netlink, gateway, state: Mutex::default() }
    }

    /// Takes over a slot whose routes an earlier supervisor set by these rules. The names behind the addresses that it
    /// learned are lost, so those stay open until the policy changes.
    pub async fn resume(&self, rules: EgressRules) -> Result<()> {
        let mut state = self.state.lock().await;
        let mut routes = self.routed().await?;
        routes.retain(|route| route.prefix_len() == 32 && rules.has_names());
        state.learned = routes.iter().map(|route| Learned { address: route.addr(), name: Name::root() }).collect();
        state.rules = rules;
        self.converge(&state).await
    }

    /// Makes the routes match `rules`, and reads them back.
    pub async fn apply(&self, rules: EgressRules) -> Result<()> {
        let mut state = self.state.lock().await;
        state.learned.retain(|learned| !learned.name.is_root() && allows(&rules, &learned.name));
        state.rules = rules;
        self.converge(&state).await
    }

    async fn converge(&self, state: &State) -> Result<()> {
        let learned = state.learned.iter().map(|learned| Ipv4Net::from(learned.address));
        let wanted: BTreeSet<Ipv4Net> = state.rules.ranges.iter().copied().chain(learned).collect();
        let present = self.routed().await?;
        for destination in wanted.difference(&present) {
            self.open(*destination).await?;
        }
        for destination in present.difference(&wanted) {
            self.close(*destination).await?;
        }
        ensure!(self.routed().await? == wanted, "the slot's routes are not those that were set");
        Ok(())
    }

    pub async fn allows_name(&self, name: &Name) -> bool {
        allows(&self.state.lock().await.rules, name)
    }

    /// Opens the addresses that `name` resolved to, if it is still allowed.
    pub async fn learn(&self, name: &Name, addresses: Vec<Ipv4Addr>) -> Result<()> {
        let mut state = self.state.lock().await;
        let State { rules, learned } = &mut *state;
        if !allows(rules, name) {
            return Ok(());
        }
        for address in addresses {
            if rules.allows_address(address) {
                continue;
            }
            let is_replaced =
                |known: &Learned| known.address == address && (known.name == *name || known.name.is_root());
            learned.retain(|known| !is_replaced(known));
            learned.push_back(Learned { address, name: name.clone() });
            self.open(address.into()).await?;

            if learned.len() > MAX_LEARNED
                && let Some(oldest) = learned.pop_front()
                && !rules.allows_address(oldest.address)
                && learned.iter().all(|known| known.address != oldest.address)
            {
                self.close(oldest.address.into()).await?;
            }
        }
        Ok(())
    }

    /// Gives the destinations that the slot has routes to through the host.
    async fn routed(&self) -> Result<BTreeSet<Ipv4Net>> {
        let routes = self.netlink.routes().await?;
        Ok(routes.iter().filter(|route| route.has_gateway).map(|route| route.destination).collect())
    }

    fn route(&self, to: Ipv4Net) -> RouteMessage {
        let route = RouteMessageBuilder::<Ipv4Addr>::new().destination_prefix(to.addr(), to.prefix_len());
        route.gateway(self.gateway).priority(ROUTE_METRIC).build()
    }

    async fn open(&self, to: Ipv4Net) -> Result<()> {
        let added = self.netlink.handle.route().add(self.route(to)).replace().execute().await;
        added.with_context(|| format!("cannot add the route to {to}"))
    }

    async fn close(&self, to: Ipv4Net) -> Result<()> {
        let deleted = self.netlink.handle.route().del(self.route(to)).execute().await;
        unless_absent(deleted).with_context(|| format!("cannot remove the route to {to}"))?;
        Ok(())
    }
}
