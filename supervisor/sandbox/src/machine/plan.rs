//! A machine: one VMM's life, and the host resources that carry its id.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, fchown};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use mayfly_chunks::{Image, sparse};
use mayfly_ledger::resource::{Kind, Resource};
use mayfly_net::{Slot, Traffic};
use mayfly_protocol::{Error, Reply, Request};
use mayfly_types::{Accelerator, EgressRules, MachineId, Shape};
use mayfly_util::blocking;
use mayfly_util::failpoint;
use mayfly_vmm::enclosure::{Enclosure, Limits};
use mayfly_vmm::launcher::{self, Confinement};
use mayfly_vmm::{Drive, Ending, Spec, Vm, monitor_of};
use rustix::fs::{MemfdFlags, memfd_create};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use crate::machine::channel::Channel;
use crate::host::context::Host;
use crate::host::paths;
use crate::model::trace::Trace;

/// CPU for the VMM's own threads, beyond the guest's.
const VMM_CPU_PERCENT: u64 = 50;
/// A guest that writes more than this to a disk in memory loses its VMM.
const MAX_DISK_IN_MEMORY: mayfly_types::Mib = mayfly_types::Mib(1024);
const VMM_TASKS: u64 = 128;
const INSIST_PAUSE: Duration = Duration::from_millis(5);
/// In the directory of a machine that boots: all zeros.
const BLANK_MEMORY: &str = "memory";

/// What a machine is started from.
#[derive(Debug, Clone)]
pub struct Files {
    /// The root, the kernel and the initramfs.
    pub boot: [Image; 3],
    /// Without one, the disk is empty.
    pub disk: Option<Image>,
    /// The memory and the devices. Without them, the guest boots.
    pub resume: Option<[Image; 2]>,
    /// For each of the first volumes, what the machine's own copy starts as, if it has one.
    pub copies: Vec<Option<Image>>,
    /// For the drives after the volumes, each with whether it is read-only.
    pub drives: Vec<(Arc<File>, bool)>,
}

pub enum Backing {
    Attached(File),
    Copy(Image),
    /// It need not outlast the machine.
    Scratch(Arc<File>),
}

pub struct Recipe {
    pub files: Files,
    pub shape: Shape,
    pub accelerator: Accelerator,
    pub rules: EgressRules,
    /// Each with whether it is read-only.
    pub volumes: Vec<(Backing, bool)>,
    /// Nothing of the guest's is written to the host's disk.
    pub in_memory: bool,
}

/// A machine's resources, named but not made yet.
#[derive(Clone)]
pub struct Plan {
    pub id: MachineId,
    directory: Resource,
    disk: Resource,
    lease: Resource,
    enclosure: Resource,
    vmm: Resource,
    slot: Arc<Slot>,
    /// What earlier guests of the slot sent and received.
    pub traffic_before: Traffic,
}

impl Plan {
    pub async fn new(host: &Host) -> Result<Self> {
        let id = MachineId::generate();
        let (directory, disk) = paths::plan(&id);
        let enclosure = host.enclosures.plan(&id);
        let vmm = host.launcher.plan(&id);
        // A spare slot that was broken from outside is thrown away, and the next one tried.
        loop {
            let (lease, slot) = host.network.reserve(&id).await?;
            match slot.traffic().await {
                Ok(traffic_before) => {
                    return Ok(Self { id, directory, disk, lease, enclosure, vmm, slot, traffic_before });
                }
                Err(error) => {
                    tracing::warn!("discarding a spare network slot: {error:#}");
                    let gone = host.network.release(&lease).await?;
                    ensure!(gone == mayfly_ledger::resource::Gone::AlreadyAbsent, error);
                }
            }
        }
    }

    /// Owners before their dependents.
    pub fn resources(&self) -> Vec<Resource> {
        [&self.directory, &self.disk, &self.lease, &self.enclosure, &self.vmm].map(Clone::clone).into()
    }

    /// For a plan that could not be recorded.
    pub async fn abandon(self, host: &Host) {
        if let Err(error) = host.network.release(&self.lease).await {
            tracing::error!("cannot return the unused slot {}: {error:#}", self.lease.name);
        }
    }

    /// Makes the recorded resources and loads the guest, if it is not booting. `cancel` is heeded only between steps and while
    /// waiting, so that nothing can come into being after the release has found it absent.
    pub async fn make(
        &self,
        host: &Arc<Host>,
        recipe: Recipe,
        cancel: &CancellationToken,
        trace: &mut Trace,
    ) -> Result<Machine> {
        let step = |resource: &Resource| {
            let step = failpoint::step(&format!("make.{}", resource.kind));
            unless_cancelled(cancel, async { Ok(step.await?) })
        };
        let directory = host.path(&self.directory);
        let disk = host.path(&self.disk);
        let uid = host.launcher.uid(self.slot.index());
        let Recipe { files, shape, accelerator, rules, volumes, in_memory } = recipe;

        step(&self.directory).await?;
        fs::DirBuilder::new().mode(0o700).create(&directory).with_context(|| format!("cannot create {directory:?}"))?;

        step(&self.disk).await?;
        let home = directory.clone();
        let sources = files.clone();
        let make =
            move || anyhow::Ok((make_disk(&home, &sources, shape, uid, in_memory)?, make_drives(&home, volumes)?));
        let (unnamed_disk, volumes) = blocking(make).await.context("cannot make the disk")?;
        let disk = unnamed_disk.as_ref().map_or(disk, |file| format!("/proc/self/fd/{}", file.as_raw_fd()).into());

        let sizes = volumes.iter().map(|drive| drive.file.metadata().map(|found| mayfly_types::ByteCount(found.len())));
        let largest_file = sizes
            .collect::<Result<Vec<_>, _>>()?
            .into_iter()
            .fold(shape.disk_mb.max(shape.memory_mb).bytes(), Ord::max);
        trace.lap("disk");

        step(&self.lease).await?;
        let tap = self.slot.lease(&self.id, rules).await?;
        trace.lap("network");

        step(&self.enclosure).await?;
        let enclosure = host.enclosures.among(&self.resources())?;
        let (door, admit) = enclosure.open(Limits {
            cpu_percent: shape.cpu * 100 + VMM_CPU_PERCENT,
            memory: mayfly_types::Mib(memory_needed(shape, in_memory).0 + host.driver.overhead(accelerator).0),
            may_swap: !in_memory,
            tasks: shape.cpu + VMM_TASKS,
        })?;
        trace.lap("cgroup");

        step(&self.vmm).await?;
        let confinement = Confinement { uid, network: self.slot.namespace().try_clone_to_owned()?, door, largest_file };
        let launching = host.clone();
        let name = self.vmm.name.clone();
        let home = directory.clone();
        let Files { boot, resume, .. } = files.clone();
        let launch = blocking(move || {
            let blank = home.join(BLANK_MEMORY);
            let [root, kernel, initramfs] = files.boot.each_ref().map(|image| &*image.path);
            let (memory, devices) = match &files.resume {
                Some([memory, devices]) => (&*memory.path, Some(&*devices.path)),
                None => (&*blank, None),
            };
            let name = &*name;
            let directory = &*home;
            let disk = &*disk;
            let _open = unnamed_disk;
            let spec = Spec {
                name,
                directory,
                uid,
                in_memory,
                accelerator,
                shape,
                kernel,
                initramfs,
                root,
                disk,
                volumes,
                tap,
                tap_name: mayfly_net::TAP,
                memory,
                devices,
            };
            launching.launcher.launch(name, launching.driver.prepare(spec)?, confinement)
        });
        let (launched, admitted) = tokio::join!(launch, admit);
        admitted.and(launched)?;
        trace.lap("launch");

        // Connected before the guest resumes, so that it never sees the host absent.
        let channel = Channel::open(directory.clone());
        let attach = async {
            failpoint::step("resume").await?;
            monitor_of(&directory).attach(&directory).await.map_err(|error| with_complaint(error, &directory))
        };
        let vm = unless_cancelled(cancel, attach).await?;
        trace.lap("load");
        let name = self.vmm.name.clone();
        let slot = self.slot.clone();
        let (resuming, is_gone) = Default::default();
        let _in_use = boot.into_iter().chain(resume.into_iter().flatten()).collect();
        Ok(Machine { name, directory, in_memory, vm, channel, slot, enclosure, resuming, is_gone, _in_use })
    }
}

pub fn memory_needed(shape: Shape, in_memory: bool) -> mayfly_types::Mib {
    mayfly_types::Mib(shape.memory_mb.0 + if in_memory { shape.disk_mb.min(MAX_DISK_IN_MEMORY).0 } else { 0 })
}

/// Where a machine has its own copy of the volume on a drive.
pub fn volume_copy(directory: &Path, index: usize) -> PathBuf {
    directory.join(format!("volume{index}"))
}

fn make_drives(directory: &Path, volumes: Vec<(Backing, bool)>) -> Result<Vec<Drive>> {
    let drive = |(index, (backing, read_only)): (usize, (Backing, bool))| {
        let path = volume_copy(directory, index);
        let is_durable = matches!(backing, Backing::Attached(_));
        let is_volume = !matches!(backing, Backing::Scratch(_));
        let file = match backing {
            Backing::Attached(file) => file,
            // The VMM must not inherit the right to write.
            Backing::Scratch(file) => {
                File::options().read(true).write(!read_only).open(format!("/proc/self/fd/{}", file.as_raw_fd()))?
            }
            Backing::Copy(image) if read_only => fs::hard_link(image.path, &path).and_then(|()| File::open(path))?,
            Backing::Copy(image) => {
                let copy = File::create_new(path)?;
                sparse::copy(&File::open(image.path)?, &copy).map(|()| copy)?
            }
        };
        Ok(Drive { file, read_only, is_durable, is_volume })
    };
    volumes.into_iter().enumerate().map(drive).collect()
}

/// The VMM's uid owns what it must write, but cannot reach even those files by their paths.
/// Gives the disk if it is `in_memory`. The file that is on record then stays empty.
fn make_disk(directory: &Path, files: &Files, shape: Shape, uid: u32, in_memory: bool) -> Result<Option<File>> {
    let create = |name| {
        let file = File::options().write(true).create_new(true).mode(0o600).open(directory.join(name))?;
        fchown(&file, Some(uid), Some(uid)).map(|()| file)
    };
    if files.resume.is_none() {
        create(BLANK_MEMORY)?.set_len(shape.memory_mb.bytes().0)?;
    }
    let disk = create(paths::DISK)?;
    if let Some(image) = &files.disk {
        let unnamed = in_memory.then(|| memfd_create("disk", MemfdFlags::CLOEXEC).map(File::from)).transpose()?;
        sparse::copy(&File::open(&image.path)?, unnamed.as_ref().unwrap_or(&disk))?;
        return Ok(unnamed);
    }
    ensure!(!in_memory, "only a restored guest can have its disk in memory");
    disk.set_len(shape.disk_mb.bytes().0)?;
    // No journal and few superblocks, so that there is little to copy for each clone.
    let output = std::process::Command::new("mkfs.ext4")
        .args([
            "-q",
            "-F",
            "-b",
            "4096",
            "-I",
            "256",
            "-i",
            "8192",
            "-m",
            "0",
            "-E",
            "lazy_itable_init=1,num_backup_sb=0",
        ])
        .args(["-O", "^has_journal,^resize_inode,sparse_super2"])
        .arg(directory.join(paths::DISK))
        .output()
        .context("cannot run `mkfs.ext4`: is e2fsprogs installed?")?;
    ensure!(output.status.success(), "mkfs.ext4 failed: {}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(None)
}

pub async fn unless_cancelled<T>(cancel: &CancellationToken, work: impl Future<Output = Result<T>>) -> Result<T> {
    cancel.run_until_cancelled(work).await.context("it was cancelled")?
}

/// Adds the start of what the VMM logged, which is where it says why it gave up.
fn with_complaint(error: anyhow::Error, directory: &Path) -> anyhow::Error {
    use std::io::Read;
    let mut log = Vec::new();
    match File::open(directory.join(mayfly_vmm::LOG)).and_then(|file| file.take(600).read_to_end(&mut log)) {
        Ok(1..) => {
            let lines: Vec<_> = String::from_utf8_lossy(&log).lines().take(3).map(str::to_owned).collect();
            anyhow!("{error:#} (the VMM said: {})", lines.join("; "))
        }
        _ => error,
    }
}

pub struct Machine {
    /// Its VMM's.
    pub name: String,
    pub directory: PathBuf,
    /// Such a machine is never saved or adopted.
    pub in_memory: bool,
    pub vm: Arc<dyn Vm>,
    pub channel: Channel,
    pub slot: Arc<Slot>,
    pub enclosure: Enclosure,
    /// Tells guest-init that the guest has been stopped.
    pub resuming: Mutex<Option<AbortOnDropHandle<()>>>,
    /// Fires when its sandbox lives on without it.
    pub is_gone: CancellationToken,
    /// Evicting these would free nothing, and the next machine could not share their pages.
    _in_use: Vec<Image>,
}

impl Machine {
    /// Takes over a machine that an earlier supervisor made.
    pub async fn adopt(host: &Host, resources: &[Resource], rules: EgressRules) -> Result<Self> {
        let find = |kind| resources.iter().find(|resource| resource.kind == kind).context("its record is incomplete");
        let directory = host.path(find(paths::DIRECTORY)?);
        let name = find(launcher::KIND)?.name.clone();
        let namespace = host.launcher.network_of(&name)?;
        let slot = host.network.adopt(find(mayfly_net::KIND)?, namespace, rules).await?;
        let vm = monitor_of(&directory).attach(&directory).await?;
        let channel = Channel::open(directory.clone());
        let enclosure = host.enclosures.among(resources)?;
        enclosure.adopt().await?;
        let (resuming, is_gone, _in_use) = Default::default();
        Ok(Self { name, directory, in_memory: false, vm, channel, slot, enclosure, resuming, is_gone, _in_use })
    }

    /// Makes a call that has one reply. Fails if the guest stops, or takes longer than `timeout`.
    pub async fn ask(&self, request: &Request, timeout: Duration) -> Result<Reply> {
        self.await_reply(async { self.channel.guest().await?.ask(request).await }, timeout).await
    }

    /// The same for a call that may be repeated, on a session that a snapshot may have broken.
    pub async fn insist(&self, request: &Request, timeout: Duration) -> Result<Reply> {
        let call = async {
            loop {
                match self.channel.guest().await?.ask(request).await {
                    Err(Error::Closed | Error::Transport(_)) => tokio::time::sleep(INSIST_PAUSE).await,
                    answer => return answer,
                }
            }
        };
        self.await_reply(call, timeout).await
    }

    async fn await_reply(&self, call: impl Future<Output = Result<Reply, Error>>, timeout: Duration) -> Result<Reply> {
        let answer = tokio::time::timeout(timeout, call);
        let outcome = tokio::select! {
            biased;
            answer = answer => answer.map_err(|_| anyhow!("guest-init did not answer within {timeout:?}")).and_then(|answer| Ok(answer?)),
            ending = self.vm.ended() => Err(anyhow!(match ending {
                Ending::Died => "the VMM cannot run the guest",
                Ending::Panicked => "the guest's kernel panicked",
                Ending::PoweredOff | Ending::Rebooted => "the guest shut down",
            })),
        };
        outcome.map_err(|error| with_complaint(error, &self.directory))
    }
}
