//! What stands in for a VMM and its guest: a process that answers ARP on a tap, and pings a peer through it.

use std::fs::File;
use std::io::{self, Read, Write};
use std::net::Ipv4Addr;
use std::os::fd::AsFd;
use std::time::Duration;

use anyhow::Result;
use mayfly_protocol::{GATEWAY_MAC, GUEST_ADDRESS};

const MAC: [u8; 6] = [0x02, 0, 0, 0, 0, 0x02];
/// This is often enough that the kernel never finds the slot's neighbours unused.
const PING_INTERVAL: Duration = Duration::from_secs(20);
/// Each frame on the tap follows a virtio header, in which zeros ask for nothing.
const VIRTIO_HEADER: [u8; 10] = [0; 10];
const ARP: [u8; 2] = [0x08, 0x06];
const IPV4: [u8; 2] = [0x08, 0x00];
const ARP_REQUEST: u8 = 1;
const ARP_REPLY: u8 = 2;
const ICMP: u8 = 1;
const ECHO_REPLY: u8 = 0;
const ECHO_REQUEST: u8 = 8;

/// Runs for ever with the tap as its input, and prints a byte for each ping that is answered.
pub fn run(peer: Ipv4Addr) -> Result<()> {
    let mut tap = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    let mut sender = tap.try_clone()?;
    std::thread::spawn(move || {
        while sender.write_all(&frame(IPV4, &ping(peer))).is_ok() {
            std::thread::sleep(PING_INTERVAL);
        }
    });

    let mut buffer = [0; 2048];
    loop {
        let length = tap.read(&mut buffer)?;
        let (ethernet, packet) = buffer[VIRTIO_HEADER.len()..length].split_at(14);
        if ethernet.ends_with(&ARP) && packet[7] == ARP_REQUEST {
            tap.write_all(&frame(ARP, &arp_reply(packet)))?;
        } else if ethernet.ends_with(&IPV4) && packet[9] == ICMP && packet[20] == ECHO_REPLY {
            io::stdout().write_all(b"\n")?;
        }
    }
}

fn frame(protocol: [u8; 2], packet: &[u8]) -> Vec<u8> {
    [&VIRTIO_HEADER[..], &GATEWAY_MAC, &MAC, &protocol, packet].concat()
}

fn arp_reply(request: &[u8]) -> Vec<u8> {
    let formats = &request[..6];
    let asker = &request[8..18];
    [formats, &[0, ARP_REPLY], &MAC, &GUEST_ADDRESS.octets(), asker].concat()
}

fn ping(peer: Ipv4Addr) -> Vec<u8> {
    // Version 4 with no options, 28 bytes in all, no fragments, and 64 hops.
    let fixed = [0x45, 0, 0, 28, 0, 0, 0, 0, 64, ICMP, 0, 0];
    let header = with_checksum([&fixed[..], &GUEST_ADDRESS.octets(), &peer.octets()].concat(), 10);
    let echo = with_checksum(vec![ECHO_REQUEST, 0, 0, 0, 0, 1, 0, 1], 2);
    [header, echo].concat()
}

/// Writes the internet checksum of `bytes` into them, at `offset`.
fn with_checksum(mut bytes: Vec<u8>, offset: usize) -> Vec<u8> {
    let mut sum: u32 = bytes.chunks(2).map(|pair| u32::from(u16::from_be_bytes([pair[0], pair[1]]))).sum();
    while sum > 0xffff {
        sum = (sum & 0xffff) + (sum >> 16);
    }
    bytes[offset..offset + 2].copy_from_slice(&(!sum as u16).to_be_bytes());
    bytes
}
