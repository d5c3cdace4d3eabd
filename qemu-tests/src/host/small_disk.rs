//! A small filesystem of a rig's own for its data directory, which a test can fill.

use std::fs::{self, File};
use std::path::PathBuf;

use nix::fcntl::posix_fallocate;
use nix::sys::statvfs::statvfs;

use crate::host::rig::Rig;

const BLOCK_BYTES: i64 = 4096;

/// Takes the room on a rig's disk, as another program on the host would.
#[derive(Clone)]
pub struct SmallDisk {
    data: PathBuf,
}

impl Rig {
    /// Moves the data directory to a new ext4 filesystem of this size. The supervisor must not be running.
    pub fn use_small_disk(&self, size_mb: u64) -> SmallDisk {
        let Self { data, scratch, .. } = self;
        self.sh(&format!("mkfs.ext4 -q -m 0 -d {data:?} {scratch:?}/small.img {size_mb}M"));
        self.mount_small_disk()
    }

    /// Mounts the filesystem of [`Self::use_small_disk`] again, after a reboot.
    pub fn mount_small_disk(&self) -> SmallDisk {
        let Self { data, scratch, .. } = self;
        self.sh(&format!("mount -o loop {scratch:?}/small.img {data:?}"));
        SmallDisk { data: self.path(data) }
    }
}

impl SmallDisk {
    fn filler(&self) -> PathBuf {
        self.data.join("filler")
    }

    pub fn free_mb(&self) -> u64 {
        let found = statvfs(&self.data).unwrap();
        (found.blocks_available() * found.fragment_size()) >> 20
    }

    /// Takes all but about this much of the room that is free now.
    pub fn leave(&self, free_mb: u64) {
        let filler = File::options().create(true).append(true).open(self.filler()).unwrap();
        let end = filler.metadata().unwrap().len() as i64;
        posix_fallocate(&filler, end, ((self.free_mb() - free_mb) << 20) as i64).unwrap();
    }

    /// Takes every block that is free now.
    pub fn fill(&self) {
        // Blocks that were freed become available only after a commit, and delayed writes hold more than they need.
        nix::unistd::syncfs(File::open(&self.data).unwrap()).unwrap();
        let filler = File::options().create(true).append(true).open(self.filler()).unwrap();
        let mut step = 1 << 30;
        while step >= BLOCK_BYTES {
            let end = filler.metadata().unwrap().len() as i64;
            if posix_fallocate(&filler, end, step).is_err() {
                step /= 8;
            }
        }
    }

    /// Gives back all that was taken.
    pub fn free(&self) {
        fs::remove_file(self.filler()).unwrap();
        nix::unistd::syncfs(File::open(&self.data).unwrap()).unwrap();
    }
}
