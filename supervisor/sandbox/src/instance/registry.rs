//! Every sandbox on this host that is not confirmed destroyed.

use std::sync::{Arc, Mutex};

use mayfly_types::SandboxId;
use mayfly_util::lock;

use crate::instance::handle::SandboxHandle;
use crate::model::index::{Label, LabelIndex};
use crate::model::record::Record;

/// Finds the handles of sandboxes. Each state driver adds its own sandbox, and removes it once it is destroyed.
#[derive(Default)]
pub struct Registry(Mutex<LabelIndex<Arc<SandboxHandle>>>);

impl Registry {
    pub fn get(&self, id: &SandboxId) -> Option<Arc<SandboxHandle>> {
        lock(&self.0).get(id)
    }

    /// Finds the sandbox that a holder's name in the ledger stands for, if it stands for one.
    pub fn holder(&self, name: &str) -> Option<Arc<SandboxHandle>> {
        self.get(&name.to_owned().into())
    }

    pub fn all(&self) -> Vec<Arc<SandboxHandle>> {
        lock(&self.0).all()
    }

    pub fn count_stalled(&self) -> usize {
        self.all().iter().filter(|handle| handle.stall().is_some()).count()
    }

    pub fn labelled(&self, label: &Label) -> Vec<Arc<SandboxHandle>> {
        lock(&self.0).labelled(label)
    }

    pub(super) fn insert(&self, handle: Arc<SandboxHandle>) {
        let id = handle.id.clone();
        let labels = handle.with_record(Label::all_of);
        lock(&self.0).insert(&id, handle, labels);
    }

    /// Lets a sandbox be found by its new machine.
    pub(super) fn relabel(&self, record: &Record) {
        lock(&self.0).relabel(&record.sandbox.id, Label::all_of(record));
    }

    pub(super) fn remove(&self, id: &SandboxId) {
        lock(&self.0).remove(id);
    }
}
