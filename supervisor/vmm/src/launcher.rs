//! Starts each VMM as a confined, detached child, and is the resource kind for VMM processes.
//!
//! A VMM is recorded before it has a pid, so it is known by the name on its command line.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex, PoisonError, RwLock};

use anyhow::{Context, Result};
use async_trait::async_trait;
use mayfly_ledger::resource::{Gone, Kind, Resource};
use mayfly_types::{ByteCount, InstanceId, MachineId};
use mayfly_util::lock;
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::sched::{CloneFlags, setns};
use nix::sys::resource::{Resource as Limit, getrlimit, setrlimit};
use nix::unistd::{Gid, Uid, setgid, setgroups, setsid, setuid};
use procfs::ProcError;

use crate::enclosure::Door;
use crate::memory::Memory;
use crate::pidfd::Process;
use crate::{Driver, Invocation, LOG, jail};

pub const KIND: &str = "vmm";
const UIDS: u32 = 16_384;
const OWN_DESCRIPTORS: u64 = 2048;
/// Above what distributions and systemd hand out, and below 2^31.
const UNCLAIMED_UIDS: Range<u32> = 0x7000_0000..0x7ffe_0000;

/// Read from each fork until its exec, during which the child has a copy of every descriptor.
static FORKING: RwLock<()> = RwLock::new(());

/// Returns once no launch has a copy of `file` either. Blocks.
pub(crate) fn close_everywhere(file: File) {
    drop(file);
    drop(FORKING.write().unwrap_or_else(PoisonError::into_inner));
}

pub struct Confinement {
    /// Also its group.
    pub uid: u32,
    pub network: OwnedFd,
    pub door: Door,
    /// No file that it writes can grow past this.
    pub largest_file: ByteCount,
}

pub struct Launcher {
    prefix: String,
    uids: Range<u32>,
    jail: File,
    known: Mutex<HashMap<String, Arc<Process>>>,
}

impl Launcher {
    pub fn new(instance: &InstanceId, uid_base: Option<u32>, driver: &dyn Driver) -> Result<Self> {
        let program = driver.program();
        let block = instance.number() % (UNCLAIMED_UIDS.len() as u32 / UIDS);
        let base = uid_base.unwrap_or(UNCLAIMED_UIDS.start + block * UIDS);
        // PREFIX/bin/PROGRAM has its firmware and libraries beside `bin`; any other stands alone.
        let prefix = program.parent().filter(|parent| parent.ends_with("bin")).and_then(Path::parent);
        let jail = jail::build(prefix.filter(|prefix| *prefix != Path::new("/")).unwrap_or(program), driver.devices())?;
        Ok(Self { prefix: instance.prefix(), uids: base..base + UIDS, jail, known: Mutex::default() })
    }

    pub fn plan(&self, machine: &MachineId) -> Resource {
        Resource::new(KIND, format!("{}{machine}", self.prefix))
    }

    pub fn uids(&self) -> Range<u32> {
        self.uids.clone()
    }

    /// A slot has one machine at a time, so its number gives a uid that no other VMM has.
    pub fn uid(&self, slot: u16) -> u32 {
        self.uids.start + u32::from(slot)
    }

    /// Blocks until the VMM's program has been entered.
    pub fn launch(&self, name: &str, invocation: Invocation, confinement: Confinement) -> Result<()> {
        let Invocation { program, arguments, descriptors, working_directory, output, log } = invocation;
        let mut command = Command::new(&program);
        command.args(arguments).env_clear().stdin(Stdio::null()).stdout(output).stderr(log);
        let jail = self.jail.try_clone()?;
        // SAFETY: between fork and exec, `confine` makes system calls only; it neither allocates nor locks.
        unsafe { command.pre_exec(move || confine(&confinement, &jail, &descriptors, working_directory.as_ref())) };
        let _forking = FORKING.read().unwrap_or_else(PoisonError::into_inner);
        let child = command.spawn().with_context(|| format!("cannot start {program:?} in its confinement"))?;
        let process = Process::open(child.id() as i32)?.context("the VMM was reaped by something else")?;
        lock(&self.known).insert(name.into(), Arc::new(process));
        Ok(())
    }

    /// Takes charge of every VMM of this instance that is running, and gives their names.
    pub async fn adopt_all(&self) -> Result<Vec<String>> {
        let mut names = Vec::new();
        for (name, process) in self.find(None).await? {
            names.push(name.clone());
            lock(&self.known).entry(name).or_insert(Arc::new(process));
        }
        Ok(names)
    }

    /// A file in /proc of a VMM that has been launched or adopted.
    fn open(&self, name: &str, file: &str) -> Result<File> {
        let process = lock(&self.known).get(name).cloned().context("the VMM is not running")?;
        let file = File::open(format!("/proc/{}/{file}", process.pid));
        anyhow::ensure!(!process.has_exited()?, "the VMM is not running");
        file.context("cannot examine the VMM")
    }

    /// Whether it is seen to have.
    pub fn has_exited(&self, name: &str) -> bool {
        lock(&self.known).get(name).is_some_and(|process| process.has_exited().is_ok_and(|has| has))
    }

    pub fn network_of(&self, name: &str) -> Result<File> {
        self.open(name, "ns/net")
    }

    /// `size` is its guest's.
    pub fn memory_of(&self, name: &str, size: ByteCount) -> Result<Memory> {
        Memory::find(self.open(name, "maps")?, self.open(name, "pagemap")?, self.open(name, "mem")?, size)
    }

    async fn scan(&self) -> Result<Vec<(String, i32)>> {
        let prefix = self.prefix.clone();
        let uids = self.uids.clone();
        tokio::task::spawn_blocking(move || {
            let mut found = Vec::new();
            for process in procfs::process::all_processes().context("cannot list processes")? {
                let named = process.and_then(|process| Ok(vmm_name(&process, &prefix, &uids)?.zip(Some(process.pid))));
                found.extend(unless_gone(named)?.flatten());
            }
            Ok(found)
        })
        .await?
    }

    async fn find(&self, wanted: Option<&str>) -> Result<Vec<(String, Process)>> {
        let mut found = Vec::new();
        for (name, pid) in self.scan().await?.into_iter().filter(|(name, _)| wanted.is_none_or(|wanted| wanted == name))
        {
            let Some(process) = Process::open(pid)? else { continue };
            let again = procfs::process::Process::new(pid).and_then(|again| vmm_name(&again, &self.prefix, &self.uids));
            if unless_gone(again)?.flatten().as_ref() == Some(&name) {
                found.push((name, process));
            }
        }
        Ok(found)
    }
}

fn unless_gone<T>(result: Result<T, ProcError>) -> Result<Option<T>> {
    match result {
        Err(ProcError::NotFound(_)) => Ok(None),
        Err(ProcError::Io(error, _)) if error.raw_os_error() == Some(libc::ESRCH) => Ok(None),
        other => other.map(Some).context("cannot examine a process"),
    }
}

/// Another user's process can take the name, but not one of our uids; and root's `find -name` is no VMM.
fn vmm_name(process: &procfs::process::Process, prefix: &str, uids: &Range<u32>) -> Result<Option<String>, ProcError> {
    let uid = process.uid()?;
    if uid != 0 && !uids.contains(&uid) {
        return Ok(None);
    }
    let mut line = Vec::new();
    io::Read::read_to_end(&mut process.open_relative("cmdline")?, &mut line)?;
    let is_flag = |argument: &[u8]| matches!(argument, b"-name" | b"--id");
    let mut after_flag = line.split(|byte| *byte == 0).skip_while(|argument| !is_flag(argument)).skip(1);
    let Some(name) = after_flag.next().filter(|name| name.starts_with(prefix.as_bytes())) else { return Ok(None) };
    let is_vmm = uid != 0 || {
        let program = process.stat()?.comm;
        program.starts_with("qemu") || program.starts_with("firecracker")
    };
    Ok(is_vmm.then(|| String::from_utf8_lossy(name).into_owned()))
}

fn confine(
    confinement: &Confinement,
    jail: &File,
    descriptors: &[OwnedFd],
    directory: Option<&File>,
) -> io::Result<()> {
    confinement.door.enter()?;
    setsid()?;
    setns(&confinement.network, CloneFlags::CLONE_NEWNET)?;
    setns(jail, CloneFlags::CLONE_NEWNS)?;
    directory.map(nix::unistd::fchdir).transpose()?;
    nix::sched::unshare(CloneFlags::CLONE_NEWIPC)?;
    // The supervisor may itself have inherited descriptors that would survive the exec.
    // SAFETY: takes three integers, and closes nothing before the exec.
    Errno::result(unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC) })?;
    for descriptor in descriptors {
        fcntl(descriptor, FcntlArg::F_SETFD(FdFlag::empty()))?;
    }
    // Firecracker makes room for all that it may open, and overwrites the last to do so.
    let inherited = descriptors.iter().map(|descriptor| descriptor.as_raw_fd() as u64).max().unwrap_or_default();
    let most = getrlimit(Limit::RLIMIT_NOFILE)?.1.min(inherited + OWN_DESCRIPTORS);
    setrlimit(Limit::RLIMIT_NOFILE, most, most)?;
    setrlimit(Limit::RLIMIT_CORE, 0, 0)?;
    setrlimit(Limit::RLIMIT_FSIZE, confinement.largest_file.0, confinement.largest_file.0)?;
    nix::sys::prctl::set_no_new_privs()?;
    for capability in 0..64 {
        // SAFETY: takes integers only.
        match Errno::result(unsafe { libc::prctl(libc::PR_CAPBSET_DROP, capability as libc::c_ulong, 0, 0, 0) }) {
            Err(Errno::EINVAL) => break,
            dropped => dropped?,
        };
    }
    setgroups(&[])?;
    setgid(Gid::from_raw(confinement.uid))?;
    Ok(setuid(Uid::from_raw(confinement.uid))?)
}

impl Invocation {
    /// `directory` is the machine's.
    pub(crate) fn new(program: &Path, directory: &Path) -> Result<Self> {
        let log = File::create(directory.join(LOG)).context("cannot create the VMM's log")?;
        let (arguments, descriptors, working_directory) = Default::default();
        Ok(Self { program: program.into(), arguments, descriptors, working_directory, output: log.try_clone()?, log })
    }

    /// Lets the VMM inherit `descriptor`, and gives the number that it will have there.
    pub(crate) fn inherit(&mut self, descriptor: impl Into<OwnedFd>) -> i32 {
        let descriptor = descriptor.into();
        let number = descriptor.as_raw_fd();
        self.descriptors.push(descriptor);
        number
    }
}

#[async_trait]
impl Kind for Launcher {
    fn name(&self) -> &'static str {
        KIND
    }

    async fn release(&self, resource: &Resource) -> Result<Gone> {
        let known = lock(&self.known).get(&resource.name).cloned();
        let processes = match known {
            Some(process) => vec![process],
            None => self.find(Some(&resource.name)).await?.into_iter().map(|(_, process)| Arc::new(process)).collect(),
        };
        let mut gone = Gone::AlreadyAbsent;
        for process in processes {
            if !process.has_exited()? {
                gone = Gone::Released;
            }
            process.kill().await.with_context(|| format!("cannot kill process {}", process.pid))?;
        }
        lock(&self.known).remove(&resource.name);
        Ok(gone)
    }

    async fn observe(&self) -> Result<Vec<Resource>> {
        Ok(self.scan().await?.into_iter().map(|(name, _)| Resource::new(KIND, name)).collect())
    }
}
