//! The guest's own figures.

use anyhow::{Context, Result};
use mayfly_protocol::Meters;
use nix::sys::statvfs::statvfs;

use crate::system::boot::WORKLOAD;
use crate::system::figures::Figures;
use crate::system::pressure;

pub fn read() -> Result<Meters> {
    let disk = statvfs("/").context("cannot measure the disk")?;
    let memory = Figures::read("/proc/meminfo")?;
    let used_kib = memory.get("MemTotal:")?.saturating_sub(memory.get("MemAvailable:")?);
    Ok(Meters {
        memory_used_bytes: used_kib * 1024,
        memory_cached_bytes: memory.get("Cached:")? * 1024,
        cpu_ms: Figures::read(format!("{WORKLOAD}/cpu.stat"))?.get("usage_usec ")? / 1000,
        peak_memory_bytes: Figures::read(format!("{WORKLOAD}/memory.peak"))?.get("")?,
        disk_used_bytes: (disk.blocks() - disk.blocks_free()) * disk.fragment_size(),
        oom_kills: pressure::count_kills()?,
    })
}
