//! How many spare machines each template should have, as a pure function of its recent creates.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

/// The times of a template's latest creates, oldest first.
#[derive(Default)]
pub struct Demand(VecDeque<Instant>);

impl Demand {
    /// `most` is the largest pool that one template may have.
    pub fn note(&mut self, now: Instant, most: usize) {
        self.0.push_back(now);
        self.0.drain(..self.0.len().saturating_sub(most + 1));
    }

    pub fn forget_older(&mut self, age: Duration, now: Instant) {
        self.0.retain(|at| now - *at < age);
    }

    pub fn is_over(&self) -> bool {
        self.0.is_empty()
    }

    /// One create is no sign of another.
    pub fn wanted(&self) -> usize {
        self.0.len().saturating_sub(1)
    }
}

/// Cuts wishes down to a total. They are served a machine at a time in turn, so that no template shuts another out.
pub fn share(wishes: &[usize], mut total: usize) -> Vec<usize> {
    let mut shares = vec![0; wishes.len()];
    for round in 0..wishes.iter().copied().max().unwrap_or_default() {
        for (share, _) in shares.iter_mut().zip(wishes).filter(|(_, wish)| **wish > round).take(total) {
            *share = *share + 1;
            total = total - 1;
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
                demand.note(now, most);
                demand.forget_older(age, now);
                prop_assert_eq!(demand.wanted(), most.min(all.iter().filter(|at| now - **at < age).count() - 1));
            }
            demand.forget_older(age, now + age);
            prop_assert!(demand.is_over() && demand.wanted() == 0);
        }

        #[test]
        fn shares_are_bounded_and_fair(wishes in prop::collection::vec(0..8usize, 0..8), total in 0..30usize) {
            let shares = share(&wishes, total);
            prop_assert_eq!(shares.iter().sum::<usize>(), total.min(wishes.iter().sum()));
            for (share, wish) in shares.iter().zip(&wishes) {
                prop_assert!(share == wish || share < wish && shares.iter().all(|other| *other <= share + 1));
            }
        }
    }
}
