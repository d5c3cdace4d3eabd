//! How much of the host a sandbox may come to use.

use mayfly_types::{Mib, Sandbox, Shape};

/// A guest that writes more than this to a disk in memory loses its VMM.
const MAX_DISK_IN_MEMORY: Mib = Mib(1024);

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

    #[test]
    fn a_disk_in_memory_counts_as_memory_up_to_its_limit() {
        let shape = |disk| Shape { cpu: 1, memory_mb: Mib(512), disk_mb: Mib(disk) };

        assert_eq!(memory_needed(shape(4096), false), Mib(512));
        assert_eq!(memory_needed(shape(100), true), Mib(612));
        assert_eq!(memory_needed(shape(4096), true), Mib(1536));
    }
}
