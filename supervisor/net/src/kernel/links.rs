//! The few questions that are put to rtnetlink, with answers in plain types.

use std::net::Ipv4Addr;

use anyhow::{Context, Result};
use futures_util::TryStreamExt;
use ipnet::Ipv4Net;
use rtnetlink::packet_route::link::{LinkAttribute, LinkMessage};
use rtnetlink::packet_route::neighbour::{NeighbourFlags, NeighbourState};
use rtnetlink::packet_route::route::{RouteAddress, RouteAttribute, RouteMessage};
use rtnetlink::{Handle, LinkUnspec, RouteMessageBuilder};
use tokio_util::task::AbortOnDropHandle;

/// A connection to the namespace in which it was opened.
pub struct Netlink {
    pub handle: Handle,
    _task: AbortOnDropHandle<()>,
}

#[derive(Default)]
pub struct Link {
    pub index: u32,
    pub name: String,
    pub alias: String,
    pub hardware_address: Vec<u8>,
    pub received_bytes: u64,
    pub sent_bytes: u64,
}

pub struct Route {
    pub destination: Ipv4Net,
    /// The index of the link that the route leaves by.
    pub link: Option<u32>,
    pub has_gateway: bool,
}

impl From<LinkMessage> for Link {
    fn from(message: LinkMessage) -> Self {
        let mut link = Self { index: message.header.index, ..Self::default() };
        for attribute in message.attributes {
            match attribute {
                LinkAttribute::IfName(name) => link.name = name,
                LinkAttribute::IfAlias(alias) => link.alias = alias,
                LinkAttribute::Address(address) => link.hardware_address = address,
                LinkAttribute::Stats64(stats) => {
                    link.received_bytes = stats.rx_bytes;
                    link.sent_bytes = stats.tx_bytes;
                }
                _ => {}
            }
        }
        link
    }
}

impl TryFrom<RouteMessage> for Route {
    type Error = anyhow::Error;

    fn try_from(message: RouteMessage) -> Result<Self> {
        let mut address = Ipv4Addr::UNSPECIFIED;
        let mut link = None;
        let mut has_gateway = false;
        for attribute in message.attributes {
            match attribute {
                RouteAttribute::Destination(RouteAddress::Inet(destination)) => address = destination,
                RouteAttribute::Oif(index) => link = Some(index),
                RouteAttribute::Gateway(_) => has_gateway = true,
                _ => {}
            }
        }
        let destination = Ipv4Net::new(address, message.header.destination_prefix_length)?;
        Ok(Self { destination, link, has_gateway })
    }
}

/// Turns the kernel's "no such thing" into `None`.
pub fn unless_absent<T>(result: Result<T, rtnetlink::Error>) -> Result<Option<T>, rtnetlink::Error> {
    match result {
        Err(rtnetlink::Error::NetlinkError(error)) if [-libc::ENODEV, -libc::ESRCH].contains(&error.raw_code()) => {
            Ok(None)
        }
        other => other.map(Some),
    }
}

impl Netlink {
    pub fn open() -> Result<Self> {
        let (connection, handle, _) = rtnetlink::new_connection().context("cannot open a netlink socket")?;
        Ok(Self { handle, _task: AbortOnDropHandle::new(tokio::spawn(connection)) })
    }

    pub async fn links(&self) -> Result<Vec<Link>> {
        self.handle.link().get().execute().map_ok(Link::from).try_collect().await.context("cannot list links")
    }

    pub async fn find(&self, name: &str) -> Result<Option<Link>> {
        let mut matches = std::pin::pin!(self.handle.link().get().match_name(name).execute());
        let first = unless_absent(matches.try_next().await).with_context(|| format!("cannot look up link {name}"))?;
        Ok(first.flatten().map(Link::from))
    }

    pub async fn link(&self, name: &str) -> Result<Link> {
        self.find(name).await?.with_context(|| format!("link {name} does not exist"))
    }

    pub async fn set_alias(&self, link: u32, alias: &str) -> Result<()> {
        let change = LinkUnspec::new_with_index(link).alias(alias).build();
        self.handle.link().set(change).execute().await.context("cannot label a link")
    }

    /// Gives the link one end of a /30 and brings it up.
    pub async fn bring_up(&self, name: &str, address: Ipv4Addr) -> Result<()> {
        let index = self.link(name).await?.index;
        let failed = || format!("cannot bring up link {name}");
        self.handle.address().add(index, address.into(), 30).execute().await.with_context(failed)?;
        self.handle.link().set(LinkUnspec::new_with_index(index).up().build()).execute().await.with_context(failed)
    }

    /// Makes a permanent neighbour entry. All namespaces share one limit on entries, and permanent ones do not count.
    pub async fn pin_neighbour(&self, link: &Link, address: Ipv4Addr, hardware_address: &[u8]) -> Result<()> {
        let entry = self.handle.neighbours().add(link.index, address.into()).link_layer_address(hardware_address);
        entry.replace().execute().await.with_context(|| format!("cannot pin the neighbour {address}"))
    }

    /// Makes an empty neighbour entry, which ARP fills in as usual. It is marked as learned externally, because such
    /// an entry does not count against the limit either.
    pub async fn reserve_neighbour(&self, link: &Link, address: Ipv4Addr) -> Result<()> {
        let entry = self.handle.neighbours().add(link.index, address.into());
        let entry = entry.state(NeighbourState::None).flags(NeighbourFlags::ExtLearned);
        entry.replace().execute().await.with_context(|| format!("cannot reserve an entry for the neighbour {address}"))
    }

    /// Deletes the link and confirms that it is gone.
    pub async fn delete(&self, link: &Link) -> Result<()> {
        unless_absent(self.handle.link().del(link.index).execute().await)
            .with_context(|| format!("cannot delete link {}", link.name))?;
        let survivor = self.find(&link.name).await?.filter(|found| found.index == link.index);
        anyhow::ensure!(survivor.is_none(), "link {} is still there after its deletion", link.name);
        Ok(())
    }

    /// The IPv4 routes of every table.
    pub async fn routes(&self) -> Result<Vec<Route>> {
        let all = self.handle.route().get(RouteMessageBuilder::<Ipv4Addr>::new().build()).execute();
        let messages: Vec<_> = all.try_collect().await.context("cannot list routes")?;
        messages.into_iter().map(Route::try_from).collect()
    }
}
