//! What becomes of the sandboxes when the supervisor stops, the host shuts down, or Mayfly is removed.

use std::sync::Arc;

use futures_util::future::join_all;
use mayfly_types::config::OnStop;
use mayfly_types::{Reason, Result, Status};

use crate::db::sandboxes;
use crate::host::context::Host;
use crate::images::built_in::BuiltIn;
use crate::instance::handle::SandboxHandle;
use crate::instance::registry::Registry;
use crate::model::state_machine::RequestKind;

const VACATED_SETTING: &str = "vacated_boot";

/// Gives the reason why no sandbox may be left running when the supervisor stops, if there is one.
pub async fn reason_to_vacate(host: &Host) -> Option<Reason> {
    match host.enclosures.host_is_shutting_down().await {
        Ok(true) => return Some(Reason::HostShutdown),
        Ok(false) => {}
        Err(error) => tracing::error!("cannot tell whether the host is shutting down: {error:#}"),
    }
    (host.config.on_stop == OnStop::Destroy).then_some(Reason::SupervisorStopped)
}

/// Ends every sandbox. Some may be left draining.
pub async fn end_all(registry: &Registry, reason: Reason) {
    join_all(registry.all().iter().map(|handle| handle.end(reason, None))).await;
}

/// Gives the boot of the host in which the last supervisor called [`vacate`], if it did.
pub async fn vacated_boot(host: &Host) -> Result<Option<String>> {
    Ok(host.ledger.setting(VACATED_SETTING).await?.filter(|boot| !boot.is_empty()))
}

pub async fn forget_vacated_boot(host: &Host) -> Result<()> {
    Ok(host.ledger.set(VACATED_SETTING, String::new()).await?)
}

/// Hibernates every persistent sandbox, and ends every other one.
///
/// One that cannot be hibernated is never ended. If its VMM has gone by the next start, it keeps its disk.
pub async fn vacate(host: &Host, registry: &Registry, reason: Reason) {
    // This comes first, because a shutdown may not wait for the hibernations.
    if let Err(error) = host.ledger.set(VACATED_SETTING, host.boot_id.clone()).await {
        tracing::error!("cannot record that the host is being emptied: {error}");
    }

    let (persistent, others): (Vec<_>, Vec<_>) = registry.all().into_iter().partition(|handle| is_persistent(handle));

    // Those that go make room on the disk for those that stay.
    join_all(others.iter().map(|handle| hibernate_or_end(handle, reason))).await;
    join_all(persistent.iter().map(|handle| try_to_hibernate(handle))).await;
    // One that was refused room beside the others may find it alone.
    for handle in &persistent {
        hibernate_or_end(handle, reason).await;
    }
}

/// Hibernates every persistent sandbox. This fails if one cannot be hibernated, and leaves that one running.
pub async fn hibernate_persistent(registry: &Registry) -> Result<()> {
    let mut handles = registry.all();
    handles.retain(|handle| is_persistent(handle) && handle.reason().is_none());

    let hibernate = async |handle: &Arc<SandboxHandle>| {
        let outcome = handle.transition(RequestKind::Hibernate, None, false).await;
        if handle.status() == Status::Hibernated { Ok(()) } else { outcome }
    };
    let outcomes = join_all(handles.iter().map(hibernate)).await;
    outcomes.into_iter().collect()
}

/// Puts in the store each root that a running sandbox uses in place. The state drivers must have stopped.
///
/// An upgrade may replace such a root, and the sandbox could not be saved without it.
pub async fn store_roots(host: &Host, built_in: &BuiltIn, registry: &Registry, has_vacated: bool) {
    // A sealed root is replaced only by a reboot, which a sandbox outlives only by keeping its disk.
    if built_in.base.stored().is_none() && !has_vacated {
        return;
    }
    for handle in registry.all() {
        if let Err(error) = store_root(host, built_in, &handle).await {
            tracing::error!(sandbox = %handle.id, "cannot store its root: {error}");
        }
    }
}

async fn store_root(host: &Host, built_in: &BuiltIn, handle: &SandboxHandle) -> Result<()> {
    let Some(running) = handle.running() else { return Ok(()) };
    let mut record = running.record;
    let Some(origin) = record.origin.as_mut().filter(|origin| !origin.is_stored) else { return Ok(()) };

    let _held = built_in.keep(host, &handle.org, origin).await?;
    origin.is_stored = true;
    host.ledger.write("root_stored", move |db| sandboxes::update(db, &record)).await?;
    Ok(())
}

async fn try_to_hibernate(handle: &SandboxHandle) {
    if let Err(error) = handle.transition(RequestKind::Hibernate, None, false).await {
        tracing::error!(sandbox = %handle.id, "{error}");
    }
}

async fn hibernate_or_end(handle: &SandboxHandle, reason: Reason) {
    if is_persistent(handle) || handle.status() == Status::Hibernated {
        try_to_hibernate(handle).await;
    }

    // A wake or a hibernation that was under way decides the status.
    let has_ended = handle.wait_for_tasks().await.is_err();
    if handle.status() == Status::Hibernated {
        return;
    }
    if has_ended || !is_persistent(handle) {
        handle.end(reason, None).await;
    } else {
        leave_unhibernated(handle, reason).await;
    }
}

async fn leave_unhibernated(handle: &SandboxHandle, reason: Reason) {
    if reason != Reason::HostShutdown {
        tracing::error!(sandbox = %handle.id, "it is left running, because it could not be hibernated");
        return;
    }
    tracing::error!(sandbox = %handle.id, "only its disk is kept, because it could not be hibernated");
    if let Some(machine) = handle.machine() {
        machine.processors.allow_last_flush();
    }
    // A pause flushes the guest's filesystems, and keeps them whole until its VMM is killed.
    if let Err(error) = handle.transition(RequestKind::Pause, None, false).await {
        tracing::error!(sandbox = %handle.id, "{error}");
    }
}

fn is_persistent(handle: &SandboxHandle) -> bool {
    handle.with_record(|record| record.sandbox.persistent)
}
