//! Kills VMMs and the supervisor at random.

use std::time::Duration;

use mayfly_qemu_tests::Rig;

use crate::dice::Dice;

/// A VMM is killed after one in this many lifecycles, on average.
const VMM_KILL_ODDS: u64 = 20;
/// The supervisor is killed after one in this many lifecycles, on average.
const SUPERVISOR_KILL_ODDS: u64 = 25;
const LONGEST_DELAY_MS: u64 = 300;

/// Owns the rig, and counts what it has killed there.
pub struct Killer {
    pub rig: Rig,
    dice: Dice,
    supervisor_kill_odds: u64,
    pub vmm_kills: usize,
    pub supervisor_kills: usize,
}

impl Killer {
    pub fn new(rig: Rig, dice: Dice, rarity: u64) -> Self {
        Self { rig, dice, supervisor_kill_odds: SUPERVISOR_KILL_ODDS * rarity, vmm_kills: 0, supervisor_kills: 0 }
    }

    pub fn maybe_kill_vmm(&mut self, number: usize) {
        if !self.dice.one_in(VMM_KILL_ODDS, "vmm", number) {
            return;
        }
        let vmms = self.rig.vmms();
        if vmms.is_empty() {
            return;
        }

        let victim = self.dice.roll("victim", number) as usize % vmms.len();
        self.rig.signal(&vmms[victim], "KILL");
        self.vmm_kills += 1;
    }

    /// A supervisor that is killed is started again at once.
    pub fn maybe_kill_supervisor(&mut self, number: usize) {
        if !self.dice.one_in(self.supervisor_kill_odds, "supervisor", number) {
            return;
        }

        std::thread::sleep(Duration::from_millis(self.dice.roll("delay", number) % LONGEST_DELAY_MS));
        self.rig.kill();
        self.rig.serve();
        self.supervisor_kills += 1;
    }
}
