//! The filesystem that every VMM sees: the system's programs, read-only, and a few devices.
//!
//! It is one mount namespace, built once and entered by each VMM. Nothing in it can be written, and its /proc hides
//! other users' processes, so sharing it lets no VMM see another.

use std::fs::{self, File};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sched::{CloneFlags, unshare};
use nix::sys::stat::{Mode, SFlag, mknod};

const SYSTEM: [&str; 5] = ["/usr", "/bin", "/lib", "/lib64", "/etc/ld.so.cache"];
const DEVICES: [&str; 4] = ["/dev/null", "/dev/zero", "/dev/urandom", "/dev/kvm"];
/// The new root is assembled on top of this directory, in the new namespace only.
const STAGE: &str = "/sys";
const READ_ONLY: MsFlags =
    MsFlags::MS_REMOUNT.union(MsFlags::MS_BIND).union(MsFlags::MS_RDONLY).union(MsFlags::MS_NOSUID);

/// Builds the mount namespace. `prefix` is where the VMM is installed, and `devices` are those that only it needs.
pub fn build(prefix: &Path, devices: &[&str]) -> Result<File> {
    // The namespace is made by a thread of its own, which ends inside it.
    let joined = std::thread::scope(|scope| scope.spawn(|| assemble(prefix, devices)).join());
    let built = joined.map_err(|_| anyhow!("its thread panicked"))?;
    built.context("cannot build the VMMs' view of the filesystem")
}

fn remount(target: &Path, flags: MsFlags) -> Result<()> {
    mount(None::<&str>, target, None::<&str>, flags, None::<&str>).with_context(|| format!("cannot remount {target:?}"))
}

fn make_directory(path: &Path) -> Result<()> {
    if let Some(parent) = path.parent().filter(|_| !path.exists()) {
        make_directory(parent)?;
        fs::create_dir(path)?;
        fs::set_permissions(path, fs::Permissions::from_mode(0o755))?;
    }
    Ok(())
}

/// Gives the place on the stage that becomes `path` in the jail.
fn staged(path: &Path) -> PathBuf {
    Path::new(STAGE).join(path.strip_prefix("/").unwrap_or(path))
}

fn assemble(prefix: &Path, devices: &[&str]) -> Result<File> {
    unshare(CloneFlags::CLONE_FS | CloneFlags::CLONE_NEWNS)?;
    let namespace = File::open("/proc/thread-self/ns/mnt")?;
    remount(Path::new("/"), MsFlags::MS_REC | MsFlags::MS_PRIVATE)?;
    mount(Some("jail"), STAGE, Some("tmpfs"), MsFlags::MS_NOSUID, Some("mode=755,size=1m"))?;

    for source in SYSTEM {
        bind_read_only(Path::new(source))?;
    }
    bind_read_only(prefix)?;
    for device in DEVICES.iter().chain(devices) {
        copy_device(Path::new(device))?;
    }
    let proc = staged(Path::new("/proc"));
    make_directory(&proc)?;
    mount(Some("proc"), &proc, Some("proc"), MsFlags::MS_NOSUID | MsFlags::MS_NODEV, Some("hidepid=2,subset=pid"))?;

    std::env::set_current_dir(STAGE)?;
    nix::unistd::pivot_root(".", ".").context("cannot change the root")?;
    umount2(".", MntFlags::MNT_DETACH)?;
    remount(Path::new("/"), READ_ONLY)?;
    Ok(namespace)
}

/// Shows a file, directory or link of the host in the jail, unless the host lacks it or the jail has it already.
fn bind_read_only(source: &Path) -> Result<()> {
    let target = staged(source);
    if !source.exists() || target.exists() {
        return Ok(());
    }
    make_directory(target.parent().unwrap_or(&target))?;
    if source.is_symlink() {
        symlink(fs::read_link(source)?, &target)?;
        return Ok(());
    }
    if source.is_dir() {
        make_directory(&target)?;
    } else {
        File::create(&target)?;
    }
    mount(Some(source), &target, None::<&str>, MsFlags::MS_BIND, None::<&str>)
        .with_context(|| format!("cannot bind {source:?}"))?;
    remount(&target, READ_ONLY | MsFlags::MS_NODEV)
}

/// Gives the jail a node of its own for a device, if the host has the device.
fn copy_device(device: &Path) -> Result<()> {
    if !device.exists() {
        return Ok(());
    }
    let node = staged(device);
    make_directory(node.parent().unwrap_or(&node))?;
    mknod(&node, SFlag::S_IFCHR, Mode::empty(), fs::metadata(device)?.rdev())?;
    fs::set_permissions(&node, fs::Permissions::from_mode(0o666))?;
    Ok(())
}
