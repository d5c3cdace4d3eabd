//! Decides whether a host may make a sandbox, wake one, start a run, or thaw a volume.

use std::time::Duration;

use mayfly_fleet::protocol::calls::MakeClaim;
use mayfly_sandbox::{Claim, MachineClaim, THE_ORGANIZATION, check_quota};
use mayfly_types::{Code, Quota, Result};

use crate::db::connection::{Transaction, begin, commit};
use crate::db::{attempts, claims, credits, directory, hosts, orgs, things};
use crate::members::arrivals;
use crate::model::host::Host;
use crate::state::control::Control;

/// How long a schedule's start is remembered. A host that has been away for longer could make it again.
const START_MEMORY: Duration = Duration::from_secs(30 * 24 * 3600);

pub async fn claim(control: &Control, host: &str, request: MakeClaim) -> Result<()> {
    let claim = &request.claim;
    let mut connection = control.db().await?;
    let db = begin(&mut connection).await?;
    let host = pin_member(&db, host).await?;
    if host.is_draining {
        return Err(Code::HostDraining
            .with(format!("host {} is draining for maintenance, and takes no new sandboxes", host.name)));
    }

    let budget = claim.budget.filter(|budget| budget.0 > 0);
    let is_limited = |machine: &MachineClaim| [machine.org_quota, machine.owner_quota] != [Quota::default(); 2];
    if budget.is_some() || claim.machine.as_ref().is_some_and(is_limited) {
        orgs::lock(&db, [claim.org.as_str()].into()).await?;
    }
    if let Some(machine) = &claim.machine {
        check_quotas(&db, claim, machine).await?;
        if machine.is_waking {
            require_owned(&db, &host.id, &claim.subject).await?;
        } else {
            things::insert_claimed(&db, &host.id, claim, machine).await?;
        }
    }
    if let Some(start) = &claim.once
        && !attempts::take_single(&db, start, START_MEMORY).await?
    {
        return Err(Code::Conflict.with("another host has made this start already"));
    }
    if let Some(budget) = budget {
        credits::reserve(&db, &host.id, &claim.org, &claim.subject, budget, control.now()).await?;
    }
    claims::insert(&db, &host.id, &request).await?;
    commit(db).await
}

pub async fn claim_volume(control: &Control, host: &str, request: MakeClaim) -> Result<()> {
    let mut connection = control.db().await?;
    let db = begin(&mut connection).await?;
    pin_member(&db, host).await?;
    require_owned(&db, host, &request.claim.subject).await?;
    // The host has all of the volume, and may write to it from here on, so no older copy may come back.
    arrivals::confirm(&db, &request.claim.subject).await?;
    claims::insert(&db, host, &request).await?;
    commit(db).await
}

/// Refuses a host that has been declared lost, and keeps that from happening until the transaction ends.
async fn pin_member(db: &Transaction<'_>, id: &str) -> Result<Host> {
    let host = hosts::pin(db, id).await?;
    if host.is_lost { Err(Code::NotReady.with(host.absence())) } else { Ok(host) }
}

async fn check_quotas(db: &Transaction<'_>, claim: &Claim, machine: &MachineClaim) -> Result<()> {
    for (owner, quota) in [(None, machine.org_quota), (Some(machine.owner.as_str()), machine.owner_quota)] {
        if quota == Quota::default() {
            continue;
        }
        // What is kept in storage never stops a sandbox from waking.
        let counts_kept = quota.storage_mb.is_some() && !machine.is_waking;
        let held = claims::held(db, &claim.org, owner, counts_kept).await?;
        check_quota(owner.unwrap_or(THE_ORGANIZATION), quota, held, machine.shape)?;
    }
    Ok(())
}

/// Refuses a sandbox or a volume that has moved or ended. Its row stays locked, so it cannot move until the claim commits.
async fn require_owned(db: &Transaction<'_>, host: &str, id: &str) -> Result<()> {
    things::lock(db, &[id]).await?;
    match directory::by_id(db, id).await? {
        None => Err(Code::NotReady.with("the fleet does not know of it yet")),
        Some(found) if found.has_ended => Err(Code::SandboxEnded.with("it has ended")),
        Some(found) if found.host.as_ref().is_none_or(|own| own.id != host) => {
            Err(Code::NotReady.with("it has moved to another host"))
        }
        Some(_) => Ok(()),
    }
}
