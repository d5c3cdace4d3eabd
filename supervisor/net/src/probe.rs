//! Proves that a guest's packet gets through the host, by sending one from a slot.
//!
//! The packet opens a TCP connection. It takes the host's real route and meets its real forward chains, and then
//! Mayfly's table counts it and drops it. Nothing leaves the host, so the way back for replies is not proven.

use std::io::ErrorKind;
use std::net::{Ipv4Addr, SocketAddr, TcpStream, UdpSocket};
use std::time::Duration;

use anyhow::{Context, Result};
use mayfly_types::EgressRules;

use crate::policy::firewall::{Firewall, PROBE_ADDRESS};
use crate::policy::forwarding;
use crate::policy::obstacles::{self, Obstacle};
use crate::slot::Slot;

/// A firewall that lets guests use any port lets them use this one.
const PORT: u16 = 443;
const ATTEMPTS: u32 = 3;
/// How long the kernel is given to carry one packet across the host.
const CROSSING_TIME: Duration = Duration::from_millis(20);
/// The errors for a destination with no route, and for routes of the kinds `unreachable`, `blackhole` and `prohibit`.
const NO_ROUTE: [ErrorKind; 4] =
    [ErrorKind::NetworkUnreachable, ErrorKind::HostUnreachable, ErrorKind::InvalidInput, ErrorKind::PermissionDenied];

/// What becomes of a guest's packet for the internet.
#[derive(Debug, PartialEq)]
pub enum Passage {
    Open,
    ForwardingOff,
    NoRoute,
    /// The packet was dropped, probably by one of these.
    Blocked(Vec<Obstacle>),
}

/// Finds what stops every packet before any firewall sees it.
pub(crate) fn precheck() -> Result<Option<Passage>> {
    if !forwarding::is_on()? {
        return Ok(Some(Passage::ForwardingOff));
    }
    // Connecting a UDP socket looks up the route, and sends nothing.
    match UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?.connect((PROBE_ADDRESS, PORT)) {
        Ok(()) => Ok(None),
        Err(error) if NO_ROUTE.contains(&error.kind()) => Ok(Some(Passage::NoRoute)),
        Err(error) => Err(error).context("cannot look up the host's route to the internet"),
    }
}

/// Sends the probe from a free slot, which must be given to [`Slot::scrub_probe`] afterwards.
pub(crate) async fn send(slot: &Slot, firewall: &Firewall) -> Result<Passage> {
    // It is the table that keeps the probe from leaving.
    firewall.verify().await?;
    let mut rules = EgressRules::default();
    rules.ranges.push(PROBE_ADDRESS.into());
    slot.set_policy(rules).await?;

    let passed_before = firewall.probes_passed().await?;
    for _ in 0..ATTEMPTS {
        slot.run_inside(send_one).await?;
        if firewall.probes_passed().await? > passed_before {
            return Ok(Passage::Open);
        }
    }
    Ok(Passage::Blocked(obstacles::find().await?))
}

/// Starts a connection from the calling thread's namespace, and gives it up. Blocks.
fn send_one() -> Result<()> {
    match TcpStream::connect_timeout(&SocketAddr::from((PROBE_ADDRESS, PORT)), CROSSING_TIME) {
        Err(error) if error.kind() != ErrorKind::TimedOut => Err(error).context("cannot send a probe from a slot"),
        _ => Ok(()),
    }
}
