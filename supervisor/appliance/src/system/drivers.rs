//! Loads drivers in the initrd, which has no udev.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::Result;

#[derive(Default)]
pub struct Drivers {
    /// The aliases of the devices that have been seen.
    tried: BTreeSet<String>,
}

impl Drivers {
    /// Loads a driver for each device that has appeared since the last call.
    pub fn load_new(&mut self) -> Result<()> {
        let buses = fs::read_dir("/sys/bus")?.flatten();
        let devices = buses.flat_map(|bus| fs::read_dir(bus.path().join("devices")).into_iter().flatten().flatten());
        let aliases = devices.filter_map(|device| alias_of(&device.path()));
        let new: Vec<_> = aliases.filter(|alias| self.tried.insert(alias.clone())).collect();
        if !new.is_empty() {
            // Most devices have no driver here, so its status says nothing.
            Command::new("modprobe").args(["--all", "--quiet", "--"]).args(new).stderr(Stdio::null()).status()?;
        }
        Ok(())
    }
}

/// Gives the alias by which a device asks for its driver. Some buses have it only in `uevent`, and not in `modalias`.
fn alias_of(device: &Path) -> Option<String> {
    let uevent = fs::read_to_string(device.join("uevent")).ok()?;
    let alias = uevent.lines().find_map(|line| line.strip_prefix("MODALIAS="))?;
    (!alias.is_empty()).then(|| alias.into())
}
