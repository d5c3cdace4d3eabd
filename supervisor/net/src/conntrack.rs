//! Makes the kernel forget connections, so that a slot's next guest inherits none.
//!
//! No maintained crate speaks ctnetlink, and two requests are needed: list, and delete by tuple.

use std::net::Ipv4Addr;
use std::os::fd::{AsRawFd, OwnedFd};

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::sys::socket::{AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType, recv, send, socket};

const GET: u16 = 0x101;
const DELETE: u16 = 0x102;
const NESTED: u16 = 0x8000;
const TUPLE_ORIGINAL: u16 = 1;
const TUPLE_IP: u16 = 1;
const IP_SOURCE: u16 = 1;
const FILTER: u16 = 25;
const FILTER_ORIGINAL_FLAGS: u16 = 1;
const FILTER_BY_SOURCE: u32 = 1;
const MESSAGE_HEADER: usize = 16;
/// The address family, a version and a resource id.
const FAMILY_HEADER: [u8; 4] = [libc::AF_INET as u8, 0, 0, 0];

fn attribute(kind: u16, payload: &[u8]) -> Vec<u8> {
    let mut bytes = [&(4 + payload.len() as u16).to_ne_bytes()[..], &kind.to_ne_bytes(), payload].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

fn find(mut attributes: &[u8], wanted: u16) -> Option<&[u8]> {
    loop {
        let [a, b, c, d] = *attributes.first_chunk()?;
        let length = usize::from(u16::from_ne_bytes([a, b]));
        let payload = attributes.get(4..length)?;
        if u16::from_ne_bytes([c, d]) & !NESTED == wanted {
            return Some(payload);
        }
        attributes = attributes.get(length.next_multiple_of(4)..)?;
    }
}

/// Sends one request, and shows the attributes of each entry in its answer to `visit`.
fn request(
    socket: &OwnedFd,
    kind: u16,
    flags: i32,
    attributes: &[u8],
    mut visit: impl FnMut(&[u8]),
) -> nix::Result<()> {
    let length = (MESSAGE_HEADER + FAMILY_HEADER.len() + attributes.len()) as u32;
    let flags = (libc::NLM_F_REQUEST | flags) as u16;
    let header = [&length.to_ne_bytes()[..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], &FAMILY_HEADER];
    send(socket.as_raw_fd(), &[&header.concat(), attributes].concat(), MsgFlags::empty())?;
    let mut buffer = vec![0; 32 * 1024];
    loop {
        let received = recv(socket.as_raw_fd(), &mut buffer, MsgFlags::empty())?;
        let mut messages = &buffer[..received];
        while let Some(&[a, b, c, d, e, f]) = messages.first_chunk() {
            let length = u32::from_ne_bytes([a, b, c, d]) as usize;
            let body = messages.get(MESSAGE_HEADER..length).and_then(<[u8]>::split_first_chunk);
            let (first_word, rest) = body.ok_or(Errno::EBADMSG)?;
            match (i32::from(u16::from_ne_bytes([e, f])), i32::from_ne_bytes(*first_word)) {
                (libc::NLMSG_DONE | libc::NLMSG_ERROR, 0..) => return Ok(()),
                (libc::NLMSG_DONE | libc::NLMSG_ERROR, error) => return Err(Errno::from_raw(-error)),
                _ => visit(rest),
            }
            messages = messages.get(length.next_multiple_of(4)..).unwrap_or_default();
        }
    }
}

/// Forgets every connection that `source` opened, in the calling thread's namespace. Blocks.
pub fn forget(source: Ipv4Addr) -> Result<()> {
    let socket = socket(AddressFamily::Netlink, SockType::Raw, SockFlag::SOCK_CLOEXEC, SockProtocol::NetlinkNetFilter)?;
    let source = source.octets();
    let wanted = attribute(TUPLE_ORIGINAL | NESTED, &attribute(TUPLE_IP | NESTED, &attribute(IP_SOURCE, &source)));
    let filter = attribute(FILTER | NESTED, &attribute(FILTER_ORIGINAL_FLAGS, &FILTER_BY_SOURCE.to_ne_bytes()));
    let mut tuples = Vec::new();
    request(&socket, GET, libc::NLM_F_DUMP, &[wanted, filter].concat(), |entry| {
        // A kernel that ignored the filter would list the whole host's connections.
        let is_ours = |tuple: &&[u8]| find(tuple, TUPLE_IP).and_then(|ip| find(ip, IP_SOURCE)) == Some(&source);
        tuples
            .extend(find(entry, TUPLE_ORIGINAL).filter(is_ours).map(|tuple| attribute(TUPLE_ORIGINAL | NESTED, tuple)));
    })
    .context("cannot list tracked connections")?;
    tuples.iter().try_for_each(|tuple| match request(&socket, DELETE, libc::NLM_F_ACK, tuple, |_| {}) {
        Err(Errno::ENOENT) => Ok(()),
        deleted => deleted.context("cannot delete a tracked connection"),
    })
}
