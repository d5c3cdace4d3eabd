//! Sends a call about a sandbox to its host, or answers for a host that is away.

use std::time::Duration;

use axum::Json;
use axum::body::Body;
use axum::response::{IntoResponse, Response};
use mayfly_api::{DestroyOptions, destroy_reply};
use mayfly_fleet::protocol::changes::Kind;
use mayfly_sandbox::no_such_sandbox;
use mayfly_tenancy::{Caller, Need};
use mayfly_types::{Code, Error, Result, Sandbox, Snapshots, Status, TakeSnapshot, limits};

use crate::db::directory::{self, Located};
use crate::db::things::SandboxRow;
use crate::db::{attempts, things};
use crate::front::creates::untagged;
use crate::front::finding;
use crate::front::head::{Head, amend};
use crate::front::route::Action;
use crate::model::host::Host;
use crate::operations::{loss, moves};
use crate::state::control::Control;

/// The longest that a snapshot which is being taken keeps its name from others, if its control plane dies.
const NAME_HOLD: Duration = Duration::from_secs(600);

pub async fn call(head: &Head<'_>, caller: &Caller, name: &str, action: Action, body: Body) -> Result<Response> {
    let control = head.control;
    let Some(thing) = finding::find(control, caller, Kind::Sandbox, name).await? else {
        // A host words the refusal, which may be for the caller's role.
        return head.send_to_eldest(None, body).await;
    };
    let is_reachable = thing.host.as_ref().is_some_and(|host| host.is_reachable);
    let is_lost = thing.host.as_ref().is_some_and(|host| host.is_lost);
    let is_moving = thing.has_order && thing.is_saved;
    match action {
        Action::Receipt => return receipt(control, &thing).await,
        Action::Describe if !is_reachable || thing.has_order => return describe(control, &thing).await,
        Action::Destroy if !is_reachable && !is_lost && !is_moving => {
            return destroy_in_absence(head, caller, &thing).await;
        }
        _ => {}
    }

    // To describe or destroy a sandbox is no reason to take it off a host that is being drained.
    let stays = is_reachable && !thing.has_order && matches!(action, Action::Describe | Action::Destroy);
    let thing = if stays { thing } else { moves::reach(control, thing).await? };
    let host = host_of(control, &thing).await?;
    match action {
        Action::Describe => {
            let add_standing = async |sandbox: &mut Sandbox| {
                sandbox.survives_host_loss = Some(thing.is_saved);
                Ok(())
            };
            amend(head.send(&host, body).await?, add_standing).await
        }
        Action::TakeSnapshot => take_snapshot(head, caller, &thing, &host, body).await,
        Action::Destroy => match head.send(&host, body).await {
            Err(error) if error.code == Code::NotReady => destroy_in_absence(head, caller, &thing).await,
            outcome => outcome,
        },
        _ => head.send(&host, body).await,
    }
}

/// Gives the host that can be asked about a sandbox, or says why there is none.
pub async fn host_of(control: &Control, thing: &Located) -> Result<Host> {
    match &thing.host {
        Some(host) if host.is_reachable || !thing.has_ended => Ok(host.clone()),
        _ => Err(has_ended(&row_of(control, thing).await?)),
    }
}

fn has_ended(SandboxRow { receipt, .. }: &SandboxRow) -> Error {
    let code = if receipt.status == Status::Destroyed { Code::NotFound } else { Code::SandboxEnded };
    code.with(format!("sandbox {} {}", receipt.id, receipt.reason.describe()))
}

async fn row_of(control: &Control, thing: &Located) -> Result<SandboxRow> {
    things::sandbox(&control.db().await?, &thing.id).await?.ok_or_else(|| no_such_sandbox(&thing.id.clone().into()))
}

async fn receipt(control: &Control, thing: &Located) -> Result<Response> {
    let row = row_of(control, thing).await?;
    if !row.has_ended {
        return Err(Code::NotFound.with(format!("sandbox {} has no receipt, because it has not ended", thing.id)));
    }
    Ok(Json(row.receipt).into_response())
}

/// Describes a sandbox as its host last told of it.
async fn describe(control: &Control, thing: &Located) -> Result<Response> {
    let row = row_of(control, thing).await?;
    if row.sandbox.status == Status::Destroyed {
        return Err(has_ended(&row));
    }
    let host = thing.host.as_ref().map(|host| host.name.clone());
    Ok(Json(Sandbox { host, survives_host_loss: Some(thing.is_saved), ..row.sandbox }).into_response())
}

async fn destroy_in_absence(head: &Head<'_>, caller: &Caller, thing: &Located) -> Result<Response> {
    let snapshots =
        if head.is_v1() { head.query::<DestroyOptions>()?.snapshots.unwrap_or_default() } else { Snapshots::Keep };
    caller.require(if snapshots == Snapshots::Keep && head.is_v1() { Need::Use } else { Need::Manage })?;
    if snapshots == Snapshots::Delete {
        let taken = directory::snapshots_of(&head.control.db().await?, &thing.id).await?;
        if let Some(anothers) = taken.iter().find(|snapshot| !caller.may_use(&snapshot.owner, &snapshot.id)) {
            return Err(Code::Forbidden.with(format!("one of its snapshots belongs to {}", anothers.owner)));
        }
    }

    let receipt = loss::destroy_later(head.control, caller, &thing.id, snapshots).await?;
    if head.is_v1() {
        return Ok(destroy_reply(receipt));
    }
    match receipt.notes.last().filter(|_| receipt.status == Status::Draining) {
        Some(why) => Err(Code::Draining.with(why)),
        None => Err(Code::NotFound.with(format!("sandbox {} has ended", thing.id))),
    }
}

/// In E2B's API a new snapshot takes over a name, which it may do only from the caller's own.
async fn require_name_not_anothers(control: &Control, caller: &Caller, body: &[u8]) -> Result<()> {
    let Some(name) = finding::name_in(body) else { return Ok(()) };
    let name = untagged(&name);
    let same = directory::named(&control.db().await?, &caller.org.id, Kind::Snapshot, name).await?;
    if same.iter().any(|other| !caller.may_own(&other.owner)) {
        return Err(Code::Conflict.with(format!("somebody else has a snapshot {name:?} already")));
    }
    Ok(())
}

/// Keeps a snapshot from a name that one on another host has, or is about to get.
async fn take_snapshot(
    head: &Head<'_>,
    caller: &Caller,
    sandbox: &Located,
    host: &Host,
    body: Body,
) -> Result<Response> {
    caller.require(Need::Manage)?;
    let body = mayfly_body::whole(body, limits::JSON_BODY_BYTES).await?;
    if !head.is_v1() {
        require_name_not_anothers(head.control, caller, &body).await?;
        return head.send_storing(caller, host, body.into()).await;
    }
    let TakeSnapshot { name, .. } = mayfly_body::parse_json(&body)?;
    let Some(name) = name else { return head.send_storing(caller, host, body.into()).await };
    mayfly_types::check_name(&name)?;

    let control = head.control;
    let single = format!("snapshot {} {name}", sandbox.org);
    let taken = || Code::Conflict.with(format!("there is a snapshot {name:?} already"));
    if !attempts::take_single(&control.db().await?, &single, NAME_HOLD).await? {
        return Err(taken());
    }
    let take = async {
        // Its own host refuses a name that is taken there, unless this is a repeat of the request that took it.
        let same = directory::named(&control.db().await?, &sandbox.org, Kind::Snapshot, &name).await?;
        if same.iter().any(|other| other.host.as_ref().is_none_or(|own| own.id != host.id)) {
            return Err(taken());
        }
        head.send_storing(caller, host, body.into()).await
    };
    let outcome = take.await;
    let free = async { attempts::free_single(&control.db().await?, &single).await };
    if let Err(error) = free.await {
        tracing::warn!("the snapshot name {name:?} stays held for a while: {error}");
    }
    outcome
}
