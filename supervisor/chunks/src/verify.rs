//! Reads back all that is needed, and names what is damaged.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::PathBuf;

use mayfly_types::{Damage, OrgId, Verification};

use crate::area::Area;
use crate::collect::Root;
use crate::digest::Digest;
use crate::store::Store;

struct Verifier<'a> {
    store: &'a Store,
    report: Verification,
    /// Each chunk that has been read, with its error if it is damaged.
    checked: HashMap<PathBuf, Option<String>>,
}

impl Verifier<'_> {
    /// Gives an error for each damaged part of one of a root's files.
    fn check_file(&mut self, root: &Root, file: Digest) -> Vec<String> {
        let manifest = match self.store.manifest(&root.scope, file) {
            Ok(manifest) => manifest,
            Err(error) => return vec![error.to_string()],
        };
        let mut errors = Vec::new();
        for chunk in manifest.chunks() {
            let path = self.store.find(&root.scope, Area::Chunks, chunk);
            let is_elsewhere = root.is_remote && !path.exists();
            if !is_elsewhere {
                errors.extend(self.check_chunk(&root.scope, chunk, path));
            }
        }
        errors
    }

    fn check_chunk(&mut self, scope: &OrgId, chunk: Digest, path: PathBuf) -> Option<String> {
        if let Some(known) = self.checked.get(&path) {
            return known.clone();
        }
        self.report.chunks += 1;
        let error = match self.store.chunk(scope, chunk) {
            Ok(bytes) => {
                self.report.bytes.0 += bytes.len() as u64;
                None
            }
            Err(error) => Some(error.to_string()),
        };
        self.checked.insert(path, error.clone());
        error
    }
}

impl Store {
    /// Reads every chunk of the roots' files, which must be held. Each image is verified again at its next use.
    pub fn verify(&self, roots: &[Root]) -> Verification {
        let mut verifier = Verifier { store: self, report: Verification::default(), checked: HashMap::new() };
        let mut affected_by = BTreeMap::<String, BTreeSet<String>>::new();
        for root in roots {
            for file in &root.files {
                for error in verifier.check_file(root, *file) {
                    affected_by.entry(error).or_default().insert(root.name.clone());
                }
            }
        }
        self.distrust_images();

        let mut report = verifier.report;
        for (error, names) in affected_by {
            report.damaged.push(Damage { error, affects: names.into_iter().collect() });
        }
        report
    }
}
