//! Chooses between the drivers.

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use mayfly_types::config::{Config, VmmChoice};
use mayfly_types::platform::Software;

use crate::interface::{Driver, Monitor};
use crate::{firecracker, qemu};

/// Finds the configured VMM and checks its version. Blocks.
pub fn find(config: &Config) -> Result<Arc<dyn Driver>> {
    match config.vmm {
        VmmChoice::Qemu => Ok(Arc::new(qemu::Qemu::find(config)?)),
        VmmChoice::Firecracker => Ok(Arc::new(firecracker::Firecracker::find(config)?)),
    }
}

/// Describes the software that a host with these versions of a VMM and the kernel saves its guests with.
pub fn software(vmm: VmmChoice, version: &str, kernel: &str) -> Software {
    match vmm {
        VmmChoice::Qemu => qemu::software(version, kernel),
        VmmChoice::Firecracker => firecracker::software(version, kernel),
    }
}

/// Gives the way to reach the VMM of a machine's directory. A machine keeps the VMM that it was started with,
/// whichever is configured now.
pub fn monitor_of(directory: &Path) -> &'static dyn Monitor {
    if firecracker::runs_in(directory) { &firecracker::FirecrackerMonitor } else { &qemu::QemuMonitor }
}
