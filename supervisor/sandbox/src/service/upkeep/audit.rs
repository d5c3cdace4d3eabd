//! The audit: what the ledger says, against what the kernel, the filesystem and the bucket hold.

use std::fmt::Display;

use mayfly_catalog::kind::REMOTE_OBJECT;
use mayfly_ledger::audit::{Comparison, compare};
use mayfly_ledger::resource::{Kinds, Resource, Row};
use mayfly_types::{Audit, Finding, Result};

use crate::service::upkeep::context::Upkeep;

impl Upkeep {
    pub async fn audit(&self) -> Result<Audit> {
        let found = self.compare(true).await?;
        let orphans: Vec<_> = found.orphans.iter().map(unrecorded).collect();

        let mut missing: Vec<_> = found.missing.iter().map(recorded).collect();
        let firewall = &self.host.network.firewall;
        if let Err(error) = firewall.verify().await {
            missing.push(fault("firewall", firewall.name(), error));
        }

        let draining: Vec<_> = found.open.iter().filter_map(|row| self.survivor(row)).collect();
        let mut unobserved: Vec<_> = found.unobserved.iter().map(|(kind, error)| fault(kind, "*", error)).collect();

        let mut durable = Vec::new();
        match self.images.bakes.durable().await {
            Ok(built_in) => durable.extend(built_in),
            Err(error) => unobserved.push(fault("store", "*", error)),
        }
        durable.extend(self.kept(None).await?);

        let clean = [&orphans, &missing, &draining, &unobserved].iter().all(|findings| findings.is_empty());
        Ok(Audit { clean, orphans, missing, draining, unobserved, durable, pooled: self.pools.list() })
    }

    /// Compares the ledger with what exists. Listing the bucket may cost money, so the timer leaves it out.
    pub(super) async fn compare(&self, with_bucket: bool) -> Result<Comparison> {
        let kinds = self.host.kinds.0.iter().filter(|kind| with_bucket || !kind.is_remote());
        let kinds = Kinds(kinds.cloned().collect());
        let found = compare(&self.host.ledger, &kinds, |row| self.should_exist(row)).await?;

        self.stats.set_findings("orphan", found.orphans.len());
        self.stats.set_findings("missing", found.missing.len());
        Ok(found)
    }

    /// Tells whether a row's resource should exist now, rather than be on its way in or out.
    fn should_exist(&self, row: &Row) -> bool {
        match self.registry.holder(&row.holder) {
            Some(handle) if !handle.is_settled() => false,
            Some(_) if row.resource.kind != REMOTE_OBJECT => true,
            _ => self.host.catalog.vouches_for(row),
        }
    }

    /// Gives the finding for an open row whose resource has survived a disposal.
    ///
    /// A disposal that is merely under way has no survivor yet. One that the ledger could not record has them all.
    fn survivor(&self, row: &Row) -> Option<Finding> {
        let error = match &row.error {
            Some(error) => error.clone(),
            None => self.registry.holder(&row.holder)?.ledger_fault()?.to_string(),
        };
        Some(Finding { error: Some(error), ..recorded(row) })
    }
}

fn unrecorded(resource: &Resource) -> Finding {
    Finding { kind: resource.kind.clone(), name: resource.name.clone(), holder: None, error: None }
}

fn recorded(row: &Row) -> Finding {
    Finding { holder: Some(row.holder.clone()), error: row.error.clone(), ..unrecorded(&row.resource) }
}

fn fault(kind: &str, name: &str, error: impl Display) -> Finding {
    Finding { kind: kind.into(), name: name.into(), holder: None, error: Some(format!("{error:#}")) }
}
