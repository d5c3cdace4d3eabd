//! Finds sandboxes by id, or by a label, without looking through the others.

use std::collections::{HashMap, HashSet};

use mayfly_types::{MachineId, SandboxId};

use crate::model::record::Record;

/// Something other than its id that a sandbox is looked up by.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Label {
    Machine(MachineId),
    /// The build, bake or run that an internal sandbox works for.
    Purpose(String),
    /// The set of forks that were made together.
    Tree(String),
}

impl Label {
    pub fn all_of(record: &Record) -> Vec<Self> {
        let mut labels = Vec::new();
        labels.extend(record.sandbox.purpose.clone().map(Self::Purpose));
        labels.extend(record.sandbox.tree_id.clone().map(Self::Tree));
        labels.push(Self::Machine(record.machine.id.clone()));
        labels
    }
}

struct Labelled<T> {
    value: T,
    labels: Vec<Label>,
}

/// A map from sandboxes' ids to values, which can also be searched by label.
pub struct LabelIndex<T> {
    by_id: HashMap<SandboxId, Labelled<T>>,
    by_label: HashMap<Label, HashSet<SandboxId>>,
}

impl<T> Default for LabelIndex<T> {
    fn default() -> Self {
        Self { by_id: HashMap::new(), by_label: HashMap::new() }
    }
}

impl<T: Clone> LabelIndex<T> {
    pub fn insert(&mut self, id: &SandboxId, value: T, labels: Vec<Label>) {
        self.remove(id);
        for label in &labels {
            self.by_label.entry(label.clone()).or_default().insert(id.clone());
        }
        self.by_id.insert(id.clone(), Labelled { value, labels });
    }

    /// Replaces a sandbox's labels. A sandbox that has been removed stays removed.
    pub fn relabel(&mut self, id: &SandboxId, labels: Vec<Label>) {
        if let Some(value) = self.get(id) {
            self.insert(id, value, labels);
        }
    }

    pub fn remove(&mut self, id: &SandboxId) {
        let Some(removed) = self.by_id.remove(id) else { return };
        for label in removed.labels {
            let Some(ids) = self.by_label.get_mut(&label) else { continue };
            ids.remove(id);
            if ids.is_empty() {
                self.by_label.remove(&label);
            }
        }
    }

    pub fn get(&self, id: &SandboxId) -> Option<T> {
        self.by_id.get(id).map(|found| found.value.clone())
    }

    pub fn labelled(&self, label: &Label) -> Vec<T> {
        let Some(ids) = self.by_label.get(label) else { return Vec::new() };
        ids.iter().filter_map(|id| self.get(id)).collect()
    }

    pub fn all(&self) -> Vec<T> {
        self.by_id.values().map(|found| found.value.clone()).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::prelude::*;

    use super::*;

    fn label(number: u8) -> Label {
        let name = (number / 3).to_string();
        match number % 3 {
            0 => Label::Machine(name.into()),
            1 => Label::Purpose(name),
            _ => Label::Tree(name),
        }
    }

    proptest! {
        #[test]
        fn it_finds_what_a_search_would_and_keeps_no_unused_label(
            steps in prop::collection::vec((0..3, 0..4u8, prop::collection::vec(0..6u8, 0..4)), 0..40),
        ) {
            let mut index = LabelIndex::default();
            let mut model = BTreeMap::new();
            for (step, number, numbers) in steps {
                let id = SandboxId::from(number.to_string());
                let labels = numbers.iter().copied().map(label).collect();
                match step {
                    0 => {
                        index.insert(&id, number, labels);
                        model.insert(number, numbers);
                    }
                    1 => {
                        index.relabel(&id, labels);
                        model.entry(number).and_modify(|old| *old = numbers);
                    }
                    _ => {
                        index.remove(&id);
                        model.remove(&number);
                    }
                }
                prop_assert_eq!(index.get(&id).is_some(), model.contains_key(&number));
                prop_assert_eq!(index.all().len(), model.len());
                for wanted in 0..6 {
                    let expected: Vec<_> = model.keys().copied().filter(|number| model[number].contains(&wanted)).collect();
                    let mut found = index.labelled(&label(wanted));
                    found.sort_unstable();
                    prop_assert_eq!(index.by_label.contains_key(&label(wanted)), !expected.is_empty());
                    prop_assert_eq!(found, expected);
                }
            }
        }
    }
}
