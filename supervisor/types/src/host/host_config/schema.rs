//! The sections and keys of an appliance's configuration.

use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::base::error::{Error, Result};
use crate::host::config::settings::Config;
use crate::host::host_config::disk::DiskSelector;

/// The one key of the table `control` that is not a setting.
pub(super) const MASTER_KEY: &str = "master_key";

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct HostConfig {
    pub hostname: Option<String>,
    pub admin_key_sha256: Option<String>,
    /// Whether the console gives a new admin key. By default it does, but for encrypted data only against the recovery key.
    pub console_key_reset: Option<bool>,
    /// If there are any keys, root can log in by SSH.
    pub ssh_authorized_keys: Vec<String>,
    pub network: Network,
    pub tls: Tls,
    pub install: Option<Install>,
    pub data: Data,
    pub journal: Journal,
    /// Any of the supervisor's settings but those that the appliance makes.
    pub supervisor: toml::Table,
    /// `master_key`, and the settings of a fleet's control plane. If there are any, one runs beside the supervisor.
    #[serde(skip_serializing_if = "toml::Table::is_empty")]
    pub control: toml::Table,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Network {
    /// If there are no links, every port uses DHCP.
    pub link: Vec<Link>,
    pub dns: Vec<IpAddr>,
    pub search: Vec<String>,
    pub ntp: Vec<String>,
    pub proxy: Option<String>,
    pub no_proxy: Vec<String>,
    /// Authorities to trust beside the usual ones, in PEM.
    pub ca: Option<String>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Link {
    /// Each port is given by its name or its MAC address.
    pub ports: Vec<String>,
    pub bond: Option<BondMode>,
    pub vlan: Option<u16>,
    /// If there are no addresses, the link uses DHCP.
    #[serde(default)]
    pub addresses: Vec<IpNet>,
    #[serde(default)]
    pub gateways: Vec<IpAddr>,
    pub mtu: Option<u16>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum BondMode {
    ActiveBackup,
    #[serde(rename = "802.3ad", alias = "lacp")]
    Lacp,
    BalanceXor,
    BalanceRr,
    BalanceTlb,
    BalanceAlb,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Tls {
    /// A chain, in PEM. Without one, the appliance's own authority issues a certificate.
    pub cert: Option<String>,
    pub key: Option<String>,
    /// More names for the certificate that the appliance issues, beside the host's name and addresses.
    pub names: Vec<String>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Install {
    pub disk: DiskSelector,
    #[serde(default)]
    pub wipe: bool,
    /// A finished install is made again, once, whenever this changes.
    pub reinstall: Option<String>,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Data {
    /// The disk that holds the data of an appliance that is not installed.
    pub disk: Option<DiskSelector>,
    pub wipe: bool,
    pub encrypt: bool,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Journal {
    /// The URL of a `systemd-journal-remote`.
    pub forward_to: Option<String>,
}

/// Spells a MAC address in lower case with colons. It may be given in either case, and with hyphens.
pub fn mac_address(text: &str) -> Option<String> {
    let parts: Vec<_> = text.split([':', '-']).collect();
    let is_octet = |part: &&str| part.len() == 2 && part.bytes().all(|byte| byte.is_ascii_hexdigit());
    if parts.len() != 6 || !parts.iter().all(is_octet) {
        return None;
    }
    Some(parts.join(":").to_ascii_lowercase())
}

impl HostConfig {
    /// Derives the supervisor's settings, except for its paths.
    pub fn supervisor_settings(&self) -> Result<Config> {
        // Emulation is no security boundary, so the appliance uses it only when told to.
        let defaults = toml::toml! { listen = "[::]:443" accelerator = "kvm" kvm_probe_seconds = 60 };
        self.settings(defaults, &self.supervisor)
    }

    /// Derives the control plane's settings, except for its paths. Gives `None` if there is to be no control plane.
    pub fn control_settings(&self) -> Result<Option<Config>> {
        if self.control.is_empty() {
            return Ok(None);
        }
        let mut given = self.control.clone();
        given.remove(MASTER_KEY);
        let defaults = toml::toml! { listen = "[::]:8443" fleet_listen = "[::]:7881" };
        self.settings(defaults, &given).map(Some)
    }

    /// Gives the fleet's master key, in hexadecimal.
    pub fn control_master_key(&self) -> Option<&str> {
        self.control.get(MASTER_KEY)?.as_str()
    }

    fn settings(&self, mut table: toml::Table, given: &toml::Table) -> Result<Config> {
        table.extend(given.iter().map(|(key, value)| (key.replace('-', "_"), value.clone())));
        let given: Config = table.try_into().map_err(|error: toml::de::Error| Error::invalid(error.message()))?;
        let Network { search, proxy, no_proxy, .. } = self.network.clone();
        let config =
            Config { admin_key_sha256: self.admin_key_sha256.clone(), dns_search: search, proxy, no_proxy, ..given };
        config.validate()?;
        Ok(config)
    }
}
