//! Named series of times, and how they are printed.

use std::time::Duration;

use anyhow::Result;

const WARM_UP_ROUNDS: usize = 3;

struct Series {
    name: String,
    samples: Vec<Duration>,
}

impl Series {
    /// The percentile by nearest rank, in milliseconds.
    fn percentile(&self, percent: usize) -> f64 {
        let mut sorted = self.samples.clone();
        sorted.sort();
        let rank = (sorted.len() * percent).div_ceil(100);
        sorted[rank - 1].as_secs_f64() * 1000.0
    }
}

/// Series of times, in the order in which they were first added.
#[derive(Default)]
pub struct Table(Vec<Series>);

impl Table {
    /// Runs a few rounds that do not count, then `count` that do, and prints what they added.
    pub fn of(count: usize, mut round: impl FnMut(&mut Self) -> Result<()>) -> Result<Self> {
        for _ in 0..WARM_UP_ROUNDS.min(count / 10) {
            round(&mut Self::default())?;
        }

        let mut table = Self::default();
        for _ in 0..count {
            round(&mut table)?;
        }
        table.print(count);
        Ok(table)
    }

    pub fn print(&self, count: usize) {
        println!("\n{:<40}{:>10}{:>10}{:>10}", format!("{count} samples"), "p50 ms", "p99 ms", "p99/p50");
        for series in &self.0 {
            let median = series.percentile(50);
            let worst = series.percentile(99);
            println!("{:<40}{median:>10.1}{worst:>10.1}{:>9.2}x", series.name, worst / median);
        }
        println!();
    }

    /// Adds each time to the series `KIND: STEP`.
    pub fn add<const N: usize>(&mut self, kind: &str, steps: [&str; N], times: [Duration; N]) {
        for (step, time) in steps.into_iter().zip(times) {
            let name = format!("{kind}: {step}");
            match self.0.iter_mut().find(|series| series.name == name) {
                Some(series) => series.samples.push(time),
                None => self.0.push(Series { name, samples: vec![time] }),
            }
        }
    }

    /// Joins two tables, so that their series can be compared.
    pub fn and(mut self, other: Self) -> Self {
        self.0.extend(other.0);
        self
    }

    fn median(&self, name: &str) -> f64 {
        let series = self.0.iter().find(|series| series.name == name);
        series.expect("it was timed").percentile(50)
    }

    /// Prints the ratio of two medians.
    pub fn compare(&self, measured: &str, against: &str) {
        println!("{:.2}x  {measured} / {against}", self.median(measured) / self.median(against));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_percentile_is_the_sample_of_the_nearest_rank() {
        let series = Series { name: String::new(), samples: [4, 1, 3, 2].map(Duration::from_secs).into() };
        assert_eq!(series.percentile(50), 2000.0);
        assert_eq!(series.percentile(99), 4000.0);
    }

    #[test]
    fn the_warm_up_rounds_do_not_count() {
        let mut rounds = 0;
        let table = Table::of(10, |table| {
            rounds += 1;
            table.add("plain", ["create"], [Duration::from_secs(rounds)]);
            Ok(())
        });
        assert_eq!(rounds, 11);
        assert_eq!(table.unwrap().median("plain: create"), 6000.0);
    }
}
