//! A machine: one VMM's life, and the host resources that carry its id.

use std::fs::{self, File};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, fchown};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use mayfly_ledger::failpoint;
use mayfly_ledger::resource::{Kind, Resource};
use mayfly_net::{Slot, Traffic};
use mayfly_protocol::{Reply, Request};
use mayfly_types::{Accelerator, EgressRules, MachineId, Shape};
use mayfly_vmm::enclosure::{Enclosure, Limits};
use mayfly_vmm::launcher::{self, Confinement};
use mayfly_vmm::{Ending, Spec, Start, Vm};
use tokio_util::sync::CancellationToken;

use crate::channel::Channel;
use crate::host::{Host, blocking};
use crate::paths;
use crate::templates::Template;

/// CPU for the VMM's own threads, beyond the guest's.
const VMM_CPU_PERCENT: u64 = 50;
const VMM_TASKS: u64 = 128;

/// The three files of a saved guest.
#[derive(Debug, Clone)]
pub struct Saved<T = PathBuf> {
    pub memory: T,
    pub state: T,
    pub disk: T,
}

pub struct Recipe {
    pub template: Arc<Template>,
    pub shape: Shape,
    pub accelerator: Accelerator,
    pub rules: EgressRules,
    /// Without one, the guest boots.
    pub restore: Option<Saved>,
}

/// A machine's resources, named but not made yet.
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
        let (enclosure, vmm) = (host.enclosures.plan(&id), host.launcher.plan(&id));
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

    /// Makes the recorded resources and sets the guest running. `cancel` is heeded only between steps and while
    /// waiting, so that nothing can come into being after the release has found it absent.
    pub async fn make(&self, host: &Arc<Host>, recipe: Recipe, cancel: &CancellationToken) -> Result<Machine> {
        let step = |resource: &Resource| {
            let step = failpoint::step(&format!("make.{}", resource.kind));
            unless_cancelled(cancel, async { Ok(step.await?) })
        };
        let (directory, disk) = (host.path(&self.directory), host.path(&self.disk));
        let (uid, shape) = (host.launcher.uid(self.slot.index()), recipe.shape);

        step(&self.directory).await?;
        fs::DirBuilder::new().mode(0o700).create(&directory).with_context(|| format!("cannot create {directory:?}"))?;

        step(&self.disk).await?;
        let (own, restore) = (Saved::in_directory(&directory), recipe.restore.clone());
        blocking(move || make_files(&own, restore.as_ref(), shape, uid)).await.context("cannot make the disk")?;

        step(&self.lease).await?;
        let tap = self.slot.lease(&self.id, recipe.rules.clone()).await?;

        step(&self.enclosure).await?;
        let enclosure = host.enclosures.among(&self.resources())?;
        let (door, admit) = enclosure.open(Limits {
            cpu_percent: shape.cpu * 100 + VMM_CPU_PERCENT,
            memory: mayfly_types::Mib(shape.memory_mb.0 + host.driver.overhead(recipe.accelerator).0),
            tasks: shape.cpu + VMM_TASKS,
        })?;

        step(&self.vmm).await?;
        let confinement = Confinement {
            uid,
            network: self.slot.namespace().try_clone_to_owned()?,
            door,
            largest_file: shape.disk_mb.max(shape.memory_mb).bytes(),
        };
        let (launching, name, home) = (host.clone(), self.vmm.name.clone(), directory.clone());
        let launch = blocking(move || {
            let own = Saved::in_directory(&home);
            let start = match &recipe.restore {
                Some(Saved { memory, state, .. }) => Start::Restore { memory, state },
                None => Start::Boot { memory: &own.memory, state: &own.state },
            };
            let Template { kernel, initramfs, root, .. } = &*recipe.template;
            let (name, directory, disk, accelerator) = (&*name, &*home, &*disk, recipe.accelerator);
            let spec = Spec { name, directory, accelerator, shape, kernel, initramfs, root, disk, tap, start };
            launching.launcher.launch(name, launching.driver.prepare(spec)?, confinement)
        });
        let (launched, admitted) = tokio::join!(launch, admit);
        admitted.and(launched)?;

        // Connected before the guest resumes, so that it never sees the host absent.
        let channel = Channel::open(host.driver.clone(), directory.clone());
        let attach = async {
            failpoint::step("resume").await?;
            host.driver.attach(&directory).await.map_err(|error| with_complaint(error, &directory))
        };
        let vm = unless_cancelled(cancel, attach).await?;
        Ok(Machine { directory, vm, channel, slot: self.slot.clone(), enclosure })
    }
}

impl Saved {
    /// Where a machine that boots has its own.
    pub fn in_directory(directory: &Path) -> Self {
        Self { memory: directory.join("memory"), state: directory.join("state"), disk: directory.join(paths::DISK) }
    }
}

/// The VMM's uid owns what it must write, but cannot reach even those files by their paths.
fn make_files(own: &Saved, restore: Option<&Saved>, shape: Shape, uid: u32) -> Result<()> {
    let create = |path: &Path| {
        let file = File::options().write(true).create_new(true).mode(0o600).open(path)?;
        fchown(&file, Some(uid), Some(uid)).map(|()| file)
    };
    let disk = create(&own.disk)?;
    if let Some(saved) = restore {
        return Ok(mayfly_store::sparse::copy(&File::open(&saved.disk)?, &disk)?);
    }
    create(&own.memory)?.set_len(shape.memory_mb.bytes().0)?;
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
        .arg(&own.disk)
        .output()
        .context("cannot run `mkfs.ext4`: is e2fsprogs installed?")?;
    ensure!(output.status.success(), "mkfs.ext4 failed: {}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(())
}

pub async fn unless_cancelled<T>(cancel: &CancellationToken, work: impl Future<Output = Result<T>>) -> Result<T> {
    cancel.run_until_cancelled(work).await.context("it was cancelled")?
}

/// Adds the start of what the VMM logged, which is where it says why it gave up.
fn with_complaint(error: anyhow::Error, directory: &Path) -> anyhow::Error {
    use std::io::Read;
    let mut log = Vec::new();
    match File::open(directory.join(mayfly_vmm::qemu::LOG)).and_then(|file| file.take(600).read_to_end(&mut log)) {
        Ok(1..) => {
            let lines: Vec<_> = String::from_utf8_lossy(&log).lines().take(3).map(str::to_owned).collect();
            anyhow!("{error:#} (the VMM said: {})", lines.join("; "))
        }
        _ => error,
    }
}

pub struct Machine {
    pub directory: PathBuf,
    pub vm: Box<dyn Vm>,
    pub channel: Channel,
    pub slot: Arc<Slot>,
    pub enclosure: Enclosure,
}

impl Machine {
    /// Takes over a machine that an earlier supervisor made.
    pub async fn adopt(host: &Host, resources: &[Resource], rules: EgressRules) -> Result<Self> {
        let find = |kind| resources.iter().find(|resource| resource.kind == kind).context("its record is incomplete");
        let directory = host.path(find(paths::DIRECTORY)?);
        let namespace = host.launcher.network_of(&find(launcher::KIND)?.name)?;
        let slot = host.network.adopt(find(mayfly_net::KIND)?, namespace, rules).await?;
        let vm = host.driver.attach(&directory).await?;
        let channel = Channel::open(host.driver.clone(), directory.clone());
        let enclosure = host.enclosures.among(resources)?;
        enclosure.adopt().await?;
        Ok(Self { directory, vm, channel, slot, enclosure })
    }

    /// Makes a call that has one reply. Fails if the guest stops, or takes longer than `patience`.
    pub async fn ask(&self, request: &Request, patience: Duration) -> Result<Reply> {
        let answer = tokio::time::timeout(patience, async { self.channel.guest().await?.ask(request).await });
        let outcome = tokio::select! {
            biased;
            answer = answer => answer.map_err(|_| anyhow!("guest-init did not answer within {patience:?}")).and_then(|answer| Ok(answer?)),
            ending = self.vm.ended() => Err(anyhow!(match ending {
                Ending::Died => "the VMM cannot run the guest",
                Ending::Panicked => "the guest's kernel panicked",
                Ending::PoweredOff | Ending::Rebooted => "the guest shut down",
            })),
        };
        outcome.map_err(|error| with_complaint(error, &self.directory))
    }
}
