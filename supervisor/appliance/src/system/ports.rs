//! The machine's network ports.

use std::fs;
use std::path::Path;

use anyhow::Result;
use mayfly_types::host_config::mac_address;

pub const SYSFS: &str = "/sys/class/net";

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Port {
    pub name: String,
    pub mac: String,
}

impl Port {
    /// Describes a link, with its own hardware address. In a bond, a port shows the bond's address instead.
    pub fn named(name: String) -> Option<Self> {
        let read = |file| fs::read_to_string(Path::new(SYSFS).join(&name).join(file));
        let address = read("bonding_slave/perm_hwaddr").or_else(|_| read("address")).ok()?;
        Some(Self { mac: mac_address(address.trim())?, name })
    }

    pub fn has_carrier(&self) -> bool {
        fs::read_to_string(Path::new(SYSFS).join(&self.name).join("carrier")).is_ok_and(|text| text.trim() == "1")
    }
}

/// Lists the physical ports by name.
pub fn physical() -> Result<Vec<Port>> {
    let links = fs::read_dir(SYSFS)?.flatten().filter(|link| link.path().join("device").exists());
    let mut ports: Vec<_> =
        links.filter_map(|link| Port::named(link.file_name().to_string_lossy().into_owned())).collect();
    ports.sort();
    Ok(ports)
}
