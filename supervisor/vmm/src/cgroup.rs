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

use crate::enclosure::Limits;
use crate::pidfd::Process;

pub const KIND: &str = "cgroup";
const PERIOD_MICROS: u64 = 100_000;
const CONTROLLERS_V1: [&str; 4] = ["memory", "cpu", "cpuacct", "pids"];

pub struct Cgroups {
    prefix: String,
    /// Where new cgroups go, one in each hierarchy.
    parents: Vec<PathBuf>,
    /// The hierarchies' roots.
    mounts: Vec<PathBuf>,
    version: u8,
    /// The VMMs'. A process with any other is not ours to kill, whatever cgroup it is in.
    uids: Range<u32>,
}

impl Cgroups {
    pub fn detect(instance: &InstanceId, uids: Range<u32>) -> Result<Self> {
        let myself = procfs::process::Process::myself()?;
        let all = myself.mountinfo()?.0;
        let own = myself.cgroups()?.0;
        let v1 = |controller: &str| {
            all.iter().find(|mount| mount.fs_type == "cgroup" && mount.super_options.contains_key(controller))
        };
        let prefix = instance.prefix();
        if v1("memory").is_none() {
            let mount =
                all.iter().find(|mount| mount.fs_type == "cgroup2").context("no cgroup filesystem is mounted")?;
            // A cgroup that holds a process cannot share out controllers, so these cannot go below the supervisor's.
            let mounts = vec![mount.mount_point.clone()];
            return Ok(Self { prefix, parents: mounts.clone(), mounts, version: 2, uids });
        }
        // Below the supervisor's own, so that limits set on it hold for its VMs too.
        let mut hierarchies = BTreeMap::new();
        for controller in CONTROLLERS_V1 {
            let MountInfo { mount_point, root, .. } =
                v1(controller).with_context(|| format!("the cgroup controller `{controller}` is not mounted"))?;
            let mine = own.iter().find(|cgroup| cgroup.controllers.iter().any(|name| name == controller));
            let below = mine.and_then(|cgroup| Path::new(&cgroup.pathname).strip_prefix(root).ok());
            hierarchies.insert(mount_point.clone(), mount_point.join(below.unwrap_or(Path::new(""))));
        }
        let (mounts, parents) = hierarchies.into_iter().unzip();
        Ok(Self { prefix, parents, mounts, version: 1, uids })
    }

    /// The cgroup of a unit in the slice.
    pub fn of_unit(&self, slice: &str, unit: &str) -> Cgroup {
        Cgroup(self.mounts.iter().map(|mount| mount.join(slice).join(unit)).collect())
    }

    pub fn version(&self) -> u8 {
        self.version
    }

    pub fn plan(&self, machine: &MachineId) -> Resource {
        let name = format!("{}{machine}", self.prefix);
        resource(&name, self.parents.iter().map(|parent| parent.join(&name)).collect())
    }
}

fn enable_controllers(root: &Path) -> Result<()> {
    let control = root.join("cgroup.subtree_control");
    let enabled = fs::read_to_string(&control)?;
    for controller in ["cpu", "memory", "pids"].iter().filter(|name| !enabled.split_whitespace().any(|on| on == **name))
    {
        fs::write(&control, format!("+{controller}"))
            .with_context(|| format!("cannot enable the cgroup controller `{controller}` in {control:?}"))?;
    }
    Ok(())
}

fn resource(name: &str, directories: Vec<PathBuf>) -> Resource {
    let directories: Vec<_> = directories.iter().map(|directory| directory.to_string_lossy()).collect();
    Resource { detail: directories.into(), ..Resource::new(KIND, name) }
}

/// One machine's cgroup: a directory in each hierarchy.
pub struct Cgroup(pub Vec<PathBuf>);

impl Cgroup {
    pub fn of(resource: &Resource) -> Result<Self> {
        serde_json::from_value(resource.detail.clone()).map(Self).context("the cgroup's record lacks its paths")
    }

    /// The file of this name, in whichever hierarchy has it.
    fn file(&self, name: &str) -> Option<PathBuf> {
        self.0.iter().map(|directory| directory.join(name)).find(|path| path.exists())
    }

    pub fn create(&self, limits: &Limits) -> Result<()> {
        for directory in &self.0 {
            // systemd turns off the controllers that none of its own units needs.
            if let Some(root) = directory.parent().filter(|root| root.join("cgroup.subtree_control").exists()) {
                enable_controllers(root)?;
            }
            fs::create_dir(directory).with_context(|| format!("cannot make the cgroup {directory:?}"))?;
        }
        let set = |name: &str, value: String| {
            let path = self.file(name).with_context(|| format!("the cgroup has no {name}"))?;
            fs::write(&path, &value).with_context(|| format!("cannot write {value} to {path:?}"))
        };
        let memory = limits.memory.bytes().0.to_string();
        let quota = limits.cpu_percent * PERIOD_MICROS / 100;
        if self.file("memory.max").is_some() {
            set("memory.max", memory)?;
            set("cpu.max", format!("{quota} {PERIOD_MICROS}"))?;
        } else {
            set("memory.limit_in_bytes", memory)?;
            set("cpu.cfs_period_us", PERIOD_MICROS.to_string())?;
            set("cpu.cfs_quota_us", quota.to_string())?;
        }
        // Each version has one of these, unless the kernel has no swap.
        let mut swap = ["memory.swap.max", "memory.swappiness"]
            .into_iter()
            .filter(|name| !limits.may_swap && self.file(name).is_some());
        swap.try_for_each(|name| set(name, "0".into()))?;
        set("pids.max", limits.tasks.to_string())
    }

    /// The files to which a process writes `0` to join. On version 1, `tasks` spares it a lock on the whole system.
    pub fn doors(&self) -> Result<Vec<File>> {
        let open = |directory: &PathBuf| {
            let door = if directory.join("tasks").exists() { "tasks" } else { "cgroup.procs" };
            File::options().write(true).open(directory.join(door)).with_context(|| format!("cannot open {directory:?}"))
        };
        self.0.iter().map(open).collect()
    }

    /// All that its processes have used, those that have exited included.
    pub fn cpu_time(&self) -> Result<Duration> {
        if let Some(path) = self.file("cpuacct.usage") {
            return Ok(Duration::from_nanos(fs::read_to_string(path)?.trim().parse()?));
        }
        let stat = fs::read_to_string(self.file("cpu.stat").context("the cgroup is gone")?)?;
        let micros = stat.lines().find_map(|line| line.strip_prefix("usage_usec "));
        Ok(Duration::from_micros(micros.context("cpu.stat lacks the usage")?.parse()?))
    }
}

fn members(directory: &Path) -> Result<Vec<i32>> {
    let listing =
        fs::read_to_string(directory.join("cgroup.procs")).with_context(|| format!("cannot read {directory:?}"))?;
    Ok(listing.lines().map(str::parse).collect::<Result<_, _>>()?)
}

/// Kills what is left of a VMM inside, and tells whether the directory was there.
async fn remove(directory: &Path, uids: &Range<u32>) -> Result<bool> {
    // A dead process stays counted for a moment.
    for attempt in 0..100 {
        match fs::remove_dir(directory) {
            Ok(()) => return Ok(true),
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(false),
            Err(error) if error.kind() == ErrorKind::ResourceBusy => {}
            Err(error) => return Err(error).with_context(|| format!("cannot remove {directory:?}")),
        }
        for pid in members(directory)? {
            if let Some(process) = Process::open(pid)?
                && fs::metadata(format!("/proc/{pid}")).is_ok_and(|process| uids.contains(&process.uid()))
                && members(directory)?.contains(&pid)
            {
                process.kill().await.with_context(|| format!("cannot kill process {pid} in {directory:?}"))?;
            }
        }
        tokio::time::sleep(Duration::from_millis(attempt / 2)).await;
    }
    bail!("cannot remove {directory:?}: it holds another cgroup, or a process that is not a VMM of ours")
}

fn search(directory: &Path, prefix: &str, found: &mut BTreeMap<String, Vec<PathBuf>>) -> std::io::Result<()> {
    for entry in fs::read_dir(directory)? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().into_owned();
        if !entry.file_type()?.is_dir() {
            continue;
        } else if name.starts_with(prefix) && !name.contains('.') {
            // With a suffix it is a unit's, and for systemd to remove.
            found.entry(name).or_default().push(entry.path());
        } else {
            match search(&entry.path(), prefix, found) {
                // Others' cgroups come and go.
                Err(error) if error.kind() == ErrorKind::NotFound || error.raw_os_error() == Some(libc::ENODEV) => {}
                searched => searched?,
            }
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
        for directory in Cgroup::of(resource)?.0 {
            if remove(&directory, &self.uids).await? {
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
