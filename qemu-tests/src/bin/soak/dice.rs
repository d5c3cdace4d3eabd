//! The soak's random choices.

use sha2::{Digest, Sha256};

/// Makes choices from a seed. The same seed gives the same choices, though not the same races.
#[derive(Clone, Copy)]
pub struct Dice {
    pub seed: u64,
}

impl Dice {
    /// A random number for one purpose, in the lifecycle with this number.
    pub fn roll(self, purpose: &str, number: usize) -> u64 {
        let digest = Sha256::digest(format!("{} {purpose} {number}", self.seed));
        u64::from_be_bytes(std::array::from_fn(|index| digest[index]))
    }

    /// Is true for one lifecycle in `odds`, on average.
    pub fn one_in(self, odds: u64, purpose: &str, number: usize) -> bool {
        self.roll(purpose, number).is_multiple_of(odds)
    }
}
