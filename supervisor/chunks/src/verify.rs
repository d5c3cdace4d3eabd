//! Reads back all that is needed, and names what is damaged.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use mayfly_types::{Damage, Verification};

use crate::{CHUNKS, Root, Store};

impl Store {
    /// The roots' files must be held.
    pub fn verify(&self, roots: &[Root]) -> Verification {
        let mut found = Verification::default();
        let mut faults = HashMap::new();
        let mut damaged = BTreeMap::<String, BTreeSet<&str>>::new();
        for Root { name, scope, files, is_remote } in roots {
            for manifest in files.iter().map(|file| self.manifest(scope, *file)) {
                let mut errors = Vec::from_iter(manifest.as_ref().err().map(ToString::to_string));
                for chunk in manifest.iter().flat_map(|manifest| manifest.chunks()) {
                    let path = self.find(scope, CHUNKS, chunk);
                    if *is_remote && !path.exists() {
                        continue;
                    }
                    let read = || {
                        found.chunks += 1;
                        self.chunk(scope, chunk).map(|bytes| found.bytes.0 += bytes.len() as u64).err()
                    };
                    errors.extend(faults.entry(path).or_insert_with(read).as_ref().map(ToString::to_string));
                }
                for error in errors {
                    damaged.entry(error).or_default().insert(name);
                }
            }
        }
        self.distrust_images();
        let damage = |(error, names): (_, BTreeSet<&str>)| Damage {
            error,
            affects: names.into_iter().map(Into::into).collect(),
        };
        Verification { damaged: damaged.into_iter().map(damage).collect(), ..found }
    }
}
