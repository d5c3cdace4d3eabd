//! The driver for QEMU's `microvm` machine, on KVM or under emulation.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use async_trait::async_trait;
use base64::prelude::{BASE64_STANDARD, Engine};
use mayfly_types::config::Config;
use mayfly_types::platform::{Software, series};
use mayfly_types::{Accelerator, Mib, limits};
use serde_json::json;
use tokio::net::UnixStream;

use crate::arch::kernel::copy_for_qemu;
use crate::arch::qemu::{ClockRate, KERNEL_ARGUMENTS, MACHINE, PANIC_DEVICE, cpu_model};
use crate::files::{self, connect, open, short_path};
use crate::qmp::Qmp;
use crate::{Drive, Driver, Ending, Invocation, Monitor, Spec, Vm};

const OLDEST: (u32, u32) = (8, 2);
const MONITOR_SOCKET: &str = "monitor.sock";
const CONTROL_SOCKET: &str = "control.sock";
/// The most translated code that an emulated guest may accumulate.
const TRANSLATION_CACHE: Mib = Mib(256);
/// QEMU's sets of descriptors: for the devices that it loads, for those that it saves, and the first for volumes.
const LOAD_SET: usize = 1;
const SAVE_SET: usize = 2;
const VOLUME_SETS: usize = 10;

/// The guest's hardware. A saved guest resumes only on the same.
const HARDWARE: [&str; 18] = [
    "-machine",
    MACHINE,
    // A stream of devices alone has no such section.
    "-global",
    "migration.send-configuration=off",
    "-device",
    "virtio-blk-device,drive=root",
    "-device",
    "virtio-blk-device,drive=disk,werror=report,rerror=report",
    "-device",
    "virtio-net-device,netdev=net,mac=02:6d:66:00:00:02",
    "-device",
    "virtio-serial-device,max_ports=2",
    "-device",
    "virtserialport,chardev=control,name=mayfly.control",
    "-device",
    PANIC_DEVICE,
    "-serial",
    "chardev:console",
];

/// There is one for each volume that a sandbox may have, so that a volume changes nothing that the guest has seen. Each
/// is as large as the largest volume, and the filesystem on it knows its own size.
const SPARE_DRIVE: &str = "virtio-blk-device,werror=report,rerror=report";

pub struct Qemu {
    program: PathBuf,
    version: String,
    software: Software,
    throttle: String,
    clock_rate: ClockRate,
}

impl Qemu {
    /// Finds QEMU and checks its version. Blocks.
    pub fn find(config: &Config) -> Result<Self> {
        let (program, version) = files::locate(&config.qemu, "QEMU", "qemu")?;
        let mut numbers = version.split(|c: char| !c.is_ascii_digit()).filter_map(|number| number.parse().ok());
        let new_enough =
            version.starts_with("QEMU") && numbers.next().zip(numbers.next()).is_some_and(|found| found >= OLDEST);
        ensure!(new_enough, "{program:?} is {version:?}; Mayfly needs QEMU {}.{} or later", OLDEST.0, OLDEST.1);
        let bytes = Mib(config.vm_disk_mb_per_second).bytes().0;
        let operations = config.vm_disk_iops;
        let throttle =
            format!("throttling.bps-total={bytes},throttling.iops-total={operations},throttling.group=disks");
        let kernel = files::kernel_version()?;
        Ok(Self { program, software: software(&version, &kernel), version, throttle, clock_rate: ClockRate::measure() })
    }

    fn drive_options(&self) -> String {
        format!("if=none,format=raw,file.locking=off,{}", self.throttle)
    }

    fn spare_drives(&self, qemu: &mut Invocation, volumes: Vec<Drive>) -> Vec<(&'static str, String)> {
        let mut volumes = volumes.into_iter();
        let mut options = Vec::new();
        for index in 0..limits::VOLUMES_PER_SANDBOX {
            let backing = match volumes.next() {
                Some(Drive { file, read_only, is_durable, .. }) => {
                    let set = VOLUME_SETS + index;
                    let cache = if is_durable { "writeback" } else { "unsafe" };
                    options.push(("-add-fd", format!("fd={},set={set}", qemu.inherit(file))));
                    let access = if read_only { "readonly=on" } else { "auto-read-only=off,discard=unmap" };
                    format!("file=/dev/fdset/{set},{access},cache={cache},{}", self.drive_options())
                }
                None => format!("if=none,driver=null-co,read-zeroes=on,size={}M", limits::VOLUME_MB.end()),
            };
            options.push(("-drive", format!("id=volume{index},{backing}")));
            options.push(("-device", format!("{SPARE_DRIVE},drive=volume{index}")));
        }
        options
    }
}

/// What a host with these versions of QEMU and the kernel saves its guests with.
pub fn software(qemu: &str, kernel: &str) -> Software {
    let processors = [Accelerator::Kvm, Accelerator::Tcg].map(cpu_model);
    let devices = crate::digest(&format!("{HARDWARE:?} {SPARE_DRIVE} {} {processors:?}", limits::VOLUMES_PER_SANDBOX));
    Software { vmm: format!("QEMU {}", series(qemu)), kernel: series(kernel), devices }
}

impl Driver for Qemu {
    fn program(&self) -> &Path {
        &self.program
    }

    fn version(&self) -> &str {
        &self.version
    }

    fn fingerprint(&self, accelerator: Accelerator) -> String {
        format!("{} {accelerator:?} {} {KERNEL_ARGUMENTS}", self.version, self.software.devices)
    }

    fn software(&self) -> &Software {
        &self.software
    }

    fn overhead(&self, accelerator: Accelerator) -> Mib {
        Mib(if accelerator == Accelerator::Tcg { 256 + TRANSLATION_CACHE.0 } else { 256 })
    }

    fn prepare(&self, spec: Spec<'_>) -> Result<Invocation> {
        let mut qemu = Invocation::new(&self.program, spec.directory)?;
        let listen = |socket| {
            let (_handle, path) = short_path(spec.directory, socket)?;
            UnixListener::bind(path).with_context(|| format!("cannot bind {socket}"))
        };
        // QEMU opens these anew through /proc, which asks only whether its uid may open the file itself.
        let mut path = |file: &Path| anyhow::Ok(format!("/proc/self/fd/{}", qemu.inherit(open(file)?)));
        let bootable = spec.devices.is_none().then(|| copy_for_qemu(spec.kernel, spec.directory)).transpose()?;
        let kernel = path(bootable.as_deref().unwrap_or(spec.kernel))?;
        let initramfs = path(spec.initramfs)?;
        let root = path(spec.root)?;
        let disk = path(spec.disk)?;
        let memory = path(spec.memory)?;
        let monitor = qemu.inherit(listen(MONITOR_SOCKET)?);
        let control = qemu.inherit(listen(CONTROL_SOCKET)?);
        let tap = qemu.inherit(spec.tap);
        let (accelerator, clock) = match spec.accelerator {
            Accelerator::Kvm => ("kvm".into(), String::new()),
            Accelerator::Tcg => (format!("tcg,tb-size={}", TRANSLATION_CACHE.0), self.clock_rate.kernel_arguments()),
        };
        let size = spec.shape.memory_mb.0;
        let drive = self.drive_options();
        let options = [
            ("-name", spec.name.into()),
            ("-accel", accelerator),
            ("-cpu", cpu_model(spec.accelerator).into()),
            ("-smp", spec.shape.cpu.to_string()),
            ("-m", format!("{size}M")),
            (
                "-object",
                format!("memory-backend-file,id=ram,size={size}M,mem-path={memory},share=off,readonly=on,rom=off"),
            ),
            ("-kernel", kernel),
            ("-initrd", initramfs),
            ("-append", format!("{KERNEL_ARGUMENTS} {clock}")),
            ("-drive", format!("id=root,file={root},readonly=on,{drive}")),
            // The disk dies with the machine, so a flush would protect nothing.
            ("-drive", format!("id=disk,file={disk},cache=unsafe,discard=unmap,{drive}")),
            ("-netdev", format!("tap,id=net,fd={tap}")),
            ("-chardev", format!("ringbuf,id=console,size={}", limits::CONSOLE_BYTES)),
            ("-chardev", format!("socket,id=control,fd={control},server=on,wait=off")),
            ("-chardev", format!("socket,id=monitor,fd={monitor},server=on,wait=off")),
            ("-mon", "chardev=monitor,mode=control".into()),
            ("-action", "reboot=shutdown,shutdown=pause,panic=pause".into()),
            ("-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny".into()),
            ("-display", "none".into()),
        ];
        let drives = self.spare_drives(&mut qemu, spec.volumes);
        let pair = |(flag, value): (&str, String)| [flag.into(), value.into()];
        qemu.arguments.extend(options.into_iter().flat_map(pair));
        qemu.arguments.extend(["-nodefaults", "-no-user-config"].iter().chain(&HARDWARE).map(Into::into));
        qemu.arguments.extend(drives.into_iter().flat_map(pair));
        if let Some(devices) = spec.devices {
            let set = format!("fd={},set={LOAD_SET}", qemu.inherit(open(devices)?));
            qemu.arguments.extend(["-add-fd", &set, "-incoming", "defer", "-S"].map(Into::into));
        }
        Ok(qemu)
    }
}

pub(crate) struct Sockets;

#[async_trait]
impl Monitor for Sockets {
    async fn attach(&self, directory: &Path) -> Result<Arc<dyn Vm>> {
        let vm = QemuVm(Qmp::connect(connect(directory, MONITOR_SOCKET).await?).await?);
        if vm.status().await? == "inmigrate" {
            vm.load().await.context("QEMU cannot load the snapshot")?;
        }
        Ok(Arc::new(vm))
    }

    async fn control(&self, directory: &Path) -> Result<UnixStream> {
        connect(directory, CONTROL_SOCKET).await
    }
}

struct QemuVm(Qmp);

impl QemuVm {
    async fn status(&self) -> Result<String> {
        Ok(self.0.execute("query-status", json!({})).await?["status"].as_str().unwrap_or_default().into())
    }

    async fn load(&self) -> Result<()> {
        let events = json!({"capabilities": [{"capability": "events", "state": true}]});
        self.0.execute("migrate-set-capabilities", events).await?;
        self.0.execute("migrate-incoming", json!({"uri": format!("file:/dev/fdset/{LOAD_SET}")})).await?;
        let mut seen = self.0.seen.clone();
        let migrated = seen.wait_for(|seen| seen.migrated.is_some()).await.context("QEMU has exited")?.migrated;
        if migrated != Some(true) {
            bail!("{}", self.0.execute("query-migrate", json!({})).await?["error-desc"]);
        }
        Ok(())
    }
}

#[async_trait]
impl Vm for QemuVm {
    async fn pause(&self) -> Result<()> {
        self.0.execute("stop", json!({})).await.map(drop)
    }

    async fn resume(&self) -> Result<()> {
        if self.status().await? == "paused" {
            self.0.execute("cont", json!({})).await?;
        }
        Ok(())
    }

    /// A migration would write all the memory too. Despite its name, this command needs no Xen.
    async fn save_devices(&self, target: &File) -> Result<Option<File>> {
        let status = self.status().await?;
        ensure!(status == "paused", "the guest has stopped by itself ({status:.40})");
        // QEMU takes only a descriptor whose mode is the one that it wants.
        let target = File::options().write(true).open(format!("/proc/self/fd/{}", target.as_raw_fd()))?;
        // It would choose one that a killed supervisor had left in the set.
        let sets = self.0.execute("query-fdsets", json!({})).await?;
        if sets.as_array().into_iter().flatten().any(|set| set["fdset-id"] == SAVE_SET) {
            self.0.execute("remove-fd", json!({"fdset-id": SAVE_SET})).await?;
        }
        self.0.execute_with("add-fd", json!({"fdset-id": SAVE_SET}), Some(target.into())).await?;
        let save = json!({"filename": format!("/dev/fdset/{SAVE_SET}"), "live": false});
        let saved = self.0.execute("xen-save-devices-state", save).await;
        saved.and(self.0.execute("remove-fd", json!({"fdset-id": SAVE_SET})).await).map(|_| None)
    }

    async fn announce_size(&self, volume: usize, bytes: u64) -> Result<()> {
        self.0.execute("block_resize", json!({"device": format!("volume{volume}"), "size": bytes})).await.map(drop)
    }

    async fn read_console(&self) -> Result<Vec<u8>> {
        let request = json!({"device": "console", "size": limits::CONSOLE_BYTES, "format": "base64"});
        Ok(BASE64_STANDARD.decode(self.0.execute("ringbuf-read", request).await?.as_str().unwrap_or_default())?)
    }

    async fn ended(&self) -> Ending {
        let mut seen = self.0.seen.clone();
        loop {
            let stops = seen.borrow().stops;
            // No event tells of an internal error, or of what happened before this supervisor connected.
            let stopped = match self.status().await.as_deref() {
                Ok("shutdown") => Some(Ending::PoweredOff),
                Ok("guest-panicked") => Some(Ending::Panicked),
                Ok("internal-error") => Some(Ending::Died),
                _ => None,
            };
            match seen.wait_for(|seen| stopped.is_some() || seen.ending.is_some() || seen.stops != stops).await {
                Ok(seen) => match seen.ending.or(stopped) {
                    Some(ending) => return ending,
                    None => continue,
                },
                Err(_) => return Ending::Died,
            }
        }
    }
}
