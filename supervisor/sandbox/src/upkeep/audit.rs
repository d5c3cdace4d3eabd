//! The audit: what the ledger says, against what the kernel and the filesystem hold.

use mayfly_catalog::kind::REMOTE_OBJECT;
use mayfly_ledger::audit::{Comparison, compare};
use mayfly_ledger::resource::{Kinds, Resource, Row};
use mayfly_types::{Audit, Finding, Result};
use mayfly_util::lock;

use crate::service::front::Sandboxes;

fn finding(resource: &Resource) -> Finding {
    Finding { kind: resource.kind.clone(), name: resource.name.clone(), holder: None, error: None }
}

fn recorded(row: &Row) -> Finding {
    Finding { holder: Some(row.holder.clone()), error: row.error.clone(), ..finding(&row.resource) }
}

fn trouble(kind: &str, name: &str, error: impl std::fmt::Display) -> Finding {
    Finding { error: Some(format!("{error:#}")), ..finding(&Resource::new(kind, name)) }
}

impl Sandboxes {
    /// Listing the bucket may cost money, so the timer leaves it out.
    pub(crate) async fn compare(&self, with_bucket: bool) -> Result<Comparison> {
        let in_use = |row: &Row| match self.entry(&row.holder) {
            Some(entry) if row.resource.kind != REMOTE_OBJECT => lock(&entry.published).is_settled,
            Some(entry) if !lock(&entry.published).is_settled => false,
            _ => self.host.catalog.vouches_for(row),
        };
        let kinds = self.host.kinds.0.iter().filter(|kind| with_bucket || !kind.is_remote());
        let found = compare(&self.host.ledger, &Kinds(kinds.cloned().collect()), in_use).await?;
        self.stats.found("orphan", found.orphans.len());
        self.stats.found("missing", found.missing.len());
        Ok(found)
    }

    /// A disposal that is merely under way has no survivor yet; one that the ledger could not record has them all.
    fn survivor(&self, row: &Row) -> Option<Finding> {
        let fault = || Some(lock(&self.entry(&row.holder)?.published).ledger_fault.as_ref()?.to_string());
        Some(Finding { error: Some(row.error.clone().or_else(fault)?), ..recorded(row) })
    }

    pub async fn audit(&self) -> Result<Audit> {
        let found = self.compare(true).await?;
        let orphans: Vec<_> = found.orphans.iter().map(finding).collect();
        let mut missing: Vec<_> = found.missing.iter().map(recorded).collect();
        let firewall = &self.host.network.firewall;
        if let Err(error) = firewall.verify().await {
            missing.push(trouble("firewall", firewall.name(), error));
        }
        let draining: Vec<_> = found.open.iter().filter_map(|row| self.survivor(row)).collect();
        let mut unobserved: Vec<_> =
            found.unobserved.into_iter().map(|(kind, error)| trouble(kind, "*", error)).collect();
        let mut durable = self
            .bakes
            .durable()
            .await
            .map_err(|error| unobserved.push(trouble("store", "*", error)))
            .unwrap_or_default();
        durable.extend(self.kept(None).await?);
        let clean = [&orphans, &missing, &draining, &unobserved].iter().all(|findings| findings.is_empty());
        Ok(Audit { clean, orphans, missing, draining, unobserved, durable, pooled: self.pools.list() })
    }
}
