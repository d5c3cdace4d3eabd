//! A configuration that is offered from outside at boot: by a credential, on a drive, or at a URL.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use mayfly_types::config::MAX_FILE_BYTES;
use mayfly_types::host_config::HostConfig;
use reqwest::Url;

use crate::config::network;
use crate::config::settings::Settings;
use crate::disk::disks::Device;
use crate::disk::esp;
use crate::netboot::dhcp::{self, Dhcp, Role};
use crate::system::boot::{self, Boot};
use crate::system::ports::Port;
use crate::system::{files, signature, state};

const DRIVE_LABEL: &str = "MAYFLYCONF";
const FILE: &str = "mayfly.toml";
/// The operator built the image to trust its provisioning network.
const TRUST_NETWORK: &str = "/usr/lib/mayfly/trust-network";
/// This is one byte more than a file may have, so that the parser refuses a longer one.
const LIMIT: u64 = MAX_FILE_BYTES as u64 + 1;
const TRIES: u32 = 4;
const DHCP_TIMEOUT: Duration = Duration::from_secs(4);

#[derive(Clone, Copy, PartialEq)]
pub enum Trust {
    /// Signed, or given by the firmware or the hypervisor.
    Full,
    /// Anyone who can reach the machine could have brought it.
    Physical,
    /// Anyone on the network could have sent it.
    None,
}

pub struct Offer {
    pub settings: Settings,
    pub trust: Trust,
}

fn offer(source: String, file: &[u8], signature: Option<Vec<u8>>, unsigned: Trust) -> Result<Offer> {
    let check = || {
        if let Some(signature) = &signature {
            signature::verify(signature::CONFIG_KEYS, file, signature)?;
        }
        let trust = if signature.is_some() { Trust::Full } else { unsigned };
        let keys = HostConfig::parse(file)?.privileged_keys();
        ensure!(
            trust != Trust::None || keys.is_empty(),
            "it sets `{}`, so it must be signed: see `mayfly host sign-config`",
            keys.join("`, `")
        );
        Ok(Offer { settings: Settings::parse(&String::from_utf8_lossy(file), &source)?, trust })
    };
    check().with_context(|| format!("the configuration from {source} is refused"))
}

fn credential(name: &str) -> Result<Option<Vec<u8>>> {
    let Some(directory) = std::env::var_os("CREDENTIALS_DIRECTORY") else { return Ok(None) };
    files::read_at_most(&PathBuf::from(directory).join(name), LIMIT)
}

fn labelled(disk: &Device) -> Option<&Device> {
    disk.children
        .iter()
        .chain([disk])
        .find(|device| device.label.as_deref().is_some_and(|label| label.eq_ignore_ascii_case(DRIVE_LABEL)))
}

/// The disks that must never be written to: the one that was booted, and any that holds a configuration.
pub fn spared(boot: &Boot, disks: &[Device]) -> Vec<String> {
    let drives = disks.iter().filter(|disk| labelled(disk).is_some()).map(|disk| disk.path.clone());
    drives.chain(boot.medium.iter().map(|medium| medium.disk.clone())).collect()
}

fn in_directory(root: &Path, source: &str) -> Result<Option<Offer>> {
    let signature = files::read_at_most(&root.join(format!("{FILE}.sig")), LIMIT)?;
    files::read_at_most(&root.join(FILE), LIMIT)?
        .map(|file| offer(source.into(), &file, signature, Trust::Physical))
        .transpose()
}

/// The first of: the credential, the labelled drive, the boot disk's ESP.
pub fn local(boot: &Boot, disks: &[Device]) -> Result<Option<Offer>> {
    if let Some(file) = credential("mayfly.config")? {
        return offer("the credential mayfly.config".into(), &file, None, Trust::Full).map(Some);
    }
    match &disks.iter().filter_map(labelled).collect::<Vec<_>>()[..] {
        [] => {}
        [drive] => {
            let read = |root: &Path| {
                in_directory(root, &format!("the drive {DRIVE_LABEL}"))?
                    .with_context(|| format!("the drive {DRIVE_LABEL} has no {FILE}"))
            };
            return files::mounted(&drive.path, "vfat,iso9660,ext4", "ro", read).map(Some);
        }
        _ => bail!("more than one drive is labelled {DRIVE_LABEL}"),
    }
    boot.medium
        .as_ref()
        .map_or(Ok(None), |medium| esp::reading(&medium.esp, |esp| in_directory(esp.0, "the boot disk")))
}

/// Fetches a configuration from the URL that the machine was given, or after a netboot from one that the network gives.
pub fn remote(boot: &Boot) -> Result<Option<Offer>> {
    let given = credential("mayfly.config-url")?.map(|url| String::from_utf8_lossy(&url).trim().to_owned());
    let given = given.or(boot::kernel_argument("mayfly.config-url")?);
    if given.is_none() && boot.medium.is_some() {
        return Ok(None);
    }
    state::doing("looking for a configuration")?;
    network::wait();
    let mut failure = None;
    for _ in 0..TRIES {
        for port in network::connected()? {
            let Some(url) = given.clone().map_or_else(|| ask_for_url(&port), |url| Ok(Some(url)))? else {
                continue;
            };
            let mac = port.mac;
            let url =
                url.replace("{mac}", &mac.replace(':', "-")).replace("{serial}", &escape(&boot::dmi("product_serial")));
            let url = Url::parse(&url).context("the configuration's URL is damaged")?;
            let source = format!("{}{}", url.origin().ascii_serialization(), url.path());
            match fetch_signed(url) {
                Ok((Some(file), signature)) => {
                    return offer(
                        source,
                        &file,
                        signature,
                        if Path::new(TRUST_NETWORK).exists() { Trust::Full } else { Trust::None },
                    )
                    .map(Some);
                }
                Ok((None, _)) => {
                    failure = Some(anyhow::anyhow!("{source} has no configuration for this machine ({mac})"))
                }
                Err(error) => failure = Some(error.context(format!("cannot fetch the configuration from {source}"))),
            }
        }
        std::thread::sleep(Duration::from_secs(2));
    }
    failure
        .or(given.map(|_| anyhow::anyhow!("cannot fetch the configuration: no port has an address")))
        .map_or(Ok(None), Err)
}

/// Asks the network where the configuration is. With Secure Boot, no argument reaches the kernel.
fn ask_for_url(port: &Port) -> Result<Option<String>> {
    let dhcp = Dhcp::open(port)?;
    dhcp.ask(&dhcp::boot_question(&dhcp.mac, Role::Mayfly), DHCP_TIMEOUT, |answer| dhcp::config_url(&answer))
}

fn escape(text: &str) -> String {
    text.bytes()
        .map(|byte| {
            if byte.is_ascii_alphanumeric() || byte == b'-' { char::from(byte).into() } else { format!("%{byte:02X}") }
        })
        .collect()
}

type Found = Option<Vec<u8>>;

fn fetch_signed(mut url: Url) -> Result<(Found, Found)> {
    mayfly_types::tls::install_crypto();
    let client = reqwest::blocking::Client::builder().timeout(Duration::from_secs(20));
    let client = if url.scheme() == "http" { client.tls_certs_only([]) } else { client }.build()?;
    let fetch = |url: &Url| -> Result<Found> {
        let response = client.get(url.clone()).send().map_err(reqwest::Error::without_url)?;
        let mut bytes = Vec::new();
        if response.status() == 404 {
            return Ok(None);
        }
        response.error_for_status().map_err(reqwest::Error::without_url)?.take(LIMIT).read_to_end(&mut bytes)?;
        Ok(Some(bytes))
    };
    let file = fetch(&url)?;
    url.set_path(&format!("{}.sig", url.path()));
    Ok((file, fetch(&url)?))
}
