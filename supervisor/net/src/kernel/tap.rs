//! The tap device that joins a guest to its slot.

use std::fs::File;
use std::os::fd::AsRawFd;

use nix::errno::Errno;

/// The tap's name in every slot.
pub const TAP: &str = "guest";

#[derive(Debug, thiserror::Error)]
pub enum TapError {
    #[error("cannot open /dev/net/tun")]
    Open(#[source] std::io::Error),
    #[error("cannot attach the tap")]
    Attach(#[source] Errno),
    #[error("cannot keep the tap")]
    Persist(#[source] Errno),
}

/// Opens the tap of the calling thread's namespace, making it if need be. It persists, because removing a link is slow.
///
/// While another process has the tap open, the error is `Attach(EBUSY)`.
pub fn open_tap() -> Result<File, TapError> {
    let tap = File::options().read(true).write(true).open("/dev/net/tun").map_err(TapError::Open)?;
    let flags = (libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR) as libc::c_short;
    let mut request = libc::ifreq { ifr_name: [0; _], ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_flags: flags } };
    for (character, byte) in request.ifr_name.iter_mut().zip(TAP.bytes()) {
        *character = byte as libc::c_char;
    }
    // SAFETY: the request reads and writes one `ifreq`.
    let attached = unsafe { libc::ioctl(tap.as_raw_fd(), libc::TUNSETIFF, &mut request) };
    Errno::result(attached).map_err(TapError::Attach)?;
    // SAFETY: the request takes an integer.
    let persisted = unsafe { libc::ioctl(tap.as_raw_fd(), libc::TUNSETPERSIST, 1) };
    Errno::result(persisted).map_err(TapError::Persist)?;
    Ok(tap)
}
