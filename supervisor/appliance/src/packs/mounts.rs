//! Checks the packs that the host has, and mounts the newest of each template where the supervisor looks for it.

use std::fs;

use anyhow::{Context, Result, ensure};
use mayfly_types::appliance::{PACKED_TEMPLATES, TemplatePack};

use crate::packs::format::{self, Pack};
use crate::packs::places::{self, Place};
use crate::system::boot::Boot;
use crate::system::signed_archive::{Verify, by_update_key};
use crate::system::{state, tool};

/// The image's guest directory has links into this one.
const MOUNTS: &str = "/run/mayfly/templates";

/// A pack that has been checked, and where it is.
pub struct Checked {
    pub place: Place,
    pub pack: Pack,
    pub is_added: bool,
}

/// Checks all of a pack. dm-verity alone would notice a bad block only when a guest came to need it.
pub fn check(place: &Place) -> Result<Pack> {
    check_with(place, by_update_key)
}

fn check_with(place: &Place, verify: Verify) -> Result<Pack> {
    let has_its_name = |manifest: &format::Manifest| {
        ensure!(manifest.template == place.template, "it is a pack of {}", manifest.template);
        Ok(())
    };
    let pack = format::check(place.open()?, verify, has_its_name);
    pack.with_context(|| format!("the pack of {} in {} is refused", place.template, place.path.display()))
}

/// Mounts a pack for each template that has one. A bad pack is a problem on the console, and spoils no other.
pub fn mount_all(boot: &Boot) -> Result<()> {
    state::doing("checking the templates")?;
    let added = places::added_directory();
    format::remove_partial(&added).or_else(state::problem)?;
    let mut found = check_each(places::brought(boot), false)?;
    found.extend(check_each(places::in_directory(&added), true)?);

    for template in PACKED_TEMPLATES {
        if let Some(best) = best_of(&found, template) {
            mount(best).or_else(|error| report(error, best.is_added))?;
        }
    }
    Ok(())
}

fn report(error: anyhow::Error, is_added: bool) -> Result<()> {
    state::problem(error)?;
    state::change(|state| state.lacks_own_pack |= !is_added)
}

fn check_each(places: Result<Vec<Place>>, is_added: bool) -> Result<Vec<Checked>> {
    let mut good = Vec::new();
    let places = places.or_else(|error| report(error, is_added).map(|()| Vec::new()))?;
    for place in places {
        match check(&place) {
            Ok(pack) => good.push(Checked { place, pack, is_added }),
            Err(error) => report(error, is_added)?,
        }
    }
    Ok(good)
}

/// Chooses a template's newest pack. Between equals it takes the one that came with the version.
fn best_of<'a>(packs: &'a [Checked], template: &str) -> Option<&'a Checked> {
    let own = packs.iter().filter(|one| one.place.template == template);
    own.max_by_key(|one| (&one.pack.manifest.version, !one.is_added))
}

pub fn mount(Checked { place, pack, is_added }: &Checked) -> Result<()> {
    attach(place, pack).with_context(|| format!("cannot mount the pack of {}", place.template))?;
    let mounted =
        TemplatePack { template: place.template.into(), version: pack.manifest.version.clone(), added: *is_added };
    state::change(|state| state.packs.push(mounted))
}

/// Mounts a pack's image through a loop device and dm-verity. Both go by themselves when it is unmounted.
fn attach(place: &Place, Pack { manifest, image_offset }: &Pack) -> Result<()> {
    let offset = format!("--offset={}", place.offset + image_offset);
    let size = format!("--sizelimit={}", manifest.image.bytes);
    let path = place.path.to_string_lossy();
    let device = tool::run("losetup", ["--find", "--show", "--read-only", &offset, &size, &path])?;
    let device = device.trim();

    let name = format!("pack-{}", place.template);
    let hashes = format!("--hash-offset={}", manifest.hash_offset);
    let opened = tool::run("veritysetup", ["open", &hashes, device, &name, device, &manifest.root_hash]);
    let detached = tool::run("losetup", ["--detach", device]);
    opened.and(detached)?;

    let target = format!("{MOUNTS}/{}", place.template);
    let mapping = format!("/dev/mapper/{name}");
    fs::create_dir_all(&target)?;
    let mounted = tool::run("mount", ["--types=erofs", "--options=ro,nosuid,nodev,noexec", &mapping, &target]);
    let closed = tool::run("veritysetup", ["close", "--deferred", &name]);
    mounted.and(closed)?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::packs::format::tests::pack;
    use crate::system::signed_archive::testing::by_copy;

    fn checked(named: &'static str, content: &[u8], is_added: bool) -> Result<Checked> {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, content).unwrap();
        let place = Place { template: named, path: file.path().into(), offset: 0, bytes: content.len() as u64 };
        Ok(Checked { pack: check_with(&place, by_copy)?, place, is_added })
    }

    #[test]
    fn the_newest_pack_wins_and_then_the_versions_own() {
        let is_added_chosen = |brought: &str, added: &str| {
            let packs = [
                checked("containers", &pack("containers", brought), false).unwrap(),
                checked("containers", &pack("containers", added), true).unwrap(),
                checked("code-interpreter", &pack("code-interpreter", "99"), true).unwrap(),
            ];
            best_of(&packs, "containers").unwrap().is_added
        };
        assert!(is_added_chosen("1.9", "1.10"));
        assert!(!is_added_chosen("2", "2"));
        assert!(!is_added_chosen("3", "2"));
    }

    #[test]
    fn a_pack_under_the_name_of_another_template_is_refused() {
        let error = checked("code-interpreter", &pack("containers", "1"), false).err().unwrap();
        assert!(format!("{error:#}").contains("it is a pack of containers"));
    }
}
