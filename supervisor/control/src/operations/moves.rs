//! Gives a snapshot, a template, a hibernated sandbox or a frozen volume to another host, or has a host copy it.
//!
//! A move is one transaction: it changes the owner in the directory, and orders one host to take the thing in and the
//! other to remove it. The old host cannot wake a sandbox after that, since a wake needs a claim.

use std::time::Duration;

use mayfly_fleet::protocol::calls::{CarryOut, Task};
use mayfly_fleet::protocol::changes::Kind;
use mayfly_types::{Code, Result};
use tokio::time::{Instant, sleep};

use crate::db::connection::{Transaction, begin, commit};
use crate::db::directory::{self, Located};
use crate::db::{hosts, orders, things};
use crate::members::arrivals;
use crate::model::host::{Demand, Host};
use crate::operations::placement::Placement;
use crate::state::control::Control;

/// How long a request waits for something to reach the bucket.
const UPLOAD_TIMEOUT: Duration = Duration::from_secs(120);
const UPLOAD_POLL: Duration = Duration::from_millis(200);

/// Has a host carry out its orders about these subjects now.
pub async fn settle(control: &Control, host: &Host, subjects: Vec<String>) -> Result<()> {
    if subjects.is_empty() {
        return Ok(());
    }
    // The request that waits for this has not been sent yet, whatever has become of the orders.
    let nothing_started =
        |error: mayfly_types::Error| if error.code == Code::NoAnswer { Code::NotReady.with(error) } else { error };
    control.peer(host)?.call(&CarryOut { subjects }).await.map_err(nothing_started)
}

pub async fn look_again(control: &Control, thing: &Located) -> Result<Located> {
    let found = directory::by_id(&control.db().await?, &thing.id).await?;
    found.ok_or_else(|| Code::NotFound.with(format!("{} has been deleted", thing.id)))
}

/// Waits while a thing is on its way to the bucket, and gives it as it is afterwards.
pub async fn await_upload(control: &Control, mut thing: Located) -> Result<Located> {
    let deadline = Instant::now() + UPLOAD_TIMEOUT;
    while thing.is_at_rest && !thing.is_saved && thing.host.as_ref().is_some_and(|host| host.is_reachable) {
        if Instant::now() > deadline {
            return Err(Code::NotReady.with(format!("{} is not in the fleet's bucket yet", thing.id)));
        }
        sleep(UPLOAD_POLL).await;
        thing = look_again(control, &thing).await?;
    }
    Ok(thing)
}

/// Moves a thing, with the snapshots of a sandbox, unless it has changed since it was looked up.
pub async fn move_to(control: &Control, thing: &Located, to: &Host) -> Result<()> {
    let Some(from) = &thing.host else { return Ok(()) };
    let mut connection = control.db().await?;
    let db = begin(&mut connection).await?;
    if hosts::pin(&db, &to.id).await?.is_lost {
        return Ok(());
    }
    if thing.kind == Kind::Volume {
        hand_over_volume(&db, &thing.id, &from.id, &to.id).await?;
    } else if hand_over(&db, &thing.id, &from.id, &to.id, false).await? && thing.kind == Kind::Sandbox {
        for snapshot in directory::snapshots_of(&db, &thing.id).await? {
            hand_over(&db, &snapshot.id, &from.id, &to.id, true).await?;
        }
    }
    commit(db).await
}

async fn hand_over_volume(db: &Transaction<'_>, id: &str, from: &str, to: &str) -> Result<()> {
    // One that has not arrived goes back to its old host first, so that only one host ever keeps it.
    if arrivals::hand_back(db, from, id).await? {
        return Ok(());
    }
    let has_file = !orders::is_waiting(db, from, id, "adopt").await?;
    if hand_over(db, id, from, to, false).await? && has_file {
        orders::give(db, from, id, &Task::Keep).await?;
    }
    Ok(())
}

async fn hand_over(db: &Transaction<'_>, id: &str, from: &str, to: &str, has_source: bool) -> Result<bool> {
    things::lock(db, &[id]).await?;
    // A host that is still removing the thing would release its objects in the bucket.
    if orders::is_waiting(db, to, id, "forget").await? {
        return Ok(false);
    }
    let Some(wake) = things::hand_over(db, id, from, to).await? else { return Ok(false) };
    orders::give(db, from, id, &Task::Forget).await?;
    orders::give(db, to, id, &Task::Adopt { wake, has_source }).await?;
    Ok(true)
}

/// Moves a sandbox, a snapshot or a volume to the best host for it, if there is one.
pub async fn move_away(control: &Control, thing: &Located) -> Result<()> {
    let best = if thing.kind == Kind::Volume {
        hosts::for_volume(&control.db().await?, &thing.id, None).await?
    } else {
        host_for_saved_guest(control, thing).await?
    };
    match best {
        Some(host) => move_to(control, thing, &host).await,
        None => Ok(()),
    }
}

async fn host_for_saved_guest(control: &Control, thing: &Located) -> Result<Option<Host>> {
    let db = control.db().await?;
    let mut demand = Demand { needs_disk: true, ..Demand::default() };
    let mut labels = Default::default();
    if let Some(row) = things::sandbox(&db, &thing.id).await? {
        let portable = directory::portable(&db, &control.vault, &thing.id).await?;
        let contents = portable.and_then(|portable| portable.saved.item.contents);
        demand.cpu = row.sandbox.shape.cpu;
        demand.memory_mb = row.sandbox.shape.memory_mb;
        demand.platform = contents.filter(|_| !row.sandbox.wakes_cold).map(|contents| contents.platform);
        labels = row.sandbox.host_labels;
    }
    drop(db);

    let mut placement = Placement::new(demand, labels, Some(thing.id.clone()));
    thing.host.iter().for_each(|host| placement.rule_out(host));
    placement.next(control).await
}

/// Gives a thing as it is once its host can be asked about it.
///
/// If its host is away or is being drained, and it is in the bucket, it moves first.
pub async fn reach(control: &Control, mut thing: Located) -> Result<Located> {
    if thing.is_at_rest && thing.host.as_ref().is_some_and(|host| !host.is_reachable || host.is_draining) {
        thing = await_upload(control, thing).await?;
        if thing.is_saved && thing.host.as_ref().is_some_and(|host| !host.is_reachable || host.is_draining) {
            move_away(control, &thing).await?;
            thing = look_again(control, &thing).await?;
        }
    }
    if let Some(host) = thing.host.as_ref().filter(|host| thing.has_order && host.is_reachable) {
        settle(control, host, vec![thing.id.clone()]).await?;
    }
    Ok(thing)
}

/// Sees to it that a host can start a sandbox from a snapshot or a template's version. `name` is what the request calls it.
pub async fn provide(control: &Control, host: &Host, thing: &Located, name: &str) -> Result<()> {
    let own = thing.host.as_ref().map(|own| &own.id);
    if own != Some(&host.id) {
        let has_copy = things::has_copy(&control.db().await?, &host.id, &thing.id).await?;
        if !has_copy {
            let thing = await_upload(control, thing.clone()).await?;
            if let Some(absent) = thing.host.as_ref().filter(|_| !thing.is_saved) {
                return Err(
                    Code::NotReady.with(format!("{name} is not in the fleet's bucket, and {}", absent.absence()))
                );
            }
            orders::give(&control.db().await?, &host.id, &thing.id, &Task::Copy).await?;
        }
        if let Some(own) = own {
            orders::give(&control.db().await?, own, &thing.id, &Task::Touch).await?;
        }
    }
    let name = thing.name.as_deref().unwrap_or(&thing.id);
    let subjects = orders::about(&control.db().await?, &host.id, &thing.org, name).await?;
    settle(control, host, subjects).await
}
