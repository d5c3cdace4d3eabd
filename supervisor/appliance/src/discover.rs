//! Asks the network where a netbooted machine's configuration is.
//!
//! A proxy DHCP server's answer reaches only the firmware, and with Secure Boot no argument reaches the kernel. So this
//! sends one more DHCPDISCOVER, of the vendor class `Mayfly`. It never asks for a lease.

use std::net::{Ipv4Addr, SocketAddrV4, UdpSocket};
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::sys::socket::{AddressFamily, SockFlag, SockType, SockaddrIn, bind, setsockopt, socket, sockopt};

const VENDOR: &[u8] = b"Mayfly";
const MAGIC: [u8; 4] = [99, 130, 83, 99];
const BOOT_FILE: std::ops::Range<usize> = 108..236;
const TIMEOUT: Duration = Duration::from_secs(4);

fn discovery(id: [u8; 4], mac: &[u8]) -> Vec<u8> {
    // A request, on Ethernet, to be answered by broadcast.
    let mut packet = [&[1, 1, 6, 0][..], &id, &[0, 0, 0x80, 0], &[0; 16], mac].concat();
    packet.resize(BOOT_FILE.end, 0);
    // Its type; the options wanted; x86-64 UEFI, without which dnsmasq's proxy is silent; the vendor class.
    packet.extend(
        [&MAGIC[..], &[53, 1, 1], &[55, 2, 60, 67], &[93, 2, 0, 7], &[60, VENDOR.len() as u8], VENDOR, &[255]].concat(),
    );
    packet.resize(300, 0);
    packet
}

/// The URL in an answer that names the vendor class too. Any other boot file is meant for firmware.
fn url_in(packet: &[u8], id: [u8; 4]) -> Option<String> {
    let mut options =
        packet.get(BOOT_FILE.end..)?.strip_prefix(&MAGIC).filter(|_| packet[0] == 2 && packet[4..8] == id)?;
    let mut file = &packet[BOOT_FILE];
    let mut is_ours = false;
    loop {
        options = match options {
            [0, rest @ ..] => rest,
            [] | [255, ..] | [_] => break,
            [code, length, rest @ ..] => {
                let (value, rest) = rest.split_at_checked(usize::from(*length))?;
                is_ours |= *code == 60 && value.starts_with(VENDOR);
                file = if *code == 67 { value } else { file };
                rest
            }
        }
    }
    let url = str::from_utf8(file.split(|byte| *byte == 0).next()?).ok()?;
    (is_ours && url.starts_with("http")).then(|| url.into())
}

pub fn ask(link: &str, mac: &str) -> Result<Option<String>> {
    let socket = socket(AddressFamily::Inet, SockType::Datagram, SockFlag::SOCK_CLOEXEC, None)?;
    // networkd has the port too.
    setsockopt(&socket, sockopt::ReuseAddr, &true)?;
    setsockopt(&socket, sockopt::Broadcast, &true)?;
    setsockopt(&socket, sockopt::BindToDevice, &link.into())?;
    bind(socket.as_raw_fd(), &SockaddrIn::from(SocketAddrV4::new(Ipv4Addr::UNSPECIFIED, 68)))?;
    let socket = UdpSocket::from(socket);
    let id = mayfly_types::random_bytes();
    let mut answer = [0; 1500];
    socket.set_read_timeout(Some(Duration::from_millis(200)))?;
    socket.send_to(&discovery(id, &hex::decode(mac.replace(':', ""))?), (Ipv4Addr::BROADCAST, 67))?;
    let began = Instant::now();
    while began.elapsed() < TIMEOUT {
        if let Some(url) = socket.recv(&mut answer).ok().and_then(|length| url_in(&answer[..length], id)) {
            return Ok(Some(url));
        }
    }
    Ok(None)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn offer(options: &[u8]) -> Vec<u8> {
        let mut packet = discovery(*b"abcd", &[2; 6]);
        packet[0] = 2;
        packet[108..117].copy_from_slice(b"http://a/");
        [&packet[..240], options].concat()
    }

    #[test]
    fn only_an_answer_to_this_question_for_this_vendor_counts() {
        assert_eq!(url_in(&offer(b"\x00\x3c\x06Mayfly\xff"), *b"abcd").unwrap(), "http://a/");
        assert_eq!(url_in(&offer(b"\x43\x0ahttp://b/\0\x3c\x06Mayfly"), *b"abcd").unwrap(), "http://b/");
        assert_eq!(url_in(&offer(b"\x3c\x06Mayfly"), *b"wxyz"), None);
        assert_eq!(url_in(&offer(b"\x3c\x09PXEClient"), *b"abcd"), None);
    }

    proptest! {
        #[test]
        fn rubbish_is_no_answer(options in proptest::collection::vec(any::<u8>(), 0..64), length in 0..304usize) {
            let packet = offer(&options);
            prop_assert_eq!(url_in(&packet[..length.min(packet.len())], *b"abcd"), None);
        }
    }
}
