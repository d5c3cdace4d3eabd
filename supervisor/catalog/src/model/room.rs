//! The arithmetic of the disk's account: what may be promised, what may be written, and how short the disk is.

use mayfly_types::config::Config;
use mayfly_types::{ByteCount, Mib};

/// With less than this free, a filesystem may refuse any write.
const LEAST_USABLE: Mib = Mib(8);
/// The levels of [`Pressure`] are fractions of the reserve, or of this if the reserve is smaller.
const LEAST_MARGIN: Mib = Mib(128);

/// The data directory's filesystem at one instant.
#[derive(Debug, Clone, Copy)]
pub struct Filesystem {
    pub size: ByteCount,
    /// What a user other than root may still write.
    pub free: ByteCount,
}

/// How short of room the disk is, from the worst to the best.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Pressure {
    /// Writes fail.
    Full,
    /// Less than half the reserve is free.
    Critical,
    /// Less than three quarters of the reserve is free.
    Short,
    /// Less than twice the reserve is free.
    Low,
    Ample,
}

/// What has been set aside, beyond what is on the disk.
#[derive(Debug, Clone, Copy, Default)]
pub struct Commitments {
    /// The full sizes of guests' disks, volumes and scratch drives.
    pub promised: u64,
    /// What the supervisor is about to write.
    pub claimed: u64,
}

/// The operator's settings for the disk.
#[derive(Debug, Clone, Copy)]
pub struct Terms {
    pub reserve: Mib,
    pub overcommit: f64,
}

impl Terms {
    pub fn of(config: &Config) -> Self {
        Self { reserve: config.reserve_disk_mb, overcommit: config.disk_overcommit }
    }

    /// Gives what could be promised on an empty disk.
    pub fn budget(self, filesystem: Filesystem) -> ByteCount {
        let unreserved = filesystem.size.0.saturating_sub(self.reserve.bytes().0);
        ByteCount((unreserved as f64 * self.overcommit) as u64)
    }

    /// Gives what can still be promised. `written` is the part of the promises that is on the disk already.
    pub fn unpromised(self, filesystem: Filesystem, commitments: Commitments, written: u64) -> ByteCount {
        let used = filesystem.size.0.saturating_sub(filesystem.free.0);
        let unwritten = commitments.promised.saturating_sub(written);
        ByteCount(self.budget(filesystem).0.saturating_sub(used + unwritten + commitments.claimed))
    }

    /// Gives what can be written now and leave the reserve free.
    pub fn writable(self, filesystem: Filesystem, commitments: Commitments) -> ByteCount {
        ByteCount(filesystem.free.0.saturating_sub(self.reserve.bytes().0 + commitments.claimed))
    }

    /// Tells whether guests must always find the room that they were promised.
    pub fn is_strict(self) -> bool {
        self.overcommit <= 1.0
    }

    pub fn pressure(self, filesystem: Filesystem) -> Pressure {
        let margin = self.reserve.max(LEAST_MARGIN).bytes().0;
        match filesystem.free.0 {
            free if free < LEAST_USABLE.bytes().0 => Pressure::Full,
            free if free < margin / 2 => Pressure::Critical,
            free if free < margin / 4 * 3 => Pressure::Short,
            free if free < margin.saturating_mul(2) => Pressure::Low,
            _ => Pressure::Ample,
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const SIZE: u64 = 3000 << 20;
    const TERMS: Terms = Terms { reserve: Mib(1000), overcommit: 1.0 };

    #[derive(Debug, Clone)]
    enum Step {
        Promise(u64),
        /// A guest writes this percentage of what it has not written yet.
        Write(prop::sample::Index, u64),
        Save(u64),
        Release(prop::sample::Index),
    }

    struct Drive {
        size: u64,
        written: u64,
    }

    fn step() -> impl Strategy<Value = Step> {
        prop_oneof![
            (1..SIZE / 3).prop_map(Step::Promise),
            (any::<prop::sample::Index>(), 1..=100u64).prop_map(|(which, percent)| Step::Write(which, percent)),
            (1..SIZE / 6).prop_map(Step::Save),
            any::<prop::sample::Index>().prop_map(Step::Release),
        ]
    }

    proptest! {
        #[test]
        fn without_overcommit_every_guest_can_fill_its_drives(steps in prop::collection::vec(step(), 0..60)) {
            let mut drives = Vec::<Drive>::new();
            let mut stored = 0;
            for step in steps {
                let written: u64 = drives.iter().map(|drive| drive.written).sum();
                let promised = drives.iter().map(|drive| drive.size).sum();
                let filesystem = Filesystem { size: ByteCount(SIZE), free: ByteCount(SIZE - stored - written) };
                let room = TERMS.unpromised(filesystem, Commitments { promised, claimed: 0 }, written).0;
                prop_assert_eq!(room, SIZE - TERMS.reserve.bytes().0 - stored - promised);
                match step {
                    Step::Promise(size) if size <= room => drives.push(Drive { size, written: 0 }),
                    Step::Save(bytes) if bytes <= room => stored += bytes,
                    Step::Write(which, percent) if !drives.is_empty() => {
                        let drive = which.get_mut(&mut drives);
                        drive.written += (drive.size - drive.written) * percent / 100;
                    }
                    Step::Release(which) if !drives.is_empty() => {
                        drives.remove(which.index(drives.len()));
                    }
                    _ => {}
                }
            }
        }
    }

    #[test]
    fn pressure_follows_the_reserve_and_has_its_levels_even_without_one() {
        let pressure = |reserve, free| {
            let filesystem = Filesystem { size: ByteCount(SIZE), free: Mib(free).bytes() };
            Terms { reserve: Mib(reserve), ..TERMS }.pressure(filesystem)
        };
        let levels = [Pressure::Full, Pressure::Critical, Pressure::Short, Pressure::Low, Pressure::Ample];
        assert_eq!([7, 499, 749, 1999, 2000].map(|free| pressure(1000, free)), levels);
        assert_eq!([7, 63, 95, 255, 256].map(|free| pressure(0, free)), levels);
    }
}
