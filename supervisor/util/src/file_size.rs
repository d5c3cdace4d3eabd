//! The room that a file takes on its disk.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;

/// The unit in which the kernel counts a file's blocks.
const BLOCK_BYTES: u64 = 512;

/// Gives the bytes of the blocks that a file has. For a sparse file, that is less than its length.
pub fn allocated_bytes(metadata: &Metadata) -> u64 {
    metadata.blocks() * BLOCK_BYTES
}
