//! How a configuration names a disk.

use serde::{Deserialize, Serialize};

/// A disk must meet all that is given. Sizes are in the makers' gigabytes, of 10^9 bytes.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct DiskSelector {
    pub serial: Option<String>,
    /// A path that leads to the disk, such as a link in /dev/disk/by-path.
    pub path: Option<String>,
    pub min_gb: Option<u64>,
    pub max_gb: Option<u64>,
}

impl DiskSelector {
    /// Whether a disk with this serial number and size is selected. `is_at` tells whether a path leads to that disk.
    pub fn matches(&self, serial: Option<&str>, bytes: u64, is_at: impl Fn(&str) -> bool) -> bool {
        let gigabytes = bytes / 1_000_000_000;
        self.serial.as_deref().is_none_or(|wanted| serial.is_some_and(|serial| serial.trim() == wanted))
            && self.path.as_deref().is_none_or(is_at)
            && (self.min_gb.unwrap_or(0)..=self.max_gb.unwrap_or(u64::MAX)).contains(&gigabytes)
    }
}
