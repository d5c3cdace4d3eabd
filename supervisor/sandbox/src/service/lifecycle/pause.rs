//! Pauses and resumes a guest's processors. The sandbox keeps its machine.

use mayfly_ledger::Connection;
use mayfly_tenancy::events::Act;
use mayfly_types::Result;
use serde_json::json;

use crate::db::sandboxes;
use crate::host::context::Host;
use crate::instance::handle::SandboxHandle;
use crate::instance::published::Update;
use crate::instance::task::TaskContext;
use crate::model::record::{Paused, Record};

/// Flushes and stops the guest, and records that. If this fails, the guest runs on.
pub async fn pause(host: &Host, task: &TaskContext, act: &Act) -> Result<()> {
    let machine = task.handle.require_running()?.machine;
    let paused = async {
        let is_flushed = machine.flush_if_it_can().await;
        machine.processors.pause().await?;
        record_paused(host, task, act, Some(Paused { is_flushed })).await
    }
    .await;

    if paused.is_err() {
        resume_after_failure(host, &task.handle).await;
    }
    paused
}

/// Records that the guest runs, and then starts its processors.
pub async fn resume(host: &Host, task: &TaskContext, act: &Act) -> Result<()> {
    record_paused(host, task, act, None).await?;
    let machine = task.handle.require_running()?.machine;
    let resuming = machine.go_on(&host.clock, Vec::new()).await?;
    Ok(resuming.confirmed().await?)
}

/// Lets a guest run again after a task that stopped it has failed, unless its sandbox is on record as paused.
pub async fn resume_after_failure(host: &Host, handle: &SandboxHandle) {
    let Some(running) = handle.running() else { return };
    if running.record.paused.is_none()
        && let Err(error) = running.machine.go_on(&host.clock, Vec::new()).await
    {
        tracing::error!("cannot let it go on: {error:#}");
    }
}

async fn record_paused(host: &Host, task: &TaskContext, act: &Act, paused: Option<Paused>) -> Result<()> {
    let what = if paused.is_some() { "paused" } else { "resumed" };
    let record = Record { paused, ..task.handle.record() };
    let act = act.clone();
    let save = move |db: &Connection| {
        sandboxes::update(db, &record)?;
        act.record(db, &format!("sandbox.{what}"), record.sandbox.id.as_str(), json!({}))?;
        Ok(record)
    };

    let record = host.ledger.write_even_if_full(what, save).await?;
    task.publish(Update::Record(record)).await;
    Ok(())
}
