//! Finds sandboxes by id, or by a label, without looking through the others.

use std::collections::{HashMap, HashSet};

use mayfly_types::{MachineId, SandboxId};

use crate::db::sandboxes::Record;

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Label {
    Machine(MachineId),
    Purpose(String),
    Tree(String),
}

impl Label {
    pub fn all_of(Record { machine, sandbox, .. }: &Record) -> Vec<Self> {
        let shared = [sandbox.purpose.clone().map(Self::Purpose), sandbox.tree_id.clone().map(Self::Tree)];
        shared.into_iter().flatten().chain([Self::Machine(machine.clone())]).collect()
    }
}

pub struct Roster<T> {
    by_id: HashMap<SandboxId, (T, Vec<Label>)>,
    by_label: HashMap<Label, HashSet<SandboxId>>,
}

impl<T> Default for Roster<T> {
    fn default() -> Self {
        Self { by_id: HashMap::new(), by_label: HashMap::new() }
    }
}

impl<T: Clone> Roster<T> {
    pub fn insert(&mut self, id: &SandboxId, value: T, labels: Vec<Label>) {
        self.remove(id);
        for label in &labels {
            self.by_label.entry(label.clone()).or_default().insert(id.clone());
        }
        self.by_id.insert(id.clone(), (value, labels));
    }

    /// One that has been removed stays so.
    pub fn relabel(&mut self, id: &SandboxId, labels: Vec<Label>) {
        if let Some(value) = self.get(id) {
            self.insert(id, value, labels);
        }
    }

    pub fn remove(&mut self, id: &SandboxId) {
        for label in self.by_id.remove(id).into_iter().flat_map(|(_, labels)| labels) {
            if self.by_label.get_mut(&label).is_some_and(|ids| ids.remove(id) && ids.is_empty()) {
                self.by_label.remove(&label);
            }
        }
    }

    pub fn get(&self, id: &SandboxId) -> Option<T> {
        self.by_id.get(id).map(|(value, _)| value.clone())
    }

    pub fn labelled(&self, label: &Label) -> Vec<T> {
        self.by_label.get(label).into_iter().flatten().filter_map(|id| self.get(id)).collect()
    }

    pub fn all(&self) -> Vec<T> {
        self.by_id.values().map(|(value, _)| value.clone()).collect()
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
            let mut roster = Roster::default();
            let mut model = BTreeMap::new();
            for (step, number, numbers) in steps {
                let id = SandboxId::from(number.to_string());
                let labels = numbers.iter().copied().map(label).collect();
                match step {
                    0 => {
                        roster.insert(&id, number, labels);
                        model.insert(number, numbers);
                    }
                    1 => {
                        roster.relabel(&id, labels);
                        model.entry(number).and_modify(|old| *old = numbers);
                    }
                    _ => {
                        roster.remove(&id);
                        model.remove(&number);
                    }
                }
                prop_assert_eq!(roster.get(&id).is_some(), model.contains_key(&number));
                prop_assert_eq!(roster.all().len(), model.len());
                for wanted in 0..6 {
                    let expected: Vec<_> = model.keys().copied().filter(|number| model[number].contains(&wanted)).collect();
                    let mut found = roster.labelled(&label(wanted));
                    found.sort_unstable();
                    prop_assert_eq!(roster.by_label.contains_key(&label(wanted)), !expected.is_empty());
                    prop_assert_eq!(found, expected);
                }
            }
        }
    }
}
