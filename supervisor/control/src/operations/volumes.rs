//! Moves volumes that no sandbox has: off a host that is drained, and to the other storage of a new sandbox.
//!
//! Its host freezes a volume and uploads it. From there on it moves as a hibernated sandbox does.

use std::time::Duration;

use mayfly_catalog::{BUILD_CACHE_PREFIX, PRIVATE_CACHE_PREFIX};
use mayfly_fleet::protocol::calls::Task;
use mayfly_fleet::protocol::changes::Kind;
use mayfly_types::{Code, Result};

use crate::db::directory::{self, Located};
use crate::db::{attempts, hosts, orders, orgs};
use crate::model::host::Host;
use crate::operations::moves;
use crate::state::control::Control;

/// How long a volume stays frozen for a create that has stopped waiting, and may be repeated.
const MOVE_HOLD: Duration = Duration::from_secs(600);

fn mark_of_move(volume: &Located) -> String {
    format!("move {}", volume.id)
}

async fn order(control: &Control, volume: &Located, task: &Task) -> Result<()> {
    let Some(host) = &volume.host else { return Ok(()) };
    orders::give(&control.db().await?, &host.id, &volume.id, task).await
}

/// Gives an order about a volume, waits until its host has carried it out, and gives the volume as it is then.
async fn order_and_wait(control: &Control, volume: &Located, task: &Task) -> Result<Located> {
    order(control, volume, task).await?;
    if let Some(host) = &volume.host {
        moves::settle(control, host, vec![volume.id.clone()]).await?;
    }
    moves::look_again(control, volume).await
}

/// Moves a detached volume to `only`, or else to the best host. Gives `None` if there is no such host with room for it.
pub async fn bring(control: &Control, mut volume: Located, only: Option<&Host>) -> Result<Option<Located>> {
    let only = only.map(|host| host.id.as_str());
    let Some(to) = hosts::for_volume(&control.db().await?, &volume.id, only).await? else { return Ok(None) };
    attempts::hold_single(&control.db().await?, &mark_of_move(&volume), MOVE_HOLD).await?;
    if !volume.is_at_rest {
        volume = order_and_wait(control, &volume, &Task::Freeze).await?;
    }
    let volume = moves::await_upload(control, volume).await?;
    moves::move_to(control, &volume, &to).await?;
    attempts::free_single(&control.db().await?, &mark_of_move(&volume)).await?;

    let moved = moves::look_again(control, &volume).await?;
    if moved.host.as_ref().is_none_or(|host| host.id != to.id) {
        let name = moved.name.unwrap_or(moved.id);
        return Err(Code::NotReady
            .with(format!("volume {name:?} cannot move to host {} yet: a sandbox has it, or a copy of it", to.name)));
    }
    Ok(Some(moved))
}

/// Waits until a volume has arrived on its host, and thaws it there.
pub async fn make_usable(control: &Control, volume: &Located) -> Result<()> {
    if volume.is_at_rest && volume.host.as_ref().is_some_and(|host| host.is_open) {
        order_and_wait(control, volume, &Task::Thaw).await?;
    }
    Ok(())
}

/// Tells whether a volume is a layer cache, and a build at the organization's home has made another of its name.
async fn is_replaced_cache(control: &Control, volume: &Located) -> Result<bool> {
    let is_cache =
        |name: &&String| [BUILD_CACHE_PREFIX, PRIVATE_CACHE_PREFIX].iter().any(|prefix| name.starts_with(prefix));
    let Some(name) = volume.name.as_ref().filter(is_cache) else { return Ok(false) };
    let db = control.db().await?;
    let Some(home) = orgs::home(&db, &volume.org).await? else { return Ok(false) };
    let namesakes = directory::named(&db, &volume.org, Kind::Volume, name).await?;
    Ok(namesakes
        .iter()
        .any(|other| other.id != volume.id && other.host.as_ref().is_some_and(|host| host.id == home.id)))
}

/// Freezes the volumes of drained hosts that have somewhere to go, and thaws those whose move has been called off.
pub async fn follow_drains(control: &Control) -> Result<()> {
    let leaving = directory::volumes_to_drain(&control.db().await?).await?;
    for volume in &leaving {
        if is_replaced_cache(control, volume).await? {
            order(control, volume, &Task::Discard).await?;
            continue;
        }
        let has_destination = hosts::for_volume(&control.db().await?, &volume.id, None).await?.is_some();
        if has_destination {
            order(control, volume, &Task::Freeze).await?;
        }
    }

    let frozen = directory::frozen_on_open_hosts(&control.db().await?).await?;
    for volume in &frozen {
        let is_awaited = attempts::is_single_taken(&control.db().await?, &mark_of_move(volume)).await?;
        if !is_awaited {
            order(control, volume, &Task::Thaw).await?;
        }
    }
    Ok(())
}
