//! How this system was booted, as the initrd found it.

use anyhow::{Context, Result};
use mayfly_types::appliance::Version;
use serde::{Deserialize, Serialize};

use crate::system::part::Part;

pub const FILE: &str = "/run/mayfly/boot.json";
/// After a netboot, this directory has the files that were fetched.
pub const NETBOOT: &str = "/run/mayfly/netboot";

#[derive(Clone, Serialize, Deserialize)]
pub struct Boot {
    pub version: Version,
    pub root_hash: String,
    /// The length of the root. In a partition, the packs come after it.
    pub root_bytes: u64,
    /// Each a partition, or after a netboot a file.
    pub root: String,
    pub verity: String,
    pub medium: Option<Medium>,
    pub server: Option<Server>,
}

/// Where a netbooted machine found its root.
#[derive(Clone, Serialize, Deserialize)]
pub struct Server {
    /// The URL of the directory.
    pub directory: String,
    /// The kernel that is there for an install.
    pub uki: Part,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Medium {
    pub disk: String,
    pub esp: String,
}

impl Boot {
    pub fn current() -> Result<Self> {
        Ok(serde_json::from_slice(&std::fs::read(FILE).context(FILE)?)?)
    }
}

/// The UUIDs of a root's partition and of its hashes' are the two halves of its hash.
pub fn partition_uuids(root_hash: &str) -> Result<[String; 2]> {
    let bytes: [u8; 32] = hex::FromHex::from_hex(root_hash).context("the root hash is damaged")?;
    let uuid =
        |half: &[u8]| [&half[..4], &half[4..6], &half[6..8], &half[8..10], &half[10..]].map(hex::encode).join("-");
    Ok([uuid(&bytes[..16]), uuid(&bytes[16..])])
}

pub fn kernel_argument(name: &str) -> Result<Option<String>> {
    let line = std::fs::read_to_string("/proc/cmdline")?;
    Ok(line.split_whitespace().find_map(|argument| Some(argument.strip_prefix(name)?.strip_prefix('=')?.to_owned())))
}

/// Reads an EFI variable, without its four bytes of attributes.
fn efi_variable(name: &str) -> Option<Vec<u8>> {
    Some(std::fs::read(format!("/sys/firmware/efi/efivars/{name}")).ok()?.get(4..)?.into())
}

/// The partition that the boot loader was on.
pub fn loader_partition() -> Option<String> {
    let utf16 = efi_variable("LoaderDevicePartUUID-4a67b082-0a4c-41cf-b6c7-440b29bb8c4f")?;
    Some(utf16.into_iter().filter(|byte| *byte != 0).map(char::from).collect::<String>().to_lowercase())
}

pub fn is_secure() -> bool {
    efi_variable("SecureBoot-8be4df61-93ca-11d2-aa0d-00e098032b8c") == Some(vec![1])
}

/// A field that the firmware gives, such as `product_serial`.
pub fn dmi(field: &str) -> String {
    std::fs::read_to_string(format!("/sys/class/dmi/id/{field}")).unwrap_or_default().trim().into()
}
