//! A file that is being uploaded. It has no name until it is whole, so neither a crash nor a copy of its volume keeps a
//! part of it.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use nix::fcntl::{AT_FDCWD, AtFlags};
use nix::sys::statfs::{EXT4_SUPER_MAGIC, fstatfs};
use nix::unistd::{gettid, linkat};

use crate::system::boot::path_of;
use crate::system::renames;

pub struct Upload {
    pub file: File,
    /// The name that the file has just before it takes its target's place.
    temporary: TemporaryName,
    /// Whether it has had that name from the start, because its filesystem has no files without names.
    is_named: bool,
}

impl Upload {
    pub fn begin(directory: &Path) -> io::Result<Self> {
        let temporary = TemporaryName(directory.join(format!(".mayfly-upload-{}", gettid())));
        match File::options().write(true).custom_flags(libc::O_TMPFILE).open(directory) {
            Ok(file) => Ok(Self { file, temporary, is_named: false }),
            Err(error) if error.raw_os_error() == Some(libc::EOPNOTSUPP) => {
                Ok(Self { file: File::create_new(&temporary.0)?, temporary, is_named: true })
            }
            Err(error) => Err(error),
        }
    }

    /// Puts the file in the place of `target`, in one step.
    pub fn finish(self, target: &Path) -> io::Result<()> {
        let renaming = renames::begin();
        if !self.is_named {
            linkat(AT_FDCWD, &path_of(&self.file), AT_FDCWD, &self.temporary.0, AtFlags::AT_SYMLINK_FOLLOW)?;
        }
        let renamed = fs::rename(&self.temporary.0, target);
        drop(renaming);

        match renamed {
            // A mount point, such as /etc/hostname, can only be overwritten.
            Err(error) if error.kind() == ErrorKind::ResourceBusy => {
                fs::copy(&self.temporary.0, target)?;
                Ok(())
            }
            Err(error) => Err(error),
            Ok(()) => make_durable(&self.file),
        }
    }
}

/// Waits until a file on a volume has reached the host's disk. A volume outlives its guest, which may never get to flush.
pub fn make_durable(file: &File) -> io::Result<()> {
    // The root is an overlay, so this leaves out the files that die with the guest.
    if fstatfs(file)?.filesystem_type() == EXT4_SUPER_MAGIC {
        file.sync_all()?;
    }
    Ok(())
}

/// A name that is removed when this is dropped, if a file still has it.
struct TemporaryName(PathBuf);

impl Drop for TemporaryName {
    fn drop(&mut self) {
        match fs::remove_file(&self.0) {
            Err(error) if error.kind() != ErrorKind::NotFound => {
                eprintln!("mayfly-init: cannot remove {:?}: {error}", self.0);
            }
            _ => {}
        }
    }
}
