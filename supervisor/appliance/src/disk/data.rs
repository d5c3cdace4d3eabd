//! The data partition: opening it, with the TPM or a recovery key if it is encrypted, and erasing it.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use mayfly_types::appliance::DataPlace;

use crate::disk::disks::{self, Device};
use crate::disk::layout;
use crate::system::{files, state, tool};

const MOUNT: &str = "/var/lib/mayfly";
pub const SUPERVISOR: &str = "/var/lib/mayfly/supervisor";
/// Where the console leaves a recovery key that someone has typed.
pub const TYPED_KEY: &str = "/run/mayfly/typed-recovery-key";
pub const RECOVERY_KEY: &str = "recovery-key";
/// The label of a partition whose reset has been ordered. The next boot finishes that, however often it is interrupted.
const CONDEMNED: &str = "mayfly-erase";
const MAPPING: &str = "mayfly-data";

/// A file that the appliance keeps, and that the supervisor cannot read.
pub fn kept(name: &str) -> PathBuf {
    Path::new(MOUNT).join("host").join(name)
}

pub fn has_tpm() -> bool {
    Path::new("/dev/tpmrm0").exists()
}

fn is_encrypted(partition: &Device) -> bool {
    partition.fstype.as_deref() == Some("crypto_LUKS")
}

fn mount(kind: &str, source: &str, options: &str, place: DataPlace) -> Result<()> {
    fs::create_dir_all(MOUNT)?;
    tool::run("mount", ["--types", kind, "--options", &format!("nosuid,nodev,{options}"), source, MOUNT])?;
    for directory in [kept(""), SUPERVISOR.into()] {
        fs::create_dir_all(&directory)?;
        fs::set_permissions(directory, std::os::unix::fs::PermissionsExt::from_mode(0o700))?;
    }
    state::change(|state| state.data = place)
}

pub fn open_memory() -> Result<()> {
    mount("tmpfs", "mayfly-data", "mode=755,size=50%", DataPlace::Memory)
}

/// Tells whether the disk had a data partition to open.
pub fn open(disk: &Device) -> Result<bool> {
    let Some(partition) = disk.data() else { return Ok(false) };
    if partition.partlabel.as_deref() == Some(CONDEMNED) {
        return erase(disk, partition).context("cannot erase the data partition").map(|()| false);
    }
    let opened = || {
        if !is_encrypted(partition) {
            return mount("xfs", &partition.path, "noatime", DataPlace::Disk);
        }
        unlock(&partition.path)?;
        mount("xfs", &format!("/dev/mapper/{MAPPING}"), "noatime", DataPlace::EncryptedDisk)?;
        if !kept(RECOVERY_KEY).exists() {
            let key = tool::run(
                "systemd-cryptenroll",
                ["--unlock-tpm2-device=auto", "--wipe-slot=recovery", "--recovery-key", &partition.path],
            )?;
            files::write(kept(RECOVERY_KEY), &key)?;
        }
        Ok(())
    };
    opened().with_context(|| format!("cannot open the data partition {}", partition.path))?;
    Ok(true)
}

fn unlock(device: &str) -> Result<()> {
    let attach = |key, options| {
        tool::run("systemd-cryptsetup", ["attach", MAPPING, device, key, &format!("headless=yes,discard{options}")])
    };
    let Err(error) = attach("-", ",tpm2-device=auto") else { return Ok(()) };
    eprintln!("<4>{error:#}");
    state::change(|state| state.wants_recovery_key = true)?;
    state::doing("locked: the TPM does not release the data partition's key")?;
    loop {
        std::thread::sleep(Duration::from_millis(500));
        if !Path::new(TYPED_KEY).exists() {
            continue;
        }
        if attach(TYPED_KEY, "").is_ok() {
            break;
        }
        files::remove(TYPED_KEY)?;
        state::doing("locked: that was not the recovery key")?;
    }
    state::change(|state| state.wants_recovery_key = false)?;
    state::doing("starting")?;
    let unlock = format!("--unlock-key-file={TYPED_KEY}");
    // In one step, a slot of another TPM with the same policy would count as enrolled already.
    let enrolled = tool::run("systemd-cryptenroll", ["--wipe-slot=tpm2", device])
        .and_then(|_| tool::run("systemd-cryptenroll", [&unlock, "--tpm2-device=auto", layout::PCRS, device]));
    if let Err(error) = enrolled {
        state::problem(error.context("the next boot will need the recovery key too"))?;
    }
    files::remove(TYPED_KEY)
}

/// Makes the TPM release no more keys, so that a forged data partition that turns SSH on cannot get at the real one.
pub fn close_tpm() -> Result<()> {
    if has_tpm() {
        let mut extend = Command::new("/usr/lib/systemd/systemd-pcrextend");
        tool::output(extend.args(["--graceful", "--pcr=15", MAPPING]).env("SYSTEMD_FORCE_MEASURE", "1"), "")?;
    }
    Ok(())
}

pub fn condemn(disk: &Device) -> Result<()> {
    layout::relabel(disk, disk.data().context("there is no data partition")?, CONDEMNED)
}

fn erase(disk: &Device, partition: &Device) -> Result<()> {
    state::doing("erasing the data partition")?;
    if is_encrypted(partition) {
        tool::run("cryptsetup", ["erase", "--batch-mode", &partition.path])?;
    }
    tool::run("wipefs", ["--all", &partition.path])?;
    if let Err(error) = tool::run("blkdiscard", ["--force", &partition.path])
        && !is_encrypted(partition)
    {
        state::problem(error.context("the old data may stay on the disk until it is overwritten"))?;
    }
    tool::run("sfdisk", ["--no-reread", "--no-tell-kernel", "--delete", &disk.path, &partition.number()?])?;
    // udev may still have the partition open.
    disks::settled()?;
    if disks::at(&disk.path)?.children.iter().any(|left| left.path == partition.path) {
        tool::run("partx", ["--delete", "--nr", &partition.number()?, &disk.path])?;
    }
    Ok(())
}

/// Moves the journal to the data partition.
pub fn keep_journal() -> Result<()> {
    fs::create_dir_all(kept("journal"))?;
    fs::create_dir_all("/var/log/journal")?;
    tool::run("mount", ["--bind".as_ref(), kept("journal").as_os_str(), "/var/log/journal".as_ref()])?;
    tool::systemctl(["start", "systemd-journal-flush.service"])
}
