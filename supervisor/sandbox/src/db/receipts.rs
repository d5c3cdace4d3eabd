//! Receipts, which are put together from an ended sandbox's row and the rows of its resources.

use mayfly_ledger::{Connection, Result, resource};
use mayfly_tenancy::accounts;
use mayfly_types::{Receipt, Status};

use crate::db::sandboxes::SandboxRow;
use crate::model::resources::EXTERNAL_KIND;

/// Gives a sandbox's receipt, or `None` if it has not ended.
pub fn of(db: &Connection, row: SandboxRow) -> Result<Option<Receipt>> {
    let Some(ending) = row.ending else { return Ok(None) };
    let sandbox = row.record.sandbox;

    // The host's own resources come first.
    let mut resources = resource::outcomes(db, sandbox.id.as_str())?;
    resources.sort_by_key(|resource| resource.kind == EXTERNAL_KIND);

    let spending = accounts::spending(db, &sandbox.id)?;
    let mut usage = row.accumulator.metrics.usage;
    if let Some(spending) = &spending {
        usage.cost_micros.0 += spending.model_micros.0 + spending.connection_micros.0;
    }

    Ok(Some(Receipt {
        id: sandbox.id,
        name: sandbox.name,
        owner: sandbox.owner,
        status: if row.confirmed_at.is_some() { Status::Destroyed } else { Status::Draining },
        reason: ending.reason,
        template: sandbox.template,
        metadata: sandbox.metadata,
        created_at: sandbox.created_at,
        ended_at: ending.at,
        confirmed_at: row.confirmed_at,
        resources,
        kept: ending.kept,
        usage,
        spending,
        guest: row.accumulator.metrics.guest,
        console_tail: ending.console_tail,
        notes: ending.notes,
        host: sandbox.host,
    }))
}

#[cfg(test)]
mod tests {
    use mayfly_ledger::Ledger;
    use mayfly_types::config::Config;
    use mayfly_types::{OrgId, Reason, SandboxId, Usage};

    use super::*;
    use crate::db::sandboxes;
    use crate::model::accumulator::Reading;
    use crate::model::examples::{self, at};
    use crate::model::record::Ending;

    fn receipt(db: &Connection, id: &SandboxId) -> Option<Receipt> {
        of(db, sandboxes::find(db, id).unwrap().unwrap()).unwrap()
    }

    fn ending(reason: Reason) -> Ending {
        Ending { at: at(10), reason, console_tail: String::new(), notes: Vec::new(), kept: Vec::new() }
    }

    fn add_cpu(db: &Connection, id: &SandboxId, cpu_ms: u64) -> Result<()> {
        let reading = Reading { usage: Usage { cpu_ms, ..Usage::default() }, ..Reading::default() };
        sandboxes::add_reading(db, id, &reading, &Config::default(), at(5))
    }

    #[tokio::test]
    async fn a_receipt_is_fixed_by_the_first_ending_and_drains_until_it_is_confirmed() {
        let directory = tempfile::tempdir().unwrap();
        let ledger = Ledger::open(&directory.path().join("ledger.db")).unwrap();
        let follow_one_sandbox = |db: &Connection| {
            let record = examples::record();
            let id = &record.sandbox.id;
            sandboxes::insert(db, &OrgId::system(), &record)?;
            add_cpu(db, id, 100)?;
            assert_eq!(receipt(db, id), None);

            sandboxes::end(db, id, ending(Reason::Idle))?;
            sandboxes::end(db, id, ending(Reason::Requested))?;
            add_cpu(db, id, 900)?;
            let draining = receipt(db, id).unwrap();
            assert_eq!(draining.status, Status::Draining);
            assert_eq!(draining.reason, Reason::Idle);
            assert_eq!(draining.usage.cpu_ms, 100);

            sandboxes::confirm(db, id, at(20))?;
            assert_eq!(receipt(db, id).unwrap().status, Status::Destroyed);

            assert!(!sandboxes::expire(db, at(20), 10)?);
            assert!(sandboxes::expire(db, at(21), 10)?);
            assert!(sandboxes::find(db, id)?.is_none());
            Ok(())
        };
        ledger.write("test", follow_one_sandbox).await.unwrap();
    }
}
