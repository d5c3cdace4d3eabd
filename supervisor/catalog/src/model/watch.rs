//! Finds the gaps in the host's watch over expiries: the times that it was down, and the jumps of its clock.

use std::time::{Duration, Instant};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// A clock that is corrected by less than this has not jumped.
const CLOCK_TOLERANCE: Duration = Duration::from_secs(5);
/// A restart takes less than this.
const LONG_GAP: Duration = Duration::from_secs(300);

/// A stretch of wall-clock time that the host did not live through. It runs backwards if the clock was set back.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Gap {
    /// This is `None` if the last supervisor kept no record of its watch.
    pub from: Option<Timestamp>,
    pub to: Timestamp,
}

impl Gap {
    fn length(self) -> Option<Duration> {
        self.to.duration_since(self.from?).try_into().ok()
    }

    /// Tells whether the gap is known to take more than a little from a notice of this length.
    pub fn is_long_beside(self, notice: Duration) -> bool {
        self.length().is_some_and(|length| length > LONG_GAP.min(notice / 10))
    }
}

/// The setting `expiry_watch`.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Watch {
    pub until: Timestamp,
    /// Old records are not deleted before this, so that a wrong clock can be put right first.
    pub records_held_until: Timestamp,
}

impl Watch {
    /// Gives the watch as it is after a look at `now`.
    pub fn after(earlier: Option<Self>, now: Timestamp, gap: Option<Gap>, notice: Duration) -> Self {
        let mut held_until = earlier.map_or(now, |earlier| earlier.records_held_until);
        if let Some(length) = gap.and_then(Gap::length).filter(|length| *length > LONG_GAP) {
            held_until = held_until.max(now + length.min(notice));
        }
        Self { until: now, records_held_until: held_until.min(now + notice) }
    }
}

/// One look at the expiries, by both of the host's clocks.
#[derive(Debug, Clone, Copy)]
pub struct Look {
    pub watch: Watch,
    pub at: Instant,
}

impl Look {
    /// Gives the gap since this look, if the wall clock has not kept pace with the monotonic one.
    pub fn gap_until(self, now: Timestamp, at: Instant) -> Option<Gap> {
        let expected = self.watch.until + at.duration_since(self.at);
        let has_jumped = now.duration_since(expected).unsigned_abs() > CLOCK_TOLERANCE;
        has_jumped.then_some(Gap { from: Some(self.watch.until), to: now })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DAY: Duration = Duration::from_secs(86_400);
    const ROUND: Duration = Duration::from_secs(30);

    #[test]
    fn a_jump_of_the_clock_is_a_gap_and_holds_old_records_for_one_notice() {
        let start = Timestamp::UNIX_EPOCH + 1000 * DAY;
        let look = Look { watch: Watch::after(None, start, None, DAY), at: Instant::now() };
        assert_eq!(look.watch.records_held_until, start);
        assert_eq!(look.gap_until(start + ROUND, look.at + ROUND), None);

        let next_year = start + 365 * DAY;
        let ahead = Watch::after(Some(look.watch), next_year, look.gap_until(next_year, look.at + ROUND), DAY);
        assert_eq!(ahead.records_held_until, next_year + DAY);

        let back = Look { watch: ahead, ..look }.gap_until(start, look.at + ROUND);
        assert_eq!(back, Some(Gap { from: Some(next_year), to: start }));
        assert_eq!(Watch::after(Some(ahead), start, back, DAY).records_held_until, start + DAY);
    }
}
