//! Virtual machine monitors: the narrow interface to one, its drivers, and how each is confined.
//!
//! A VMM outlives the supervisor. It listens on sockets in its machine's directory and never waits for it.

pub mod arch;
mod cgroup;
pub mod enclosure;
mod files;
pub mod firecracker;
mod jail;
pub mod launcher;
pub mod memory;
pub mod pidfd;
pub mod qemu;
mod qmp;
mod unit;

use std::ffi::OsString;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use async_trait::async_trait;
use mayfly_types::config::{Config, VmmChoice};
use mayfly_types::platform::Software;
use mayfly_types::{Accelerator, Mib, Shape};
use sha2::{Digest, Sha256};
use tokio::net::UnixStream;

/// Where a VMM's complaints go, in its machine's directory.
pub const LOG: &str = "vmm.log";

/// Finds the configured VMM and checks its version. Blocks.
pub fn find(config: &Config) -> Result<Arc<dyn Driver>> {
    Ok(match config.vmm {
        VmmChoice::Qemu => Arc::new(qemu::Qemu::find(config)?),
        VmmChoice::Firecracker => Arc::new(firecracker::Firecracker::find(config)?),
    })
}

/// What a host with these versions of a VMM and the kernel saves its guests with.
pub fn software(vmm: VmmChoice, version: &str, kernel: &str) -> Software {
    match vmm {
        VmmChoice::Qemu => qemu::software(version, kernel),
        VmmChoice::Firecracker => firecracker::software(version, kernel),
    }
}

/// A machine keeps the VMM that it was started with, whichever is configured now.
pub fn monitor_of(directory: &Path) -> &'static dyn Monitor {
    if firecracker::runs_in(directory) { &firecracker::Sockets } else { &qemu::Sockets }
}

/// For `Software::devices`.
fn digest(hardware: &str) -> String {
    Sha256::digest(hardware)[..6].iter().map(|byte| format!("{byte:02x}")).collect()
}

/// What a machine is made of.
pub struct Spec<'a> {
    /// The VMM's name among the host's processes.
    pub name: &'a str,
    /// The machine's own, for its sockets and log.
    pub directory: &'a Path,
    /// The VMM's user and group.
    pub uid: u32,
    /// Nothing of the guest's may be written to the host's disk.
    pub in_memory: bool,
    pub accelerator: Accelerator,
    pub shape: Shape,
    pub kernel: &'a Path,
    pub initramfs: &'a Path,
    pub root: &'a Path,
    pub disk: &'a Path,
    /// For the first of its spare drives. The VMM can do to each only what it was opened for.
    pub volumes: Vec<Drive>,
    pub tap: File,
    /// In the VMM's network namespace.
    pub tap_name: &'a str,
    /// Mapped privately, so it is never written.
    pub memory: &'a Path,
    /// What `Vm::save_devices` wrote. Without it, the guest boots.
    pub devices: Option<&'a Path>,
}

pub struct Drive {
    pub file: File,
    pub read_only: bool,
    /// Whether it outlives the machine, so that the guest's flushes must reach the host's disk.
    pub is_durable: bool,
    /// Whether guest-init mounts it. A build opens its other drives by name.
    pub is_volume: bool,
}

/// A VMM ready to be launched. It reaches its files through inherited descriptors and its working directory alone.
pub struct Invocation {
    pub program: PathBuf,
    pub arguments: Vec<OsString>,
    pub descriptors: Vec<OwnedFd>,
    pub working_directory: Option<File>,
    pub output: File,
    pub log: File,
}

/// Why a guest stopped of its own accord.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Ending {
    PoweredOff,
    Rebooted,
    Panicked,
    /// The VMM exited, or could not go on running the guest.
    Died,
}

pub trait Driver: Send + Sync {
    /// Its real path.
    fn program(&self) -> &Path;

    /// Those that it opens beyond the ones that every VMM has.
    fn devices(&self) -> &'static [&'static str] {
        &[]
    }

    /// Why it cannot run a guest of this shape with so many read-only volumes.
    fn obstacle(&self, _: Shape, _readers: usize) -> Option<String> {
        None
    }

    /// The VMM's name and version.
    fn version(&self) -> &str;

    /// Everything about the VMM and its devices that a saved guest depends on.
    fn fingerprint(&self, accelerator: Accelerator) -> String;

    /// The part of that which an update may change without harm left out.
    fn software(&self) -> &Software;

    /// What the VMM may need beyond its guest's memory.
    fn overhead(&self, accelerator: Accelerator) -> Mib;

    /// Opens the machine's files and binds its sockets. Blocks.
    fn prepare(&self, spec: Spec<'_>) -> Result<Invocation>;
}

/// How a VMM that runs is reached.
#[async_trait]
pub trait Monitor: Send + Sync {
    /// Connects to the VMM of this directory, whether just launched or adopted. A restored guest is loaded, and left
    /// stopped.
    async fn attach(&self, directory: &Path) -> Result<Arc<dyn Vm>>;

    /// A new byte stream to guest-init.
    async fn control(&self, directory: &Path) -> Result<UnixStream>;
}

#[async_trait]
pub trait Vm: Send + Sync {
    /// Stops the vCPUs.
    async fn pause(&self) -> Result<()>;

    /// The same, doing now whatever would make `resume` slow.
    async fn park(&self) -> Result<()> {
        self.pause().await
    }

    /// Starts them, if they were stopped from outside.
    async fn resume(&self) -> Result<()>;

    /// Writes all of a paused guest's state but its memory and its disks. Gives the memory too, as a sparse file, if
    /// that is no mapping of `Spec::memory`. Streams to guest-init may break.
    async fn save_devices(&self, target: &File) -> Result<Option<File>>;

    /// Tells a running guest how large the volume on a spare drive is. One that was booted with it has seen an earlier size.
    async fn announce_size(&self, volume: usize, bytes: u64) -> Result<()>;

    /// What the guest has written to its console since the last call; only the end, if that was much.
    async fn read_console(&self) -> Result<Vec<u8>>;

    async fn ended(&self) -> Ending;
}
