//! How a VMM's process joins its cgroup, between fork and exec.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;

use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::Signal;

pub enum CgroupAttach {
    /// The process moves itself, by writing to these files of the cgroup.
    Direct(Vec<File>),
    /// The process sends its pid to the supervisor on this socket, and waits to hear that systemd has moved it.
    BySystemd(UnixStream),
}

impl CgroupAttach {
    /// Returns once the calling process is in the cgroup. Neither allocates nor locks.
    pub(super) fn join(&self) -> io::Result<()> {
        match self {
            Self::Direct(files) => {
                for mut file in files {
                    file.write_all(b"0")?;
                }
            }
            Self::BySystemd(socket) => {
                let mut supervisor = socket;
                // Until its exec the process holds all the supervisor's descriptors, so it must not outlive it.
                set_pdeathsig(Signal::SIGKILL)?;
                supervisor.write_all(&std::process::id().to_be_bytes())?;
                supervisor.read_exact(&mut [0])?;
                set_pdeathsig(None)?;
            }
        }
        Ok(())
    }
}
