//! Measures the filesystem, and what guests have written on it. Everything here blocks.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use fiemap::{Fiemap, FiemapExtentFlags};
use mayfly_types::ByteCount;
use mayfly_util::allocated_bytes;

use crate::model::room::Filesystem;

pub fn filesystem(data: &Path) -> io::Result<Filesystem> {
    let found = rustix::fs::statvfs(data)?;
    Ok(Filesystem {
        size: ByteCount(found.f_blocks * found.f_frsize),
        free: ByteCount(found.f_bavail * found.f_frsize),
    })
}

/// Gives the room that the drives under these directories have to themselves.
///
/// Blocks that a file shares with another are left out, because a guest that overwrites them needs new ones.
pub fn unshared_bytes(directories: &[PathBuf], may_share_blocks: bool) -> io::Result<u64> {
    let mut total = 0;
    for directory in directories {
        total += of_tree(directory, may_share_blocks)?;
    }
    Ok(total)
}

/// Only drives are promised room. A machine's directory has other files too, such as a VMM's copy of memory.
fn is_drive(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().as_encoded_bytes();
    name == b"disk" || name.starts_with(b"vol")
}

/// Whatever is removed meanwhile takes no room.
fn of_tree(path: &Path, may_share_blocks: bool) -> io::Result<u64> {
    match of_entry(path, may_share_blocks) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(0),
        measured => measured,
    }
}

fn of_entry(path: &Path, may_share_blocks: bool) -> io::Result<u64> {
    let metadata = fs::symlink_metadata(path)?;
    if metadata.is_dir() {
        return fs::read_dir(path)?.map(|entry| of_tree(&entry?.path(), may_share_blocks)).sum();
    }
    // A file with several names is an image of the cache.
    if !metadata.is_file() || metadata.nlink() > 1 || !is_drive(path) {
        return Ok(0);
    }
    if !may_share_blocks {
        return Ok(allocated_bytes(&metadata));
    }

    let mut total = 0;
    for extent in Fiemap::new(File::open(path)?) {
        let extent = match extent {
            // Every block may be shared, on a filesystem that cannot tell which are.
            Err(error) if error.kind() == ErrorKind::Unsupported => return Ok(0),
            extent => extent?,
        };
        if !extent.fe_flags.contains(FiemapExtentFlags::SHARED) {
            total += extent.fe_length;
        }
    }
    Ok(total)
}
