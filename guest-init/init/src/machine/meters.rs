//! The guest's own figures.

use std::fs;

use anyhow::{Context, Result};
use mayfly_protocol::Meters;
use nix::sys::statvfs::statvfs;

use crate::system::boot::WORKLOAD;

pub fn read() -> Result<Meters> {
    let disk = statvfs("/").context("cannot measure the disk")?;
    let memory = fs::read_to_string("/proc/meminfo").context("cannot read meminfo")?;
    let bytes = |label: &str| {
        let kib =
            memory.lines().find_map(|line| line.strip_prefix(label)?.split_whitespace().next()?.parse::<u64>().ok());
        kib.map(|kib| kib * 1024).with_context(|| format!("meminfo lacks {label}"))
    };
    Ok(Meters {
        memory_used_bytes: bytes("MemTotal:")?.saturating_sub(bytes("MemAvailable:")?),
        memory_cached_bytes: bytes("Cached:")?,
        cpu_ms: figure("cpu.stat", "usage_usec ")? / 1000,
        peak_memory_bytes: figure("memory.peak", "")?,
        disk_used_bytes: (disk.blocks() - disk.blocks_free()) * disk.fragment_size(),
        oom_kills: figure("memory.events", "oom_kill ")?,
    })
}

/// Reads the number that follows `label` in a file of the commands' cgroup.
fn figure(file: &str, label: &str) -> Result<u64> {
    let text = fs::read_to_string(format!("{WORKLOAD}/{file}")).with_context(|| format!("cannot read {file}"))?;
    text.lines()
        .find_map(|line| line.strip_prefix(label)?.parse().ok())
        .with_context(|| format!("{file} lacks its figure"))
}
