//! The initrd's part of a netboot: finds the directory that has this kernel's root, and fetches the root.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::BufWriter;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use mayfly_types::appliance::netboot_files::{ROOT, VERITY};
use reqwest::Url;
use serde::Deserialize;

use crate::netboot::dhcp::Dhcp;
use crate::netboot::lease::{self, Lease};
use crate::netboot::{download, locations};
use crate::system::boot::{self, Server};
use crate::system::drivers::Drivers;
use crate::system::part::{Part, PartError};
use crate::system::ports::{self, Port};
use crate::system::{kernel_log, tool};

/// A large card takes a while to train its link, and a switch may block a new link for a minute more.
const TIMEOUT: Duration = Duration::from_secs(180);
/// How long to listen for boot files: the first time, and once that has not been enough.
const FIRST_LISTEN: Duration = Duration::from_secs(2);
const LATER_LISTEN: Duration = Duration::from_secs(6);

/// The files that `netboot.efi` was signed with.
#[derive(Deserialize)]
pub struct Manifest {
    verity: Part,
    root: Part,
    uki: Part,
}

#[derive(Debug, thiserror::Error)]
enum FetchError {
    /// The right directory has the wrong root. Trying again would not help.
    #[error("the root at {0} is damaged: {1}")]
    Damaged(String, PartError),
    #[error("{0:#}")]
    Failed(#[from] anyhow::Error),
}

/// Fetches the root and its hashes into [`boot::NETBOOT`], by whichever port leads to them. It leaves every port down.
pub fn fetch(manifest: Manifest) -> Result<Server> {
    let directory = search(&manifest)?;
    for port in ports::physical()? {
        tool::run("ip", ["link", "set", "dev", &port.name, "down"])?;
    }
    Ok(Server { directory: directory.into(), uki: manifest.uki })
}

fn search(manifest: &Manifest) -> Result<Url> {
    let began = Instant::now();
    let mut drivers = Drivers::default();
    let mut failures = BTreeMap::new();
    while began.elapsed() < TIMEOUT {
        drivers.load_new()?;
        for port in ports::physical()? {
            if let Err(error) = tool::run("ip", ["link", "set", "dev", &port.name, "up"]) {
                failures.insert(port.mac, format!("{error:#}"));
            }
        }
        for port in ports::physical()?.into_iter().filter(Port::has_carrier) {
            let listen = if failures.contains_key(&port.mac) { LATER_LISTEN } else { FIRST_LISTEN };
            let fetched = fetch_by_port(manifest, &port, listen);
            lease::clear(&port)?;
            match fetched {
                Ok(directory) => return Ok(directory),
                Err(FetchError::Failed(error)) => {
                    kernel_log::tell_consoles(&format!(
                        "Mayfly has not found its root on port {}: {error:#}",
                        port.mac
                    ));
                    failures.insert(port.mac, format!("{error:#}"));
                }
                Err(damaged) => return Err(damaged.into()),
            }
        }
        std::thread::sleep(Duration::from_millis(500));
    }

    if failures.is_empty() {
        bail!("no network port has a link: the image may lack its driver");
    }
    let failures: Vec<_> = failures.iter().map(|(mac, why)| format!("port {mac}: {why}")).collect();
    bail!("it cannot find {ROOT}, which must be served beside netboot.efi. {}", failures.join(". "))
}

fn fetch_by_port(manifest: &Manifest, port: &Port, listen: Duration) -> Result<Url, FetchError> {
    let dhcp = Dhcp::open(port)?;
    let lease = Lease::acquire(&dhcp)?;
    lease.apply(port)?;

    let mut misses = Vec::new();
    let given = Vec::from_iter(url_argument("mayfly.files-url", &mut misses)?.map(as_directory));
    if let Some(directory) = fetch_from_any(manifest, &given, &mut misses)? {
        return Ok(directory);
    }

    let files = locations::ask_for_boot_files(&dhcp, lease.address.addr(), listen)?;
    let suggested = locations::directories(&files, url_argument("mayfly.config-url", &mut misses)?);
    match fetch_from_any(manifest, &suggested, &mut misses)? {
        Some(directory) => Ok(directory),
        None if misses.is_empty() => Err(anyhow!("DHCP names no boot file, and there is no `mayfly.files-url`").into()),
        None => Err(anyhow!(misses.join("; ")).into()),
    }
}

/// Gives the URL in a kernel argument. One that is damaged is added to `misses`.
fn url_argument(name: &str, misses: &mut Vec<String>) -> Result<Option<Url>> {
    // An iPXE that lacks a setting leaves the argument empty.
    let Some(text) = boot::kernel_argument(name)?.filter(|text| !text.is_empty()) else { return Ok(None) };
    let url = Url::parse(&text).inspect_err(|error| misses.push(format!("`{name}` is no URL: {error}")));
    Ok(url.ok())
}

fn as_directory(mut url: Url) -> Url {
    if !url.path().ends_with('/') {
        url.set_path(&format!("{}/", url.path()));
    }
    url
}

/// Gives the first directory from which the root could be fetched. Why each one before it failed is added to `misses`.
fn fetch_from_any(
    manifest: &Manifest,
    directories: &[Url],
    misses: &mut Vec<String>,
) -> Result<Option<Url>, FetchError> {
    for directory in directories {
        match fetch_from(manifest, directory) {
            Ok(()) => return Ok(Some(directory.clone())),
            Err(FetchError::Failed(error)) => misses.push(format!("{error:#}")),
            Err(damaged) => return Err(damaged),
        }
    }
    Ok(None)
}

fn fetch_from(manifest: &Manifest, directory: &Url) -> Result<(), FetchError> {
    let shown = download::shown(directory);
    // The hashes are small, and tell this image's directory from any other.
    fetch_part(directory, VERITY, &manifest.verity)?.with_context(|| format!("cannot use {shown}{VERITY}"))?;

    kernel_log::tell_consoles(&format!("Mayfly is fetching its root from {shown}"));
    match fetch_part(directory, ROOT, &manifest.root)? {
        Ok(()) => Ok(()),
        Err(PartError::Io(error)) => Err(anyhow!(error).context(format!("cannot fetch {shown}{ROOT}")).into()),
        Err(damage) => Err(FetchError::Damaged(shown, damage)),
    }
}

/// Fetches a file into [`boot::NETBOOT`]. The outer error is that the transfer did not start.
pub fn fetch_part(directory: &Url, name: &str, part: &Part) -> Result<Result<(), PartError>> {
    let source = download::open(&directory.join(name)?)?;
    let source = source.with_context(|| format!("{} has no {name}", download::shown(directory)))?;
    let target = File::create(Path::new(boot::NETBOOT).join(name))?;
    Ok(part.copy(source, BufWriter::with_capacity(1 << 18, target)))
}
