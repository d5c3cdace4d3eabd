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

use crate::links::{Netlink, unless_absent};

/// Addresses that allowed names have resolved to. Past this many, the one resolved longest ago is closed again.
const MAX_LEARNED: usize = 1024;

#[derive(Default)]
struct State {
    rules: EgressRules,
    learned: VecDeque<(Ipv4Addr, Name)>,
}

pub struct Egress {
    /// Inside the slot.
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
        let learned = self.routed().await?.into_iter().filter(|route| route.prefix_len() == 32 && rules.has_names());
        state.learned = learned.map(|route| (route.addr(), Name::root())).collect();
        state.rules = rules;
        self.converge(&state).await
    }

    /// Makes the routes match `rules`, and reads them back.
    pub async fn apply(&self, rules: EgressRules) -> Result<()> {
        let mut state = self.state.lock().await;
        state.learned.retain(|(_, name)| !name.is_root() && allows(&rules, name));
        state.rules = rules;
        self.converge(&state).await
    }

    async fn converge(&self, state: &State) -> Result<()> {
        let learned = state.learned.iter().map(|(address, _)| Ipv4Net::from(*address));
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
        let State { rules, learned } = &mut *self.state.lock().await;
        for address in addresses.into_iter().filter(|address| allows(rules, name) && !rules.allows_address(*address)) {
            learned.retain(|(known, by)| *known != address || (by != name && !by.is_root()));
            learned.push_back((address, name.clone()));
            self.open(address.into()).await?;
            if learned.len() > MAX_LEARNED
                && let Some((oldest, _)) = learned.pop_front()
                && !rules.allows_address(oldest)
                && learned.iter().all(|(known, _)| *known != oldest)
            {
                self.close(oldest.into()).await?;
            }
        }
        Ok(())
    }

    async fn routed(&self) -> Result<BTreeSet<Ipv4Net>> {
        Ok(self
            .netlink
            .routes()
            .await?
            .iter()
            .filter(|route| route.has_gateway)
            .map(|route| route.destination)
            .collect())
    }

    /// The metric keeps a user's range from replacing the route of one of the slot's own links.
    fn route(&self, to: Ipv4Net) -> RouteMessage {
        let route = RouteMessageBuilder::<Ipv4Addr>::new().destination_prefix(to.addr(), to.prefix_len());
        route.gateway(self.gateway).priority(100).build()
    }

    async fn open(&self, to: Ipv4Net) -> Result<()> {
        let added = self.netlink.handle.route().add(self.route(to)).replace().execute().await;
        added.with_context(|| format!("cannot add the route to {to}"))
    }

    async fn close(&self, to: Ipv4Net) -> Result<()> {
        let deleted = unless_absent(self.netlink.handle.route().del(self.route(to)).execute().await);
        deleted.map(drop).with_context(|| format!("cannot remove the route to {to}"))
    }
}
