//! The EFI system partition. Which version boots is decided by the names of its UKIs alone:
//!
//! | Name | Standing |
//! |---|---|
//! | `mayfly_V.efi` | good |
//! | `mayfly_V+LEFT-DONE.efi` | on trial; systemd-boot counts each try |
//! | `mayfly_V+0-DONE.efi` | bad |
//!
//! systemd-boot takes the newest that is not bad. A UKI is written after its root and removed before it.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use mayfly_types::appliance::{Installed, Standing, Version};

use crate::system::files;

/// The path that firmware boots when it knows no other.
pub const LOADER: &str = "EFI/BOOT/BOOTX64.EFI";
/// A configuration on its way from an install or a reset to the data partition.
pub const HANDOVER: &str = "mayfly/config.json";
const UKIS: &str = "EFI/Linux";

pub struct Esp<'a>(pub &'a Path);

pub fn reading<T>(device: &str, work: impl FnOnce(Esp<'_>) -> Result<T>) -> Result<T> {
    files::mounted(device, "vfat", "ro,umask=077", |root| work(Esp(root)))
}

pub fn writing<T>(device: &str, work: impl FnOnce(Esp<'_>) -> Result<T>) -> Result<T> {
    files::mounted(device, "vfat", "rw,umask=077", |root| work(Esp(root)))
}

pub fn good_name(version: &Version) -> String {
    format!("{UKIS}/mayfly_{version}.efi")
}

fn parse(name: &str) -> Option<Installed> {
    let name = name.strip_prefix("mayfly_")?.strip_suffix(".efi")?;
    let (version, standing) = match name.split_once('+') {
        None => (name, Standing::Good),
        Some((version, tries)) if tries.split('-').next() == Some("0") => (version, Standing::Bad),
        Some((version, _)) => (version, Standing::OnTrial),
    };
    Some(Installed { version: version.parse().ok()?, standing })
}

impl Esp<'_> {
    fn entries(&self) -> Result<Vec<(Installed, PathBuf)>> {
        let mut found = Vec::new();
        for entry in fs::read_dir(self.0.join(UKIS)).context("cannot list the installed versions")? {
            let entry = entry?;
            found.extend(parse(&entry.file_name().to_string_lossy()).map(|installed| (installed, entry.path())));
        }
        found.sort_by(|a, b| b.0.version.cmp(&a.0.version));
        Ok(found)
    }

    /// Lists the installed versions, newest first.
    pub fn installed(&self) -> Result<Vec<Installed>> {
        Ok(self.entries()?.into_iter().map(|(installed, _)| installed).collect())
    }

    pub fn uki(&self, version: &Version) -> Result<PathBuf> {
        let found = self.entries()?.into_iter().find(|(installed, _)| installed.version == *version);
        Ok(found.with_context(|| format!("the ESP has no version {version}"))?.1)
    }

    pub fn is_good(&self, version: &Version) -> Result<bool> {
        Ok(self.uki(version)? == self.0.join(good_name(version)))
    }

    pub fn mark_bad(&self, version: &Version) -> Result<()> {
        Ok(fs::rename(self.uki(version)?, self.0.join(format!("{UKIS}/mayfly_{version}+0-1.efi")))?)
    }

    /// Marks the version good. After a downgrade, the newer one must then not be booted again.
    pub fn bless(&self, version: &Version) -> Result<()> {
        fs::rename(self.uki(version)?, self.0.join(good_name(version)))?;
        let newer =
            self.installed()?.into_iter().filter(|other| other.version > *version && other.standing != Standing::Bad);
        newer.into_iter().try_for_each(|other| self.mark_bad(&other.version))
    }

    /// Marks the version bad, but only if there is another to boot, and gives that one.
    pub fn fall_back_from(&self, version: &Version) -> Result<Option<Version>> {
        let other =
            self.installed()?.into_iter().find(|other| other.version != *version && other.standing != Standing::Bad);
        other.map(|other| self.mark_bad(version).map(|()| other.version)).transpose()
    }

    /// Gives up a version that cannot boot at all. Even a version that was marked bad is then worth a try.
    pub fn abandon(&self, version: &Version) -> Result<Option<Version>> {
        if let Some((other, path)) = self.entries()?.into_iter().find(|(other, _)| other.version != *version)
            && other.standing == Standing::Bad
        {
            fs::rename(path, self.0.join(format!("{UKIS}/mayfly_{}+1-0.efi", other.version)))?;
        }
        self.fall_back_from(version)
    }

    /// Removes every other version, and whatever an interrupted update had begun to write.
    pub fn remove_all_but(&self, version: &Version) -> Result<()> {
        let kept = self.uki(version)?;
        for entry in fs::read_dir(self.0.join(UKIS))? {
            let path = entry?.path();
            if path != kept {
                files::remove(path)?;
            }
        }
        // They must be gone before their root is overwritten.
        Ok(rustix::fs::syncfs(fs::File::open(self.0)?)?)
    }

    /// Removes the configuration that was handed over. It may hold secrets, so it is overwritten first.
    pub fn remove_handover(&self) -> Result<()> {
        let path = self.0.join(HANDOVER);
        if path.exists() {
            let mut file = fs::File::options().write(true).open(&path)?;
            let blank = vec![b'\n'; file.metadata()?.len() as usize];
            std::io::Write::write_all(&mut file, &blank)?;
            file.sync_all()?;
        }
        files::remove(path)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// What systemd-boot would pick.
    fn next(esp: &Esp<'_>) -> Option<Version> {
        esp.installed().unwrap().into_iter().find(|one| one.standing != Standing::Bad).map(|one| one.version)
    }

    proptest! {
        #[test]
        fn a_blessed_version_boots_next_and_falling_back_leaves_one_to_boot(
            tries in proptest::array::uniform2(proptest::sample::select(vec!["", "+3", "+3-0", "+1-2", "+0-3"])),
            running in 0..2usize,
            passes: bool,
        ) {
            let root = tempfile::tempdir().unwrap();
            fs::create_dir_all(root.path().join(UKIS)).unwrap();
            let versions = ["1.9", "1.10"].map(|text| text.parse::<Version>().unwrap());
            for (version, tries) in versions.iter().zip(tries) {
                fs::write(root.path().join(format!("{UKIS}/mayfly_{version}{tries}.efi")), "").unwrap();
            }
            let esp = Esp(root.path());
            let version = &versions[running];
            let before = next(&esp);
            if passes {
                esp.bless(version).unwrap();
                prop_assert!(next(&esp).as_ref() == Some(version) && esp.is_good(version).unwrap());
            } else if let Some(other) = esp.fall_back_from(version).unwrap() {
                prop_assert!(other != *version && next(&esp) == Some(other));
            } else {
                prop_assert_eq!(next(&esp), before);
            }
            prop_assert_eq!(esp.abandon(version).unwrap(), Some(versions[1 - running].clone()));
            prop_assert_eq!(next(&esp), Some(versions[1 - running].clone()));
            prop_assert_eq!(esp.installed().unwrap().len(), 2);
        }
    }
}
