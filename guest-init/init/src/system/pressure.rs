//! Ends a shortage of memory with a kill.
//!
//! With no swap, the kernel makes room by dropping programs' code, which they at once read again. It counts that as
//! progress, so it can go on for minutes before it kills anything. This module sees the programs waiting, and calls the
//! kernel's killer early. The kernel still chooses the victim, and counts it.

use std::fs::{self, File};
use std::io::Write;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::boot::set;
use super::figures::Figures;

const PRESSURE: &str = "/proc/pressure/memory";
const VMSTAT: &str = "/proc/vmstat";
/// Asks to be woken once programs have waited for 10 ms in half a second. Until then the watch costs nothing.
const TRIGGER: &[u8] = b"some 10000 500000\0";
const SAMPLE_INTERVAL: Duration = Duration::from_millis(50);
/// How long a victim is given to free its memory.
const PAUSE_AFTER_KILL: Duration = Duration::from_secs(1);

/// With less than this available, not even a small program's code fits.
const EXHAUSTED_KIB: u64 = 8 << 10;
/// How long programs may wait for memory in all, while it is exhausted.
const EXHAUSTED_WAIT: Duration = Duration::from_millis(100);
/// With less than this part of the memory available, a large program's code may not fit.
const LOW_DIVISOR: u64 = 5;
/// How much longer than half of the time programs may wait for memory, while it is low.
const LOW_WAIT: Duration = Duration::from_secs(3);

static KILLS_COUNTED: AtomicU64 = AtomicU64::new(0);

/// Gives how many processes have been killed for lack of memory since the boot.
pub fn count_kills() -> Result<u64> {
    let kills = Figures::read(VMSTAT)?.get("oom_kill ")?;
    KILLS_COUNTED.fetch_max(kills, Ordering::Relaxed);
    Ok(kills)
}

/// Gives what [`count_kills`] gave last, without asking the kernel. Each reading of the guest's meters renews it.
pub fn kills_counted() -> u64 {
    KILLS_COUNTED.load(Ordering::Relaxed)
}

/// The kernel's running totals at one moment.
struct Reading {
    at: Instant,
    /// For how long some program has waited for memory.
    waited: Duration,
    /// How many pages programs have touched that had to be read from a disk.
    major_faults: u64,
    /// How many pages have been looked at because the whole guest was short, and not one cgroup at its limit.
    scanned: u64,
}

impl Reading {
    fn take() -> Result<Self> {
        let pressure = fs::read_to_string(PRESSURE).context(PRESSURE)?;
        let total = pressure.split_whitespace().find_map(|word| word.strip_prefix("total="));
        let events = Figures::read(VMSTAT)?;
        Ok(Self {
            at: Instant::now(),
            waited: Duration::from_micros(total.context("the pressure has no total")?.parse()?),
            major_faults: events.get("pgmajfault ")?,
            scanned: events.get("pgscan_kswapd ")? + events.get("pgscan_direct ")?,
        })
    }

    /// Gives for how long programs have waited since `before` because the guest dropped pages that they were using.
    ///
    /// The kernel also counts the work of streaming a file through the cache, and the waits at a container's own limit.
    fn thrashing_since(&self, before: &Self) -> Duration {
        let is_thrashing = self.major_faults > before.major_faults && self.scanned > before.scanned;
        if is_thrashing { self.waited.saturating_sub(before.waited) } else { Duration::ZERO }
    }
}

/// What happened between two readings.
#[derive(Debug, Clone, Copy)]
struct Interval {
    length: Duration,
    /// For how much of it some program waited for pages that the guest had dropped.
    waited: Duration,
    /// The memory that was free or could be freed at its end, with the free swap.
    available_kib: u64,
    total_kib: u64,
}

/// Adds up the waiting of one shortage.
#[derive(Debug, Default, PartialEq)]
struct Shortage {
    while_exhausted: Duration,
    while_low: Duration,
}

impl Shortage {
    /// Waiting with plenty available is only a large file going through the cache, and does not count.
    fn add(&mut self, Interval { length, waited, available_kib, total_kib }: Interval) {
        if available_kib >= total_kib / LOW_DIVISOR {
            *self = Self::default();
            return;
        }
        self.while_low = (self.while_low + waited).saturating_sub(length / 2);
        if available_kib < EXHAUSTED_KIB {
            self.while_exhausted += waited;
        }
        self.while_exhausted = self.while_exhausted.saturating_sub(length / 10);
    }

    fn needs_kill(&self) -> bool {
        self.while_exhausted >= EXHAUSTED_WAIT || self.while_low >= LOW_WAIT
    }
}

/// Starts the watch, on a thread of its own.
pub fn watch() -> Result<()> {
    let mut trigger = File::options().read(true).write(true).open(PRESSURE).context(PRESSURE)?;
    trigger.write_all(TRIGGER).context("cannot watch the memory")?;
    let watch = move || {
        loop {
            if let Err(error) = wait_for_pressure(&trigger).and_then(|()| follow_shortage()) {
                eprintln!("mayfly-init: the memory is no longer watched: {error:#}");
                return;
            }
        }
    };
    std::thread::Builder::new().spawn(watch).context("cannot start a thread")?;
    Ok(())
}

fn wait_for_pressure(trigger: &File) -> Result<()> {
    match poll(&mut [PollFd::new(trigger.as_fd(), PollFlags::POLLPRI)], PollTimeout::NONE) {
        Ok(_) | Err(Errno::EINTR) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

/// Takes readings until programs wait no more, or one has been killed.
fn follow_shortage() -> Result<()> {
    let mut shortage = Shortage::default();
    let kills_before = count_kills()?;
    let mut before = Reading::take()?;
    loop {
        std::thread::sleep(SAMPLE_INTERVAL);
        let now = Reading::take()?;
        let memory = Figures::read("/proc/meminfo")?;
        let interval = Interval {
            length: now.at - before.at,
            waited: now.thrashing_since(&before),
            available_kib: memory.get("MemAvailable:")? + memory.get("SwapFree:")?,
            total_kib: memory.get("MemTotal:")?,
        };
        let has_waited = now.waited > before.waited;
        before = now;

        shortage.add(interval);
        if shortage.needs_kill() {
            // The kernel may have killed meanwhile. Called by SysRq, its killer would not wait for that victim to go.
            if count_kills()? == kills_before {
                set("/proc/sysrq-trigger", "f")?;
            }
            std::thread::sleep(PAUSE_AFTER_KILL);
            return Ok(());
        }
        if !has_waited && shortage == Shortage::default() {
            return Ok(());
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const TOTAL_KIB: u64 = 480 << 10;

    fn interval(waited_ms: u64, available_kib: u64) -> Interval {
        let waited = Duration::from_millis(waited_ms);
        Interval { length: SAMPLE_INTERVAL, waited, available_kib, total_kib: TOTAL_KIB }
    }

    /// Gives how many of the intervals pass before a kill.
    fn until_kill(intervals: impl IntoIterator<Item = Interval>) -> Option<usize> {
        let mut shortage = Shortage::default();
        intervals.into_iter().take(1000).position(|interval| {
            shortage.add(interval);
            shortage.needs_kill()
        })
    }

    proptest! {
        #[test]
        fn nothing_is_killed_while_memory_is_available(waits in prop::collection::vec(0..=50u64, 0..500)) {
            prop_assert_eq!(until_kill(waits.into_iter().map(|waited| interval(waited, TOTAL_KIB / 2))), None);
        }

        #[test]
        fn a_full_guest_that_hardly_waits_is_left_alone(available in prop::collection::vec(0..TOTAL_KIB, 0..500)) {
            prop_assert_eq!(until_kill(available.into_iter().map(|available| interval(5, available))), None);
        }

        #[test]
        fn exhaustion_ends_within_half_a_second(waited in 15..=50u64, available in 0..EXHAUSTED_KIB) {
            prop_assert!(until_kill(std::iter::repeat(interval(waited, available))).unwrap() < 10);
        }
    }

    #[test]
    fn waiting_counts_only_while_the_whole_guest_drops_pages_that_are_in_use() {
        let reading = |waited_ms, major_faults, scanned| {
            let waited = Duration::from_millis(waited_ms);
            Reading { at: Instant::now(), waited, major_faults, scanned }
        };
        let before = reading(0, 0, 0);
        assert_eq!(reading(40, 1, 1).thrashing_since(&before), Duration::from_millis(40));
        assert_eq!(reading(40, 0, 1).thrashing_since(&before), Duration::ZERO);
        assert_eq!(reading(40, 1, 0).thrashing_since(&before), Duration::ZERO);
    }

    #[test]
    fn a_large_program_whose_code_does_not_fit_is_given_some_seconds() {
        assert_eq!(until_kill(std::iter::repeat(interval(50, 60 << 10))), Some(119));
        assert_eq!(until_kill(std::iter::repeat(interval(25, 60 << 10))), None);
    }
}
