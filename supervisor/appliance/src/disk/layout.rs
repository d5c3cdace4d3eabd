//! The partitions of an appliance's disk, made by systemd-repart.
//!
//! ```text
//! ESP | hashes A | root A | hashes B | root B | data
//! ```
//!
//! systemd-repart writes the table last, so a power cut leaves all of a step's partitions or none.

use std::fs;

use anyhow::{Context, Result};
use mayfly_types::ByteCount;

use crate::disk::disks::{self, Device};
use crate::disk::partition_type::{DATA, ESP, ROOT, VERITY};
use crate::system::boot::{self, Boot};
use crate::system::tool;

/// Tells an ESP that the installer made from that of a copied image.
pub const INSTALLED_ESP: &str = "mayfly-esp";
/// systemd-sysupdate's name for a free slot.
pub const EMPTY: &str = "_empty";
pub const SYSTEM_AND_DATA: ByteCount = ByteCount(5 << 30);
pub const DATA_ALONE: ByteCount = ByteCount(2 << 30);
/// PCR 7 is the Secure Boot policy. PCR 15 is extended before anything else runs, so that only setup can use the key.
pub const PCRS: &str = "--tpm2-pcrs=7+15";

fn fixed(kind: &str, size: &str, more: &str) -> String {
    format!("Type={kind}\nSizeMinBytes={size}\nSizeMaxBytes={size}\n{more}")
}

/// `verity` and `root` are more settings for the first slot.
fn slots(verity: &str, root: &str) -> [String; 4] {
    let empty = format!("Label={EMPTY}");
    [fixed(VERITY, "16M", verity), fixed(ROOT, "1G", root), fixed(VERITY, "16M", &empty), fixed(ROOT, "1G", &empty)]
}

fn data(encrypt: bool) -> String {
    format!(
        "Type={DATA}\nLabel=mayfly-data\nFormat=xfs\nSizeMinBytes=1G\nEncrypt={}",
        if encrypt { "tpm2" } else { "off" }
    )
}

fn repart(disk: &Device, is_fresh: bool, partitions: impl IntoIterator<Item = String>) -> Result<Device> {
    let definitions = tempfile::tempdir()?;
    for (index, partition) in partitions.into_iter().enumerate() {
        fs::write(definitions.path().join(format!("{index}.conf")), format!("[Partition]\n{partition}\n"))?;
    }
    let definitions = format!("--definitions={}", definitions.path().display());
    let empty = if is_fresh { "--empty=force" } else { "--empty=refuse" };
    // The seed would otherwise come from the machine's id, which two machines can share.
    tool::run(
        "systemd-repart",
        [&definitions, empty, "--dry-run=no", "--seed=random", "--tpm2-device=auto", PCRS, &disk.path],
    )?;
    disks::at(&disk.path)
}

/// Erases the disk, and gives it an empty ESP and a copy of the running root. Its first boot adds the data partition.
pub fn write_system(disk: &Device, boot: &Boot) -> Result<Device> {
    let [root, verity] = boot::partition_uuids(&boot.root_hash)?;
    let copy = |source: &str, uuid: &str| format!("CopyBlocks={source}\nUUID={uuid}\nLabel=mayfly_{}", boot.version);
    let esp = fixed(ESP, "512M", &format!("Format=vfat\nLabel={INSTALLED_ESP}"));
    repart(disk, true, [esp].into_iter().chain(slots(&copy(&boot.verity, &verity), &copy(&boot.root, &root))))
}

/// Adds to the boot disk whatever it lacks.
pub fn complete(disk: &Device, encrypt: bool) -> Result<Device> {
    repart(disk, false, slots("", "").into_iter().chain([data(encrypt)]))
}

/// Erases the disk, and fills it with a data partition.
pub fn write_data_alone(disk: &Device, encrypt: bool) -> Result<Device> {
    repart(disk, true, [data(encrypt)])
}

pub fn relabel(disk: &Device, partition: &Device, label: &str) -> Result<()> {
    tool::run("sfdisk", ["--no-reread", "--no-tell-kernel", "--part-label", &disk.path, &partition.number()?, label])?;
    Ok(())
}

/// Every copy of an image has the same UUIDs, and the initrd knows the disk that was booted by its ESP's.
pub fn make_unique(disk: &Device) -> Result<()> {
    let esp = disk.of_type(ESP).next().context("the disk has no ESP")?;
    let uuid = fs::read_to_string("/proc/sys/kernel/random/uuid")?;
    tool::run("sfdisk", ["--no-reread", "--no-tell-kernel", "--part-uuid", &disk.path, &esp.number()?, uuid.trim()])?;
    Ok(())
}
