//! The support bundle: what someone who cannot reach the machine needs in order to find a fault.

use anyhow::Result;
use mayfly_types::appliance::JournalFilter;

use crate::config::settings::Settings;
use crate::operations::status;
use crate::system::{journal, tool};

const COMMANDS: [(&str, &[&str]); 10] = [
    ("units.txt", &["systemctl", "list-units", "--all", "--full"]),
    ("addresses.txt", &["ip", "-details", "-statistics", "address"]),
    ("routes.txt", &["ip", "route", "show", "table", "all"]),
    ("resolver.txt", &["resolvectl", "status"]),
    ("firewall.txt", &["nft", "list", "ruleset"]),
    ("disks.txt", &["lsblk", "--output=NAME,SIZE,TRAN,MODEL,SERIAL,LOG-SEC,PARTLABEL,FSTYPE,FSUSE%,MOUNTPOINTS"]),
    ("processor.txt", &["lscpu"]),
    ("memory.txt", &["cat", "/proc/meminfo"]),
    ("firmware.txt", &["efibootmgr"]),
    ("packages.txt", &["cat", "/usr/lib/mayfly/packages.txt"]),
];

/// A .tar.zst. What cannot be collected is there as its error.
pub fn bundle(supervisor: &serde_json::Value) -> Result<Vec<u8>> {
    let config = Settings::current()?.config;
    let mut lines = Vec::new();
    let filter = JournalFilter { lines: Some(50_000), ..JournalFilter::default() };
    let own = [
        ("journal.txt", journal::copy(filter, &mut lines).map(|()| String::from_utf8_lossy(&lines).into())),
        ("status.json", status::gather(&config).and_then(|status| Ok(serde_json::to_string_pretty(&status)?))),
        ("config.toml", config.without_secrets().map_err(Into::into)),
        ("supervisor.json", serde_json::to_string_pretty(supervisor).map_err(Into::into)),
    ];
    let mut archive = tar::Builder::new(zstd::Encoder::new(Vec::new(), 3)?);
    for (name, text) in
        own.into_iter().chain(COMMANDS.map(|(name, command)| (name, tool::run(command[0], &command[1..]))))
    {
        let text = text.unwrap_or_else(|error| format!("{error:#}\n"));
        let mut header = tar::Header::new_ustar();
        header.set_size(text.len() as u64);
        header.set_mode(0o644);
        header.set_mtime(jiff::Timestamp::now().as_second().try_into().unwrap_or_default());
        archive.append_data(&mut header, format!("mayfly-support/{name}"), text.as_bytes())?;
    }
    Ok(archive.into_inner()?.finish()?)
}
