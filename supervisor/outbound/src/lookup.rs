//! How names become addresses.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use async_trait::async_trait;

#[async_trait]
pub trait Lookup: Send + Sync {
    async fn addresses(&self, name: &str) -> anyhow::Result<Vec<IpAddr>>;
}

/// The C library's resolver.
pub struct SystemLookup;

#[async_trait]
impl Lookup for SystemLookup {
    async fn addresses(&self, name: &str) -> anyhow::Result<Vec<IpAddr>> {
        let found = tokio::net::lookup_host((name, 0)).await?;
        Ok(found.map(|address| address.ip()).collect())
    }
}

/// Lets reqwest resolve names by a [`Lookup`].
pub(crate) struct Resolver(pub Arc<dyn Lookup>);

impl reqwest::dns::Resolve for Resolver {
    fn resolve(&self, name: reqwest::dns::Name) -> reqwest::dns::Resolving {
        let lookup = self.0.clone();
        Box::pin(async move {
            let addresses = lookup.addresses(name.as_str()).await?;
            let sockets = addresses.into_iter().map(|address| SocketAddr::new(address, 0));
            Ok(Box::new(sockets) as reqwest::dns::Addrs)
        })
    }
}

/// Gives the addresses of this host's links.
pub(crate) fn own_addresses() -> nix::Result<Vec<IpAddr>> {
    let mut own = Vec::new();
    for address in nix::ifaddrs::getifaddrs()?.filter_map(|link| link.address) {
        if let Some(v4) = address.as_sockaddr_in() {
            own.push(v4.ip().into());
        } else if let Some(v6) = address.as_sockaddr_in6() {
            own.push(v6.ip().into());
        }
    }
    Ok(own)
}
