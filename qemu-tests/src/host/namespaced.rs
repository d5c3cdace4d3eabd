//! A process in a rig's process namespace.

use std::fs;
use std::num::ParseIntError;
use std::process::{Child, Command, ExitStatus};

use nix::errno::Errno;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::support::wait::eventually;

/// A process that was started through a helper, `unshare` or `nsenter`, which forked it into the namespace.
pub struct NamespacedProcess {
    helper: Child,
    /// `None` if the process had ended before it was seen.
    pid: Option<Pid>,
}

impl NamespacedProcess {
    pub fn start(command: &mut Command) -> Self {
        let mut helper = command.spawn().unwrap();
        let children = format!("/proc/{0}/task/{0}/children", helper.id());
        let pid = eventually("the helper has forked", || -> Result<_, ParseIntError> {
            if helper.try_wait().unwrap().is_some() {
                return Ok(None);
            }
            let child = fs::read_to_string(&children).unwrap_or_default().trim().parse()?;
            Ok(Some(Pid::from_raw(child)))
        });
        Self { helper, pid }
    }

    /// The process's pid on this machine, outside the namespace.
    pub fn pid(&self) -> Pid {
        self.pid.unwrap()
    }

    pub fn has_ended(&mut self) -> bool {
        self.helper.try_wait().unwrap().is_some()
    }

    /// Sends the signal, unless the process has ended already, and waits for its end.
    pub fn end(mut self, signal: Signal) -> ExitStatus {
        if !self.has_ended()
            && let Some(pid) = self.pid
        {
            assert!(matches!(kill(pid, signal), Ok(()) | Err(Errno::ESRCH)));
        }
        self.helper.wait().unwrap()
    }
}
