//! What a saved guest consists of. It names every file that it needs, so it depends on no other.

use std::collections::{BTreeMap, BTreeSet};

use mayfly_chunks::Digest;
use mayfly_chunks::partial::ChunkNumber;
use mayfly_types::platform::Platform;
use mayfly_types::{Mount, NetworkPolicy, POSTGRESQL_TEMPLATE, RunAs, Shape};
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Contents {
    pub template: String,
    pub shape: Shape,
    pub network: NetworkPolicy,
    #[serde(default)]
    pub run_as: RunAs,
    pub platform: Platform,
    /// The root filesystem, the kernel and the initramfs that it was running on.
    pub boot: [Digest; 3],
    pub memory: Digest,
    pub devices: Digest,
    pub disk: Digest,
    /// The volumes, in the order of their drives.
    pub volumes: Vec<SavedVolume>,
    /// Whether the guest had flushed its filesystems.
    pub synced: bool,
    pub pause_ms: u64,
    /// The chunks of `memory` that the last lazy restore of this guest read first, in that order.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub read_first: Vec<ChunkNumber>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SavedVolume {
    pub mount: Mount,
    /// The volume's content. A hibernated sandbox has no copy of a volume that stays attached to it.
    pub copy: Option<Digest>,
    /// How many writers a volume with no copy had had. The saved memory fits no later state of it.
    pub writes: u64,
}

impl Contents {
    /// Describes the backup of a database, which has a volume and no guest.
    ///
    /// The volume stands in for each of a guest's files, so that whatever keeps or moves snapshots does so for backups.
    pub(crate) fn of_backup(volume: Digest, mount: Mount, platform: Platform) -> Self {
        Self {
            template: POSTGRESQL_TEMPLATE.into(),
            shape: Shape::of_built_in(POSTGRESQL_TEMPLATE),
            network: NetworkPolicy::default(),
            run_as: RunAs::default(),
            platform,
            boot: [volume; 3],
            memory: volume,
            devices: volume,
            disk: volume,
            volumes: vec![SavedVolume { mount, copy: Some(volume), writes: 0 }],
            synced: true,
            pause_ms: 0,
            read_first: Vec::new(),
        }
    }

    /// Lists the files that it needs in the store, each once.
    pub fn files(&self) -> Vec<Digest> {
        let copies = self.volumes.iter().filter_map(|volume| volume.copy);
        let mut files = Vec::new();
        for file in self.boot.into_iter().chain([self.memory, self.devices, self.disk]).chain(copies) {
            if !files.contains(&file) {
                files.push(file);
            }
        }
        files
    }

    pub fn mounts(&self) -> Vec<Mount> {
        self.volumes.iter().map(|volume| volume.mount.clone()).collect()
    }
}

/// The variables that a sandbox's commands get.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Environment {
    pub variables: BTreeMap<String, String>,
    /// The values to mask in its console log. Those of its ancestors are still in its memory.
    pub secrets: BTreeSet<String>,
}
