//! The host's own network: files for networkd, resolved and timesyncd, and what has come of them.

use std::collections::BTreeMap;
use std::fs;
use std::net::IpAddr;
use std::path::Path;

use anyhow::{Result, ensure};
use mayfly_types::host_config::{HostConfig, Link, mac_address};

use crate::system::ports::{self, Port, SYSFS};
use crate::system::{files, tool};

const DIRECTORY: &str = "/run/systemd/network";
const PREFIX: &str = "10-mayfly-";

fn lines<T: std::fmt::Display>(key: &str, values: impl IntoIterator<Item = T>) -> String {
    values.into_iter().map(|value| format!("{key}={value}\n")).collect()
}

/// What follows `[Network]` for a link that has addresses. A lease is keyed by MAC, as the firmware's was.
fn addressing(config: &HostConfig, link: Option<&Link>) -> String {
    match link.filter(|link| !link.addresses.is_empty()) {
        Some(link) => lines("Address", &link.addresses) + &lines("Gateway", &link.gateways),
        None => {
            let dns = config.network.dns.is_empty();
            let ntp = config.network.ntp.is_empty();
            let servers = format!("UseDNS={dns}\nUseNTP={ntp}\nUseHostname=no\n");
            format!(
                "DHCP=yes\n[DHCPv4]\nClientIdentifier=mac\nUseDomains=yes\nUseMTU=yes\n{servers}[DHCPv6]\n{servers}"
            )
        }
    }
}

/// networkd's files, by name.
fn render(config: &HostConfig) -> BTreeMap<String, String> {
    let mut out = BTreeMap::new();
    let mut file = |name: String, text: String| out.insert(format!("{PREFIX}{name}"), text);
    let links = &config.network.link;
    if links.is_empty() {
        file("dhcp.network".into(), format!("[Match]\nType=ether\nKind=!*\n[Network]\n{}", addressing(config, None)));
    }
    let firsts =
        links.iter().enumerate().filter(|(index, link)| links[..*index].iter().all(|other| other.ports != link.ports));
    for (group, first) in firsts.map(|(_, link)| link).enumerate() {
        let same: Vec<_> = links.iter().filter(|link| link.ports == first.ports).collect();
        let port = |port: &String| {
            mac_address(port).map_or(format!("Name={port}"), |mac| format!("PermanentMACAddress={mac}\nKind=!*"))
        };
        let mut carrier = port(&first.ports[0]);
        if let Some(mode) = first.bond {
            let mode = mayfly_types::wire_name(&mode);
            file(
                format!("bond{group}.netdev"),
                format!("[NetDev]\nName=bond{group}\nKind=bond\n[Bond]\nMode={mode}\nMIIMonitorSec=100ms\n"),
            );
            for (index, member) in first.ports.iter().enumerate() {
                file(
                    format!("bond{group}-{index}.network"),
                    format!("[Match]\n{}\n[Network]\nBond=bond{group}\n", port(member)),
                );
            }
            carrier = format!("Name=bond{group}");
        }
        let mut vlans = Vec::new();
        for (link, id) in same.iter().filter_map(|link| Some((link, link.vlan?))) {
            let name = format!("vlan{group}.{id}");
            let mtu = lines("MTUBytes", link.mtu);
            file(format!("{name}.netdev"), format!("[NetDev]\nName={name}\nKind=vlan\n[VLAN]\nId={id}\n"));
            file(
                format!("{name}.network"),
                format!("[Match]\nName={name}\n[Link]\n{mtu}[Network]\n{}", addressing(config, Some(link))),
            );
            vlans.push(name);
        }
        let untagged = same.iter().find(|link| link.vlan.is_none());
        let own = untagged.map_or("LinkLocalAddressing=no\n".into(), |link| addressing(config, Some(link)));
        let mtu = lines("MTUBytes", same.iter().filter_map(|link| link.mtu).max());
        let vlans = lines("VLAN", vlans);
        file(format!("link{group}.network"), format!("[Match]\n{carrier}\n[Link]\n{mtu}[Network]\n{vlans}{own}"));
    }
    out
}

pub fn apply(config: &HostConfig) -> Result<()> {
    let wanted = render(config);
    let mut is_changed = false;
    fs::create_dir_all(DIRECTORY)?;
    for entry in fs::read_dir(DIRECTORY)? {
        let (path, name) = entry.map(|entry| (entry.path(), entry.file_name().to_string_lossy().into_owned()))?;
        let Some(own) =
            name.strip_prefix(PREFIX).filter(|_| files::read(&path).ok().flatten().as_ref() != wanted.get(&name))
        else {
            continue;
        };
        is_changed |= files::set(&path, None, 0)?;
        // networkd neither removes a bond or VLAN, nor changes one that exists.
        if let Some(device) = own.strip_suffix(".netdev").filter(|device| Path::new(SYSFS).join(device).exists()) {
            tool::run("networkctl", ["delete", device])?;
        }
    }
    for (name, text) in &wanted {
        is_changed |= files::set(Path::new(DIRECTORY).join(name), Some(text), 0o644)?;
    }
    let network = &config.network;
    let resolve = format!("[Resolve]\n{}{}", lines("DNS", &network.dns), lines("Domains", &network.search));
    let time = format!("[Time]\n{}", lines("NTP", &network.ntp));
    let mut units = Vec::from_iter(is_changed.then(|| "systemd-networkd.service".to_owned()));
    for (service, text) in [("resolved", resolve), ("timesyncd", time)] {
        let is_changed = files::set(format!("/run/systemd/{service}.conf.d/mayfly.conf"), Some(&text), 0o644)?;
        units.extend(is_changed.then(|| format!("systemd-{service}.service")));
    }
    if !units.is_empty() {
        tool::run("systemctl", ["restart".to_owned()].into_iter().chain(units))?;
    }
    let hostname = match &config.hostname {
        Some(name) => name.clone(),
        None => default_hostname()?,
    };
    Ok(nix::unistd::sethostname(hostname)?)
}

fn default_hostname() -> Result<String> {
    let end_of_mac = ports::physical()?.first().map(|port| port.mac[9..].replace(':', ""));
    Ok(format!("mayfly-{}", end_of_mac.unwrap_or("host".into())))
}

/// Waits a while for the network. Without one the host still starts, and its console says that it has none.
pub fn wait() {
    if let Err(error) = tool::run(
        "/usr/lib/systemd/systemd-networkd-wait-online",
        ["--any", "--operational-state=routable", "--timeout=30"],
    ) {
        eprintln!("<4>the network is not up: {error:#}");
    }
}

/// A port that is not there would cut the machine off.
pub fn require_ports(config: &HostConfig) -> Result<()> {
    let ports = ports::physical()?;
    for wanted in config.network.link.iter().flat_map(|link| &link.ports) {
        let exists = ports.iter().any(|Port { name, mac }| name == wanted || mac_address(wanted).as_ref() == Some(mac));
        let names: Vec<_> = ports.iter().map(|Port { name, mac }| format!("{name} ({mac})")).collect();
        ensure!(exists, "this machine has no port {wanted}; it has {}", names.join(", "));
    }
    Ok(())
}

/// The addresses at which others reach the host, each with its link. Those of guests' slots are not among them.
pub fn addresses() -> Result<Vec<(String, IpAddr)>> {
    let own = if_addrs::get_if_addrs()?
        .into_iter()
        .filter(|link| !link.is_loopback() && !link.is_link_local() && !link.name.starts_with("mf"));
    let mut found: Vec<_> = own.map(|link| (link.ip(), link.name)).collect();
    found.sort();
    Ok(found.into_iter().map(|(address, link)| (link, address)).collect())
}

/// The links that have an IPv4 address.
pub fn connected() -> Result<Vec<Port>> {
    let with_ipv4 = addresses()?.into_iter().filter(|(_, address)| address.is_ipv4());
    Ok(with_ipv4.filter_map(|(link, _)| Port::named(link)).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn vlans_share_their_bond() {
        let link = "[[network.link]]\nports = ['eno1', '02-00-00-00-00-0A']\nbond = 'lacp'\n";
        let text = format!("{link}vlan = 7\nmtu = 9000\n{link}addresses = ['10.0.0.2/24']\ngateways = ['10.0.0.1']");
        let files = render(&HostConfig::parse(text.as_bytes()).unwrap());
        let file = |name: &str| &files[&format!("{PREFIX}{name}")];
        assert_eq!(files.len(), 6);
        assert!(file("bond0.netdev").contains("Mode=802.3ad") && file("vlan0.7.network").contains("DHCP=yes"));
        assert!(file("bond0-1.network").contains("PermanentMACAddress=02:00:00:00:00:0a"));
        assert_eq!(
            file("link0.network"),
            "[Match]\nName=bond0\n[Link]\nMTUBytes=9000\n[Network]\nVLAN=vlan0.7\nAddress=10.0.0.2/24\nGateway=10.0.0.1\n"
        );
    }
}
