//! The resource kinds for a machine's directory and its disk. Their names are paths within the data directory.

use std::ffi::OsString;
use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use mayfly_ledger::resource::{Gone, Kind, Resource};
use mayfly_types::MachineId;
use mayfly_util::blocking;
use rustix::fs::{AtFlags, CWD, StatxAttributes, StatxFlags, statx};

pub const MACHINES: &str = "machines";
pub const DIRECTORY: &str = "directory";
pub const DISK: &str = "disk";

/// Names a machine's directory.
pub fn directory_of(machine: &MachineId) -> Resource {
    Resource::new(DIRECTORY, format!("{MACHINES}/{machine}"))
}

/// Names a machine's disk.
pub fn disk_of(machine: &MachineId) -> Resource {
    Resource::new(DISK, format!("{MACHINES}/{machine}/{DISK}"))
}

/// Gives the path at which a machine has its own copy of the volume on a drive.
pub fn volume_copy(directory: &Path, index: usize) -> PathBuf {
    directory.join(format!("volume{index}"))
}

/// Describes a file that was found. An orphan may have a name that is not text; the detail then holds the exact bytes.
fn observed(kind: &str, path: PathBuf) -> Resource {
    let detail = path.to_str().is_none().then(|| path.as_os_str().as_encoded_bytes().to_vec());
    Resource { detail: detail.into(), ..Resource::new(kind, path.to_string_lossy()) }
}

fn list(data: &Path) -> Result<Vec<PathBuf>> {
    let entries = fs::read_dir(data.join(MACHINES)).context("cannot list the machines' directories")?;
    entries.map(|entry| Ok(Path::new(MACHINES).join(entry?.file_name()))).collect()
}

fn exists(path: &Path) -> io::Result<bool> {
    match fs::symlink_metadata(path) {
        Ok(_) => Ok(true),
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => Ok(false),
        Err(error) => Err(error),
    }
}

/// Removes a file or a directory. This follows no link and enters no mount: what is behind those is not ours.
fn remove_tree(path: &Path) -> Result<()> {
    let failed = || format!("cannot remove {path:?}");
    let found = statx(CWD, path, AtFlags::SYMLINK_NOFOLLOW, StatxFlags::TYPE).with_context(failed)?;
    ensure!(!found.stx_attributes.contains(StatxAttributes::MOUNT_ROOT), "{}: something is mounted on it", failed());
    if !rustix::fs::FileType::from_raw_mode(found.stx_mode.into()).is_dir() {
        return fs::remove_file(path).with_context(failed);
    }
    for entry in fs::read_dir(path).with_context(failed)? {
        remove_tree(&entry.with_context(failed)?.path())?;
    }
    fs::remove_dir(path).with_context(failed)
}

async fn release(data: &Path, resource: &Resource) -> Result<Gone> {
    let exact: Option<Vec<u8>> = serde_json::from_value(resource.detail.clone())?;
    let path = match exact {
        Some(bytes) => data.join(OsString::from_vec(bytes)),
        None => data.join(&resource.name),
    };

    blocking(move || {
        if !exists(&path)? {
            return Ok(Gone::AlreadyAbsent);
        }
        remove_tree(&path)?;
        ensure!(!exists(&path)?, "{path:?} is still there after its removal");
        Ok(Gone::Released)
    })
    .await
}

/// The kind for machines' directories, within this data directory.
pub struct Directories(pub PathBuf);

#[async_trait]
impl Kind for Directories {
    fn name(&self) -> &'static str {
        DIRECTORY
    }

    /// The removal is made durable before it is recorded, or a power cut could bring back a closed row's files.
    async fn release(&self, resource: &Resource) -> Result<Gone> {
        let gone = release(&self.0, resource).await?;
        let parent = self.0.join(MACHINES);
        blocking(move || fs::File::open(parent)?.sync_all()).await.context("cannot make the removal durable")?;
        Ok(gone)
    }

    async fn observe(&self) -> Result<Vec<Resource>> {
        let data = self.0.clone();
        let directories = blocking(move || list(&data)).await?;
        Ok(directories.into_iter().map(|path| observed(DIRECTORY, path)).collect())
    }
}

/// The kind for machines' disks, within this data directory.
pub struct Disks(pub PathBuf);

#[async_trait]
impl Kind for Disks {
    fn name(&self) -> &'static str {
        DISK
    }

    async fn release(&self, resource: &Resource) -> Result<Gone> {
        release(&self.0, resource).await
    }

    async fn observe(&self) -> Result<Vec<Resource>> {
        let data = self.0.clone();
        blocking(move || {
            let mut disks = Vec::new();
            for directory in list(&data)? {
                let path = data.join(&directory);
                if !path.is_symlink() && exists(&path.join(DISK))? {
                    disks.push(observed(DISK, directory.join(DISK)));
                }
            }
            anyhow::Ok(disks)
        })
        .await
    }
}
