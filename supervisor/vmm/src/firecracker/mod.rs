//! The driver for Firecracker, on KVM.
//!
//! It has the same confinement as QEMU, in place of upstream's jailer, and its own seccomp filters.

mod api;
mod cell;
mod console;
mod vm;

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

pub(crate) use self::cell::runs_in;
use self::cell::{Cell, Setup};
pub(crate) use self::vm::Sockets;
use crate::arch::firecracker::{KERNEL_ARGUMENTS, cpu_config};
use crate::arch::kernel::unpack_for_firecracker;
use crate::files::{self, open};
use crate::{Drive, Driver, Invocation, LOG, Spec, launcher};

/// Earlier ones can lose vsock after a restore.
const OLDEST: [u32; 3] = [1, 16, 1];
/// Before this, a resume waits for the guest to acknowledge a reset of vsock that only a snapshot sends.
const RESUMES_UNSAVED: [u32; 3] = [1, 17, 0];
const MAX_CPU: u64 = 32;
const MAC: &str = "02:6d:66:00:00:02";

pub struct Firecracker {
    program: PathBuf,
    version: String,
    software: Software,
    /// For each drive.
    throttle: Value,
}

fn numbers(version: &str) -> Vec<u32> {
    version.split(|c: char| !c.is_ascii_digit()).filter_map(|number| number.parse().ok()).take(3).collect()
}

/// What a host with these versions of Firecracker and the kernel saves its guests with.
pub fn software(firecracker: &str, kernel: &str) -> Software {
    let devices = crate::digest(&format!("{} {READER_DRIVES} {MAC} {}", limits::VOLUMES_PER_SANDBOX, cpu_config()));
    Software { vmm: format!("Firecracker {}", series(firecracker)), kernel: series(kernel), devices }
}

/// The spare drives in the guest's order, each with its name and whether it is read-only. A snapshot fixes that, so a
/// read-only volume is on the next of the readers, and leaves its own drive empty.
fn spare_drives(drives: Vec<Drive>) -> Result<Vec<(String, bool, Option<File>)>> {
    let volumes = (0..limits::VOLUMES_PER_SANDBOX).map(|index| (format!("volume{index}"), false, None));
    let readers = (0..READER_DRIVES).map(|index| (format!("reader{index}"), true, None));
    let mut spares: Vec<_> = volumes.chain(readers).collect();
    let mut readers = limits::VOLUMES_PER_SANDBOX..spares.len();
    for (index, Drive { file, read_only, is_volume, .. }) in drives.into_iter().enumerate() {
        let at = if read_only && is_volume { readers.next().context("too many read-only volumes")? } else { index };
        spares[at].1 = read_only;
        spares[at].2 = Some(file);
    }
    Ok(spares)
}

/// Firecracker opens the tap by name, which fails unless the tap is its user's and nothing else has it.
fn hand_over(tap: File, uid: u32) -> Result<()> {
    // SAFETY: the request takes an integer.
    Errno::result(unsafe { libc::ioctl(tap.as_raw_fd(), libc::TUNSETOWNER, libc::c_ulong::from(uid)) })
        .context("cannot give the VMM its tap")?;
    launcher::close_everywhere(tap);
    Ok(())
}

impl Firecracker {
    /// Finds Firecracker and checks its version. Blocks.
    pub fn find(config: &Config) -> Result<Self> {
        let (program, version) = files::locate(&config.firecracker, "Firecracker", "firecracker")?;
        let new_enough = version.starts_with("Firecracker") && numbers(&version)[..] >= OLDEST[..];
        let oldest = OLDEST.map(|number| number.to_string()).join(".");
        ensure!(new_enough, "{program:?} is {version:?}; Mayfly needs Firecracker {oldest} or later");
        let each_second = |size: u64| json!({"size": size, "refill_time": 1000});
        let bytes = Mib(config.vm_disk_mb_per_second).bytes().0;
        let throttle = json!({"bandwidth": each_second(bytes), "ops": each_second(config.vm_disk_iops)});
        Ok(Self { program, software: software(&version, &files::kernel_version()?), version, throttle })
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
        (readers > READER_DRIVES)
            .then(|| format!("{readers} `volumes` are read-only, and Firecracker has drives for {READER_DRIVES}"))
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
        let cell = Cell::make(spec.directory, spec.uid)?;
        let arguments = ["--id", spec.name, "--api-sock", cell::API, "--level", "Error", "--log-path", LOG];
        vmm.arguments.extend(arguments.map(Into::into));
        (vmm.working_directory, vmm.output) = (Some(open(cell.path())?), console::make(spec.directory)?);
        let written = if spec.in_memory { &[LOG][..] } else { &[LOG, cell::DEVICES, cell::PAGES] };
        written.iter().try_for_each(|name| cell.lend(&mut vmm, name).map(drop))?;

        let mut drives = vec![("root".to_owned(), true), ("disk".to_owned(), false)];
        cell.link(&mut vmm, "root", open(spec.root)?)?;
        cell.link(&mut vmm, "disk", open(spec.disk)?)?;
        let empty = cell::empty_drive()?;
        for (name, read_only, file) in spare_drives(spec.volumes)? {
            let file = file.map_or_else(|| Ok(empty.try_clone()?), |file| cell.admit(file, read_only))?;
            cell.link(&mut vmm, &name, file)?;
            drives.push((name, read_only));
        }

        let mut calls = Vec::new();
        let mut put = |path: &str, body: Value| calls.push((path.to_owned(), body));
        if let Some(devices) = spec.devices {
            cell.link(&mut vmm, "saved", open(devices)?)?;
            cell.link(&mut vmm, "memory", open(spec.memory)?)?;
            let memory = json!({"backend_type": "File", "backend_path": "memory"});
            put("/snapshot/load", json!({"snapshot_path": "saved", "mem_backend": memory, "track_dirty_pages": true}));
        } else {
            cell.link(&mut vmm, "initramfs", open(spec.initramfs)?)?;
            unpack_for_firecracker(spec.kernel, &cell.lend(&mut vmm, cell::KERNEL)?)
                .context("cannot unpack the guest's kernel")?;
            let Shape { cpu, memory_mb, .. } = spec.shape;
            let arguments = format!("{KERNEL_ARGUMENTS} {CONTROL_VARIABLE}=1");
            put("/machine-config", json!({"vcpu_count": cpu, "mem_size_mib": memory_mb.0, "track_dirty_pages": true}));
            put("/cpu-config", cpu_config());
            put(
                "/boot-source",
                json!({"kernel_image_path": cell::KERNEL, "initrd_path": "initramfs", "boot_args": arguments}),
            );
            for (name, read_only) in drives {
                // The disk dies with the machine, so a flush would protect nothing.
                let cache = if name == "disk" { "Unsafe" } else { "Writeback" };
                let drive = json!({
                    "drive_id": name, "path_on_host": name, "is_root_device": false, "is_read_only": read_only,
                    "cache_type": cache, "rate_limiter": self.throttle,
                });
                put(&format!("/drives/{name}"), drive);
            }
            put(
                "/network-interfaces/net",
                json!({"iface_id": "net", "host_dev_name": spec.tap_name, "guest_mac": MAC}),
            );
            put("/vsock", json!({"guest_cid": 3, "uds_path": cell::VSOCK}));
        }
        let resumes_unsaved = numbers(&self.version)[..] >= RESUMES_UNSAVED[..];
        Setup { calls, is_restored: spec.devices.is_some(), resumes_unsaved }.write(spec.directory)?;
        hand_over(spec.tap, spec.uid)?;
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
                let (_, read_only, file) = &spares[mayfly_protocol::drive_among_readers(&modes, index)];
                prop_assert_eq!((*read_only, file.as_ref().map(AsRawFd::as_raw_fd)), (modes[index], Some(numbers[index])));
            }
        }
    }
}
