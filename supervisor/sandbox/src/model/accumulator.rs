//! The arithmetic of the bill. Readings are totals, so one that is repeated, late or lost never counts twice.

use std::time::Duration;

use jiff::Timestamp;
use mayfly_types::config::Config;
use mayfly_types::{ByteCount, GuestUsage, Metrics, Micros, Shape, Usage};

const HOUR: u128 = 3600;
const MONTH_HOURS: u128 = 730;
const GIB: u128 = 1 << 30;
/// Every price's unit divides this, so a cost is a whole number of these parts of a micro and nothing is rounded away.
const PARTS: u128 = GIB * HOUR * 1000 * MONTH_HOURS;

/// What the counters said at one moment. A figure that could not be read is zero, which changes nothing.
#[derive(Debug, Clone, Default)]
pub struct Reading {
    /// The totals so far. The storage and the cost in them are not used.
    pub usage: Usage,
    pub guest: Option<GuestUsage>,
    pub stored: Option<DiskReading>,
}

/// How much was on disk at one moment.
#[derive(Debug, Clone, Copy)]
pub struct DiskReading {
    pub bytes: ByteCount,
    pub at: Timestamp,
}

impl Reading {
    /// Gives the reading of something that uses only storage.
    pub fn of_storage(bytes: ByteCount, at: Timestamp) -> Self {
        Self { stored: Some(DiskReading { bytes, at }), ..Self::default() }
    }
}

/// Adds readings up into usage and its cost.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct UsageAccumulator {
    pub metrics: Metrics,
    /// The time up to which storage has been counted.
    pub stored_at: Option<Timestamp>,
    /// Storage short of one MiB-second, in byte-milliseconds.
    pub storage_carry: u64,
    /// Cost short of one micro, in `PARTS`.
    pub cost_carry: u64,
}

impl UsageAccumulator {
    pub fn starting(at: Timestamp) -> Self {
        Self { stored_at: Some(at), ..Self::default() }
    }

    /// Takes in a reading at today's prices, and gives what it added.
    pub fn advance(&mut self, reading: &Reading, prices: &Config) -> Usage {
        let known = self.metrics.usage;
        let seen = reading.usage;
        let mut added = Usage {
            cpu_ms: seen.cpu_ms.saturating_sub(known.cpu_ms),
            memory_mib_seconds: seen.memory_mib_seconds.saturating_sub(known.memory_mib_seconds),
            egress_bytes: ByteCount(seen.egress_bytes.0.saturating_sub(known.egress_bytes.0)),
            ingress_bytes: ByteCount(seen.ingress_bytes.0.saturating_sub(known.ingress_bytes.0)),
            ..Usage::default()
        };
        if let Some(stored) = reading.stored {
            added.storage_mib_seconds = self.advance_storage(stored);
        }
        added.cost_micros = Micros(carry(&mut self.cost_carry, cost_in_parts(added, prices), PARTS));

        self.metrics.usage = known + added;
        self.metrics.guest = self.metrics.guest.into_iter().chain(reading.guest).max_by_key(|guest| guest.read_at);
        added
    }

    /// Gives the MiB-seconds since the last reading of the disk. A reading that is no newer adds nothing.
    fn advance_storage(&mut self, stored: DiskReading) -> u64 {
        let held_ms = match self.stored_at {
            Some(last) if stored.at <= last => return 0,
            Some(last) => stored.at.duration_since(last).as_millis() as u128,
            None => 0,
        };
        self.stored_at = Some(stored.at);
        carry(&mut self.storage_carry, u128::from(stored.bytes.0) * held_ms, 1000 << 20)
    }
}

fn cost_in_parts(usage: Usage, prices: &Config) -> u128 {
    let charge =
        |amount: u64, price: Micros, per: u128| (u128::from(amount) * u128::from(price.0)).saturating_mul(PARTS / per);
    let charges = [
        charge(usage.cpu_ms, prices.price_cpu_hour, HOUR * 1000),
        charge(usage.memory_mib_seconds, prices.price_memory_gib_hour, HOUR * 1024),
        charge(usage.storage_mib_seconds, prices.price_storage_gib_month, HOUR * MONTH_HOURS * 1024),
        charge(usage.egress_bytes.0, prices.price_egress_gib, GIB),
        charge(usage.ingress_bytes.0, prices.price_ingress_gib, GIB),
    ];
    charges.into_iter().fold(0, u128::saturating_add)
}

/// Gives the cost over `time` of a sandbox with no network, whose processors are all busy and whose disk is full.
pub fn worst_cost(shape: Shape, time: Duration, prices: &Config) -> Micros {
    let seconds = u128::from(time.as_secs());
    let charge = |amount: u128, price: Micros| amount * seconds * u128::from(price.0);
    let cpu = charge(u128::from(shape.cpu + 1) * 1024 * MONTH_HOURS, prices.price_cpu_hour);
    let memory = charge(u128::from(shape.memory_mb.0) * MONTH_HOURS, prices.price_memory_gib_hour);
    let disk = charge(u128::from(shape.disk_mb.0), prices.price_storage_gib_month);

    let micros = (cpu + memory + disk).div_ceil(HOUR * 1024 * MONTH_HOURS);
    Micros(u64::try_from(micros).unwrap_or(u64::MAX))
}

/// Gives the cost of storing `bytes` for a month.
pub fn monthly_cost(bytes: ByteCount, prices: &Config) -> Micros {
    Micros((u128::from(bytes.0) * u128::from(prices.price_storage_gib_month.0) / GIB) as u64)
}

/// Adds `parts` to what is left over from before, and gives the whole units in the sum.
fn carry(left_over: &mut u64, parts: u128, per_unit: u128) -> u64 {
    let sum = parts.saturating_add((*left_over).into());
    *left_over = (sum % per_unit) as u64;
    u64::try_from(sum / per_unit).unwrap_or(u64::MAX)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// A sandbox that uses everything steadily, read `ms` after its start.
    fn reading(ms: u64) -> Reading {
        let egress_bytes = ByteCount(ms * 1001);
        let ingress_bytes = ByteCount(ms * 77);
        let usage = Usage {
            cpu_ms: ms / 3,
            memory_mib_seconds: ms * 512 / 1000,
            egress_bytes,
            ingress_bytes,
            ..Usage::default()
        };
        Reading {
            usage,
            guest: None,
            stored: Some(DiskReading {
                bytes: ByteCount(123_456_789),
                at: Timestamp::from_millisecond(ms as i64).unwrap(),
            }),
        }
    }

    fn prices([cpu, memory, storage, egress, ingress]: [u64; 5]) -> Config {
        Config {
            price_cpu_hour: Micros(cpu),
            price_memory_gib_hour: Micros(memory),
            price_storage_gib_month: Micros(storage),
            price_egress_gib: Micros(egress),
            price_ingress_gib: Micros(ingress),
            ..Config::default()
        }
    }

    proptest! {
        #[test]
        fn any_ticks_in_any_order_add_up_to_one_final_reading(
            ticks in prop::collection::vec(prop::option::of(0..10_000_000u64), 0..30),
            prices in prop::array::uniform5(0..1_000_000_000u64).prop_map(prices),
        ) {
            let mut ticked = UsageAccumulator::starting(Timestamp::UNIX_EPOCH);
            let mut at_once = UsageAccumulator::starting(Timestamp::UNIX_EPOCH);
            let readings = ticks.iter().chain(&ticks).map(|tick| tick.map(reading).unwrap_or_default());
            let billed = readings.chain([reading(10_000_000)]).fold(Usage::default(), |sum, next| sum + ticked.advance(&next, &prices));
            prop_assert_eq!(billed, at_once.advance(&reading(10_000_000), &prices));
            prop_assert_eq!(ticked, at_once);
        }
    }

    #[test]
    fn one_of_each_unit_costs_its_price() {
        let egress_bytes = ByteCount(1 << 30);
        let ingress_bytes = ByteCount(1 << 30);
        let usage = Usage {
            cpu_ms: 3_600_000,
            memory_mib_seconds: 1024 * 3600,
            egress_bytes,
            ingress_bytes,
            ..Usage::default()
        };
        let stored = Some(DiskReading { bytes: ByteCount(1 << 30), at: Timestamp::from_second(730 * 3600).unwrap() });
        let added = UsageAccumulator::starting(Timestamp::UNIX_EPOCH)
            .advance(&Reading { usage, guest: None, stored }, &prices([1, 20, 300, 4000, 50_000]));
        assert_eq!(added.cost_micros, Micros(54_321));
    }
}
