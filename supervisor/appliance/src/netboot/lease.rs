//! An address for the initrd. The lease is keyed by MAC, as the firmware's was and networkd's will be.

use std::fs;
use std::net::Ipv4Addr;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use dhcproto::v4::{DhcpOption, Message, MessageType, OptionCode};
use ipnet::Ipv4Net;

use crate::netboot::dhcp::{self, Dhcp};
use crate::system::ports::Port;
use crate::system::tool;

/// A server may ping an address for three seconds before it offers it.
const TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Debug, PartialEq)]
struct Route {
    network: Ipv4Net,
    /// This is unspecified for a network that is on the link.
    gateway: Ipv4Addr,
}

#[derive(Debug)]
pub struct Lease {
    pub address: Ipv4Net,
    routes: Vec<Route>,
    name_servers: Vec<Ipv4Addr>,
    domain: Option<String>,
}

fn wanted_options() -> DhcpOption {
    use OptionCode::{ClasslessStaticRoute, DomainName, DomainNameServer, Router, SubnetMask};
    DhcpOption::ParameterRequestList(vec![SubnetMask, ClasslessStaticRoute, Router, DomainNameServer, DomainName])
}

impl Lease {
    pub fn acquire(dhcp: &Dhcp) -> Result<Self> {
        let discover = dhcp::question(&dhcp.mac, MessageType::Discover, vec![wanted_options()]);
        // A proxy's offer has no address.
        let offer = dhcp.ask(&discover, TIMEOUT, |offer| (!offer.yiaddr().is_unspecified()).then_some(offer))?;
        let offer = offer.context("no DHCP server offers an address")?;

        let mut options = vec![wanted_options(), DhcpOption::RequestedIpAddress(offer.yiaddr())];
        options.extend(offer.opts().get(OptionCode::ServerIdentifier).cloned());
        let mut request = dhcp::question(&dhcp.mac, MessageType::Request, options);
        request.set_xid(discover.xid());
        // Another server may refuse a request that was not meant for it.
        let server = |message: &Message| message.opts().get(OptionCode::ServerIdentifier).cloned();
        let is_final =
            |answer: &Message| server(answer) == server(&offer) && !answer.opts().has_msg_type(MessageType::Offer);
        let answer = dhcp.ask(&request, TIMEOUT, |answer| Some(answer).filter(is_final))?;
        let answer = answer.context("the DHCP server does not confirm its offer")?;
        ensure!(answer.opts().has_msg_type(MessageType::Ack), "the DHCP server withdrew its offer");
        Self::from_answer(&answer)
    }

    fn from_answer(answer: &Message) -> Result<Self> {
        let Some(DhcpOption::SubnetMask(mask)) = answer.opts().get(OptionCode::SubnetMask) else {
            anyhow::bail!("the DHCP server gives no subnet mask");
        };
        let address = Ipv4Net::with_netmask(answer.yiaddr(), *mask).context("the subnet mask is damaged")?;
        let mut lease = Self { address, routes: Vec::new(), name_servers: Vec::new(), domain: None };

        let mut router = None;
        for (_, option) in answer.opts().iter() {
            match option {
                DhcpOption::Router(routers) => router = routers.first().copied(),
                DhcpOption::DomainNameServer(servers) => lease.name_servers.clone_from(servers),
                DhcpOption::DomainName(domain) => lease.domain = Some(domain.trim_end_matches('\0').into()),
                DhcpOption::ClasslessStaticRoute(routes) => {
                    lease.routes = routes.iter().map(|&(network, gateway)| Route { network, gateway }).collect();
                }
                _ => {}
            }
        }
        // RFC 3442: classless routes replace the router.
        if lease.routes.is_empty() {
            lease.routes.extend(router.map(|gateway| Route { network: Ipv4Net::default(), gateway }));
        }
        Ok(lease)
    }

    pub fn apply(&self, port: &Port) -> Result<()> {
        tool::run("ip", ["address", "replace", &self.address.to_string(), "dev", &port.name])?;
        for Route { network, gateway } in &self.routes {
            let mut arguments = vec!["route".into(), "replace".into(), network.trunc().to_string()];
            arguments.extend(["dev".into(), port.name.clone()]);
            if !gateway.is_unspecified() {
                arguments.extend(["via".into(), gateway.to_string(), "onlink".into()]);
            }
            tool::run("ip", arguments)?;
        }

        let mut resolver: Vec<_> = self.name_servers.iter().map(|server| format!("nameserver {server}\n")).collect();
        resolver.extend(self.domain.iter().map(|domain| format!("search {domain}\n")));
        fs::create_dir_all("/etc")?;
        Ok(fs::write("/etc/resolv.conf", resolver.concat())?)
    }
}

/// Takes away the port's addresses, and with them its routes.
pub fn clear(port: &Port) -> Result<()> {
    tool::run("ip", ["-4", "address", "flush", "dev", &port.name])?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::netboot::dhcp::tests::offer;

    const MASK_AND_ROUTER: &[u8] = b"\x01\x04\xff\xff\xff\x00\x03\x04\x0a\x00\x00\x01";

    fn lease(options: &[u8]) -> Result<Lease> {
        let mut answer = offer("", options);
        answer.set_yiaddr([10, 0, 0, 7]);
        Lease::from_answer(&answer)
    }

    fn route(network: &str, gateway: &str) -> Route {
        Route { network: network.parse().unwrap(), gateway: gateway.parse().unwrap() }
    }

    #[test]
    fn the_router_is_the_default_route_unless_there_are_classless_routes() {
        let plain = lease(MASK_AND_ROUTER).unwrap();
        assert_eq!(plain.address.to_string(), "10.0.0.7/24");
        assert_eq!(plain.routes, [route("0.0.0.0/0", "10.0.0.1")]);

        let classless = lease(&[MASK_AND_ROUTER, b"\x79\x07\x10\x0a\x09\x0a\x00\x00\x02"].concat()).unwrap();
        assert_eq!(classless.routes, [route("10.9.0.0/16", "10.0.0.2")]);
    }

    #[test]
    fn a_lease_needs_a_mask() {
        assert!(lease(b"\xff").unwrap_err().to_string().contains("no subnet mask"));
    }
}
