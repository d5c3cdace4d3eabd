//! A check that the supervisor keeps little of what passes through it.

use super::rig::Rig;

/// An exec keeps up to 16 MiB of output. The rest is for buffers, and for code that runs for the first time.
const MAX_GROWTH_MIB: f64 = 40.0;

/// The supervisor's peak of resident memory at one moment.
///
/// Most of that peak is the program's own code, of which a debug build maps more. So the tests limit only its growth.
pub struct MemoryPeak {
    mib: f64,
}

impl MemoryPeak {
    pub fn of(rig: &Rig) -> Self {
        Self { mib: rig.memory_mib("VmHWM") }
    }

    #[track_caller]
    pub fn assert_grew_little(&self, rig: &Rig) {
        let before = self.mib;
        let now = Self::of(rig).mib;
        assert!(now - before < MAX_GROWTH_MIB, "the supervisor's peak grew from {before:.0} MiB to {now:.0}");
    }
}
