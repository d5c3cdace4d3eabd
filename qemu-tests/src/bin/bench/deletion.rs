//! What deleting one snapshot costs among few and among many.

use std::time::Duration;

use anyhow::Result;
use mayfly_qemu_tests::{Api, Sandbox};
use serde_json::json;

use crate::measure::{serving, time_of};

use crate::table::Table;

/// Snapshots of one sandbox, oldest first.
struct Crowd {
    sandbox: Sandbox,
    snapshots: Vec<String>,
}

impl Crowd {
    fn of(api: &Api, count: usize) -> Self {
        let sandbox = api.create(json!({"ttl_seconds": 3600}));
        let snapshots = (0..count).map(|_| sandbox.snapshot()).collect();
        Self { sandbox, snapshots }
    }

    /// Takes one more snapshot, and times the deletion of the one in the middle.
    fn sample(&mut self) -> [Duration; 1] {
        self.snapshots.push(self.sandbox.snapshot());
        let middle = self.snapshots.remove(self.snapshots.len() / 2);
        [time_of(|| self.sandbox.api.delete(&format!("/v1/snapshots/{middle}")).expect(204))]
    }
}

/// The two crowds belong to organizations of their own, since an organization's snapshots are swept together.
pub fn report(count: usize) -> Result<()> {
    let rig = serving(&[]);
    let mut many = Crowd::of(&rig.new_org("many"), 300);
    let mut few = Crowd::of(&rig.new_org("few"), 30);
    let table = Table::of(count, |table| {
        table.add("among 30", ["delete"], few.sample());
        table.add("among 300", ["delete"], many.sample());
        Ok(())
    })?;
    table.compare("among 300: delete", "among 30: delete");
    Ok(())
}
