//! The processor time of one process. A child's can be read after its death too, until it is reaped.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use procfs::process::{Process, Stat};

pub struct CpuClock {
    pid: i32,
    /// This tells the process from a later one with its pid.
    start_time: u64,
}

fn stat(pid: i32) -> Result<Stat> {
    let stat = Process::new(pid).and_then(|process| process.stat());
    stat.with_context(|| format!("cannot examine process {pid}"))
}

impl CpuClock {
    pub fn of(pid: u32) -> Result<Self> {
        let pid = pid.try_into()?;
        Ok(Self { pid, start_time: stat(pid)?.starttime })
    }

    /// Gives the time of all the process's threads, with the time that they spent running a guest.
    pub fn read(&self) -> Result<Duration> {
        let stat = stat(self.pid)?;
        ensure!(stat.starttime == self.start_time, "process {} is gone", self.pid);
        Ok(Duration::from_millis((stat.utime + stat.stime) * 1000 / procfs::ticks_per_second()))
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    #[test]
    fn a_dead_childs_time_can_be_read_until_it_is_reaped() {
        let mut child = Command::new("sh").args(["-c", "while :; do :; done"]).spawn().unwrap();
        let clock = CpuClock::of(child.id()).unwrap();
        while clock.read().unwrap().is_zero() {
            std::thread::yield_now();
        }
        child.kill().unwrap();
        while stat(clock.pid).unwrap().state != 'Z' {
            std::thread::yield_now();
        }
        assert!(!clock.read().unwrap().is_zero());

        child.wait().unwrap();
        assert!(clock.read().is_err());
    }
}
