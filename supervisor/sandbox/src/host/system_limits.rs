//! The limits of Linux and systemd that a host full of sandboxes can meet, and how high each must be.

use std::fmt;
use std::fs;
use std::io::ErrorKind;
use std::path::Path;

use anyhow::{Context, Result};
use mayfly_net::Pace;
use mayfly_types::config::Config;
use rustix::process::{Resource, getrlimit};

/// What the rest of the host, and the supervisor's own work, may take of each limit that counts in thousands.
const BASELINE: u64 = 1024;
/// A sandbox holds about ten of the supervisor's descriptors at rest, and more for each call and DNS query.
const DESCRIPTORS_PER_SANDBOX: u64 = 32;
const THREADS_PER_SANDBOX: u64 = 16;
/// systemd watches the events of each scope's cgroup.
const WATCHES_PER_SANDBOX: u64 = 4;
/// The tracked connections of an ordinary guest, with those lately closed.
const CONNECTIONS_PER_SANDBOX: u64 = 256;

/// One limit.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Limit {
    /// A setting of the kernel, by its name for `sysctl`.
    Sysctl(&'static str),
    /// The supervisor's open descriptors.
    Descriptors,
    /// The threads and processes in the supervisor's own cgroup.
    Tasks,
}

/// A limit that is lower than it must be.
pub struct Shortfall {
    limit: Limit,
    found: u64,
    needed: u64,
}

impl fmt::Display for Shortfall {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { limit, found, needed } = self;
        match limit {
            Limit::Sysctl(name) => write!(formatter, "{name} is {found}: run `sysctl -w {name}={needed}`"),
            Limit::Descriptors => {
                write!(formatter, "the supervisor may open {found} files: give its unit `LimitNOFILE={needed}`")
            }
            Limit::Tasks => {
                write!(formatter, "the supervisor may have {found} tasks: give its unit `TasksMax={needed}`")
            }
        }
    }
}

impl Limit {
    /// Gives the limit's value, or `None` if this host sets none.
    fn read(self) -> Result<Option<u64>> {
        match self {
            Self::Sysctl(name) => read_number(&Path::new("/proc/sys").join(name.replace('.', "/"))),
            Self::Descriptors => Ok(getrlimit(Resource::Nofile).current),
            Self::Tasks => {
                let cgroups = procfs::process::Process::myself()?.cgroups()?.0;
                let Some(unified) = cgroups.iter().find(|cgroup| cgroup.hierarchy == 0) else { return Ok(None) };
                read_number(Path::new(&format!("/sys/fs/cgroup{}/pids.max", unified.pathname)))
            }
        }
    }

    fn shortfall(self, needed: u64) -> Result<Option<Shortfall>> {
        let too_low = self.read()?.filter(|found| *found < needed);
        Ok(too_low.map(|found| Shortfall { limit: self, found, needed }))
    }
}

/// Reads a file that holds one limit. Gives `None` if there is no such file, or it says that there is no limit.
fn read_number(path: &Path) -> Result<Option<u64>> {
    let text = match fs::read_to_string(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        read => read.with_context(|| format!("cannot read {path:?}"))?,
    };
    match text.trim() {
        "max" => Ok(None),
        number => Ok(Some(number.parse().with_context(|| format!("{path:?} holds no number"))?)),
    }
}

/// Lists the limits that are too low for this many sandboxes.
pub fn shortfalls(config: &Config, sandboxes: u64) -> Result<Vec<Shortfall>> {
    let machines = sandboxes + config.spare_slots;
    let descriptors = BASELINE + machines * DESCRIPTORS_PER_SANDBOX;
    let threads = BASELINE + machines * THREADS_PER_SANDBOX;
    // The others must have their room beside one guest that takes all it may.
    let connections = Pace::of(config).most_tracked() + machines * CONNECTIONS_PER_SANDBOX;

    let found = [
        Limit::Descriptors.shortfall(descriptors)?,
        // Each VMM is in the supervisor's cgroup from its fork until it has been moved.
        Limit::Tasks.shortfall(BASELINE + machines)?,
        Limit::Sysctl("fs.file-max").shortfall(2 * descriptors)?,
        Limit::Sysctl("fs.inotify.max_user_watches").shortfall(BASELINE + machines * WATCHES_PER_SANDBOX)?,
        Limit::Sysctl("kernel.pid_max").shortfall(threads)?,
        Limit::Sysctl("kernel.threads-max").shortfall(threads)?,
        Limit::Sysctl("user.max_net_namespaces").shortfall(BASELINE + machines)?,
        Limit::Sysctl("user.max_ipc_namespaces").shortfall(BASELINE + machines)?,
        Limit::Sysctl("net.netfilter.nf_conntrack_max").shortfall(connections)?,
    ];
    Ok(found.into_iter().flatten().collect())
}
