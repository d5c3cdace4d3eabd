//! Commits a change to a sandbox's settings. The state driver does this between tasks.

use mayfly_catalog::Catalog;
use mayfly_ledger::Connection;
use mayfly_tenancy::events::Act;
use mayfly_types::{EgressRules, Error, KeyId, Result};
use serde_json::json;

use crate::db::sandboxes;
use crate::host::context::Host;
use crate::instance::handle::SandboxHandle;
use crate::machine::Machine;
use crate::model::change::Change;
use crate::model::record::Record;
use crate::model::state_machine::StateMachine;

/// A sandbox as a change leaves it.
#[derive(Clone)]
pub struct Changed {
    pub record: Record,
    pub state: StateMachine,
}

/// Enforces a change and records it. If either fails, the old network policy is put back.
pub async fn commit(
    host: &Host,
    handle: &SandboxHandle,
    state: StateMachine,
    change: Change,
    actor: KeyId,
) -> Result<Changed> {
    let act = Act { org: handle.org.clone(), actor: Some(actor), at: host.now() };
    let mut changed = Changed { record: handle.record(), state };
    let old_rules = changed.record.sandbox.network.rules()?;
    change.apply(&mut changed.record.sandbox, &mut changed.state, act.at)?;
    let new_rules = changed.record.sandbox.network.rules()?;

    let has_new_rules = new_rules != old_rules;
    let cuts_off = has_new_rules && new_rules == EgressRules::default();
    let machine = handle.machine().filter(|_| has_new_rules);
    let committed: Result<()> = async {
        enforce(machine.as_deref(), new_rules).await?;
        let changed = changed.clone();
        let write = move |db: &Connection| save(db, &act, &changed);
        // A full disk must not keep a guest on the network, but nothing else here may use up the reserve.
        if cuts_off {
            host.ledger.write_even_if_full("change", write).await?;
        } else {
            host.ledger.write("change", write).await?;
        }
        Ok(())
    }
    .await;

    if let Err(error) = committed {
        enforce(machine.as_deref(), old_rules).await?;
        return Err(error);
    }
    Ok(changed)
}

async fn enforce(machine: Option<&Machine>, rules: EgressRules) -> Result<()> {
    let Some(machine) = machine else { return Ok(()) };
    machine.slot.set_policy(rules).await.map_err(Error::internal)
}

fn save(db: &Connection, act: &Act, changed: &Changed) -> mayfly_ledger::Result<()> {
    let sandbox = &changed.record.sandbox;
    sandboxes::update(db, &changed.record)?;
    sandboxes::set_idle_since(db, &sandbox.id, changed.state.idle_since())?;
    Catalog::follow(db, sandbox)?;

    let detail = json!({
        "ttl_seconds": sandbox.ttl_seconds,
        "persistent": sandbox.persistent,
        "network": sandbox.network,
        "previews": sandbox.previews,
    });
    act.record(db, "sandbox.changed", sandbox.id.as_str(), detail)
}
