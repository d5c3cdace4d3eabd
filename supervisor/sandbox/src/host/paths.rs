//! The resource kinds for a machine's directory and its disk. Their names are paths within the data directory.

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

pub fn plan(machine: &MachineId) -> (Resource, Resource) {
    (
        Resource::new(DIRECTORY, format!("{MACHINES}/{machine}")),
        Resource::new(DISK, format!("{MACHINES}/{machine}/{DISK}")),
    )
}

/// A stray may have a name that is not text; its detail then holds the exact bytes.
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
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => Ok(false),
        found => found.map(|_| true),
    }
}

/// Follows no link and enters no mount: what is behind those is not ours.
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
    let path = data.join(exact.map_or_else(|| resource.name.clone().into(), std::ffi::OsString::from_vec));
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
        Ok(blocking(move || list(&data)).await?.into_iter().map(|path| observed(DIRECTORY, path)).collect())
    }
}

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
            for directory in list(&data)?.into_iter().filter(|directory| !data.join(directory).is_symlink()) {
                if exists(&data.join(&directory).join(DISK))? {
                    disks.push(observed(DISK, directory.join(DISK)));
                }
            }
            anyhow::Ok(disks)
        })
        .await
    }
}
