//! The audit: what the ledger says, against what the kernel and the filesystem hold.

use mayfly_ledger::audit::{Comparison, compare};
use mayfly_ledger::resource::{Open, Resource};
use mayfly_types::{Audit, Error, Finding, Result, Status};

use crate::service::Sandboxes;

fn finding(resource: &Resource) -> Finding {
    Finding { kind: resource.kind.clone(), name: resource.name.clone(), holder: None, error: None }
}

fn recorded(row: &Open) -> Finding {
    Finding { holder: Some(row.holder.clone()), error: row.error.clone(), ..finding(&row.resource) }
}

impl Sandboxes {
    pub(crate) async fn compare(&self) -> Result<Comparison> {
        let in_use = |holder: &str| self.entry(holder).is_some_and(|entry| entry.status() == Status::Running);
        Ok(compare(&self.host.ledger, &self.host.kinds, in_use).await?)
    }

    pub async fn audit(&self) -> Result<Audit> {
        let found = self.compare().await?;
        let orphans: Vec<_> = found.orphans.iter().map(finding).collect();
        let mut missing: Vec<_> = found.missing.iter().map(recorded).collect();
        let firewall = &self.host.network.firewall;
        if let Err(error) = firewall.verify().await {
            missing.push(Finding {
                error: Some(format!("{error:#}")),
                ..finding(&Resource::new("firewall", firewall.name()))
            });
        }
        // A disposal that is merely under way has no survivor yet.
        let draining: Vec<_> = found.open.iter().filter(|row| row.error.is_some()).map(recorded).collect();
        let unobserved = found.unobserved.into_iter();
        let unobserved: Vec<_> = unobserved
            .map(|(kind, error)| Finding { error: Some(error), ..finding(&Resource::new(kind, "*")) })
            .collect();
        let clean = [&orphans, &missing, &draining, &unobserved].iter().all(|findings| findings.is_empty());
        let durable = self.bakes.durable().await.map_err(Error::internal)?;
        Ok(Audit { clean, orphans, missing, draining, unobserved, durable })
    }
}
