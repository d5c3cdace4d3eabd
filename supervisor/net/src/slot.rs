//! One slot: built once, then leased to one machine after another and scrubbed in between.

use std::fs::{self, File};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, ensure};
use mayfly_protocol::{GATEWAY_ADDRESS, GATEWAY_MAC, GUEST_ADDRESS};
use mayfly_types::{ByteCount, EgressRules, MachineId};
use mayfly_util::lock;
use nix::errno::Errno;
use rtnetlink::packet_route::link::{InfoData, InfoVeth};
use rtnetlink::{LinkUnspec, LinkVeth};
use serde::{Deserialize, Serialize};
use tokio_util::task::AbortOnDropHandle;

use crate::dns::{NameServers, Resolver, Sockets};
use crate::egress::Egress;
use crate::links::Netlink;
use crate::namespace::Namespace;
use crate::range::Range;
use crate::{conntrack, firewall, gateway};

pub const TAP: &str = "guest";
pub(crate) const UPLINK: &str = "uplink";

/// What all of a supervisor's slots have in common.
pub(crate) struct Site {
    /// In the host's namespace.
    pub netlink: Netlink,
    pub link_prefix: String,
    pub range: Range,
    pub rules: String,
    pub name_servers: Arc<NameServers>,
    pub gateway: gateway::Shared,
}

impl Site {
    pub fn link_name(&self, index: u16) -> String {
        format!("{}{index:04x}", self.link_prefix)
    }

    pub fn index_of(&self, link: &str) -> Option<u16> {
        u16::from_str_radix(link.strip_prefix(&self.link_prefix)?, 16).ok()
    }

    pub async fn forget_connections(&self, index: u16) -> Result<()> {
        let address = self.range.slot_end(index);
        tokio::task::spawn_blocking(move || conntrack::forget(address)).await?
    }
}

/// Bytes that have crossed a slot's link to the host.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Traffic {
    pub egress: ByteCount,
    pub ingress: ByteCount,
}

impl Traffic {
    pub fn since(self, start: Self) -> Self {
        let less = |now: ByteCount, then: ByteCount| ByteCount(now.0.saturating_sub(then.0));
        Self { egress: less(self.egress, start.egress), ingress: less(self.ingress, start.ingress) }
    }
}

pub struct Slot {
    site: Arc<Site>,
    index: u16,
    namespace: Namespace,
    egress: Arc<Egress>,
    /// Open while no VMM has it.
    tap: Mutex<Option<File>>,
    /// The resolver and the gateway.
    servers: Mutex<Option<AbortOnDropHandle<()>>>,
    /// What the tap had received when the slot was last scrubbed.
    scrubbed_at: Mutex<Option<u64>>,
}

impl Slot {
    pub(crate) async fn build(site: Arc<Site>, index: u16) -> Result<Self> {
        let namespace = Namespace::create().await?;
        let rules = site.rules.clone();
        let inside = move || {
            disable_ipv6("default")?;
            disable_ipv6("all")?;
            set("ipv4/conf/all/rp_filter", "1")?;
            set("ipv4/conf/default/rp_filter", "1")?;
            set("ipv4/icmp_ratelimit", "0")?;
            set("ipv4/ip_forward", "1")?;
            firewall::nft(&rules)?;
            open_tap()
        };
        let tap = namespace.run(inside).await?;
        let slot = Self::around(site, index, namespace).await?;
        *lock(&slot.tap) = Some(tap);
        *lock(&slot.scrubbed_at) = Some(0);

        let host = &slot.site.netlink;
        let inside = &slot.egress.netlink;
        let name = slot.link();
        let peer = LinkUnspec::new_with_name(UPLINK).setns_by_fd(slot.namespace().as_raw_fd()).build();
        let pair = LinkVeth::new(&name, UPLINK).set_info_data(InfoData::Veth(InfoVeth::Peer(peer))).build();
        host.handle.link().add(pair).execute().await.with_context(|| format!("cannot make link {name}"))?;
        disable_ipv6(&name)?;
        host.raise(&name, slot.site.range.host_end(index)).await?;
        inside.raise(UPLINK, slot.site.range.slot_end(index)).await?;
        let hardware = LinkUnspec::new_with_name(TAP).address(GATEWAY_MAC.into()).build();
        inside.handle.link().set(hardware).execute().await.context("cannot set the tap's address")?;
        inside.raise(TAP, GATEWAY_ADDRESS).await?;
        // A slot of this number may have died with an earlier supervisor.
        slot.site.forget_connections(index).await?;
        Ok(slot)
    }

    /// Takes over the slot in which an adopted VMM runs.
    pub(crate) async fn adopt(
        site: Arc<Site>,
        index: u16,
        namespace: File,
        machine: &MachineId,
        rules: EgressRules,
    ) -> Result<Self> {
        let slot = Self::around(site, index, namespace.into()).await?;
        slot.egress.resume(rules).await?;
        slot.start_servers(machine).await?;
        Ok(slot)
    }

    async fn around(site: Arc<Site>, index: u16, namespace: Namespace) -> Result<Self> {
        let egress = Arc::new(Egress::new(namespace.run(Netlink::open).await?, site.range.host_end(index)));
        let (tap, servers, scrubbed_at) = Default::default();
        Ok(Self { site, index, namespace, egress, tap, servers, scrubbed_at })
    }

    pub fn index(&self) -> u16 {
        self.index
    }

    pub(crate) fn link(&self) -> String {
        self.site.link_name(self.index)
    }

    pub fn namespace(&self) -> BorrowedFd<'_> {
        self.namespace.as_fd()
    }

    async fn start_servers(&self, machine: &MachineId) -> Result<()> {
        let (sockets, listener) = self.namespace.run(|| Ok((Sockets::bind()?, gateway::bind()?))).await?;
        let resolver = Resolver { name_servers: self.site.name_servers.clone(), egress: self.egress.clone() };
        let gateway = gateway::listen(listener, machine.clone(), self.site.gateway.clone());
        let serve = async { tokio::join!(resolver.serve(sockets), gateway).0 };
        *lock(&self.servers) = Some(AbortOnDropHandle::new(tokio::spawn(serve)));
        Ok(())
    }

    /// Labels the link with the machine's id, so that the kernel can say whose it is. Gives the tap for its VMM.
    pub async fn lease(&self, machine: &MachineId, rules: EgressRules) -> Result<File> {
        let link = self.site.netlink.link(&self.link()).await?;
        self.site.netlink.set_alias(link.index, machine.as_str()).await?;
        self.set_policy(rules).await?;
        self.start_servers(machine).await?;
        lock(&self.tap).take().context("the slot is leased already")
    }

    pub async fn set_policy(&self, rules: EgressRules) -> Result<()> {
        self.egress.apply(rules).await
    }

    /// Counts since the slot was built. They never go back.
    pub async fn traffic(&self) -> Result<Traffic> {
        let link = self.site.netlink.link(&self.link()).await?;
        Ok(Traffic { egress: ByteCount(link.received_bytes), ingress: ByteCount(link.sent_bytes) })
    }

    /// Takes the tap back. Gives false if some process still has it.
    pub(crate) async fn reclaim_tap(&self) -> Result<bool> {
        if lock(&self.tap).is_some() {
            return Ok(true);
        }
        match self.namespace.run(open_tap).await {
            Ok(tap) => Ok(lock(&self.tap).replace(tap).is_none()),
            Err(error) if error.downcast_ref() == Some(&Errno::EBUSY) => Ok(false),
            Err(error) => Err(error),
        }
    }

    /// Removes every trace of the last guest, and confirms that the slot is nobody's.
    pub(crate) async fn scrub(&self) -> Result<()> {
        let servers = lock(&self.servers).take();
        if let Some(servers) = servers {
            servers.abort();
            ensure!(servers.await.is_err_and(|error| error.is_cancelled()), "the slot's servers had crashed");
        }
        self.set_policy(EgressRules::default()).await?;
        // Listing connections walks the kernel's whole table, and a guest that sent nothing has none.
        let received = Some(self.egress.netlink.link(TAP).await?.received_bytes);
        if received != *lock(&self.scrubbed_at) {
            self.namespace.run(|| conntrack::forget(GUEST_ADDRESS)).await?;
            self.site.forget_connections(self.index).await?;
            *lock(&self.scrubbed_at) = received;
        }
        let host = &self.site.netlink;
        let name = self.link();
        host.set_alias(host.link(&name).await?.index, "").await?;
        ensure!(host.link(&name).await?.alias.is_empty(), "link {name} still carries its machine's id");
        Ok(())
    }
}

fn set(setting: &str, value: &str) -> Result<()> {
    fs::write(format!("/proc/sys/net/{setting}"), value).with_context(|| format!("cannot set net/{setting}"))
}

fn disable_ipv6(link: &str) -> Result<()> {
    if fs::exists("/proc/sys/net/ipv6")? { set(&format!("ipv6/conf/{link}/disable_ipv6"), "1") } else { Ok(()) }
}

/// Opens the tap of the calling thread's namespace, making it if need be. It persists, because removing a link is slow.
pub fn open_tap() -> Result<File> {
    let tap = File::options().read(true).write(true).open("/dev/net/tun").context("cannot open /dev/net/tun")?;
    let flags = (libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR) as libc::c_short;
    let mut request = libc::ifreq { ifr_name: [0; _], ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_flags: flags } };
    request.ifr_name.iter_mut().zip(TAP.bytes()).for_each(|(slot, byte)| *slot = byte as libc::c_char);
    // SAFETY: the request reads and writes one `ifreq`.
    Errno::result(unsafe { libc::ioctl(tap.as_raw_fd(), libc::TUNSETIFF, &mut request) })
        .context("cannot attach the tap")?;
    // SAFETY: the request takes an integer.
    Errno::result(unsafe { libc::ioctl(tap.as_raw_fd(), libc::TUNSETPERSIST, 1) }).context("cannot keep the tap")?;
    Ok(tap)
}
