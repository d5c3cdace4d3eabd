//! Installs the running system on a disk, and hands over to an install that is there already.
//!
//! The boot loader is written last, after all else has been read back. With it an install is finished; without it the
//! disk holds nothing of worth, and is installed again.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use mayfly_types::appliance::netboot_files;
use mayfly_types::host_config::Install;
use serde::{Deserialize, Serialize};

use crate::config::history::History;
use crate::disk::disks::{self, Device};
use crate::disk::{esp, layout, partition_type};
use crate::operations::netboot_extras;
use crate::packs::mounts;
use crate::packs::places::{self, Place};
use crate::system::boot::{self, Boot};
use crate::system::{files, state, tool};

const RECORD: &str = "mayfly/install.json";
const ENTRY: &str = "Mayfly";
const PARTS: &str = "/usr/lib/mayfly/esp";

#[derive(Serialize, Deserialize)]
struct Record {
    format: u32,
    reinstall: Option<String>,
}

/// The ESP of a disk that the installer has written to, or of a copied image that has filled its disk.
fn own_esp(disk: &Device) -> Option<&Device> {
    disk.of_type(partition_type::ESP)
        .find(|esp| esp.partlabel.as_deref() == Some(layout::INSTALLED_ESP) || disk.data().is_some())
}

pub fn is_installed(boot_disk: &Device) -> bool {
    own_esp(boot_disk).is_some()
}

/// The record of a finished install. One with data is finished, whatever has become of its ESP.
fn finished(disk: &Device) -> Result<Option<Record>> {
    let Some(esp) = own_esp(disk) else { return Ok(None) };
    let read = esp::reading(&esp.path, |esp| Ok((esp.0.join(esp::LOADER).exists(), files::read(esp.0.join(RECORD))?)));
    let (has_loader, record) = if disk.data().is_some() { read? } else { read.unwrap_or_default() };
    let record = record.map_or(Ok(Record { format: 1, reinstall: None }), |text| serde_json::from_str(&text));
    (has_loader || disk.data().is_some()).then_some(record).transpose().context("the record of the install is damaged")
}

/// A finished install that the configuration does not ask to replace.
pub fn existing<'a>(disks: &'a [Device], spared: &[String], wanted: Option<&Install>) -> Result<Option<&'a Device>> {
    for disk in disks.iter().filter(|disk| !spared.contains(&disk.path)) {
        let is_chosen =
            |install: &&Install| disks::choose(disks, &install.disk, spared).is_ok_and(|chosen| chosen == disk);
        let word = wanted.filter(is_chosen).and_then(|install| install.reinstall.as_ref());
        match finished(disk) {
            Ok(Some(record)) if word.is_none() || word == record.reinstall.as_ref() => return Ok(Some(disk)),
            Err(error) if word.is_none() => {
                return Err(
                    error.context(format!("the install on {} is damaged: `install.reinstall` replaces it", disk.path))
                );
            }
            _ => {}
        }
    }
    Ok(None)
}

/// Has the firmware boot the disk next, even if it puts the network first every time.
pub fn boot_next(disk: &Device) -> Result<()> {
    let esp = own_esp(disk).context("the disk has no ESP")?;
    let uuid = esp.partuuid.clone().context("the ESP has no UUID")?;
    let entries = || -> Result<Vec<(String, bool)>> {
        let entry = |line: &str| {
            let (number, rest) = line.strip_prefix("Boot")?.split_at_checked(4)?;
            let (label, path) = rest.trim_start_matches(['*', ' ']).split_once('\t')?;
            (label == ENTRY).then(|| (number.to_owned(), path.to_lowercase().contains(&uuid)))
        };
        Ok(tool::run("efibootmgr", [""; 0])?.lines().filter_map(entry).collect())
    };
    let known = entries()?;
    for (stale, _) in known.iter().filter(|(_, is_this)| !is_this) {
        tool::run("efibootmgr", ["--bootnum", stale, "--delete-bootnum"])?;
    }
    if !known.iter().any(|(_, is_this)| *is_this) {
        let loader = format!("/{}", esp::LOADER).replace('/', "\\");
        tool::run(
            "efibootmgr",
            ["--create", "--disk", &disk.path, "--part", &esp.number()?, "--label", ENTRY, "--loader", &loader],
        )?;
    }
    let (number, _) =
        entries()?.into_iter().find(|(_, is_this)| *is_this).context("the firmware did not keep the boot entry")?;
    tool::run("efibootmgr", ["--bootnext", &number])?;
    Ok(())
}

/// Gives the packs to install: those that were brought, and any other template's that was added in memory.
fn with_added(brought: &[Place]) -> Result<Vec<Place>> {
    let mut added = places::in_directory(&places::added_directory())?;
    added.retain(|pack| brought.iter().all(|other| other.template != pack.template));
    Ok([brought, &added].concat())
}

fn read_back_packs(partition: &Path, root_bytes: u64, count: usize) -> Result<()> {
    let found = places::in_partition(partition, root_bytes)?;
    ensure!(found.len() == count, "the disk has {} of {count}", found.len());
    for place in &found {
        mounts::check(place)?;
    }
    Ok(())
}

/// Installs the system with `history` as its configuration, and gives the disk, which the firmware will boot next.
pub fn run(boot: &Boot, disks: &[Device], spared: &[String], install: &Install, history: &History) -> Result<Device> {
    let target = disks::choose(disks, &install.disk, spared)?;
    target.require_size(layout::SYSTEM_AND_DATA)?;
    let is_remote = target.tran.as_deref().is_some_and(|transport| ["fc", "fcoe", "iscsi"].contains(&transport));
    ensure!(!is_remote, "{} is on a storage network, which the appliance cannot boot from", target.describe());
    let is_unfinished = own_esp(target).is_some() && matches!(finished(target), Ok(None));
    if !install.wipe && !is_unfinished {
        target.require_blank("install.wipe")?;
    }
    netboot_extras::fetch_for_install(boot)?;
    let uki = match &boot.medium {
        Some(medium) => esp::reading(&medium.esp, |esp| Ok(fs::read(esp.uki(&boot.version)?)?))?,
        None => fs::read(Path::new(boot::NETBOOT).join(netboot_files::UKI))?,
    };
    let brought = places::brought(boot)?;
    let packs = with_added(&brought)?;
    let record = serde_json::to_vec(&Record { format: 1, reinstall: install.reinstall.clone() })?;
    let contents = [
        (esp::good_name(&boot.version), uki),
        ("loader/loader.conf".into(), fs::read(format!("{PARTS}/loader.conf"))?),
        (esp::HANDOVER.into(), history.to_text()?.into()),
        (RECORD.into(), record),
        (format!("{}.NEW", esp::LOADER), fs::read(format!("{PARTS}/loader.efi"))?),
    ];

    state::doing(&format!("installing on {}", target.describe()))?;
    let disk = layout::write_system(target, boot)?;
    let partition = |kind| {
        Ok::<_, anyhow::Error>(disk.of_type(kind).next().context("the disk did not keep its partitions")?.path.clone())
    };
    let esp = partition(partition_type::ESP)?;
    let root = partition(partition_type::ROOT)?;
    let verity = partition(partition_type::VERITY)?;
    // The partition of a boot disk has been copied whole, with the packs that it brought.
    if boot.medium.is_none() || packs.len() > brought.len() {
        places::write_to_partition(Path::new(&root), boot.root_bytes, &packs).context("cannot write the packs")?;
    }
    esp::writing(&esp, |esp| {
        contents.iter().try_for_each(|(name, bytes)| files::publish(&esp.0.join(name), &bytes[..], None))
    })?;

    state::doing("reading back what was installed")?;
    for device in [&disk.path, &esp, &root, &verity] {
        disks::forget_cache(device)?;
    }
    tool::run("veritysetup", ["verify", &root, &verity, &boot.root_hash]).context("the root does not read back")?;
    read_back_packs(Path::new(&root), boot.root_bytes, packs.len()).context("the packs do not read back")?;
    esp::writing(&esp, |esp| {
        for (name, bytes) in &contents {
            ensure!(
                fs::read(esp.0.join(name)).with_context(|| format!("{name} does not read back"))? == *bytes,
                "{name} reads back changed"
            );
        }
        Ok(fs::rename(esp.0.join(format!("{}.NEW", esp::LOADER)), esp.0.join(esp::LOADER))?)
    })?;
    disks::forget_cache(&esp)?;
    ensure!(finished(&disk)?.is_some(), "the boot loader does not read back");
    boot_next(&disk)?;
    Ok(disk)
}
