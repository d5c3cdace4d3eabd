//! What a state driver does when the host stalls its guest, or lets that go on.

use mayfly_ledger::Connection;
use mayfly_tenancy::events::Act;
use mayfly_types::Stall;
use serde_json::json;

use crate::host::context::Host;
use crate::instance::handle::SandboxHandle;

/// Logs the beginning or the end of a stall. The event may use the ledger's reserve, since the disk is full.
pub async fn record(host: &Host, handle: &SandboxHandle, stall: Option<Stall>) {
    let (action, detail) = match stall {
        Some(stall) => {
            tracing::warn!("stalled: the host's disk has no room for its writes");
            ("sandbox.stalled", json!({"cause": stall.cause}))
        }
        None => {
            tracing::info!("no longer stalled");
            ("sandbox.unstalled", json!({}))
        }
    };
    let act = Act::by_supervisor(handle.org.clone(), host.now());
    let id = handle.id.clone();
    let log = move |db: &Connection| act.record(db, action, id.as_str(), detail);
    if let Err(error) = host.ledger.write_even_if_full("stall", log).await {
        tracing::error!("cannot record an event: {error}");
    }
}

/// Gives a running guest the time, since its clock stood still during its stall. The sandbox must have no task.
pub async fn set_clock(host: &Host, handle: &SandboxHandle) {
    // This also thaws the guest, and a build may have frozen its own.
    let may_thaw = !handle.is_internal() || handle.with_record(|record| record.sandbox.runs_database());
    let Some(machine) = handle.machine().filter(|_| may_thaw) else { return };
    if let Err(error) = machine.go_on(&host.clock, Vec::new()).await {
        tracing::warn!("cannot set the guest's clock: {error:#}");
    }
}
