//! Files that appear whole or not at all, locks, and short-lived mounts.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::system::tool;

/// Lasts for this boot.
pub const RUN: &str = "/run/mayfly";

pub fn in_run(name: &str) -> PathBuf {
    Path::new(RUN).join(name)
}

pub fn read(path: impl AsRef<Path>) -> Result<Option<String>> {
    Ok(read_at_most(path.as_ref(), u64::MAX)?.map(|bytes| String::from_utf8_lossy(&bytes).into_owned()))
}

pub fn read_at_most(path: &Path, limit: u64) -> Result<Option<Vec<u8>>> {
    let mut bytes = Vec::new();
    match File::open(path).and_then(|file| file.take(limit).read_to_end(&mut bytes)) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        read => read.map(|_| Some(bytes)).with_context(|| format!("cannot read {}", path.display())),
    }
}

/// Durably, and for root alone.
pub fn write(path: impl AsRef<Path>, text: &str) -> Result<()> {
    publish(path.as_ref(), text.as_bytes(), None)
}

/// `mode` is left out on FAT, which has none.
pub fn publish(path: &Path, mut content: impl Read, mode: Option<u32>) -> Result<()> {
    let mut write = || {
        let directory = path.parent().unwrap_or(path);
        fs::create_dir_all(directory)?;
        let mut file = tempfile::Builder::new().prefix("partial-").tempfile_in(directory)?;
        io::copy(&mut content, &mut file)?;
        if let Some(mode) = mode {
            file.as_file().set_permissions(Permissions::from_mode(mode))?;
        }
        file.as_file().sync_all()?;
        file.persist(path)?;
        File::open(directory)?.sync_all()
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

pub fn remove(path: impl AsRef<Path>) -> Result<()> {
    let path = path.as_ref();
    match if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) } {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        removed => removed.with_context(|| format!("cannot remove {}", path.display())),
    }
}

/// Makes the file hold `text`, or not exist, and tells whether that was a change.
pub fn set(path: impl AsRef<Path>, text: Option<&str>, mode: u32) -> Result<bool> {
    let path = path.as_ref();
    if read(path)?.as_deref() == text {
        return Ok(false);
    }
    text.map_or_else(|| remove(path), |text| publish(path, text.as_bytes(), Some(mode))).map(|()| true)
}

pub fn lock_file(name: &str) -> Result<File> {
    File::create(in_run(&format!("{name}.lock"))).with_context(|| format!("cannot open the lock `{name}`"))
}

/// Waits for the lock, which is held until the file is dropped.
pub fn lock(name: &str) -> Result<File> {
    let file = lock_file(name)?;
    file.lock()?;
    Ok(file)
}

/// Where `mounted` mounts.
pub const MOUNT: &str = "/run/mayfly/mount";

/// Mounts a filesystem for as long as `work` takes, so that a power cut seldom finds it in use.
pub fn mounted<T>(device: &str, types: &str, options: &str, work: impl FnOnce(&Path) -> Result<T>) -> Result<T> {
    let _alone = lock("mount")?;
    fs::create_dir_all(MOUNT)?;
    // A process that was killed may have left one.
    if tool::run("mountpoint", ["--quiet", MOUNT]).is_ok() {
        tool::run("umount", [MOUNT])?;
    }
    tool::run(
        "mount",
        ["--types", types, "--options", &format!("{options},nosuid,nodev,noexec,nosymfollow"), device, MOUNT],
    )?;
    let result = work(Path::new(MOUNT));
    let synced = File::open(MOUNT).and_then(|root| Ok(rustix::fs::syncfs(root)?));
    let unmounted = tool::run("umount", [MOUNT]);
    result.and_then(|value| unmounted.and(synced.with_context(|| format!("cannot write to {device}"))).map(|()| value))
}
