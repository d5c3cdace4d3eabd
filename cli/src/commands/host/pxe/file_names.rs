//! The names of the files that a netbooting machine asks for.

pub const UKI: &str = "netboot.efi";
pub const SCRIPT: &str = "boot.ipxe";
/// If the directory has this, firmware gets it by TFTP, and it fetches the far larger UKI by HTTP.
pub const IPXE: &str = "ipxe.efi";
