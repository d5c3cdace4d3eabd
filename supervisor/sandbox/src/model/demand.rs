//! How many spare machines each template should have, as a pure function of its recent creates.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

/// The times of a template's latest creates, oldest first.
#[derive(Default)]
pub struct Demand(VecDeque<Instant>);

impl Demand {
    /// Counts a create. `most` is the largest pool that one template may have.
    pub fn count_create(&mut self, now: Instant, most: usize) {
        self.0.push_back(now);
        self.0.drain(..self.0.len().saturating_sub(most + 1));
    }

    pub fn forget_older(&mut self, age: Duration, now: Instant) {
        self.0.retain(|at| now - *at < age);
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Gives how many spares the template should have. One create is no sign of another.
    pub fn wanted(&self) -> usize {
        self.0.len().saturating_sub(1)
    }
}

/// Cuts the pools' wanted sizes down to a total.
///
/// The pools are served a machine at a time in turn, so that no template shuts another out.
pub fn share(wanted: &[usize], total: usize) -> Vec<usize> {
    let mut shares = vec![0; wanted.len()];
    let mut left = total;
    let rounds = wanted.iter().copied().max().unwrap_or_default();
    for round in 0..rounds {
        for (share, wanted_size) in shares.iter_mut().zip(wanted) {
            if *wanted_size > round && left > 0 {
                *share += 1;
                left -= 1;
            }
        }
    }
    shares
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn a_pool_follows_the_recent_creates_within_its_bound(gaps in prop::collection::vec(0..40u64, 0..30), most in 0..6usize) {
            let age = Duration::from_secs(60);
            let mut now = Instant::now();
            let mut demand = Demand::default();
            let mut all = Vec::new();
            for gap in gaps {
                now += Duration::from_secs(gap);
                all.push(now);
                demand.count_create(now, most);
                demand.forget_older(age, now);
                prop_assert_eq!(demand.wanted(), most.min(all.iter().filter(|at| now - **at < age).count() - 1));
            }
            demand.forget_older(age, now + age);
            prop_assert!(demand.is_empty() && demand.wanted() == 0);
        }

        #[test]
        fn shares_are_bounded_and_fair(wanted in prop::collection::vec(0..8usize, 0..8), total in 0..30usize) {
            let shares = share(&wanted, total);
            prop_assert_eq!(shares.iter().sum::<usize>(), total.min(wanted.iter().sum()));
            for (share, wanted_size) in shares.iter().zip(&wanted) {
                prop_assert!(share == wanted_size || share < wanted_size && shares.iter().all(|other| *other <= share + 1));
            }
        }
    }
}
