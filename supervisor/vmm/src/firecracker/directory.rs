//! Firecracker's working directory, inside its machine's.
//!
//! Firecracker opens everything by path, and a snapshot keeps the paths. So each is a name here, which links to a
//! descriptor that the VMM has inherited. It can add to the directory only until its sockets are bound, which is before
//! its guest runs; and it cannot leave, because the machine's directory is root's alone. The files that it
//! writes are there, so that root follows no name that the VMM could have changed.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt, PermissionsExt, chown, fchown, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use mayfly_types::{Mib, limits};
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::invocation::Invocation;
use crate::system::files::descriptor_path;

const DIRECTORY: &str = "firecracker";
const SETUP: &str = "firecracker.json";
const READY: &str = "ready";
pub const API_SOCKET: &str = "api.sock";
pub const VSOCK_SOCKET: &str = "vsock.sock";
/// The unpacked kernel, which is a file in the machine's directory and a link here.
pub const KERNEL: &str = "kernel";
/// A snapshot's device state, which is a file in the machine's directory and a link here.
pub const DEVICES: &str = "devices";
/// A snapshot's memory, which is a file in the machine's directory and a link here.
pub const PAGES: &str = "pages";

/// Gives the working directory inside a machine's directory.
pub fn of(machine: &Path) -> PathBuf {
    machine.join(DIRECTORY)
}

/// Tells whether the machine of this directory was started with Firecracker.
pub fn runs_in(machine: &Path) -> bool {
    of(machine).exists()
}

/// What a VMM is told once it listens, and what a later supervisor must know of it. It is stored as JSON.
#[derive(Serialize, Deserialize)]
pub struct Setup {
    /// The path and the body of each `PUT` that configures the VMM.
    pub calls: Vec<(String, Value)>,
    /// Whether the guest is restored from a snapshot, and not booted.
    pub is_restored: bool,
    /// Whether this version of Firecracker can resume a paused guest without taking a snapshot first.
    pub resumes_unsaved: bool,
}

impl Setup {
    pub fn put(&mut self, path: &str, body: Value) {
        self.calls.push((path.to_owned(), body));
    }

    pub fn write(&self, machine: &Path) -> Result<()> {
        fs::write(machine.join(SETUP), serde_json::to_vec(self)?).context("cannot write the VMM's setup")
    }

    pub fn read(machine: &Path) -> Result<Self> {
        let bytes = fs::read(machine.join(SETUP)).context("cannot read the VMM's setup")?;
        Ok(serde_json::from_slice(&bytes)?)
    }
}

/// A working directory that is being filled.
pub struct WorkingDirectory {
    path: PathBuf,
    /// The VMM's user and group.
    uid: u32,
}

impl WorkingDirectory {
    pub fn create(machine: &Path, uid: u32) -> Result<Self> {
        let path = of(machine);
        let create = || {
            fs::create_dir(&path)?;
            chown(&path, None, Some(uid))?;
            fs::set_permissions(&path, Permissions::from_mode(0o770))
        };
        create().with_context(|| format!("cannot make {path:?}"))?;
        Ok(Self { path, uid })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Opens or creates a file in the machine's directory, gives it to the VMM's user, and links it here.
    pub fn link_writable(&self, vmm: &mut Invocation, name: &str) -> Result<File> {
        let path = self.path.with_file_name(name);
        let file = File::options().append(true).create(true).mode(0o600).open(path)?;
        fchown(&file, Some(self.uid), Some(self.uid))?;
        self.link(vmm, name, file.try_clone()?)?;
        Ok(file)
    }

    /// Lets the VMM inherit `file`, and reach it by `name`.
    pub fn link(&self, vmm: &mut Invocation, name: &str, file: File) -> Result<()> {
        let target = descriptor_path(vmm.inherit(file));
        symlink(target, self.path.join(name)).with_context(|| format!("cannot link the VMM's {name}"))
    }

    /// Sets a drive's owner and mode, so that the VMM can open it anew for what it may do and no more. Only a descriptor
    /// leads the VMM there, and a file that has a writer has no reader.
    pub fn grant_access(&self, drive: &File, read_only: bool) -> Result<()> {
        let found = drive.metadata()?;
        let owner = if read_only { 0 } else { self.uid };
        let mode = if read_only { found.mode() & 0o200 | 0o444 } else { 0o600 };
        // A built-in root is as it should be, and may be on a read-only filesystem.
        if found.uid() == owner && found.mode() & 0o777 == mode {
            return Ok(());
        }
        fchown(drive, Some(owner), None).context("cannot lend a drive")?;
        drive.set_permissions(Permissions::from_mode(mode)).context("cannot lend a drive")
    }
}

/// Takes away the VMM's right to change the directory, once it has bound its sockets, and checks that they are sockets.
pub fn seal(machine: &Path) -> Result<()> {
    let directory = of(machine);
    fs::set_permissions(&directory, Permissions::from_mode(0o750)).context("cannot seal the VMM's directory")?;
    for name in [API_SOCKET, VSOCK_SOCKET] {
        let found = fs::symlink_metadata(directory.join(name))?;
        ensure!(found.file_type().is_socket(), "the VMM's {name} is no socket");
    }
    Ok(())
}

pub fn mark_ready(machine: &Path) -> Result<()> {
    fs::write(machine.join(READY), "").context("cannot note that the VMM is ready")
}

/// Tells whether guest-init may be dialled. A restored guest would accept an earlier connection, and then drop it.
pub fn is_ready(machine: &Path) -> bool {
    machine.join(READY).exists()
}

/// Makes the file behind a spare drive that has no volume. It is as large as the largest volume, and cannot be written.
pub fn empty_drive() -> Result<File> {
    let file = File::from(memfd_create("empty", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?);
    file.set_len(Mib(*limits::VOLUME_MB.end()).bytes().0)?;
    fcntl_add_seals(&file, SealFlags::WRITE | SealFlags::GROW | SealFlags::SHRINK)?;
    Ok(file)
}
