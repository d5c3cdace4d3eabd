//! /etc/hosts and /etc/resolv.conf. They are ordinary files, so what a user writes there lasts as long as the disk.

use std::fs::{self, File};
use std::io::{ErrorKind, Read};
use std::os::unix::fs::{FileExt, OpenOptionsExt};

use anyhow::{Context, Result, ensure};
use mayfly_protocol::GATEWAY_ADDRESS;

use super::boot::{Layers, inside, make_directory};

pub const HOSTS: &str = "/etc/hosts";
pub const RESOLV_CONF: &str = "/etc/resolv.conf";
const MAX_HOSTS_BYTES: u64 = 16 << 20;

const LOOPBACK_HOSTS: &str = "127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n";
/// The end of the one line of /etc/hosts that is guest-init's.
const OWN_LINE_END: &str = "\t# this sandbox\n";

/// Writes each file, unless an earlier boot has. What the image has there is of the machine that built it.
pub fn write_defaults(layers: &Layers) -> Result<()> {
    make_directory("/etc")?;
    write_unless_kept(layers, HOSTS, LOOPBACK_HOSTS)?;
    write_unless_kept(layers, RESOLV_CONF, &format!("nameserver {GATEWAY_ADDRESS}\n"))
}

fn write_unless_kept(layers: &Layers, path: &str, text: &str) -> Result<()> {
    let on_disk = inside(&layers.disk, format!("upper{path}")).symlink_metadata();
    if on_disk.is_ok_and(|found| found.len() > 0) {
        return Ok(());
    }
    // An image may have a link here that leads nowhere.
    match fs::remove_file(path) {
        Err(error) if error.kind() != ErrorKind::NotFound => Err(error),
        _ => fs::write(path, text),
    }
    .with_context(|| format!("cannot write {path}"))
}

/// Makes the host name resolve, and leaves the other lines of /etc/hosts as they are.
pub fn set_own_name(name: &str) -> Result<()> {
    // A lease on the file would otherwise make this wait for a program that is stopped.
    let mut file = File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK).open(HOSTS)?;
    let found = file.metadata()?;
    ensure!(found.is_file() && found.len() <= MAX_HOSTS_BYTES, "it is not a file of up to {MAX_HOSTS_BYTES} bytes");
    let mut old = Vec::with_capacity(found.len() as usize);
    file.read_to_end(&mut old)?;

    let new = with_own_name(&old, name);
    file.write_all_at(&new, 0)?;
    if new.len() < old.len() {
        file.set_len(new.len() as u64)?;
    }
    Ok(())
}

fn with_own_name(hosts: &[u8], name: &str) -> Vec<u8> {
    let lines = hosts.split_inclusive(|byte| *byte == b'\n');
    let mut new = lines.filter(|line| !line.ends_with(OWN_LINE_END.as_bytes())).collect::<Vec<_>>().concat();
    if new.last().is_some_and(|last| *last != b'\n') {
        new.push(b'\n');
    }
    new.extend(format!("127.0.1.1\t{name}{OWN_LINE_END}").bytes());
    new
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn only_the_own_line_changes(before in "([a-z0-9.# \t\r]{0,20}\n){0,4}", added in "[a-z0-9. ]{1,20}\n?") {
            let mut hosts = with_own_name(before.as_bytes(), "first");
            hosts.extend(added.bytes());

            let renamed = String::from_utf8(with_own_name(&hosts, "second")).unwrap();

            let added = added.trim_end_matches('\n');
            prop_assert_eq!(renamed, format!("{before}{added}\n127.0.1.1\tsecond{OWN_LINE_END}"));
        }
    }
}
