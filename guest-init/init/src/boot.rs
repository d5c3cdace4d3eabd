//! From the initramfs to the sandbox's root: an overlay of its own disk on the template's image.

use std::fs;
use std::os::unix::fs::{MetadataExt, chown, chroot, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::mount::{MsFlags, mount};
use nix::sys::resource::{Resource, setrlimit};

use crate::drift::Layers;

/// The cgroup that holds every command's own.
pub const WORKLOAD: &str = "/sys/fs/cgroup/workload";

/// Container engines cannot stack their overlays on ours, so these come straight from the disk.
const ENGINE_DIRECTORIES: [&str; 3] = ["containers", "containerd", "docker"];

const MAX_RUN_DIRECTORIES: usize = 1000;

pub fn enter_root() -> Result<Layers> {
    let plain = MsFlags::empty();
    let inert = MsFlags::MS_NOSUID | MsFlags::MS_NODEV;
    attach("devtmpfs", "/dev", "devtmpfs", MsFlags::MS_NOSUID, "")?;
    attach("/dev/vda", "/image", "erofs", MsFlags::MS_RDONLY, "")?;
    attach("/dev/vdb", "/disk", "ext4", MsFlags::MS_NOATIME, "noinit_itable,no_prefetch_block_bitmaps")?;
    let layers_below = Layers { disk: fs::File::open("/disk")?, image: fs::File::open("/image")? };
    make_directory("/disk/upper")?;
    make_directory("/disk/work")?;
    // Without `redirect_dir`, renaming a directory of the image fails with EXDEV.
    let layers = "lowerdir=/image,upperdir=/disk/upper,workdir=/disk/work,redirect_dir=on";
    attach("overlay", "/root", "overlay", MsFlags::MS_NOATIME, layers)?;
    for name in ENGINE_DIRECTORIES {
        make_directory(&format!("/disk/{name}"))?;
        attach(&format!("/disk/{name}"), &format!("/root/var/lib/{name}"), "", MsFlags::MS_BIND, "")?;
    }

    // `pivot_root` refuses an initramfs, and a plain chroot would forbid user namespaces.
    std::env::set_current_dir("/root")?;
    attach(".", "/", "", MsFlags::MS_MOVE, "")?;
    chroot(".").context("cannot enter the root")?;
    std::env::set_current_dir("/")?;

    attach("devtmpfs", "/dev", "devtmpfs", MsFlags::MS_NOSUID, "")?;
    attach("devpts", "/dev/pts", "devpts", MsFlags::MS_NOSUID, "gid=5,mode=620,ptmxmode=666")?;
    attach("shm", "/dev/shm", "tmpfs", inert, "mode=1777,size=50%")?;
    attach("mqueue", "/dev/mqueue", "mqueue", inert, "")?;
    let prepared = directories_in("/run");
    attach("run", "/run", "tmpfs", inert, "mode=755,size=10%")?;
    for (path, found) in prepared {
        let made = fs::create_dir(&path).and_then(|()| chown(&path, Some(found.uid()), Some(found.gid())));
        made.and_then(|()| fs::set_permissions(&path, found.permissions()))
            .with_context(|| format!("cannot make {path:?}"))?;
    }
    attach("lock", "/run/lock", "tmpfs", inert, "mode=1777,size=5m")?;
    attach("proc", "/proc", "proc", inert, "")?;
    // The boot id is mounted over. A user namespace may mount /proc only if one copy is wholly visible.
    attach("proc", "/run/mayfly/proc", "proc", inert, "")?;
    attach("sysfs", "/sys", "sysfs", inert, "")?;
    attach("cgroup2", "/sys/fs/cgroup", "cgroup2", plain, "")?;
    for (name, target) in [("fd", ""), ("stdin", "/0"), ("stdout", "/1"), ("stderr", "/2")] {
        symlink(format!("/proc/self/fd{target}"), format!("/dev/{name}")).context("cannot link the streams")?;
    }
    for device in ["/dev/fuse", "/dev/net/tun"] {
        fs::set_permissions(device, std::os::unix::fs::PermissionsExt::from_mode(0o666)).context(device)?;
    }
    make_room_for_init().map(|()| layers_below)
}

/// Parents first. An image makes some in /run for servers that are not root's, and Docker leaves those in place.
fn directories_in(top: &str) -> Vec<(PathBuf, fs::Metadata)> {
    let mut found = Vec::new();
    let mut unread = vec![PathBuf::from(top)];
    while let Some(directory) = unread.pop().filter(|_| found.len() < MAX_RUN_DIRECTORIES) {
        for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
            if let Some(metadata) = entry.metadata().ok().filter(fs::Metadata::is_dir) {
                unread.push(entry.path());
                found.push((entry.path(), metadata));
            }
        }
    }
    found
}

fn make_room_for_init() -> Result<()> {
    set("/sys/fs/cgroup/cgroup.subtree_control", "+cpu +memory +pids")?;
    make_directory(WORKLOAD)?;
    let threads: u32 = fs::read_to_string("/proc/sys/kernel/threads-max")?.trim().parse()?;
    set(&format!("{WORKLOAD}/pids.max"), &(threads.min(32_000) / 4 * 3).to_string())?;
    setrlimit(Resource::RLIMIT_NOFILE, 65_536, 1_048_576).context("cannot raise the limit on descriptors")
}

pub fn set(path: &str, value: &str) -> Result<()> {
    fs::write(path, value).with_context(|| format!("cannot write {path}"))
}

fn make_directory(path: &str) -> Result<()> {
    fs::create_dir_all(path).with_context(|| format!("cannot create {path}"))
}

/// Mounts `source` on `target`, which is made a directory if it does not exist.
pub fn attach(source: &str, target: &str, kind: &str, flags: MsFlags, options: &str) -> Result<()> {
    if !Path::new(target).exists() {
        make_directory(target)?;
    }
    mount(Some(source), target, Some(kind), flags, Some(options))
        .with_context(|| format!("cannot mount {source} on {target}"))
}
