//! How fast a guest may start connections and have names looked up.
//!
//! The host goes on tracking a connection for two minutes after its end, in one table for everybody. `vm_connections`
//! counts only the open ones, so without a pace one guest's short connections could fill that table.

use std::time::{Duration, Instant};

use mayfly_types::config::Config;

use crate::kernel::tap::TAP;

/// How many times a minute a guest's whole allowance comes back.
const REFILLS_PER_MINUTE: u64 = 3;
/// How long Linux tracks a connection that has closed, by default.
const TRACKED_MINUTES: u64 = 2;

#[derive(Debug, Clone, Copy)]
pub struct Pace {
    /// How many connections may start at once.
    burst: u64,
}

impl Pace {
    pub fn of(config: &Config) -> Self {
        Self { burst: config.vm_connections }
    }

    fn per_minute(self) -> u64 {
        self.burst * REFILLS_PER_MINUTE
    }

    /// The most entries that one guest's connections take in the host's table: the open ones, and those lately closed.
    pub fn most_tracked(self) -> u64 {
        let open = self.burst;
        open + self.burst + self.per_minute() * TRACKED_MINUTES
    }

    /// Gives a script that loads the pace in a slot, in place of any that it has.
    ///
    /// The table is apart from the slot's other rules, so that it can be loaded under a running guest and leave the
    /// count of its open connections alone. Only a connection's first packet is unconfirmed.
    pub(crate) fn rules(self) -> String {
        let burst = self.burst;
        let per_minute = self.per_minute();
        format!(
            "add table ip pace
            delete table ip pace
            table ip pace {{
                chain forward {{
                    type filter hook forward priority filter + 10
                    iifname {TAP} ct status & confirmed == 0 limit rate over {per_minute}/minute burst {burst} packets drop
                }}
            }}\n"
        )
    }
}

/// Holds what the supervisor sends for one guest to a pace.
pub(crate) struct Pacer {
    /// The time in which one turn comes back.
    interval: Duration,
    /// The time in which all turns come back.
    refill: Duration,
    /// When all the turns that have been taken will have come back.
    full_at: Instant,
}

impl Pacer {
    pub fn new(pace: Pace, now: Instant) -> Self {
        let refill = Duration::from_secs(60 / REFILLS_PER_MINUTE);
        Self { interval: refill / pace.burst as u32, refill, full_at: now }
    }

    /// Takes a turn, and gives how long to wait for it.
    pub fn take_turn(&mut self, now: Instant) -> Duration {
        self.full_at = self.full_at.max(now) + self.interval;
        (self.full_at - now).saturating_sub(self.refill)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_does_not_wait_and_idle_time_earns_no_more_than_one_burst() {
        let start = Instant::now();
        let mut pacer = Pacer::new(Pace { burst: 4 }, start);
        for now in [start, start + Duration::from_secs(3600)] {
            let waits = [(); 6].map(|()| pacer.take_turn(now).as_secs());
            assert_eq!(waits, [0, 0, 0, 0, 5, 10]);
        }
    }
}
