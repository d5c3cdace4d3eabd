//! Finds Firecracker, and prepares its command line, working directory and setup for a machine.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use mayfly_protocol::{CONTROL_VARIABLE, READER_DRIVES};
use mayfly_types::config::Config;
use mayfly_types::platform::{Software, series};
use mayfly_types::{Accelerator, Mib, Shape, limits};
use nix::errno::Errno;
use serde_json::{Value, json};

use super::console;
use super::directory::{self, Setup, WorkingDirectory};
use crate::arch::firecracker::{KERNEL_ARGUMENTS, cpu_config};
use crate::arch::kernel::unpack_for_firecracker;
use crate::interface::{Drive, Driver, Spec, hardware_digest};
use crate::invocation::{Invocation, LOG};
use crate::system::files::{self, Installed, open};
use crate::system::forks;

/// Earlier versions can lose vsock after a restore.
const OLDEST_VERSION: [u32; 3] = [1, 16, 1];
/// Before this version, a resume waits for the guest to acknowledge a reset of vsock that only a snapshot sends.
const RESUMES_UNSAVED_FROM: [u32; 3] = [1, 17, 0];
const MAX_CPU: u64 = 32;
const MAC: &str = "02:6d:66:00:00:02";

pub struct Firecracker {
    program: PathBuf,
    version: String,
    software: Software,
    /// The rate limiter of each drive.
    throttle: Value,
}

/// A drive as the guest sees it. Its name is also that of its link in the working directory.
struct GuestDrive {
    name: String,
    read_only: bool,
    /// A spare drive with no volume has no file.
    file: Option<File>,
}

fn is_at_least(version: &str, oldest: [u32; 3]) -> bool {
    files::version_numbers(version)[..] >= oldest[..]
}

/// Describes the software that a host with these versions of Firecracker and the kernel saves its guests with.
pub fn software(firecracker: &str, kernel: &str) -> Software {
    let hardware = format!("{} {READER_DRIVES} {MAC} {}", limits::VOLUMES_PER_SANDBOX, cpu_config());
    let vmm = format!("Firecracker {}", series(firecracker));
    Software { vmm, kernel: series(kernel), devices: hardware_digest(&hardware) }
}

/// Gives the spare drives in the guest's order. A snapshot fixes which drives are read-only, so a read-only volume goes
/// on the next of the readers, and leaves its own drive empty.
fn spare_drives(volumes: Vec<Drive>) -> Result<Vec<GuestDrive>> {
    let mut spares = Vec::new();
    for index in 0..limits::VOLUMES_PER_SANDBOX {
        spares.push(GuestDrive { name: format!("volume{index}"), read_only: false, file: None });
    }
    for index in 0..READER_DRIVES {
        spares.push(GuestDrive { name: format!("reader{index}"), read_only: true, file: None });
    }
    let mut free_readers = limits::VOLUMES_PER_SANDBOX..spares.len();
    for (index, volume) in volumes.into_iter().enumerate() {
        let needs_reader = volume.read_only && volume.is_volume;
        let position = if needs_reader { free_readers.next().context("too many read-only volumes")? } else { index };
        spares[position].read_only = volume.read_only;
        spares[position].file = Some(volume.file);
    }
    Ok(spares)
}

/// Links the file of each spare drive in the working directory.
fn link_spare_drives(vmm: &mut Invocation, working: &WorkingDirectory, drives: &mut [GuestDrive]) -> Result<()> {
    let empty = directory::empty_drive()?;
    for drive in drives {
        let file = match drive.file.take() {
            Some(file) => {
                working.grant_access(&file, drive.read_only)?;
                file
            }
            None => empty.try_clone()?,
        };
        working.link(vmm, &drive.name, file)?;
    }
    Ok(())
}

/// Firecracker opens the tap by name, which fails unless the tap is its user's and nothing else has it open.
fn hand_over_tap(tap: File, uid: u32) -> Result<()> {
    // SAFETY: the request takes an integer.
    let owner_set = unsafe { libc::ioctl(tap.as_raw_fd(), libc::TUNSETOWNER, libc::c_ulong::from(uid)) };
    Errno::result(owner_set).context("cannot give the VMM its tap")?;
    forks::close_everywhere(tap);
    Ok(())
}

impl Firecracker {
    /// Finds Firecracker and checks its version. Blocks.
    pub fn find(config: &Config) -> Result<Self> {
        let Installed { path: program, version } = files::locate(&config.firecracker, "Firecracker", "firecracker")?;
        let is_new_enough = version.starts_with("Firecracker") && is_at_least(&version, OLDEST_VERSION);
        let oldest = OLDEST_VERSION.map(|number| number.to_string()).join(".");
        ensure!(is_new_enough, "{program:?} is {version:?}; Mayfly needs Firecracker {oldest} or later");

        let each_second = |size: u64| json!({"size": size, "refill_time": 1000});
        let bytes = Mib(config.vm_disk_mb_per_second).bytes().0;
        let throttle = json!({"bandwidth": each_second(bytes), "ops": each_second(config.vm_disk_iops)});
        let software = software(&version, &files::kernel_version()?);
        Ok(Self { program, version, software, throttle })
    }

    /// Adds the calls that describe the hardware of a guest that will boot.
    fn configure_boot(&self, setup: &mut Setup, shape: Shape, tap_name: &str, spares: &[GuestDrive]) {
        let machine = json!({"vcpu_count": shape.cpu, "mem_size_mib": shape.memory_mb.0, "track_dirty_pages": true});
        setup.put("/machine-config", machine);
        setup.put("/cpu-config", cpu_config());
        let arguments = format!("{KERNEL_ARGUMENTS} {CONTROL_VARIABLE}=1");
        let source =
            json!({"kernel_image_path": directory::KERNEL, "initrd_path": "initramfs", "boot_args": arguments});
        setup.put("/boot-source", source);

        self.configure_drive(setup, "root", true);
        self.configure_drive(setup, "disk", false);
        for drive in spares {
            self.configure_drive(setup, &drive.name, drive.read_only);
        }
        setup.put("/network-interfaces/net", json!({"iface_id": "net", "host_dev_name": tap_name, "guest_mac": MAC}));
        setup.put("/vsock", json!({"guest_cid": 3, "uds_path": directory::VSOCK_SOCKET}));
    }

    fn configure_drive(&self, setup: &mut Setup, name: &str, read_only: bool) {
        // The disk dies with the machine, so a flush would protect nothing.
        let cache = if name == "disk" { "Unsafe" } else { "Writeback" };
        let drive = json!({
            "drive_id": name, "path_on_host": name, "is_root_device": false, "is_read_only": read_only,
            "cache_type": cache, "rate_limiter": self.throttle,
        });
        setup.put(&format!("/drives/{name}"), drive);
    }
}

impl Driver for Firecracker {
    fn program(&self) -> &Path {
        &self.program
    }

    fn devices(&self) -> &'static [&'static str] {
        &["/dev/net/tun"]
    }

    fn obstacle(&self, shape: Shape, readers: usize) -> Option<String> {
        if shape.cpu > MAX_CPU {
            return Some(format!("`cpu` is {}, and Firecracker gives a guest at most {MAX_CPU}", shape.cpu));
        }
        if readers > READER_DRIVES {
            return Some(format!("{readers} `volumes` are read-only, and Firecracker has drives for {READER_DRIVES}"));
        }
        None
    }

    fn version(&self) -> &str {
        &self.version
    }

    /// The limits on its drives are part of a saved guest.
    fn fingerprint(&self, _: Accelerator) -> String {
        format!("{} {} {KERNEL_ARGUMENTS} {}", self.version, self.software.devices, self.throttle)
    }

    fn software(&self) -> &Software {
        &self.software
    }

    fn overhead(&self, _: Accelerator) -> Mib {
        Mib(128)
    }

    fn prepare(&self, spec: Spec<'_>) -> Result<Invocation> {
        ensure!(spec.accelerator == Accelerator::Kvm, "Firecracker needs KVM");
        let mut vmm = Invocation::new(&self.program, spec.directory)?;
        let working = WorkingDirectory::create(spec.directory, spec.uid)?;
        vmm.option("--id", spec.name);
        vmm.option("--api-sock", directory::API_SOCKET);
        vmm.option("--level", "Error");
        vmm.option("--log-path", LOG);
        vmm.working_directory = Some(open(working.path())?);
        vmm.output = console::make(spec.directory)?;

        working.link_writable(&mut vmm, LOG)?;
        if !spec.in_memory {
            working.link_writable(&mut vmm, directory::DEVICES)?;
            working.link_writable(&mut vmm, directory::PAGES)?;
        }
        working.link(&mut vmm, "root", open(spec.root)?)?;
        working.link(&mut vmm, "disk", open(spec.disk)?)?;
        let mut spares = spare_drives(spec.volumes)?;
        link_spare_drives(&mut vmm, &working, &mut spares)?;

        let resumes_unsaved = is_at_least(&self.version, RESUMES_UNSAVED_FROM);
        let mut setup = Setup { calls: Vec::new(), is_restored: spec.devices.is_some(), resumes_unsaved };
        if let Some(devices) = spec.devices {
            working.link(&mut vmm, "saved", open(devices)?)?;
            working.link(&mut vmm, "memory", open(spec.memory)?)?;
            let memory = json!({"backend_type": "File", "backend_path": "memory"});
            let snapshot = json!({"snapshot_path": "saved", "mem_backend": memory, "track_dirty_pages": true});
            setup.put("/snapshot/load", snapshot);
        } else {
            working.link(&mut vmm, "initramfs", open(spec.initramfs)?)?;
            let kernel = working.link_writable(&mut vmm, directory::KERNEL)?;
            unpack_for_firecracker(spec.kernel, &kernel).context("cannot unpack the guest's kernel")?;
            self.configure_boot(&mut setup, spec.shape, spec.tap_name, &spares);
        }
        setup.write(spec.directory)?;
        hand_over_tap(spec.tap, spec.uid)?;
        Ok(vmm)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn each_volume_is_on_the_drive_where_guest_init_looks(modes in prop::collection::vec(any::<bool>(), 0..=8)) {
            let drive = |read_only| Drive { file: File::open("/dev/null").unwrap(), read_only, is_durable: true, is_volume: true };
            let drives: Vec<_> = modes.iter().copied().map(drive).collect();
            let numbers: Vec<_> = drives.iter().map(|drive| drive.file.as_raw_fd()).collect();
            let spares = spare_drives(drives);
            prop_assert_eq!(spares.is_ok(), modes.iter().filter(|read_only| **read_only).count() <= READER_DRIVES);
            for (spares, index) in spares.iter().flat_map(|spares| (0..modes.len()).map(move |index| (spares, index))) {
                let GuestDrive { read_only, file, .. } = &spares[mayfly_protocol::drive_among_readers(&modes, index)];
                prop_assert_eq!((*read_only, file.as_ref().map(AsRawFd::as_raw_fd)), (modes[index], Some(numbers[index])));
            }
        }
    }
}
