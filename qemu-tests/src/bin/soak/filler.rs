//! Fills and frees the host's disk at random.

use std::time::Duration;

use mayfly_qemu_tests::SmallDisk;

use crate::dice::Dice;

const LONGEST_FREE_MS: u64 = 12_000;
const LONGEST_FULL_MS: u64 = 2_000;

pub struct Filler {
    disk: SmallDisk,
    dice: Dice,
    longest_free_ms: u64,
    pub fills: usize,
}

impl Filler {
    pub fn new(disk: SmallDisk, dice: Dice, rarity: u64) -> Self {
        Self { disk, dice, longest_free_ms: LONGEST_FREE_MS * rarity, fills: 0 }
    }

    /// Fills and frees the disk for as long as `work` runs, and leaves it free.
    pub fn during<T: Send>(&mut self, work: impl FnOnce() -> T + Send) -> T {
        std::thread::scope(|scope| {
            let working = scope.spawn(work);
            while !working.is_finished() {
                self.wait("free", self.longest_free_ms);
                self.disk.fill();
                self.wait("full", LONGEST_FULL_MS);
                self.disk.free();
                self.fills += 1;
            }
            working.join().expect("no worker has panicked")
        })
    }

    fn wait(&self, purpose: &str, longest_ms: u64) {
        std::thread::sleep(Duration::from_millis(self.dice.roll(purpose, self.fills) % longest_ms));
    }
}
