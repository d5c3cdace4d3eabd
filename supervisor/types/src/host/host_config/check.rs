//! What the types alone cannot check. Values end up in systemd's files, so none may hold a line break or a space.

use std::net::IpAddr;

use super::disk::DiskSelector;
use super::schema::{HostConfig, Link, Network, mac_address};
use crate::base::{limits, tls};

pub const HIDDEN: &str = "HIDDEN";
const MAX_ITEMS: usize = 64;
const MAX_CA_BYTES: usize = 120 * 1024;
/// The supervisor's settings that the appliance makes, some from other keys of this file.
const RESERVED: [&str; 18] = [
    "admin_key_sha256",
    "appliance",
    "ca_file",
    "data_dir",
    "dns",
    "dns_search",
    "firecracker",
    "guest_dir",
    "launcher",
    "log_format",
    "master_key_file",
    "no_proxy",
    "on_stop",
    "proxy",
    "qemu",
    "tls_cert",
    "tls_key",
    "volatile",
];

pub struct Fault {
    /// A dotted path.
    pub key: String,
    pub why: String,
}

type Checked = Result<(), Fault>;

fn require(holds: bool, key: &str, why: impl ToString) -> Checked {
    if holds { Ok(()) } else { Err(Fault { key: key.into(), why: why.to_string() }) }
}

fn at<T>(key: &str, result: crate::base::error::Result<T>) -> Checked {
    result.map(drop).map_err(|error| Fault { key: key.into(), why: error.error })
}

fn each(key: &str, items: &[String], wanted: &str, is_valid: impl Fn(&str) -> bool) -> Checked {
    let name = key.rsplit('.').next().unwrap_or(key);
    at(key, limits::at_most(name, items.len(), MAX_ITEMS, "items"))?;
    let check = |(index, item): (usize, &String)| {
        require(is_valid(item), &format!("{key}.{index}"), format!("`{name}` takes {wanted}"))
    };
    items.iter().enumerate().try_for_each(check)
}

fn is_domain(name: &str) -> bool {
    let is_label = |label: &str| {
        (1..=63).contains(&label.len())
            && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
            && label.trim_matches('-') == label
    };
    name.len() <= 253 && name.split('.').all(is_label)
}

fn is_host(name: &str) -> bool {
    is_domain(name) || name.parse::<IpAddr>().is_ok()
}

fn is_word(text: &str) -> bool {
    (1..=limits::URL_BYTES).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_graphic() && byte != b'\\')
}

fn is_url(text: &str) -> bool {
    is_word(text)
        && ["http://", "https://"].iter().any(|scheme| text.strip_prefix(scheme).is_some_and(|rest| !rest.is_empty()))
}

pub fn all(config: &HostConfig) -> Checked {
    let named = config.hostname.as_deref().is_none_or(|name| is_domain(name) && name.len() <= 64);
    require(named, "hostname", "`hostname` may have up to 64 letters, digits, hyphens and dots")?;
    let hash = HostConfig { admin_key_sha256: config.admin_key_sha256.clone(), ..HostConfig::default() };
    at("admin_key_sha256", hash.supervisor_settings())?;
    each(
        "ssh_authorized_keys",
        &config.ssh_authorized_keys,
        "public keys, each one line such as `ssh-ed25519 AAAA...`",
        |key| key.contains(" AAAA") && key.len() <= limits::URL_BYTES && !key.contains(char::is_control),
    )?;
    network(&config.network)?;
    certificate(config)?;
    disks(config)?;
    let receiver = config.journal.forward_to.as_deref().is_none_or(|url| is_url(url) && !url.contains(['@', '%']));
    require(receiver, "journal.forward_to", "`forward_to` must be a URL such as https://logs.example.com:19532")?;
    supervisor(config)
}

fn network(network: &Network) -> Checked {
    at("network.dns", limits::at_most("dns", network.dns.len(), MAX_ITEMS, "items"))?;
    each("network.search", &network.search, "domains", is_domain)?;
    each("network.ntp", &network.ntp, "host names or addresses", is_host)?;
    each("network.no_proxy", &network.no_proxy, "domains, addresses or CIDRs", is_word)?;
    if let Some(proxy) = &network.proxy {
        require(is_url(proxy), "network.proxy", "`proxy` must be a URL that begins with http:// or https://")?;
        require(!proxy.contains(&format!("//{HIDDEN}@")), "network.proxy", "put the real secret in place of HIDDEN")?;
    }
    if let Some(ca) = &network.ca {
        at("network.ca", limits::at_most("ca", ca.len(), MAX_CA_BYTES, "bytes"))?;
        require(!ca.contains("PRIVATE KEY"), "network.ca", "`ca` holds a private key")?;
        let mut roots = rustls::RootCertStore::empty();
        let is_usable = tls::certificates(ca.as_bytes()).is_ok_and(|all| roots.add_parsable_certificates(all).1 == 0);
        require(is_usable, "network.ca", "`ca` must be the text of certificates, in PEM")?;
    }
    at("network.link", limits::at_most("link", network.link.len(), MAX_ITEMS, "items"))?;
    network
        .link
        .iter()
        .enumerate()
        .try_for_each(|(index, one)| link(&format!("network.link.{index}"), one, &network.link[..index]))
}

fn link(path: &str, link: &Link, earlier: &[Link]) -> Checked {
    let key = |name| format!("{path}.{name}");
    let is_name = |port: &str| {
        (1..=15).contains(&port.len())
            && port.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
    };
    each(&key("ports"), &link.ports, "names of ports, or MAC addresses", |port| {
        is_name(port) || mac_address(port).is_some()
    })?;
    require(!link.ports.is_empty(), &key("ports"), "`ports` is empty")?;
    require(
        link.ports.len() == 1 || link.bond.is_some(),
        &key("ports"),
        "several ports need a `bond` mode, such as \"802.3ad\"",
    )?;
    at(&key("vlan"), limits::within("vlan", link.vlan.map_or(1, u64::from), 1..=4094))?;
    at(&key("mtu"), limits::within("mtu", link.mtu.map_or(1500, u64::from), 1280..=9216))?;
    at(&key("addresses"), limits::at_most("addresses", link.addresses.len(), MAX_ITEMS, "items"))?;
    at(&key("gateways"), limits::at_most("gateways", link.gateways.len(), MAX_ITEMS, "items"))?;
    for gateway in &link.gateways {
        let is_near = link.addresses.iter().any(|address| address.contains(gateway))
            || matches!(gateway, IpAddr::V6(gateway) if gateway.is_unicast_link_local());
        require(is_near, &key("gateways"), format!("the gateway {gateway} is in none of the link's `addresses`"))?;
    }
    for other in earlier.iter().filter(|other| other.ports.iter().any(|port| link.ports.contains(port))) {
        let is_another_vlan = other.ports == link.ports && other.bond == link.bond && other.vlan != link.vlan;
        require(
            is_another_vlan,
            &key("ports"),
            "an earlier link has one of these ports: give both the same `ports` and `bond`, and another `vlan`",
        )?;
    }
    Ok(())
}

fn certificate(config: &HostConfig) -> Checked {
    each("tls.names", &config.tls.names, "host names or addresses", |name| {
        is_host(name.strip_prefix("*.").unwrap_or(name))
    })?;
    match (&config.tls.cert, &config.tls.key) {
        (None, None) => Ok(()),
        (Some(chain), Some(key)) => {
            require(
                config.tls.names.is_empty(),
                "tls.names",
                "`names` is for the appliance's own certificate, not with `cert`",
            )?;
            require(
                !chain.contains("PRIVATE KEY"),
                "tls.cert",
                "`cert` holds a private key, which belongs in `key` alone",
            )?;
            require(key != HIDDEN, "tls.key", "put the real secret in place of HIDDEN")?;
            at("tls.cert", tls::certified_key(chain.as_bytes(), key.as_bytes()))
        }
        (chain, _) => {
            require(false, if chain.is_some() { "tls.cert" } else { "tls.key" }, "`cert` and `key` go together")
        }
    }
}

fn selector(key: &str, disk: &DiskSelector) -> Checked {
    require(*disk != DiskSelector::default(), key, "choose the disk by `serial`, `path`, `min_gb` or `max_gb`")?;
    at(key, disk.serial.as_ref().map(|serial| limits::filled("serial", serial, 256)).transpose())?;
    let is_device = disk.path.as_ref().is_none_or(|path| path.starts_with("/dev/") && path.len() <= limits::PATH_BYTES);
    require(is_device, key, "`path` must begin with /dev/")?;
    require(disk.min_gb.unwrap_or(0) <= disk.max_gb.unwrap_or(u64::MAX), key, "`min_gb` is above `max_gb`")
}

fn disks(config: &HostConfig) -> Checked {
    if let Some(install) = &config.install {
        selector("install.disk", &install.disk)?;
        at(
            "install.reinstall",
            install.reinstall.as_ref().map(|word| limits::filled("reinstall", word, limits::NAME_BYTES)).transpose(),
        )?;
        require(
            install.reinstall.is_none() || install.wipe,
            "install.reinstall",
            "`reinstall` erases the disk, so it needs `wipe = true`",
        )?;
        require(config.data.disk.is_none(), "data.disk", "an installed appliance keeps its data on its own disk")?;
    }
    require(!config.data.wipe || config.data.disk.is_some(), "data.wipe", "`wipe` needs a `disk`")?;
    config.data.disk.as_ref().map_or(Ok(()), |disk| selector("data.disk", disk))
}

/// Each setting is tried alone, so that a fault has a line.
fn supervisor(config: &HostConfig) -> Checked {
    for (name, value) in &config.supervisor {
        let key = format!("supervisor.{name}");
        let plain = name.replace('-', "_");
        require(!RESERVED.contains(&&*plain), &key, format!("the appliance sets `{plain}` itself"))?;
        require(plain == *name || !config.supervisor.contains_key(&plain), &key, "the key is given twice")?;
        require(value.as_str() != Some(HIDDEN), &key, "put the real secret in place of HIDDEN")?;
        let alone =
            HostConfig { supervisor: toml::Table::from_iter([(plain, value.clone())]), ..HostConfig::default() };
        let settings = alone.supervisor_settings();
        let is_unknown = settings.as_ref().is_err_and(|error| error.error.starts_with("unknown field"));
        require(!is_unknown, &key, "unknown key; `mayflyd serve --help` lists them")?;
        at(&key, settings)?;
    }
    at("supervisor", config.supervisor_settings())
}
