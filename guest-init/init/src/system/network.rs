//! Brings up loopback and the one network card, with the addresses that every guest has.

use std::mem::{transmute, zeroed};
use std::net::{Ipv4Addr, UdpSocket};
use std::os::fd::AsRawFd;

use anyhow::{Context, Result};
use mayfly_protocol::{GATEWAY_ADDRESS, GUEST_ADDRESS};
use nix::errno::Errno;

use super::boot::set;

pub fn configure() -> Result<()> {
    // Slots route no IPv6, and router solicitations would wake an idle guest.
    set("/proc/sys/net/ipv6/conf/eth0/disable_ipv6", "1")?;
    set("/proc/sys/net/ipv4/ping_group_range", "0 2147483647")?;

    let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?;
    let change = |link: &str, request, value| {
        let mut message = libc::ifreq { ifr_name: [0; libc::IFNAMSIZ], ifr_ifru: value };
        for (character, byte) in message.ifr_name.iter_mut().zip(link.bytes()) {
            *character = byte as libc::c_char;
        }
        // SAFETY: each of these requests reads one `ifreq`.
        Errno::result(unsafe { libc::ioctl(socket.as_raw_fd(), request, &message) })
            .with_context(|| format!("cannot configure {link}"))
    };
    let address = |address| libc::__c_anonymous_ifr_ifru { ifru_addr: socket_address(address) };
    let up = libc::__c_anonymous_ifr_ifru { ifru_flags: (libc::IFF_UP | libc::IFF_MULTICAST) as libc::c_short };
    change("lo", libc::SIOCSIFFLAGS, up)?;
    change("eth0", libc::SIOCSIFADDR, address(GUEST_ADDRESS))?;
    change("eth0", libc::SIOCSIFNETMASK, address(Ipv4Addr::new(255, 255, 255, 252)))?;
    change("eth0", libc::SIOCSIFFLAGS, up)?;

    // SAFETY: all zeros is a valid `rtentry`: integers and a null device name.
    let mut route: libc::rtentry = unsafe { zeroed() };
    route.rt_dst = socket_address(Ipv4Addr::UNSPECIFIED);
    route.rt_genmask = socket_address(Ipv4Addr::UNSPECIFIED);
    route.rt_gateway = socket_address(GATEWAY_ADDRESS);
    route.rt_flags = libc::RTF_UP | libc::RTF_GATEWAY;
    // SAFETY: this request reads one `rtentry`.
    Errno::result(unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCADDRT, &route) })
        .context("cannot add the default route")?;
    Ok(())
}

fn socket_address(address: Ipv4Addr) -> libc::sockaddr {
    let sin_addr = libc::in_addr { s_addr: u32::from(address).to_be() };
    let sin_family = libc::AF_INET as libc::sa_family_t;
    // SAFETY: both are 16 bytes of plain integers, and this is how the kernel reads one as the other.
    unsafe { transmute(libc::sockaddr_in { sin_family, sin_port: 0, sin_addr, sin_zero: [0; 8] }) }
}
