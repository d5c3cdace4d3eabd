//! A guest's memory, read from outside its VMM.
//!
//! It is a private mapping of a file, so the kernel knows which pages the guest has written: those are no longer the
//! file's. Finding them costs the guest nothing while it runs, and needs nothing of the VMM.

use std::collections::HashMap;
use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result};
use mayfly_types::ByteCount;
use procfs::FromRead;
use procfs::process::{MMPermissions, MemoryMap, MemoryMaps};

use crate::arch::PAGE_BYTES as PAGE;

/// Bits of an entry in /proc/PID/pagemap.
const PRESENT: u64 = 1 << 63;
const SWAPPED: u64 = 1 << 62;
const OF_FILE: u64 = 1 << 61;
const PAGES_AT_ONCE: u64 = 8192;
const COPY_BYTES: u64 = 512 * 1024;
const MAX_MAPS_BYTES: u64 = 16 << 20;

pub struct Memory {
    pagemap: File,
    mem: File,
    /// In the order of their offsets.
    mappings: Vec<MemoryMap>,
}

fn length(mapping: &MemoryMap) -> u64 {
    mapping.address.1 - mapping.address.0
}

impl Memory {
    pub(crate) fn find(maps: File, pagemap: File, mem: File, size: ByteCount) -> Result<Self> {
        let mut files = HashMap::<_, Vec<_>>::new();
        for mapping in MemoryMaps::from_read(maps.take(MAX_MAPS_BYTES))? {
            if mapping.inode != 0 && mapping.perms.contains(MMPermissions::WRITE | MMPermissions::PRIVATE) {
                files.entry((mapping.dev, mapping.inode)).or_default().push(mapping);
            }
        }
        files.values_mut().for_each(|mappings| mappings.sort_by_key(|mapping| mapping.offset));
        let covers = |mappings: &Vec<MemoryMap>| {
            mappings.iter().try_fold(0, |end, next| (next.offset == end).then(|| end + length(next))) == Some(size.0)
        };
        let mappings = files.into_values().find(covers).context("the VMM has no mapping of the guest's memory")?;
        Ok(Self { pagemap, mem, mappings })
    }

    /// Copies each page that a paused guest has written to the same place in `target`, and says where they are. Blocks.
    pub fn copy_changes(&self, target: &File) -> Result<Vec<Range<u64>>> {
        let mut changes = Vec::new();
        let mut buffer = vec![0; COPY_BYTES as usize];
        for mapping in &self.mappings {
            for run in self.written(mapping).context("cannot read the VMM's page map")? {
                for at in run.clone().step_by(COPY_BYTES as usize) {
                    let bytes = &mut buffer[..COPY_BYTES.min(run.end - at) as usize];
                    self.mem.read_exact_at(bytes, mapping.address.0 + at).context("cannot read the guest's memory")?;
                    target.write_all_at(bytes, mapping.offset + at).context("cannot write the guest's memory")?;
                }
                changes.push(mapping.offset + run.start..mapping.offset + run.end);
            }
        }
        Ok(changes)
    }

    /// As offsets within the mapping.
    fn written(&self, mapping: &MemoryMap) -> std::io::Result<Vec<Range<u64>>> {
        let first = mapping.address.0 / PAGE;
        let pages = length(mapping) / PAGE;
        let mut runs = Vec::<Range<u64>>::new();
        let mut entries = vec![0; 8 * PAGES_AT_ONCE as usize];
        for from in (0..pages).step_by(PAGES_AT_ONCE as usize) {
            let entries = &mut entries[..8 * PAGES_AT_ONCE.min(pages - from) as usize];
            self.pagemap.read_exact_at(entries, 8 * (first + from))?;
            for (page, entry) in (from..).zip(entries.as_chunks::<8>().0) {
                let entry = u64::from_ne_bytes(*entry);
                if entry & (PRESENT | SWAPPED) != 0 && entry & OF_FILE == 0 {
                    match runs.last_mut() {
                        Some(run) if run.end == page * PAGE => run.end += PAGE,
                        _ => runs.push(page * PAGE..(page + 1) * PAGE),
                    }
                }
            }
        }
        Ok(runs)
    }
}
