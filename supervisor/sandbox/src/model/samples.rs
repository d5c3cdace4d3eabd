//! How busy a sandbox has lately been. These figures are kept in memory alone, and nothing is billed by them.

use std::collections::VecDeque;

use jiff::{SignedDuration, Timestamp};
use mayfly_types::GuestUsage;

const MAX_SAMPLES: usize = 360;
const SHORTEST_GAP: SignedDuration = SignedDuration::from_secs(2);
/// Asking a guest for its figures wakes it, so one that uses less than this is asked less often.
const IDLE_CPUS: f64 = 0.005;
const MAX_REPEATS: u32 = 30;

/// One reading of a sandbox's meters.
#[derive(Debug, Clone, Copy)]
pub struct Sample {
    /// The processor time that the sandbox used since the sample before, over the time that passed.
    pub busy_cpus: f64,
    /// The processor time that the sandbox has used in all, by the host's counter.
    cpu_ms: u64,
    pub guest: GuestUsage,
}

/// A sandbox's latest samples.
#[derive(Default)]
pub struct Samples {
    kept: VecDeque<Sample>,
    /// How often the last figures have been repeated since the guest was asked for them.
    repeats: u32,
}

impl Samples {
    /// Gives the samples, oldest first.
    pub fn all(&self) -> Vec<Sample> {
        self.kept.iter().copied().collect()
    }

    /// Tells whether the guest has run so little that its last figures stand, and then repeats them.
    pub fn repeat_if_idle(&mut self, cpu_ms: u64, now: Timestamp) -> bool {
        let Some(last) = self.kept.back().copied() else { return false };
        let allowed = now.duration_since(last.guest.read_at).as_millis_f64() * IDLE_CPUS;
        let is_idle = cpu_ms.checked_sub(last.cpu_ms).is_some_and(|used| used as f64 <= allowed);
        if !is_idle || self.repeats >= MAX_REPEATS {
            return false;
        }

        self.push(now, cpu_ms, GuestUsage { read_at: now, ..last.guest });
        self.repeats += 1;
        true
    }

    /// Adds figures that the guest has just given.
    pub fn add(&mut self, created_at: Timestamp, cpu_ms: u64, guest: GuestUsage) {
        self.repeats = 0;
        self.push(created_at, cpu_ms, guest);
    }

    fn push(&mut self, created_at: Timestamp, cpu_ms: u64, guest: GuestUsage) {
        let last = self.kept.back().copied();
        let since = last.map_or(created_at, |last| last.guest.read_at);
        let passed = guest.read_at.duration_since(since);
        if last.is_some() && passed < SHORTEST_GAP {
            return;
        }

        if self.kept.len() == MAX_SAMPLES {
            self.kept.pop_front();
        }
        let used_ms = cpu_ms.saturating_sub(last.map_or(0, |last| last.cpu_ms));
        let busy_cpus = used_ms as f64 / passed.as_millis_f64().max(1.0);
        self.kept.push_back(Sample { busy_cpus, cpu_ms, guest });
    }
}

#[cfg(test)]
mod tests {
    use mayfly_types::ByteCount;

    use super::*;

    #[test]
    fn an_idle_guest_is_asked_rarely_and_a_busy_one_each_time() {
        for (used_ms, expected) in [(20, 3), (200, 63)] {
            let mut samples = Samples::default();
            let mut asked = 0;
            let none = ByteCount(0);
            for round in 1..=63 {
                let read_at = Timestamp::from_second(round * 10).unwrap();
                let cpu_ms = round as u64 * used_ms;
                if !samples.repeat_if_idle(cpu_ms, read_at) {
                    asked += 1;
                    let guest = GuestUsage {
                        cpu_ms,
                        peak_memory_bytes: none,
                        disk_used_bytes: none,
                        oom_kills: 0,
                        memory_used_bytes: none,
                        memory_cached_bytes: none,
                        read_at,
                    };
                    samples.add(Timestamp::UNIX_EPOCH, cpu_ms, guest);
                }
            }
            assert_eq!((asked, samples.kept.len()), (expected, 63));
        }
    }
}
