//! Runs systemd as PID 1 of a process namespace, in which every later command starts too.
//!
//! To commands, the guest is then a machine that systemd has booted. guest-init stays outside, where nothing can kill
//! it, and the services stay in the commands' cgroup, where they are stopped for a snapshot and counted.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::symlink;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, setns, unshare};
use nix::unistd::{Pid, setsid};

use super::boot::{BOOT_ID, INERT, OWN_PROC, WORKLOAD, make_directory, set};

const PROGRAMS: [&str; 2] = ["/usr/lib/systemd/systemd", "/lib/systemd/systemd"];
const CONTROLLERS: &str = "+cpu +cpuset +io +memory +pids";
const UNITS: &str = "/run/systemd/system";
const MASKED_UNITS: [&str; 4] = [
    // The console is the sandbox's log, and nobody can log in on it.
    "console-getty.service",
    // It would write one machine id to the disk, for all clones.
    "systemd-machine-id-commit.service",
    // The kernel has no modules.
    "systemd-modules-load.service",
    // /tmp is on the disk, since memory is scarcer.
    "tmp.mount",
];

/// runc looks for systemd's cgroups at the top of the tree, where they are not. So Docker Engine manages its own.
const DOCKER_SETTINGS: &str = "[Service]
Environment='DOCKER_OPTS=--exec-opt=native.cgroupdriver=cgroupfs --cgroup-parent=/workload/docker'
";

pub struct Systemd {
    pub pid: Pid,
    namespace: File,
}

impl Systemd {
    pub fn start() -> Result<Self> {
        let program = PROGRAMS.into_iter().find(|program| Path::new(program).exists());
        let program = program.context("the image has no systemd: install the packages systemd and dbus in it")?;
        make_directory(UNITS)?;
        for unit in MASKED_UNITS {
            symlink("/dev/null", format!("{UNITS}/{unit}")).with_context(|| format!("cannot mask {unit}"))?;
        }

        make_directory(&format!("{UNITS}/docker.service.d"))?;
        set(&format!("{UNITS}/docker.service.d/cgroups.conf"), DOCKER_SETTINGS)?;

        set("/sys/fs/cgroup/cgroup.subtree_control", CONTROLLERS)?;
        set(&format!("{WORKLOAD}/cgroup.subtree_control"), CONTROLLERS)?;
        make_directory(&format!("{WORKLOAD}/systemd"))?;
        let mut members = File::options().write(true).open(format!("{WORKLOAD}/systemd/cgroup.procs"))?;

        let mut command = Command::new(program);
        command.env_clear().env("container", "mayfly").stdin(Stdio::null());
        let enter = move || {
            members.write_all(b"0")?;
            setsid()?;
            mount(Some("proc"), "/proc", Some("proc"), INERT, None::<&str>)?;
            Ok(mount(Some("/run/mayfly/boot_id"), BOOT_ID, None::<&str>, MsFlags::MS_BIND, None::<&str>)?)
        };
        // SAFETY: between fork and exec, `enter` makes system calls only; it neither allocates nor locks.
        unsafe { command.pre_exec(enter) };

        let new_namespace = || unshare(CloneFlags::CLONE_NEWPID);
        let child = spawn_elsewhere(&mut command, new_namespace).context("cannot start systemd")?;
        let namespace = File::open(format!("{OWN_PROC}/{child}/ns/pid")).context("systemd has exited")?;
        Ok(Self { pid: child, namespace })
    }

    /// Starts a child of guest-init's in systemd's namespace, and gives its id outside it.
    pub fn spawn(&self, command: &mut Command) -> io::Result<Pid> {
        spawn_elsewhere(command, || setns(&self.namespace, CloneFlags::CLONE_NEWPID))
    }
}

/// Starts a child in the process namespace that `choose` selects. No thread can be started until that is undone.
fn spawn_elsewhere(command: &mut Command, choose: impl FnOnce() -> nix::Result<()>) -> io::Result<Pid> {
    let own = File::open(format!("{OWN_PROC}/self/ns/pid"))?;
    choose()?;
    let child = command.spawn();
    setns(own, CloneFlags::CLONE_NEWPID)?;
    Ok(Pid::from_raw(child?.id() as i32))
}

/// Ends the guest once systemd has exited with this wait status, since no command can start without it.
pub fn end_guest(status: i32) -> nix::Result<()> {
    // This is how the kernel reports a reboot inside a process namespace.
    let is_reboot = libc::WIFSIGNALED(status) && libc::WTERMSIG(status) == libc::SIGHUP;
    let ending = if is_reboot { libc::RB_AUTOBOOT } else { libc::RB_POWER_OFF };
    nix::unistd::sync();
    // SAFETY: takes an integer.
    Errno::result(unsafe { libc::reboot(ending) })?;
    Ok(())
}

/// Gives the id by which a child that has not been reaped is known in its own namespace.
pub fn inner_pid(child: Pid) -> io::Result<Pid> {
    let status = fs::read_to_string(format!("{OWN_PROC}/{child}/status"))?;
    let ids = status.lines().find_map(|line| line.strip_prefix("NSpid:"));
    let innermost = ids.and_then(|ids| ids.split_whitespace().last()?.parse().ok());
    innermost.map(Pid::from_raw).ok_or_else(|| io::Error::other("a process has no id"))
}
