//! The data directory: private to root, and held by one supervisor at a time.

use std::fs::{self, File, Permissions, TryLockError};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use mayfly_types::InstanceId;

/// Is there from a `mayflyd dispose` that succeeded until the directory's next use. A purge deletes no other directory.
const DISPOSED: &str = "disposed";

pub struct DataDir {
    pub path: PathBuf,
    pub instance: InstanceId,
    _lock: File,
}

impl DataDir {
    pub fn claim(path: &Path) -> Result<Self> {
        let failed = || format!("cannot use {} as the data directory", path.display());
        fs::create_dir_all(path).with_context(failed)?;
        let path = fs::canonicalize(path).with_context(failed)?;
        let lock = lock(&path).with_context(failed)?;
        if fs::exists(path.join(DISPOSED)).with_context(failed)? {
            fs::remove_file(path.join(DISPOSED)).with_context(failed)?;
        }
        for private in ["machines", "store", "volumes"] {
            fs::create_dir_all(path.join(private)).with_context(failed)?;
            fs::set_permissions(path.join(private), Permissions::from_mode(0o700)).with_context(failed)?;
        }
        let instance = match fs::read_to_string(path.join("instance")) {
            Ok(text) => {
                InstanceId::parse(text.trim()).context("its file `instance` is damaged").with_context(failed)?
            }
            Err(error) if error.kind() == ErrorKind::NotFound => {
                let instance = InstanceId::generate();
                write_durably(&path.join("instance"), instance.as_str())?;
                instance
            }
            Err(error) => return Err(error).with_context(failed),
        };
        Ok(Self { path, instance, _lock: lock })
    }

    pub fn mark_disposed(&self) -> Result<()> {
        write_durably(&self.path.join(DISPOSED), "No VM, link, rule or cgroup is left.")
    }
}

/// A VMM that a killed supervisor had forked holds the lock until its exec, so a refusal is tried again for a moment.
pub fn lock(path: &Path) -> Result<File> {
    let directory = File::open(path)?;
    for _ in 0..100 {
        match directory.try_lock() {
            Ok(()) => return Ok(directory),
            Err(TryLockError::WouldBlock) => std::thread::sleep(Duration::from_millis(10)),
            Err(TryLockError::Error(error)) => return Err(error.into()),
        }
    }
    bail!("another supervisor is using it")
}

/// The umask makes the file private.
pub fn write_durably(path: &Path, line: &str) -> Result<()> {
    let path = std::path::absolute(path)?;
    let partial = path.with_extension("new");
    let directory = path.parent().unwrap_or(&path);
    let write = || {
        let mut file = File::create(&partial)?;
        writeln!(file, "{line}")?;
        file.sync_all()?;
        fs::rename(&partial, &path)?;
        File::open(directory)?.sync_all()
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}
