//! The packs on the data partition: those that an operator adds, and those that an update would otherwise lose.

use std::io::Read;

use anyhow::{Context, Result};
use mayfly_types::appliance::{DataPlace, TemplatePack, pack_file_name};
use mayfly_types::{ByteCount, Code};

use crate::config::settings::Settings;
use crate::disk::data;
use crate::operations::netboot_extras::SERVING_MEMORY;
use crate::operations::order_error::{OrderError, invalid};
use crate::packs::format::{self, Manifest};
use crate::packs::mounts::{self, Checked};
use crate::packs::places;
use crate::system::boot::Boot;
use crate::system::signed_archive::by_update_key;
use crate::system::{files, memory, state};

fn in_use(template: &str) -> Result<Option<TemplatePack>> {
    Ok(state::read()?.packs.into_iter().find(|pack| pack.template == template))
}

/// Refuses a pack that would take the data partition into the supervisor's reserve, or leave too little memory.
fn require_room(Manifest { template, image, .. }: &Manifest) -> Result<(), OrderError> {
    if state::read()?.data == DataPlace::Memory {
        let refusal = |error| Code::HostFull.with(format!("the pack of {template} is refused: {error:#}"));
        memory::require_room(ByteCount(image.bytes), SERVING_MEMORY).map_err(refusal)?;
    }
    let filesystem = rustix::fs::statvfs(data::SUPERVISOR).context("cannot measure the data partition")?;
    let free = ByteCount(filesystem.f_bavail * filesystem.f_frsize).whole_mib();
    let reserve = Settings::current()?.supervisor()?.reserve_disk_mb;
    let needed = ByteCount(image.bytes).whole_mib();
    if free.0 <= needed.0 + reserve.0 {
        let why = format!(
            "the pack of {template} needs {needed}; the data partition has {free} free, and {reserve} is reserved"
        );
        return Err(Code::HostFull.with(why).into());
    }
    Ok(())
}

fn admit(manifest: &Manifest) -> Result<(), OrderError> {
    if let Some(TemplatePack { template, version, .. }) = in_use(&manifest.template)? {
        if version >= manifest.version {
            return Err(Code::Conflict.with(format!("this host has version {version} of {template} already")).into());
        }
        if state::read()?.data == DataPlace::Memory {
            let why =
                format!("replacing {template} takes a reboot, and this host runs from memory: boot it with the pack");
            return Err(Code::Unsupported.with(why).into());
        }
    }
    require_room(manifest)
}

/// Keeps a pack, and mounts it unless its template is in use. This gives a message for the operator.
pub fn add(source: impl Read) -> Result<String, OrderError> {
    state::doing("receiving a pack")?;
    let directory = places::added_directory();
    let pack = match format::receive(source, &directory, by_update_key, admit) {
        Err(OrderError::Failed(cause)) => return invalid(format!("the pack is refused: {cause:#}")),
        received => received?,
    };

    let template = pack.manifest.template.clone();
    let version = pack.manifest.version.clone();
    if in_use(&template)?.is_some() {
        return Ok(format!("Version {version} of {template} is stored, and is used from the next boot"));
    }
    let place = places::in_directory(&directory)?.into_iter().find(|place| place.template == template);
    let place = place.context("the pack has gone")?;
    mounts::mount(&Checked { place, pack, is_added: true })?;
    Ok(format!("Version {version} of {template} is ready"))
}

/// Deletes a pack that was added. This gives a message for the operator.
pub fn remove(template: &str) -> Result<String, OrderError> {
    format::require_known(template).map_err(|error| Code::NotFound.with(error.to_string()))?;
    let path = places::added_directory().join(pack_file_name(template));
    if !path.exists() {
        return Err(Code::NotFound.with(format!("no pack of {template} has been added to this host")).into());
    }
    files::remove(path)?;
    match in_use(template)? {
        Some(TemplatePack { added: true, .. }) => {
            Ok(format!("The pack of {template} is removed. It stays in use, and takes its room, until the next boot"))
        }
        _ => Ok(format!("The added pack of {template} is removed")),
    }
}

/// Copies to the data partition each pack in use that came with this version, and that the next does not bring.
pub fn keep_all_but(boot: &Boot, next_brings: &[String]) -> Result<(), OrderError> {
    let is_lost = |pack: &TemplatePack| !pack.added && !next_brings.contains(&pack.template);
    for lost in state::read()?.packs.into_iter().filter(is_lost) {
        if !is_added_already(&lost)? {
            state::doing(&format!("keeping the template {}", lost.template))?;
            let place = places::brought(boot)?.into_iter().find(|place| place.template == lost.template);
            let source = place.context("a pack that is in use has gone")?.open()?;
            format::receive(source, &places::added_directory(), by_update_key, require_room)?;
        }
    }
    Ok(())
}

/// Tells whether the data partition has a good pack of the same template that is at least as new.
fn is_added_already(wanted: &TemplatePack) -> Result<bool> {
    let added = places::in_directory(&places::added_directory())?;
    let same_template = added.iter().find(|place| place.template == wanted.template);
    Ok(same_template
        .is_some_and(|place| mounts::check(place).is_ok_and(|pack| pack.manifest.version >= wanted.version)))
}
