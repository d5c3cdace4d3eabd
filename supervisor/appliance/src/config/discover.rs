//! Asks the network where a netbooted machine's configuration is.
//!
//! A proxy DHCP server's answer reaches only the firmware, and with Secure Boot no argument reaches the kernel. So this
//! sends one more DHCPDISCOVER, of the vendor class `Mayfly`. It never asks for a lease.

use std::net::{Ipv4Addr, SocketAddrV4, UdpSocket};
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use anyhow::Result;
use dhcproto::v4::{Architecture, DhcpOption, Flags, Message, MessageType, Opcode, OptionCode};
use dhcproto::{Decodable, Encodable};
use nix::sys::socket::{AddressFamily, SockFlag, SockType, SockaddrIn, bind, setsockopt, socket, sockopt};

const VENDOR: &[u8] = b"Mayfly";
/// Some relays drop a shorter packet.
const MIN_PACKET_BYTES: usize = 300;
const TIMEOUT: Duration = Duration::from_secs(4);

fn discovery(id: u32, mac: &[u8]) -> Result<Vec<u8>> {
    let none = Ipv4Addr::UNSPECIFIED;
    let mut message = Message::new_with_id(id, none, none, none, none, mac);
    message.set_flags(Flags::default().set_broadcast());
    let options = message.opts_mut();
    options.insert(DhcpOption::MessageType(MessageType::Discover));
    options.insert(DhcpOption::ParameterRequestList(vec![OptionCode::ClassIdentifier, OptionCode::BootfileName]));
    // Without an architecture, dnsmasq's proxy is silent. 7 is x86-64 UEFI.
    options.insert(DhcpOption::ClientSystemArchitecture(Architecture::from(7)));
    options.insert(DhcpOption::ClassIdentifier(VENDOR.into()));
    let mut packet = message.to_vec()?;
    packet.resize(packet.len().max(MIN_PACKET_BYTES), 0);
    Ok(packet)
}

/// Gives the URL in an answer that names our vendor class too. Any other boot file is meant for firmware.
fn url_in(packet: &[u8], id: u32) -> Option<String> {
    let answer = Message::from_bytes(packet).ok()?;
    if answer.opcode() != Opcode::BootReply || answer.xid() != id {
        return None;
    }
    let DhcpOption::ClassIdentifier(vendor) = answer.opts().get(OptionCode::ClassIdentifier)? else { return None };
    let file = match answer.opts().get(OptionCode::BootfileName) {
        Some(DhcpOption::BootfileName(file)) => file,
        _ => answer.fname()?,
    };
    let url = str::from_utf8(file.split(|byte| *byte == 0).next()?).ok()?;
    (vendor.starts_with(VENDOR) && url.starts_with("http")).then(|| url.into())
}

pub fn ask(link: &str, mac: &str) -> Result<Option<String>> {
    let socket = socket(AddressFamily::Inet, SockType::Datagram, SockFlag::SOCK_CLOEXEC, None)?;
    // networkd has the port too.
    setsockopt(&socket, sockopt::ReuseAddr, &true)?;
    setsockopt(&socket, sockopt::Broadcast, &true)?;
    setsockopt(&socket, sockopt::BindToDevice, &link.into())?;
    bind(socket.as_raw_fd(), &SockaddrIn::from(SocketAddrV4::new(Ipv4Addr::UNSPECIFIED, 68)))?;
    let socket = UdpSocket::from(socket);
    let id = u32::from_be_bytes(mayfly_types::random_bytes());
    let mac = hex::decode(mac.replace(':', ""))?;
    let mut answer = [0; 1500];
    socket.set_read_timeout(Some(Duration::from_millis(200)))?;
    socket.send_to(&discovery(id, &mac)?, (Ipv4Addr::BROADCAST, 67))?;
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

    const ID: u32 = 0x6162_6364;

    fn offer(options: &[u8]) -> Vec<u8> {
        let mut packet = discovery(ID, &[2; 6]).unwrap();
        packet[0] = 2;
        packet[108..117].copy_from_slice(b"http://a/");
        [&packet[..240], options].concat()
    }

    #[test]
    fn the_question_is_a_broadcast_discover_of_our_vendor_class() {
        let packet = discovery(ID, &[2; 6]).unwrap();
        assert_eq!(packet.len(), MIN_PACKET_BYTES);
        assert_eq!(packet[..12], *b"\x01\x01\x06\x00abcd\x00\x00\x80\x00");
        assert_eq!(packet[28..34], [2; 6]);
        for option in [&b"\x35\x01\x01"[..], b"\x37\x02\x3c\x43", b"\x5d\x02\x00\x07", b"\x3c\x06Mayfly"] {
            assert!(packet[240..].windows(option.len()).any(|found| found == option), "{option:?}");
        }
    }

    #[test]
    fn only_an_answer_to_this_question_for_this_vendor_counts() {
        assert_eq!(url_in(&offer(b"\x00\x3c\x06Mayfly\xff"), ID).unwrap(), "http://a/");
        assert_eq!(url_in(&offer(b"\x43\x0ahttp://b/\0\x3c\x06Mayfly"), ID).unwrap(), "http://b/");
        assert_eq!(url_in(&offer(b"\x3c\x06Mayfly"), ID + 1), None);
        assert_eq!(url_in(&offer(b"\x3c\x09PXEClient"), ID), None);
    }

    proptest! {
        #[test]
        fn rubbish_is_no_answer(options in proptest::collection::vec(any::<u8>(), 0..64), length in 0..304usize) {
            let packet = offer(&options);
            prop_assert_eq!(url_in(&packet[..length.min(packet.len())], ID), None);
        }
    }
}
