//! Checks what the types alone cannot. Values end up in systemd's files, so none may hold a line break or a space.

use std::net::IpAddr;

use super::disk::DiskSelector;
use super::schema::{HostConfig, Link, MASTER_KEY, Network, mac_address};
use crate::base::error::{Error, Result};
use crate::base::{limits, tls};
use crate::host::config::file::UNKNOWN_KEY;
use crate::host::config::settings::Config;

/// What is shown in place of a secret.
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

/// A mistake in the configuration.
pub struct Fault {
    /// The dotted path of the key that is wrong.
    pub key: String,
    pub why: String,
}

type Checked = Result<(), Fault>;

fn require(holds: bool, key: &str, why: impl ToString) -> Checked {
    if holds { Ok(()) } else { Err(Fault { key: key.into(), why: why.to_string() }) }
}

/// Turns the error in `result`, if there is one, into a fault of `key`.
fn blame<T>(key: &str, result: Result<T>) -> Checked {
    match result {
        Ok(_) => Ok(()),
        Err(error) => Err(Fault { key: key.into(), why: error.error }),
    }
}

/// Checks the length of the list at `key`, and each of its items. `wanted` says what the list takes.
fn check_list(key: &str, items: &[String], wanted: &str, is_valid: impl Fn(&str) -> bool) -> Checked {
    let name = key.rsplit('.').next().unwrap_or(key);
    blame(key, limits::at_most(name, items.len(), MAX_ITEMS, "items"))?;
    for (index, item) in items.iter().enumerate() {
        require(is_valid(item), &format!("{key}.{index}"), format!("`{name}` takes {wanted}"))?;
    }
    Ok(())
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

fn are_certificates(pem: &str) -> bool {
    let Ok(certificates) = tls::certificates(pem.as_bytes()) else { return false };
    let (_added, unparsable) = rustls::RootCertStore::empty().add_parsable_certificates(certificates);
    unparsable == 0
}

/// Checks the whole configuration, and returns its first fault.
pub fn all(config: &HostConfig) -> Checked {
    let is_valid_name = config.hostname.as_deref().is_none_or(|name| is_domain(name) && name.len() <= 64);
    require(is_valid_name, "hostname", "`hostname` may have up to 64 letters, digits, hyphens and dots")?;
    let only_hash = HostConfig { admin_key_sha256: config.admin_key_sha256.clone(), ..HostConfig::default() };
    blame("admin_key_sha256", only_hash.supervisor_settings())?;
    check_list(
        "ssh_authorized_keys",
        &config.ssh_authorized_keys,
        "public keys, each one line such as `ssh-ed25519 AAAA...`",
        |key| key.contains(" AAAA") && key.len() <= limits::URL_BYTES && !key.contains(char::is_control),
    )?;
    check_network(&config.network)?;
    check_certificate(config)?;
    check_disks(config)?;
    let receiver = config.journal.forward_to.as_deref().is_none_or(|url| is_url(url) && !url.contains(['@', '%']));
    require(receiver, "journal.forward_to", "`forward_to` must be a URL such as https://logs.example.com:19532")?;
    check_settings("supervisor", &config.supervisor)?;
    blame("supervisor", config.supervisor_settings())?;
    check_control(config)
}

fn check_network(network: &Network) -> Checked {
    blame("network.dns", limits::at_most("dns", network.dns.len(), MAX_ITEMS, "items"))?;
    check_list("network.search", &network.search, "domains", is_domain)?;
    check_list("network.ntp", &network.ntp, "host names or addresses", is_host)?;
    check_list("network.no_proxy", &network.no_proxy, "domains, addresses or CIDRs", is_word)?;
    if let Some(proxy) = &network.proxy {
        require(is_url(proxy), "network.proxy", "`proxy` must be a URL that begins with http:// or https://")?;
        require(!proxy.contains(&format!("//{HIDDEN}@")), "network.proxy", "put the real secret in place of HIDDEN")?;
    }
    if let Some(ca) = &network.ca {
        blame("network.ca", limits::at_most("ca", ca.len(), MAX_CA_BYTES, "bytes"))?;
        require(!ca.contains("PRIVATE KEY"), "network.ca", "`ca` holds a private key")?;
        require(are_certificates(ca), "network.ca", "`ca` must be the text of certificates, in PEM")?;
    }
    blame("network.link", limits::at_most("link", network.link.len(), MAX_ITEMS, "items"))?;
    for (index, one) in network.link.iter().enumerate() {
        check_link(&format!("network.link.{index}"), one, &network.link[..index])?;
    }
    Ok(())
}

fn check_link(path: &str, link: &Link, earlier: &[Link]) -> Checked {
    let key = |name| format!("{path}.{name}");
    let is_name = |port: &str| {
        (1..=15).contains(&port.len())
            && port.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
    };
    check_list(&key("ports"), &link.ports, "names of ports, or MAC addresses", |port| {
        is_name(port) || mac_address(port).is_some()
    })?;
    require(!link.ports.is_empty(), &key("ports"), "`ports` is empty")?;
    require(
        link.ports.len() == 1 || link.bond.is_some(),
        &key("ports"),
        "several ports need a `bond` mode, such as \"802.3ad\"",
    )?;
    blame(&key("vlan"), limits::within("vlan", link.vlan.map_or(1, u64::from), 1..=4094))?;
    blame(&key("mtu"), limits::within("mtu", link.mtu.map_or(1500, u64::from), 1280..=9216))?;
    blame(&key("addresses"), limits::at_most("addresses", link.addresses.len(), MAX_ITEMS, "items"))?;
    blame(&key("gateways"), limits::at_most("gateways", link.gateways.len(), MAX_ITEMS, "items"))?;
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

fn check_certificate(config: &HostConfig) -> Checked {
    check_list("tls.names", &config.tls.names, "host names or addresses", |name| {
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
            blame("tls.cert", tls::certified_key(chain.as_bytes(), key.as_bytes()))
        }
        (chain, _) => {
            require(false, if chain.is_some() { "tls.cert" } else { "tls.key" }, "`cert` and `key` go together")
        }
    }
}

fn check_selector(key: &str, disk: &DiskSelector) -> Checked {
    require(*disk != DiskSelector::default(), key, "choose the disk by `serial`, `path`, `min_gb` or `max_gb`")?;
    blame(key, limits::filled_if_given("serial", disk.serial.as_deref(), 256))?;
    let is_device = disk.path.as_ref().is_none_or(|path| path.starts_with("/dev/") && path.len() <= limits::PATH_BYTES);
    require(is_device, key, "`path` must begin with /dev/")?;
    require(disk.min_gb.unwrap_or(0) <= disk.max_gb.unwrap_or(u64::MAX), key, "`min_gb` is above `max_gb`")
}

fn check_disks(config: &HostConfig) -> Checked {
    if let Some(install) = &config.install {
        check_selector("install.disk", &install.disk)?;
        if let Some(word) = &install.reinstall {
            blame("install.reinstall", limits::filled("reinstall", word, limits::NAME_BYTES))?;
        }
        require(
            install.reinstall.is_none() || install.wipe,
            "install.reinstall",
            "`reinstall` erases the disk, so it needs `wipe = true`",
        )?;
        require(config.data.disk.is_none(), "data.disk", "an installed appliance keeps its data on its own disk")?;
    }
    require(!config.data.wipe || config.data.disk.is_some(), "data.wipe", "`wipe` needs a `disk`")?;
    if let Some(disk) = &config.data.disk {
        check_selector("data.disk", disk)?;
    }
    Ok(())
}

/// Checks the `[supervisor]` section. Each setting is first tried alone, so that a fault has a line.
/// Checks each setting of the table `section` by itself.
fn check_settings(section: &str, table: &toml::Table) -> Checked {
    for (name, value) in table {
        let key = format!("{section}.{name}");
        let plain = name.replace('-', "_");
        require(!RESERVED.contains(&&*plain), &key, format!("the appliance sets `{plain}` itself"))?;
        require(plain == *name || !table.contains_key(&plain), &key, "the key is given twice")?;
        require(value.as_str() != Some(HIDDEN), &key, "put the real secret in place of HIDDEN")?;
        require(Config::has_key(&plain), &key, UNKNOWN_KEY)?;
        let alone =
            HostConfig { supervisor: toml::Table::from_iter([(plain, value.clone())]), ..HostConfig::default() };
        blame(&key, alone.supervisor_settings())?;
    }
    Ok(())
}

fn check_control(config: &HostConfig) -> Checked {
    let mut table = config.control.clone();
    table.remove(MASTER_KEY);
    check_settings("control", &table)?;
    let fault = |error: Error| Fault { key: "control".into(), why: error.error };
    let Some(control) = config.control_settings().map_err(fault)? else { return Ok(()) };

    let master_key = config.control_master_key().unwrap_or_default();
    require(master_key != HIDDEN, "control.master_key", "put the real secret in place of HIDDEN")?;
    let is_key = master_key.len() == 64 && master_key.bytes().all(|byte| byte.is_ascii_hexdigit());
    require(is_key, "control.master_key", "`master_key` must be 64 hexadecimal digits: run `openssl rand -hex 32`")?;
    let has_services = control.postgres_url.is_some() && control.s3_url.is_some();
    require(has_services, "control", "a control plane needs `postgres_url` and `s3_url`")?;
    let why = "a control plane needs `admin_key_sha256`, since the console cannot show the fleet's admin key";
    require(config.admin_key_sha256.is_some(), "control", why)?;

    let supervisor = config.supervisor_settings().map_err(fault)?;
    let taken = [supervisor.listen.port(), supervisor.fleet_listen.port()];
    for (name, address) in [("listen", control.listen), ("fleet_listen", control.fleet_listen)] {
        let why = format!("`{name}` has a port of the supervisor's: give one of them another");
        require(!taken.contains(&address.port()), &format!("control.{name}"), why)?;
    }
    Ok(())
}
