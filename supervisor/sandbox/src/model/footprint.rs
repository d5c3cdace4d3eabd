//! How much of the host a sandbox may come to use.

use mayfly_types::{Mib, Sandbox, Shape};

/// A guest that writes more than this to a disk in memory loses its VMM.
const MAX_DISK_IN_MEMORY: Mib = Mib(1024);
/// The kernel charges a VMM for the tables that map its guest's memory: its own, KVM's, and the page cache's. They come
/// to about 35 bytes for each page of 4,096, and this allows 64.
const MEMORY_PER_MIB_OF_TABLES: u64 = 64;

/// What a VMM's limit on memory depends on.
#[derive(Debug, Clone, Copy)]
pub struct VmmMemory {
    pub shape: Shape,
    /// Whether the guest's disk is in memory.
    pub in_memory: bool,
    /// What the VMM's program needs for itself.
    pub overhead: Mib,
    /// The size of the drives that the VMM may write to, apart from the guest's disk.
    pub writable_drives: Mib,
    /// Whether the data directory is in memory. The kernel then charges a file's pages to the process that first
    /// touched them, and cannot reclaim them.
    pub files_are_in_memory: bool,
}

impl VmmMemory {
    /// Gives the most that the VMM can be charged, whatever its guest does.
    pub fn limit(self) -> Mib {
        let mut pages = memory_needed(self.shape, self.in_memory).0;
        if self.files_are_in_memory {
            // A page that the guest writes to is first made in the file behind its memory, and then copied.
            pages += self.shape.memory_mb.0;
            pages += self.writable_drives.0;
            if !self.in_memory {
                pages += self.shape.disk_mb.0;
            }
        }
        let tables = pages.div_ceil(MEMORY_PER_MIB_OF_TABLES);
        Mib(pages + tables + self.overhead.0)
    }
}

/// Gives the memory that a guest may use, including its disk if that is `in_memory`.
pub fn memory_needed(shape: Shape, in_memory: bool) -> Mib {
    if !in_memory {
        return shape.memory_mb;
    }
    let disk = shape.disk_mb.min(MAX_DISK_IN_MEMORY);
    Mib(shape.memory_mb.0 + disk.0)
}

/// Gives what a sandbox may come to hold on the host, including its own copies of volumes.
pub fn footprint(sandbox: &Sandbox) -> Shape {
    let writable_copies = sandbox.volumes.iter().filter(|mount| mount.copy && !mount.read_only);
    let copies_mb: u64 = writable_copies.map(|mount| mount.size_mb.0).sum();
    Shape {
        cpu: sandbox.shape.cpu,
        memory_mb: memory_needed(sandbox.shape, sandbox.in_memory),
        disk_mb: Mib(sandbox.shape.disk_mb.0 + copies_mb),
    }
}

#[cfg(test)]
mod tests {
    use mayfly_types::Mount;

    use super::*;
    use crate::model::examples;

    #[test]
    fn only_writable_copies_of_volumes_add_to_the_disk() {
        let mount = |copy, read_only, size| Mount { copy, read_only, size_mb: Mib(size), ..examples::mount("data") };
        let volumes = vec![mount(true, false, 100), mount(true, true, 20), mount(false, false, 3)];
        let sandbox = Sandbox { volumes, ..examples::sandbox() };

        assert_eq!(footprint(&sandbox), Shape { disk_mb: Mib(4196), ..Shape::default() });
    }

    fn vmm_for(memory_mb: u64) -> VmmMemory {
        let shape = Shape { cpu: 1, memory_mb: Mib(memory_mb), disk_mb: Mib(4096) };
        VmmMemory {
            shape,
            in_memory: false,
            overhead: Mib(128),
            writable_drives: Mib(1024),
            files_are_in_memory: false,
        }
    }

    #[test]
    fn the_allowance_for_page_tables_grows_with_the_guest() {
        assert_eq!(vmm_for(512).limit(), Mib(512 + 8 + 128));
        assert_eq!(vmm_for(65_536).limit(), Mib(65_536 + 1024 + 128));
    }

    #[test]
    fn on_a_host_that_runs_from_memory_each_file_that_the_vmm_can_fill_counts_once() {
        let vmm = VmmMemory { files_are_in_memory: true, ..vmm_for(512) };
        assert_eq!(vmm.limit(), Mib(2 * 512 + 4096 + 1024 + 96 + 128));
        assert_eq!(VmmMemory { in_memory: true, ..vmm }.limit(), Mib(2 * 512 + 1024 + 1024 + 48 + 128));
    }

    #[test]
    fn a_disk_in_memory_counts_as_memory_up_to_its_limit() {
        let shape = |disk| Shape { cpu: 1, memory_mb: Mib(512), disk_mb: Mib(disk) };

        assert_eq!(memory_needed(shape(4096), false), Mib(512));
        assert_eq!(memory_needed(shape(100), true), Mib(612));
        assert_eq!(memory_needed(shape(4096), true), Mib(1536));
    }
}
