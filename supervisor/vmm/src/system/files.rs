//! How a driver finds its program, and reaches the files and sockets of a machine.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use tokio::net::UnixStream;

/// A VMM's program, as it is installed on this host.
pub struct Installed {
    /// The program's path, with links resolved.
    pub path: PathBuf,
    /// The first line that `--version` prints.
    pub version: String,
}

/// Finds a VMM's program and asks for its version. `setting` is the setting that gave `name`. Blocks.
pub fn locate(name: &Path, product: &str, setting: &str) -> Result<Installed> {
    let is_bare_name = name.components().count() == 1;
    let found = if is_bare_name { search_path(name) } else { Some(name.into()) };
    let path = found.and_then(|path| fs::canonicalize(path).ok());
    let path = path.with_context(|| format!("cannot find {name:?}: install {product}, or set `{setting}`"))?;

    let output = std::process::Command::new(&path).arg("--version").output();
    let output = output.with_context(|| format!("cannot run {path:?}"))?;
    let printed = String::from_utf8_lossy(&output.stdout);
    let version = printed.lines().next().unwrap_or_default().to_owned();
    Ok(Installed { path, version })
}

fn search_path(name: &Path) -> Option<PathBuf> {
    let directories = std::env::var_os("PATH").unwrap_or_default();
    std::env::split_paths(&directories).map(|directory| directory.join(name)).find(|path| path.is_file())
}

/// Gives the numbers in a version's text, in order.
pub fn version_numbers(version: &str) -> Vec<u32> {
    version.split(|c: char| !c.is_ascii_digit()).filter_map(|number| number.parse().ok()).collect()
}

pub fn kernel_version() -> Result<String> {
    fs::read_to_string("/proc/sys/kernel/osrelease").context("cannot read the kernel's version")
}

pub fn open(path: &Path) -> Result<File> {
    File::open(path).with_context(|| format!("cannot open {path:?}"))
}

/// Gives the path by which a process reaches a descriptor of its own.
pub fn descriptor_path(descriptor: i32) -> String {
    format!("/proc/self/fd/{descriptor}")
}

/// A socket's path may have only 108 bytes, so it is reached through its open directory.
fn socket_path(directory: &File, socket: &str) -> String {
    format!("{}/{socket}", descriptor_path(directory.as_raw_fd()))
}

pub fn listen(directory: &Path, socket: &str) -> Result<UnixListener> {
    let directory = open(directory)?;
    UnixListener::bind(socket_path(&directory, socket)).with_context(|| format!("cannot bind {socket}"))
}

pub async fn connect(directory: &Path, socket: &str) -> Result<UnixStream> {
    let directory = open(directory)?;
    let connected = UnixStream::connect(socket_path(&directory, socket)).await;
    connected.with_context(|| format!("the VMM is not listening on {socket}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_version_starts_with_the_numbers_of_its_release() {
        let qemu = version_numbers("QEMU emulator version 10.0.2 (Debian 1:10.0.2+ds-2~bpo12+1)");
        assert_eq!(qemu[..3], [10, 0, 2]);
        assert_eq!(version_numbers("Firecracker v1.16.1"), [1, 16, 1]);
        assert!(version_numbers("no version").is_empty());
    }

    #[test]
    fn a_missing_program_names_its_setting() {
        let error = locate(Path::new("/nonexistent/qemu"), "QEMU", "qemu").err().unwrap();
        assert_eq!(error.to_string(), r#"cannot find "/nonexistent/qemu": install QEMU, or set `qemu`"#);
    }
}
