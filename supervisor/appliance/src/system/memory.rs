//! How much memory the machine has.

use anyhow::{Context, Result, ensure};
use mayfly_types::ByteCount;
use procfs::{Current, Meminfo};

pub struct Memory {
    pub total: ByteCount,
    pub available: ByteCount,
}

pub fn measure() -> Result<Memory> {
    let info = Meminfo::current().context("cannot read /proc/meminfo")?;
    Ok(Memory { total: ByteCount(info.mem_total), available: ByteCount(info.mem_available.unwrap_or(info.mem_free)) })
}

/// Fails unless a file of this size can be kept in memory with `to_leave` still available.
pub fn require_room(file: ByteCount, to_leave: ByteCount) -> Result<()> {
    let fits = measure()?.available.0 >= file.0 + to_leave.0;
    ensure!(fits, "its {} would leave less than {} of memory", file.whole_mib(), to_leave.whole_mib());
    Ok(())
}
