//! Compares the ledger with what really exists, while both keep changing.
//!
//! A row opens before its resource is made and closes after it is gone, and names are never reused. So a resource
//! seen both before and after a reading of the ledger that lacks it is an orphan, and a row in use both before and
//! after a look that lacks its resource is missing it. Nothing needs to be locked.

use std::collections::{HashMap, HashSet};

use crate::db::resources;
use crate::error::Result;
use crate::ledger::Ledger;
use crate::model::{Kind, Resource, Row};
use crate::release::Kinds;

#[derive(Default)]
pub struct Comparison {
    /// Resources that exist and have no row.
    pub orphans: Vec<Resource>,
    /// Rows whose resource should exist and does not.
    pub missing: Vec<Row>,
    /// Every open row.
    pub open: Vec<Row>,
    /// Kinds that could not be listed, and why.
    pub unobserved: Vec<(&'static str, String)>,
}

impl Comparison {
    /// Lists the resources of a kind, or notes why that failed.
    async fn observe(&mut self, kind: &dyn Kind) -> Option<Vec<Resource>> {
        match kind.observe().await {
            Ok(present) => Some(present),
            Err(error) => {
                self.unobserved.push((kind.name(), format!("{error:#}")));
                None
            }
        }
    }

    /// Adds the orphans among `present`: those that have no open row, and are still there at a second look.
    async fn find_orphans(&mut self, kind: &dyn Kind, present: &HashSet<&str>) {
        let mut suspects = present.clone();
        for row in self.open.iter().filter(|row| row.resource.kind == kind.name()) {
            suspects.remove(&*row.resource.name);
        }
        if suspects.is_empty() {
            return;
        }
        let mut still_present = self.observe(kind).await.unwrap_or_default();
        still_present.retain(|resource| suspects.contains(&*resource.name));
        self.orphans.extend(still_present);
    }
}

/// `in_use` says whether a row's resource should exist now. It should not while it is being made or released.
pub async fn compare(ledger: &Ledger, kinds: &Kinds, in_use: impl Fn(&Row) -> bool) -> Result<Comparison> {
    let mut expected = ledger.read(resources::all_open).await?;
    expected.retain(|row| !row.retired && in_use(row));

    let mut found = Comparison::default();
    let mut seen = HashMap::new();
    for kind in &kinds.0 {
        if kind.is_listed()
            && let Some(present) = found.observe(&**kind).await
        {
            seen.insert(kind.name(), present);
        }
    }

    found.open = ledger.read(resources::all_open).await?;
    let still_held: HashSet<i64> = found.open.iter().filter(|row| !row.retired).map(|row| row.id).collect();

    for kind in &kinds.0 {
        let Some(present) = seen.get(kind.name()) else { continue };
        let present: HashSet<&str> = present.iter().map(|resource| &*resource.name).collect();
        for row in &expected {
            let is_absent = row.resource.kind == kind.name() && !present.contains(&*row.resource.name);
            if is_absent && still_held.contains(&row.id) && in_use(row) {
                found.missing.push(row.clone());
            }
        }
        found.find_orphans(&**kind, &present).await;
    }
    Ok(found)
}
