//! What a netbooted host fetches once it knows that it is staying: the kernel for an install, and the packs.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use mayfly_types::ByteCount;
use mayfly_types::appliance::{PACKED_TEMPLATES, Version, netboot_files, pack_file_name};
use reqwest::Url;

use crate::netboot::{download, root};
use crate::packs::format::{self, Manifest};
use crate::system::boot::{self, Boot, Server};
use crate::system::signed_archive::by_update_key;
use crate::system::{files, memory, state};

/// The port that leads to the server may be the last to get its address.
const UKI_TRIES: u32 = 10;
const PACK_TRIES: u32 = 2;
const PAUSE: Duration = Duration::from_secs(3);

/// The memory that packs must leave for an install, and for a supervisor with a sandbox.
const INSTALL_MEMORY: ByteCount = ByteCount(256 << 20);
pub const SERVING_MEMORY: ByteCount = ByteCount(1 << 30);

/// Fetches what there is room for beside sandboxes. Each failure is a problem on the console.
pub fn fetch_for_serving(boot: &Boot) -> Result<()> {
    fetch(boot, SERVING_MEMORY)?.into_iter().try_for_each(state::problem)
}

/// Fetches whatever an install would still lack.
pub fn fetch_for_install(boot: &Boot) -> Result<()> {
    fetch(boot, INSTALL_MEMORY)?.into_iter().next().map_or(Ok(()), Err)
}

/// Fetches each file that the server has and memory does not, and gives the failures.
fn fetch(boot: &Boot, memory_to_leave: ByteCount) -> Result<Vec<anyhow::Error>> {
    let Some(server) = &boot.server else { return Ok(Vec::new()) };
    if state::read()?.has_netboot_extras {
        return Ok(Vec::new());
    }
    let directory = Url::parse(&server.directory)?;
    let mut failures = Vec::new();

    if !fetched(netboot_files::UKI).exists() {
        state::doing("fetching the kernel for an install")?;
        failures.extend(retry(UKI_TRIES, || fetch_uki(&directory, server)).err());
    }
    for template in PACKED_TEMPLATES.into_iter().filter(|template| !fetched(&pack_file_name(template)).exists()) {
        let outcome = retry(PACK_TRIES, || fetch_pack(&directory, template, &boot.version, memory_to_leave));
        failures.extend(outcome.with_context(|| format!("the template {template} is left out")).err());
    }

    state::change(|state| state.has_netboot_extras = failures.is_empty())?;
    Ok(failures)
}

fn fetched(name: &str) -> PathBuf {
    Path::new(boot::NETBOOT).join(name)
}

fn retry(tries: u32, attempt: impl Fn() -> Result<()>) -> Result<()> {
    for _ in 1..tries {
        match attempt() {
            Ok(()) => return Ok(()),
            Err(error) => eprintln!("<4>trying again: {error:#}"),
        }
        std::thread::sleep(PAUSE);
    }
    attempt()
}

fn fetch_uki(directory: &Url, server: &Server) -> Result<()> {
    let name = netboot_files::UKI;
    let copied = root::fetch_part(directory, name, &server.uki)?;
    if copied.is_err() {
        files::remove(fetched(name))?;
    }
    copied.with_context(|| format!("cannot use {}{name}", download::shown(directory)))
}

/// Fetches a template's pack, if the server has one.
fn fetch_pack(directory: &Url, template: &str, version: &Version, memory_to_leave: ByteCount) -> Result<()> {
    let Some(source) = download::open(&directory.join(&pack_file_name(template))?)? else { return Ok(()) };
    state::doing(&format!("fetching the template {template}"))?;
    let admit = |manifest: &Manifest| {
        ensure!(manifest.template == template, "its file is a pack of {}", manifest.template);
        // Otherwise anyone on the network could supply an old pack, with its old faults.
        ensure!(manifest.version == *version, "its pack has version {}, and this is {version}", manifest.version);
        memory::require_room(ByteCount(manifest.image.bytes), memory_to_leave)
    };
    format::receive(source, Path::new(boot::NETBOOT), by_update_key, admit)?;
    Ok(())
}
