//! Process 1 of the initrd: finds the root that this kernel was signed with, checks all of it, and hands over to systemd.
//!
//! Every failure ends in a reboot, never in a shell or a hang, so that boot counting can do its work.

use std::convert::Infallible;
use std::fs;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use mayfly_types::appliance::{Version, netboot_files};
use nix::mount::{MsFlags, mount};
use serde::Deserialize;
use sha2::{Digest, Sha256};

use crate::disk::{disks, esp};
use crate::netboot;
use crate::system::boot::{self, Boot, Medium};
use crate::system::drivers::Drivers;
use crate::system::{files, kernel_log, tool};

/// A RAID controller can take minutes.
const DISK_TIMEOUT: Duration = Duration::from_secs(180);
/// This gives whoever is watching the time to read why the boot failed.
const PAUSE_BEFORE_REBOOT: Duration = Duration::from_secs(10);
const NEW_ROOT: &str = "/sysroot";
const IMAGE: &str = "/image.json";
/// Only the initrd of `netboot.efi` has this file.
const NETBOOT_MANIFEST: &str = "/netboot.json";

/// The root that this kernel was signed with. It is in a file, because iPXE and some firmware replace the command line.
#[derive(Deserialize)]
struct Image {
    version: Version,
    root_hash: String,
    root_bytes: u64,
}

pub fn run() -> ! {
    // SAFETY: there is no other thread.
    unsafe {
        std::env::set_var("PATH", "/usr/sbin:/usr/bin");
        std::env::set_var("DM_DISABLE_UDEV", "1");
    }
    let Err(error) = start();
    kernel_log::tell_consoles(&format!("Mayfly cannot boot: {error:#}"));
    std::thread::sleep(PAUSE_BEFORE_REBOOT);
    rustix::fs::sync();
    panic!("cannot reboot: {:?}", rustix::system::reboot(rustix::system::RebootCommand::Restart))
}

fn mount_new(kind: &str, target: &str, flags: MsFlags, options: &str) -> Result<()> {
    fs::create_dir_all(target)?;
    mount(Some(kind), target, Some(kind), flags | MsFlags::MS_NOSUID, Some(options))
        .with_context(|| format!("cannot mount {target}"))
}

fn move_mount(source: &str, target: &str) -> Result<()> {
    fs::create_dir_all(target)?;
    mount(Some(source), target, None::<&str>, MsFlags::MS_MOVE, None::<&str>)
        .with_context(|| format!("cannot move {source} to {target}"))
}

fn start() -> Result<Infallible> {
    let plain = MsFlags::MS_NODEV | MsFlags::MS_NOEXEC;
    mount_new("devtmpfs", "/dev", MsFlags::empty(), "mode=755")?;
    mount_new("proc", "/proc", plain, "")?;
    mount_new("sysfs", "/sys", plain, "")?;
    mount_new("tmpfs", "/run", MsFlags::MS_NODEV, "mode=755,size=20%")?;
    fs::create_dir(files::RUN)?;
    tool::run("modprobe", ["--all", "efivarfs", "dm-verity", "erofs", "loop"])?;
    mount_new("efivarfs", "/sys/firmware/efi/efivars", plain, "").context("it needs UEFI firmware")?;

    let image: Image = serde_json::from_slice(&fs::read(IMAGE)?)?;
    let boot = match files::read(NETBOOT_MANIFEST)? {
        Some(manifest) => fetch_root(image, serde_json::from_str(&manifest)?)?,
        None => check_root(find_root(image)?)?,
    };
    tool::run("veritysetup", ["open", "--restart-on-corruption", &boot.root, "root", &boot.verity, &boot.root_hash])?;
    fs::create_dir_all(NEW_ROOT)?;
    mount(Some("/dev/mapper/root"), NEW_ROOT, Some("erofs"), MsFlags::MS_RDONLY, None::<&str>)
        .context("cannot mount the root")?;
    mount_new("tmpfs", &format!("{NEW_ROOT}/var"), MsFlags::MS_NODEV, "mode=755,size=10%")?;
    mount_new("tmpfs", &format!("{NEW_ROOT}/tmp"), MsFlags::MS_NODEV, "mode=1777,size=10%")?;
    fs::write(boot::FILE, serde_json::to_vec(&boot)?)?;
    switch_root(machine_id())
}

/// Gives a machine id that is the same at every boot, although nothing is stored.
fn machine_id() -> String {
    let parts = [boot::dmi("product_uuid"), boot::dmi("product_serial"), boot::loader_partition().unwrap_or_default()];
    match parts.concat() {
        nothing if nothing.is_empty() => hex::encode(mayfly_types::random_bytes::<16>()),
        parts => hex::encode(&Sha256::digest(parts)[..16]),
    }
}

/// Fetches the root into memory, and checks all of it on the way.
fn fetch_root(Image { version, root_hash, root_bytes }: Image, manifest: netboot::root::Manifest) -> Result<Boot> {
    mount_new("tmpfs", boot::NETBOOT, MsFlags::MS_NODEV | MsFlags::MS_NOEXEC, "mode=700,size=80%")?;
    let server = netboot::root::fetch(manifest)?;
    let root = format!("{}/{}", boot::NETBOOT, netboot_files::ROOT);
    let verity = format!("{}/{}", boot::NETBOOT, netboot_files::VERITY);
    Ok(Boot { version, root_hash, root_bytes, root, verity, medium: None, server: Some(server) })
}

/// Checks all of a root on a disk. dm-verity alone would notice a bad block only when something came to need it.
fn check_root(boot: Boot) -> Result<Boot> {
    let Err(error) = tool::run("veritysetup", ["verify", &boot.root, &boot.verity, &boot.root_hash]) else {
        return Ok(boot);
    };
    let abandoned = boot.medium.as_ref().map(|medium| esp::writing(&medium.esp, |esp| esp.abandon(&boot.version)));
    let next = match abandoned {
        Some(Ok(Some(other))) => format!("; going back to {other}"),
        Some(Err(error)) => format!("; {error:#}"),
        _ => String::new(),
    };
    bail!("the root of version {} is damaged{next}: {error:#}", boot.version)
}

/// Finds the root on the disk that was booted. An installer's stick may hold the same root, and may be pulled out.
fn find_root(Image { version, root_hash, root_bytes }: Image) -> Result<Boot> {
    let [root, verity] = boot::partition_uuids(&root_hash)?;
    let loader = boot::loader_partition();
    let loader = loader.context("this is the disk's kernel, and it was not booted from a disk: use netboot.efi")?;
    let began = Instant::now();
    let mut drivers = Drivers::default();
    while began.elapsed() < DISK_TIMEOUT {
        drivers.load_new()?;
        for disk in disks::list("blkid")? {
            let path = |uuid: &str| {
                disk.children.iter().find(|part| part.partuuid.as_deref() == Some(uuid)).map(|part| part.path.clone())
            };
            if let (Some(esp), Some(root), Some(verity)) = (path(&loader), path(&root), path(&verity)) {
                let medium = Some(Medium { disk: disk.path, esp });
                return Ok(Boot { version, root_hash, root_bytes, root, verity, medium, server: None });
            }
        }
        std::thread::sleep(Duration::from_millis(100));
    }
    bail!("no disk with the root of version {version} has appeared: the image may lack its controller's driver")
}

fn switch_root(machine_id: String) -> Result<Infallible> {
    for kept in ["/dev", "/proc", "/sys", "/run"] {
        move_mount(kept, &format!("{NEW_ROOT}{kept}"))?;
    }
    files::remove("/usr")?;
    std::env::set_current_dir(NEW_ROOT)?;
    move_mount(".", "/")?;
    std::os::unix::fs::chroot(".")?;
    let systemd = Command::new("/usr/lib/systemd/systemd")
        .arg(format!("--machine-id={machine_id}"))
        .env_clear()
        .current_dir("/")
        .exec();
    Err(systemd).context("cannot start systemd")
}
