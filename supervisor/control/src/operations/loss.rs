//! What becomes of the things on a host that is away: a destroy that must wait, a host that is given up on, a removal.

use std::collections::BTreeSet;

use mayfly_fleet::protocol::calls::Task;
use mayfly_fleet::protocol::changes::{Event, Kind, UsageEntry};
use mayfly_tenancy::Caller;
use mayfly_types::{Charges, Code, Micros, Receipt, Result, Snapshots, Usage};
use serde_json::json;

use crate::db::connection::{Transaction, begin, commit};
use crate::db::credits::Reservation;
use crate::db::directory::{self, Located};
use crate::db::things::SandboxRow;
use crate::db::{claims, credits, events, hosts, orders, orgs, things, usage};
use crate::members::arrivals;
use crate::model::host::Host;
use crate::model::receipts;
use crate::state::control::Control;

/// Ends a sandbox whose host cannot be reached, and gives its receipt. Its claim stays until the host has destroyed it.
pub async fn destroy_later(control: &Control, caller: &Caller, id: &str, snapshots: Snapshots) -> Result<Receipt> {
    let mut connection = control.db().await?;
    let db = begin(&mut connection).await?;
    orgs::lock(&db, [caller.org.id.as_str()].into()).await?;
    things::lock(&db, &[id]).await?;
    let host = directory::by_id(&db, id).await?.and_then(|thing| thing.host);
    let row = things::sandbox(&db, id).await?;
    let SandboxRow { sandbox, mut receipt, has_ended } =
        row.ok_or_else(|| Code::NotReady.with("its host has not told of it yet"))?;
    let Some(host) = host.filter(|_| !has_ended) else { return Ok(receipt) };
    if let Some(purpose) = &sandbox.purpose {
        return Err(Code::Forbidden.with(format!("sandbox {id} is the machine of {purpose}")));
    }

    if orders::is_waiting(&db, &host.id, id, "adopt").await? {
        return Err(Code::NotReady.with(format!("sandbox {id} is moving, and {}", host.absence())));
    }

    let actor = caller.key.id.clone();
    receipts::destroy_in_absence(&mut receipt, &host.absence(), control.now());
    things::end(&db, sandbox, &receipt).await?;
    orders::give(&db, &host.id, id, &Task::Destroy { actor: actor.clone(), snapshots }).await?;
    let event = Event {
        org: caller.org.id.clone(),
        at: receipt.ended_at,
        actor: Some(actor),
        action: "sandbox.destroy_deferred".into(),
        subject: id.into(),
        detail: json!({"host": host.name}),
    };
    events::insert(&db, &event).await?;
    commit(db).await?;
    Ok(receipt)
}

/// Gives up on a host that is unreachable. This is safe to repeat.
pub async fn declare_lost(control: &Control, caller: &Caller, name: &str) -> Result<Host> {
    let mut connection = control.db().await?;
    let db = begin(&mut connection).await?;
    let host = hosts::lock(&db, &hosts::called(&db, name).await?.id).await?;
    if host.is_reachable {
        return Err(Code::Conflict.with(format!("host {} is reachable: drain it instead", host.name)));
    }
    give_up(control, &db, caller, &host).await?;
    commit(db).await?;
    Ok(host)
}

/// Removes a host for good. One that is reachable must have been drained, and have nothing left that would be lost.
pub async fn remove(control: &Control, caller: &Caller, name: &str) -> Result<()> {
    let mut connection = control.db().await?;
    let db = begin(&mut connection).await?;
    let host = hosts::lock(&db, &hosts::called(&db, name).await?.id).await?;
    if host.is_reachable {
        let at_risk: u64 = hosts::describe(&db, Some(&host.id)).await?.iter().map(|host| host.at_risk).sum();
        if !host.is_draining || at_risk > 0 {
            let why = format!("host {} is reachable, and {at_risk} things would be lost with it", host.name);
            return Err(Code::Conflict.with(format!("{why}: drain it until none would, or stop it first")));
        }
    }
    give_up(control, &db, caller, &host).await?;
    hosts::mark_removed(&db, &host.id).await?;
    control.log(&db, Some(caller), "host.removed", &host.name, json!({"id": host.id})).await?;
    commit(db).await
}

/// Abandons all that a host has and the bucket does not. The rest is left for upkeep to move.
async fn give_up(control: &Control, db: &Transaction<'_>, caller: &Caller, host: &Host) -> Result<()> {
    if host.is_lost {
        return Ok(());
    }
    let host = Host { is_lost: true, ..host.clone() };
    let reservations = credits::open_on(db, &host.id).await?;
    let before = directory::on_host(db, &host.id).await?;
    let mut involved = BTreeSet::from([caller.org.id.as_str()]);
    involved.extend(before.iter().map(|thing| thing.org.as_str()));
    involved.extend(reservations.iter().map(|reservation| reservation.org.as_str()));
    orgs::lock(db, involved).await?;
    things::lock(db, &Vec::from_iter(before.iter().map(|thing| thing.id.as_str()))).await?;

    hosts::mark_lost(db, &host.id).await?;
    for volume in before.iter().filter(|thing| thing.kind == Kind::Volume) {
        arrivals::hand_back(db, &host.id, &volume.id).await?;
    }
    orders::withdraw_needless(db, &host.id).await?;
    let mut abandoned = Vec::new();
    for thing in directory::on_host(db, &host.id).await?.into_iter().filter(|thing| !thing.is_saved) {
        abandon(control, db, &host, &thing).await?;
        abandoned.push(thing.id);
    }
    for reservation in &reservations {
        settle_whole(control, db, &host, reservation).await?;
    }
    claims::delete_all_of(db, &host.id).await?;
    control.log(db, Some(caller), "host.lost", &host.name, json!({"abandoned": abandoned.len()})).await
}

/// A sandbox ends, and its host removes it if it comes back. Anything else is listed again then.
async fn abandon(control: &Control, db: &Transaction<'_>, host: &Host, thing: &Located) -> Result<()> {
    let event = Event {
        org: thing.org.clone(),
        at: control.now(),
        actor: None,
        action: format!("{}.lost", mayfly_types::wire_name(&thing.kind)),
        subject: thing.id.clone(),
        detail: json!({"host": host.name, "name": thing.name}),
    };
    if !matches!(thing.kind, Kind::DatabasePart | Kind::Build | Kind::Run | Kind::File) {
        events::insert(db, &event).await?;
    }
    if thing.kind == Kind::Sandbox {
        orders::give(db, &host.id, &thing.id, &Task::Forget).await?;
    }
    // A lost host that keeps the volume may have the only copy now, and tells of it again if it comes back.
    if let Some(keeper) = orders::keeper_of(db, &thing.id).await? {
        orders::withdraw(db, &keeper, &thing.id).await?;
    }
    let Some(SandboxRow { sandbox, mut receipt, has_ended }) = things::sandbox(db, &thing.id).await? else {
        return things::delete(db, &thing.id).await;
    };
    receipts::abandon(&mut receipt, has_ended, &host.absence(), control.now());
    things::end(db, sandbox, &receipt).await
}

/// Charges a whole budget, since nobody can tell how much of it was spent. Usage and the receipt get what they lack of it.
async fn settle_whole(control: &Control, db: &Transaction<'_>, host: &Host, reservation: &Reservation) -> Result<()> {
    let subject = &reservation.subject;
    credits::abandon(db, reservation, control.now()).await?;
    let holder = things::sandbox(db, subject).await?;
    let billed = usage::billed_with_descendants(db, subject).await?;
    // A run's budget pays for its machine too. A sandbox's budget pays only for calls.
    let paid = if holder.is_some() { billed.charges } else { billed.cost };
    let unbilled = Micros(reservation.amount.unsigned_abs().saturating_sub(paid.0));
    let mut entry = UsageEntry {
        subject: subject.clone(),
        period: 0,
        org: reservation.org.clone(),
        key: None,
        at: control.now(),
        kind: "run".into(),
        name: None,
        owner: reservation.org.to_string(),
        usage: Usage { cost_micros: unbilled, ..Usage::default() },
        charges: Charges { model_micros: unbilled, ..Charges::default() },
    };
    if let Some(SandboxRow { sandbox, mut receipt, .. }) = holder {
        entry.kind = "sandbox".into();
        entry.name.clone_from(&sandbox.name);
        entry.owner.clone_from(&sandbox.owner);
        receipt.usage.cost_micros.0 += unbilled.0;
        things::end(db, sandbox, &receipt).await?;
    }
    usage::put(db, &host.id, 0, &entry).await
}
