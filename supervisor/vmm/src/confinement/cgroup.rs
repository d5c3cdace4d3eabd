//! A cgroup for each machine, on version 1 or 2, and the resource kind for it.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::ErrorKind;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use async_trait::async_trait;
use mayfly_ledger::resource::{Gone, Kind, Resource};
use mayfly_types::{InstanceId, MachineId};
use procfs::process::MountInfo;

use super::limits::Limits;
use crate::system::pidfd::Process;

pub const KIND: &str = "cgroup";
const PERIOD_MICROS: u64 = 100_000;
const CONTROLLERS_V1: [&str; 4] = ["memory", "cpu", "cpuacct", "pids"];
const CONTROLLERS_V2: [&str; 3] = ["cpu", "memory", "pids"];
/// A dead process stays in its cgroup for a moment, so a removal is tried this often.
const REMOVAL_ATTEMPTS: u64 = 100;

pub struct Cgroups {
    /// The start of the name of each of this instance's cgroups.
    prefix: String,
    /// Where new cgroups go, one in each hierarchy.
    parents: Vec<PathBuf>,
    /// The root of each hierarchy.
    mounts: Vec<PathBuf>,
    version: u8,
    /// The uids of the VMMs. A process with any other is not ours to kill, whatever cgroup it is in.
    uids: Range<u32>,
}

impl Cgroups {
    pub fn detect(instance: &InstanceId, uids: Range<u32>) -> Result<Self> {
        let myself = procfs::process::Process::myself()?;
        let all_mounts = myself.mountinfo()?.0;
        let own_cgroups = myself.cgroups()?.0;
        let prefix = instance.prefix();

        if v1_mount(&all_mounts, "memory").is_none() {
            let mount = all_mounts.iter().find(|mount| mount.fs_type == "cgroup2");
            let mount = mount.context("no cgroup filesystem is mounted")?;
            // A cgroup that holds a process cannot share out controllers, so these cannot go below the supervisor's.
            let mounts = vec![mount.mount_point.clone()];
            return Ok(Self { prefix, parents: mounts.clone(), mounts, version: 2, uids });
        }

        // On version 1 they go below the supervisor's own cgroup, so that limits set on it hold for its VMs too.
        let mut parent_by_mount = BTreeMap::new();
        for controller in CONTROLLERS_V1 {
            let mount = v1_mount(&all_mounts, controller);
            let mount = mount.with_context(|| format!("the cgroup controller `{controller}` is not mounted"))?;
            let own = own_cgroups.iter().find(|cgroup| cgroup.controllers.iter().any(|name| name == controller));
            let own_path = own.and_then(|cgroup| Path::new(&cgroup.pathname).strip_prefix(&mount.root).ok());
            let parent = mount.mount_point.join(own_path.unwrap_or(Path::new("")));
            parent_by_mount.insert(mount.mount_point.clone(), parent);
        }
        let (mounts, parents) = parent_by_mount.into_iter().unzip();
        Ok(Self { prefix, parents, mounts, version: 1, uids })
    }

    /// The cgroup of a unit in the slice.
    pub fn of_unit(&self, slice: &str, unit: &str) -> Cgroup {
        let directories = self.mounts.iter().map(|mount| mount.join(slice).join(unit)).collect();
        Cgroup { directories }
    }

    pub fn version(&self) -> u8 {
        self.version
    }

    pub fn plan(&self, machine: &MachineId) -> Resource {
        let name = format!("{}{machine}", self.prefix);
        resource(&name, self.parents.iter().map(|parent| parent.join(&name)).collect())
    }
}

fn v1_mount<'a>(mounts: &'a [MountInfo], controller: &str) -> Option<&'a MountInfo> {
    mounts.iter().find(|mount| mount.fs_type == "cgroup" && mount.super_options.contains_key(controller))
}

fn enable_controllers(root: &Path) -> Result<()> {
    let control = root.join("cgroup.subtree_control");
    let enabled = fs::read_to_string(&control)?;
    for controller in CONTROLLERS_V2 {
        if enabled.split_whitespace().any(|name| name == controller) {
            continue;
        }
        fs::write(&control, format!("+{controller}"))
            .with_context(|| format!("cannot enable the cgroup controller `{controller}` in {control:?}"))?;
    }
    Ok(())
}

fn resource(name: &str, directories: Vec<PathBuf>) -> Resource {
    let directories: Vec<_> = directories.iter().map(|directory| directory.to_string_lossy()).collect();
    Resource { detail: directories.into(), ..Resource::new(KIND, name) }
}

/// One machine's cgroup.
pub struct Cgroup {
    /// The cgroup's directory in each hierarchy.
    directories: Vec<PathBuf>,
}

impl Cgroup {
    pub fn of(resource: &Resource) -> Result<Self> {
        let directories = serde_json::from_value(resource.detail.clone());
        Ok(Self { directories: directories.context("the cgroup's record lacks its paths")? })
    }

    /// Finds the file of this name, in whichever hierarchy has it.
    fn file(&self, name: &str) -> Option<PathBuf> {
        self.directories.iter().map(|directory| directory.join(name)).find(|path| path.exists())
    }

    fn set(&self, name: &str, value: impl ToString) -> Result<()> {
        let value = value.to_string();
        let path = self.file(name).with_context(|| format!("the cgroup has no {name}"))?;
        fs::write(&path, &value).with_context(|| format!("cannot write {value} to {path:?}"))
    }

    pub fn create(&self, limits: &Limits) -> Result<()> {
        for directory in &self.directories {
            // systemd turns off the controllers that none of its own units needs.
            if let Some(root) = directory.parent().filter(|root| root.join("cgroup.subtree_control").exists()) {
                enable_controllers(root)?;
            }
            fs::create_dir(directory).with_context(|| format!("cannot make the cgroup {directory:?}"))?;
        }
        self.set_limits(limits)
    }

    fn set_limits(&self, limits: &Limits) -> Result<()> {
        let memory = limits.memory.bytes().0;
        let quota = limits.cpu_percent * PERIOD_MICROS / 100;
        let is_version_2 = self.file("memory.max").is_some();
        if is_version_2 {
            self.set("memory.max", memory)?;
            self.set("cpu.max", format!("{quota} {PERIOD_MICROS}"))?;
        } else {
            self.set("memory.limit_in_bytes", memory)?;
            self.set("cpu.cfs_period_us", PERIOD_MICROS)?;
            self.set("cpu.cfs_quota_us", quota)?;
        }
        if !limits.may_swap {
            // Each version has one of these, unless the kernel has no swap.
            for name in ["memory.swap.max", "memory.swappiness"] {
                if self.file(name).is_some() {
                    self.set(name, 0)?;
                }
            }
        }
        self.set("pids.max", limits.tasks)
    }

    /// Opens the files to which a process writes `0` to join the cgroup.
    pub fn open_attach_files(&self) -> Result<Vec<File>> {
        let mut files = Vec::new();
        for directory in &self.directories {
            // Version 1 has `tasks`, which spares the process a lock on the whole system.
            let name = if directory.join("tasks").exists() { "tasks" } else { "cgroup.procs" };
            let opened = File::options().write(true).open(directory.join(name));
            files.push(opened.with_context(|| format!("cannot open {directory:?}"))?);
        }
        Ok(files)
    }

    /// Gives the processor time that the cgroup's processes have used, those that have exited included.
    pub fn cpu_time(&self) -> Result<Duration> {
        if let Some(path) = self.file("cpuacct.usage") {
            let nanoseconds = fs::read_to_string(path)?.trim().parse()?;
            return Ok(Duration::from_nanos(nanoseconds));
        }
        let path = self.file("cpu.stat").context("the cgroup is gone")?;
        let stat = fs::read_to_string(path)?;
        let usage = stat.lines().find_map(|line| line.strip_prefix("usage_usec "));
        let microseconds = usage.context("cpu.stat lacks the usage")?.parse()?;
        Ok(Duration::from_micros(microseconds))
    }
}

fn members(directory: &Path) -> Result<Vec<i32>> {
    let listing = fs::read_to_string(directory.join("cgroup.procs"));
    let listing = listing.with_context(|| format!("cannot read {directory:?}"))?;
    Ok(listing.lines().map(str::parse).collect::<Result<_, _>>()?)
}

/// Kills each process in the cgroup that runs as one of `uids`.
async fn kill_vmms(directory: &Path, uids: &Range<u32>) -> Result<()> {
    for pid in members(directory)? {
        let Some(process) = Process::open(pid)? else { continue };
        let is_vmm = fs::metadata(format!("/proc/{pid}")).is_ok_and(|found| uids.contains(&found.uid()));
        // The pid may have been reused before it was opened, so the cgroup is read again.
        if is_vmm && members(directory)?.contains(&pid) {
            process.kill().await.with_context(|| format!("cannot kill process {pid} in {directory:?}"))?;
        }
    }
    Ok(())
}

/// Removes a cgroup's directory, killing what is left of a VMM inside.
async fn remove(directory: &Path, uids: &Range<u32>) -> Result<Gone> {
    for attempt in 0..REMOVAL_ATTEMPTS {
        match fs::remove_dir(directory) {
            Ok(()) => return Ok(Gone::Released),
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Gone::AlreadyAbsent),
            Err(error) if error.kind() == ErrorKind::ResourceBusy => {}
            Err(error) => return Err(error).with_context(|| format!("cannot remove {directory:?}")),
        }
        kill_vmms(directory, uids).await?;
        tokio::time::sleep(Duration::from_millis(attempt / 2)).await;
    }
    bail!("cannot remove {directory:?}: it holds another cgroup, or a process that is not a VMM of ours")
}

/// Adds to `found` the directories at any depth whose names start with `prefix`, grouped by name.
fn search(directory: &Path, prefix: &str, found: &mut BTreeMap<String, Vec<PathBuf>>) -> std::io::Result<()> {
    for entry in fs::read_dir(directory)? {
        let entry = entry?;
        if !entry.file_type()?.is_dir() {
            continue;
        }
        let name = entry.file_name().to_string_lossy().into_owned();
        // A name with a suffix is a unit's cgroup, which systemd removes.
        if name.starts_with(prefix) && !name.contains('.') {
            found.entry(name).or_default().push(entry.path());
            continue;
        }
        match search(&entry.path(), prefix, found) {
            // Others' cgroups come and go.
            Err(error) if error.kind() == ErrorKind::NotFound || error.raw_os_error() == Some(libc::ENODEV) => {}
            searched => searched?,
        }
    }
    Ok(())
}

#[async_trait]
impl Kind for Cgroups {
    fn name(&self) -> &'static str {
        KIND
    }

    async fn release(&self, resource: &Resource) -> Result<Gone> {
        let mut gone = Gone::AlreadyAbsent;
        for directory in Cgroup::of(resource)?.directories {
            if let Gone::Released = remove(&directory, &self.uids).await? {
                gone = Gone::Released;
            }
            ensure!(!fs::exists(&directory)?, "{directory:?} is still there after its removal");
        }
        Ok(gone)
    }

    async fn observe(&self) -> Result<Vec<Resource>> {
        let mounts = self.mounts.clone();
        let prefix = self.prefix.clone();
        tokio::task::spawn_blocking(move || {
            let mut found = BTreeMap::new();
            for mount in mounts {
                search(&mount, &prefix, &mut found).with_context(|| format!("cannot list the cgroups in {mount:?}"))?;
            }
            Ok(found.into_iter().map(|(name, directories)| resource(&name, directories)).collect())
        })
        .await?
    }
}
