//! The machine's disks, and the choice of one that may be written to.

use std::fs::File;
use std::io::Read;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use mayfly_types::ByteCount;
use mayfly_types::host_config::DiskSelector;
use serde::Deserialize;

use crate::disk::partition_type;
use crate::system::tool;

/// USB and SAS disks turn up a while after their controllers.
const QUIET: Duration = Duration::from_secs(3);

/// A disk or a partition, as lsblk describes it.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Device {
    pub path: String,
    #[serde(rename = "type")]
    pub kind: String,
    pub size: u64,
    pub ro: bool,
    pub serial: Option<String>,
    pub tran: Option<String>,
    pub pttype: Option<String>,
    pub fstype: Option<String>,
    pub label: Option<String>,
    pub partn: Option<u32>,
    pub parttype: Option<String>,
    pub partuuid: Option<String>,
    pub partlabel: Option<String>,
    pub children: Vec<Device>,
}

/// Lists disks and optical drives. `source` is `udev`, or `blkid` where udev does not run.
pub fn list(source: &str) -> Result<Vec<Device>> {
    #[derive(Deserialize)]
    struct Listing {
        blockdevices: Vec<Device>,
    }
    let columns = "PATH,TYPE,SIZE,RO,SERIAL,TRAN,PTTYPE,FSTYPE,LABEL,PARTN,PARTTYPE,PARTUUID,PARTLABEL";
    let listing =
        tool::run("lsblk", ["--json", "--bytes", "--tree=PATH", "--properties-by", source, "--output", columns])?;
    let Listing { blockdevices } = serde_json::from_str(&listing).context("cannot read lsblk's output")?;
    Ok(blockdevices.into_iter().filter(|device| ["disk", "rom"].contains(&&*device.kind) && device.size > 0).collect())
}

/// Lists the disks once udev has seen the latest changes.
pub fn settled() -> Result<Vec<Device>> {
    tool::run("udevadm", ["settle"]).and_then(|_| list("udev"))
}

/// Lists the disks once no more are appearing. A choice among fewer might have looked unambiguous.
pub fn all() -> Result<Vec<Device>> {
    let mut before = settled()?;
    for _ in 0..20 {
        std::thread::sleep(QUIET);
        let now = settled()?;
        if std::mem::replace(&mut before, now).len() == before.len() {
            break;
        }
    }
    Ok(before)
}

pub fn at(path: &str) -> Result<Device> {
    settled()?.into_iter().find(|disk| disk.path == path).with_context(|| format!("{path} has gone"))
}

impl Device {
    pub fn describe(&self) -> String {
        format!(
            "{} ({} GB, serial {})",
            self.path,
            self.size / 1_000_000_000,
            self.serial.as_deref().unwrap_or("unknown")
        )
    }

    pub fn of_type(&self, kind: &'static str) -> impl Iterator<Item = &Device> {
        self.children.iter().filter(move |part| part.parttype.as_deref() == Some(kind))
    }

    pub fn data(&self) -> Option<&Device> {
        self.of_type(partition_type::DATA).next()
    }

    pub fn is_usb(&self) -> bool {
        self.tran.as_deref() == Some("usb")
    }

    pub fn number(&self) -> Result<String> {
        Ok(self.partn.with_context(|| format!("{} is no partition", self.path))?.to_string())
    }

    pub fn require_size(&self, least: ByteCount) -> Result<()> {
        ensure!(self.size >= least.0, "{} is too small: it needs {least}", self.describe());
        Ok(())
    }

    /// Fails if the disk seems to hold anything. `key` is the one that allows it all the same.
    pub fn require_blank(&self, key: &str) -> Result<()> {
        let mut start = vec![0; 1 << 20];
        File::open(&self.path)
            .and_then(|mut disk| disk.read_exact(&mut start))
            .with_context(|| format!("cannot read {}", self.path))?;
        let found = match &self.fstype {
            Some(kind) => kind.clone(),
            None if !self.children.is_empty() => format!("{} partitions", self.children.len()),
            None if self.pttype.is_none() && start.iter().any(|byte| *byte != 0) => "of an unknown kind".into(),
            None => return Ok(()),
        };
        bail!("{} holds data ({found}): set `{key} = true` to erase it", self.describe())
    }
}

/// Chooses the one disk that meets the selector. `spared` are those that were booted from or that hold the configuration.
pub fn choose<'a>(disks: &'a [Device], selector: &DiskSelector, spared: &[String]) -> Result<&'a Device> {
    let usable: Vec<_> =
        disks.iter().filter(|disk| disk.kind == "disk" && !disk.ro && !spared.contains(&disk.path)).collect();
    let meets = |disk: &&Device| {
        let is_at = |path: &str| std::fs::canonicalize(path).is_ok_and(|real| real == std::path::Path::new(&disk.path));
        // A size alone must not pick a stick that someone has left in.
        let is_named = selector.serial.is_some() || selector.path.is_some();
        selector.matches(disk.serial.as_deref(), disk.size, is_at) && (is_named || !disk.is_usb())
    };
    let names = |disks: &[&Device]| disks.iter().map(|disk| disk.describe()).collect::<Vec<_>>().join(", ");
    match &usable.iter().copied().filter(meets).collect::<Vec<_>>()[..] {
        [disk] => Ok(disk),
        [] if usable.is_empty() => bail!("no disk matches, as there is none to write to"),
        [] => bail!("no disk matches; there are {}", names(&usable)),
        several => bail!("the choice of disk is ambiguous: {} all match", names(several)),
    }
}

/// Makes the next read come from the device.
pub fn forget_cache(path: &str) -> Result<()> {
    File::open(path)?.sync_all().with_context(|| format!("cannot flush {path}"))?;
    tool::run("blockdev", ["--flushbufs", path])?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn disk(name: &str, gigabytes: u64, transport: &str) -> Device {
        let serial = Some(name.to_uppercase());
        let tran = Some(transport.into());
        Device {
            path: format!("/dev/{name}"),
            kind: "disk".into(),
            size: gigabytes * 1_000_000_000,
            serial,
            tran,
            ..Device::default()
        }
    }

    proptest! {
        #[test]
        fn the_order_of_disks_never_changes_the_choice(
            disks in Just(vec![disk("a", 480, "sata"), disk("b", 480, "nvme"), disk("c", 960, "sas"), disk("d", 960, "usb"), disk("e", 960, "sata")]).prop_shuffle()
        ) {
            let choice = |selector| choose(&disks, &selector, &["/dev/e".into()]).map(|disk| disk.path.clone()).map_err(|error| error.to_string());
            let by_serial = |serial: &str| choice(DiskSelector { serial: Some(serial.into()), ..DiskSelector::default() });
            prop_assert_eq!(by_serial("B"), Ok("/dev/b".into()));
            prop_assert_eq!(by_serial("D"), Ok("/dev/d".into()));
            prop_assert!(by_serial("E").unwrap_err().starts_with("no disk matches"));
            let large = DiskSelector { min_gb: Some(481), ..DiskSelector::default() };
            let small = DiskSelector { max_gb: Some(480), ..DiskSelector::default() };
            prop_assert_eq!(choice(large), Ok("/dev/c".into()));
            prop_assert!(choice(small).unwrap_err().contains("ambiguous"));
        }
    }
}
