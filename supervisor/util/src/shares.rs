//! Fair shares of something that all organizations draw on.
//!
//! An organization may hold no more than it leaves for the others. So one alone gets half, a second gets half of the
//! rest, and a newcomer still finds some.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use mayfly_types::OrgId;

use crate::mutex::lock;

#[derive(Default)]
struct Holdings {
    total: u64,
    by_org: HashMap<OrgId, u64>,
}

/// Counts what each organization holds. Clones share the counts.
#[derive(Clone, Default)]
pub struct Shares(Arc<Mutex<Holdings>>);

/// A part of what an organization holds, which is given back when this is dropped.
pub struct Share {
    shares: Shares,
    org: OrgId,
    amount: u64,
}

impl Shares {
    /// Begins a share that holds nothing yet.
    pub fn begin(&self, org: &OrgId) -> Share {
        Share { shares: self.clone(), org: org.clone(), amount: 0 }
    }

    /// Gives what all organizations hold together.
    pub fn total(&self) -> u64 {
        lock(&self.0).total
    }
}

impl Share {
    /// Adds `more` if that is fair, where all organizations together have `capacity`. Tells whether it did.
    #[must_use]
    pub fn grow(&mut self, more: u64, capacity: u64) -> bool {
        let mut holdings = lock(&self.shares.0);
        let held = holdings.by_org.get(&self.org).copied().unwrap_or(0) + more;
        let left = capacity.saturating_sub(holdings.total + more);
        if held > left {
            return false;
        }
        holdings.total += more;
        holdings.by_org.insert(self.org.clone(), held);
        self.amount += more;
        true
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        let mut holdings = lock(&self.shares.0);
        holdings.total -= self.amount;
        if let Some(held) = holdings.by_org.get_mut(&self.org) {
            *held -= self.amount;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_organization_gets_half_of_what_the_others_have_left_and_gives_it_back() {
        let shares = Shares::default();
        let take_all = || {
            let mut share = shares.begin(&OrgId::generate());
            while share.grow(1, 1000) {}
            share
        };

        let taken = [(); 3].map(|()| take_all());
        assert_eq!(taken.each_ref().map(|share| share.amount), [500, 250, 125]);
        assert!(!shares.begin(&taken[0].org).grow(1, 1000));

        drop(taken);
        assert_eq!(shares.total(), 0);
        assert_eq!(take_all().amount, 500);
    }
}
