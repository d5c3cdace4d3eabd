//! The addresses of slots: one /30 each, out of a range that nothing else on the host uses.

use std::net::Ipv4Addr;

use anyhow::{Context, Result, bail};
use ipnet::Ipv4Net;

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Range(pub Ipv4Net);

impl Range {
    /// Checks `wanted` against the host's routes, or picks a range that none overlaps. `seed` spreads the picks.
    pub fn choose(wanted: Option<Ipv4Net>, routes: &[Ipv4Net], seed: u32) -> Result<Self> {
        // Default routes, and the halves that VPNs put in their place, overlap everything.
        let overlap = |range: &Ipv4Net| {
            routes.iter().find(|route| route.prefix_len() > 1 && (route.contains(range) || range.contains(*route)))
        };
        if let Some(range) = wanted {
            if let Some(route) = overlap(&range) {
                bail!("`slot_range` {range} overlaps this host's route to {route}: choose another range");
            }
            return Ok(Self(range.trunc()));
        }
        let free = default_ranges(seed).into_iter().find(|range| overlap(range).is_none());
        let free = free.context("every default range for network slots overlaps a route: set `slot_range`")?;
        Ok(Self(free))
    }

    /// How many slots the range has addresses for.
    pub fn slots(self) -> u16 {
        1 << (30 - self.0.prefix_len())
    }

    /// The address of the host's end of the slot's link.
    pub fn host_end(self, slot: u16) -> Ipv4Addr {
        (u32::from(self.0.network()) + 4 * u32::from(slot) + 1).into()
    }

    /// The address that the guest's packets have on the host.
    pub fn slot_end(self, slot: u16) -> Ipv4Addr {
        (u32::from(self.host_end(slot)) + 1).into()
    }
}

/// Gives the ranges to try, in order: each /16 of 10.192.0.0/10 from the one that `seed` picks, and then four others.
fn default_ranges(seed: u32) -> Vec<Ipv4Net> {
    let range = |first, second| Ipv4Net::new_assert(Ipv4Addr::new(first, second, 0, 0), 16);
    let mut ranges = Vec::new();
    for step in 0..64 {
        let offset = seed.wrapping_add(step) % 64;
        ranges.push(range(10, 192 + offset as u8));
    }
    ranges.extend([range(198, 18), range(198, 19), range(172, 30), range(172, 29)]);
    ranges
}

#[cfg(test)]
mod tests {
    use super::*;

    fn net(text: &str) -> Ipv4Net {
        text.parse().unwrap()
    }

    #[test]
    fn a_range_that_overlaps_a_route_is_refused_or_passed_over() {
        let routes = ["0.0.0.0/0", "128.0.0.0/1", "10.0.0.0/8", "198.18.7.0/24"].map(net);
        assert_eq!(Range::choose(None, &routes, 5).unwrap().0, net("198.19.0.0/16"));
        for (wanted, route) in [("10.9.0.0/16", "10.0.0.0/8"), ("198.18.0.0/16", "198.18.7.0/24")] {
            assert!(Range::choose(Some(net(wanted)), &routes, 0).unwrap_err().to_string().contains(route));
        }
    }

    #[test]
    fn the_last_slot_ends_the_range() {
        let range = Range(net("10.200.0.0/16"));
        assert_eq!((range.slots(), range.slot_end(16_383)), (16_384, Ipv4Addr::new(10, 200, 255, 254)));
    }
}
