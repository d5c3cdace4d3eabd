//! What makes a clone distinct: randomness, the clock, its name and its ids.
//!
//! The files are in memory and mounted over their usual paths before the snapshot, so each is set by one write.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::time::Duration;

use anyhow::{Context, Result};
use mayfly_protocol::Identity;
use nix::mount::MsFlags;
use nix::time::{ClockId, clock_settime};

use crate::system::boot::{BOOT_ID, attach};

#[repr(C)]
pub struct Entropy {
    bits: libc::c_int,
    bytes: libc::c_int,
    seed: [u8; 32],
}

nix::ioctl_write_ptr_bad!(add_entropy, nix::request_code_write!(b'R', 3, 8), Entropy);
nix::ioctl_none!(reseed, b'R', 7);

pub struct IdentityFiles {
    random: File,
    hostname: File,
    machine_id: File,
    boot_id: File,
}

impl IdentityFiles {
    pub fn mount() -> Result<Self> {
        Ok(Self {
            random: File::open("/dev/urandom")?,
            hostname: mount_over("/etc/hostname")?,
            machine_id: mount_over("/etc/machine-id")?,
            boot_id: mount_over(BOOT_ID)?,
        })
    }

    /// Reseeds the random generator, sets the clock, and takes the name and the ids.
    pub fn apply(&self, identity: &Identity) -> Result<()> {
        let entropy = Entropy { bits: 256, bytes: 32, seed: identity.seed };
        // SAFETY: `Entropy` is a `rand_pool_info` followed by the number of bytes that it states.
        unsafe { add_entropy(self.random.as_raw_fd(), &entropy) }.context("cannot add entropy")?;
        // SAFETY: this request takes no argument.
        unsafe { reseed(self.random.as_raw_fd()) }.context("cannot reseed the random generator")?;
        set_clock(identity.unix_nanos)?;

        let name = &identity.hostname;
        nix::unistd::sethostname(name).context("cannot set the host name")?;
        replace(&self.hostname, &format!("{name}\n"))?;
        replace(&self.machine_id, &format!("{:032x}\n", u128::from_be_bytes(identity.machine_id)))?;
        let boot_id = format!("{}\n", uuid(identity.boot_id));
        // Podman notes the boot id here, and refuses to work under another, though its containers have lived on.
        if let Ok(noted) = File::options().write(true).custom_flags(libc::O_NONBLOCK).open("/run/libpod/alive") {
            replace(&noted, &boot_id)?;
        }
        replace(&self.boot_id, &boot_id)
    }
}

pub fn set_clock(unix_nanos: u64) -> Result<()> {
    clock_settime(ClockId::CLOCK_REALTIME, Duration::from_nanos(unix_nanos).into()).context("cannot set the clock")
}

/// Formats random bytes as a UUID of version 4.
fn uuid(mut bytes: [u8; 16]) -> String {
    bytes[6] = bytes[6] & 0x0f | 0x40;
    bytes[8] = bytes[8] & 0x3f | 0x80;
    let hex = format!("{:032x}", u128::from_be_bytes(bytes));
    [&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-")
}

/// Mounts a new file over `target`.
fn mount_over(target: &str) -> Result<File> {
    // An image may have a link here that leads nowhere, or no /etc at all.
    let path = std::path::Path::new(target);
    if path.is_symlink() {
        fs::remove_file(path).with_context(|| format!("cannot replace {target}"))?;
    }
    if !path.exists() {
        if let Some(parent) = path.parent() {
            fs::create_dir_all(parent)?;
        }
        File::create(target).with_context(|| format!("cannot create {target}"))?;
    }
    let name = target.rsplit('/').next().unwrap_or(target);
    let source = format!("/run/mayfly/{name}");
    let file = File::create(&source).with_context(|| format!("cannot create {source}"))?;
    attach(&source, target, "", MsFlags::MS_BIND, "")?;
    Ok(file)
}

fn replace(file: &File, text: &str) -> Result<()> {
    file.write_all_at(text.as_bytes(), 0)?;
    Ok(file.set_len(text.len() as u64)?)
}
