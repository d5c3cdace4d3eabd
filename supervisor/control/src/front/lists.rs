//! The lists that the directory answers, so that they are whole while a host is away.

use axum::Json;
use axum::response::{IntoResponse, Response};
use futures_util::StreamExt;
use mayfly_api::reply::json_array;
use mayfly_fleet::protocol::changes::Kind;
use mayfly_sandbox::{Listing, MetadataFilter, no_such_sandbox};
use mayfly_tenancy::{Caller, Need};
use mayfly_types::{Code, ReceiptFilter, Result, SandboxFilter, Snapshot, SnapshotFilter, limits};

use crate::db::directory::{self, BATCH, EndingCursor};
use crate::db::things::{self, SandboxRow};
use crate::front::finding;
use crate::front::head::Head;
use crate::front::route::Listed;
use crate::state::control::Control;

pub async fn list(head: &Head<'_>, caller: &Caller, listed: Listed) -> Result<Response> {
    let control = head.control;
    caller.require(if listed == Listed::Sandboxes { Need::Look } else { Need::Review })?;
    match listed {
        Listed::Sandboxes => sandboxes(control, caller, head.query()?).await,
        Listed::Receipts => receipts(control, caller, head.query()?).await,
        Listed::Snapshots => snapshots(control, caller, head.query()?).await,
        Listed::E2bSnapshots => {
            let filter = head.query()?;
            Ok(mayfly_e2b::select_snapshots(visible_snapshots(control, caller).await?, filter).into_response())
        }
    }
}

async fn sandbox_called(control: &Control, caller: &Caller, name: &str) -> Result<SandboxRow> {
    let absent = || no_such_sandbox(&name.to_owned().into());
    let thing = finding::find(control, caller, Kind::Sandbox, name).await?.ok_or_else(absent)?;
    things::sandbox(&control.db().await?, &thing.id).await?.ok_or_else(absent)
}

async fn sandboxes(control: &Control, caller: &Caller, filter: SandboxFilter) -> Result<Response> {
    let limit = limits::page(filter.limit)?;
    let listing =
        Listing { status: filter.status, metadata: MetadataFilter::parse(&filter.metadata)?, after: None, limit };
    let mut last = None;
    if let Some(name) = &filter.after {
        last = Some(sandbox_called(control, caller, name).await?.sandbox);
    }

    let mut page = Vec::new();
    while page.len() < limit {
        let batch = directory::sandboxes(&control.db().await?, &caller.org.id, last.as_ref()).await?;
        let is_last = batch.len() < BATCH as usize;
        last = batch.last().cloned();
        page.extend(
            batch.into_iter().filter(|sandbox| listing.shows(sandbox) && caller.sees(&sandbox.id, &sandbox.owner)),
        );
        if is_last {
            break;
        }
    }
    page.truncate(limit);
    Ok(Json(page).into_response())
}

async fn receipts(control: &Control, caller: &Caller, filter: ReceiptFilter) -> Result<Response> {
    let metadata = MetadataFilter::parse(&filter.metadata)?;
    let limit = limits::page(filter.limit)?;
    let mut cursor =
        EndingCursor { ended_at_ms: filter.since.map_or(i64::MIN, |since| since.as_millisecond()), id: String::new() };
    if let Some(id) = &filter.after {
        let last = sandbox_called(control, caller, id).await?;
        if !last.has_ended {
            return Err(Code::NotFound.with(format!("sandbox {id} has no receipt, because it has not ended")));
        }
        cursor = cursor
            .max(EndingCursor { ended_at_ms: last.receipt.ended_at.as_millisecond(), id: last.receipt.id.to_string() });
    }

    let until_ms = filter.until.map_or(i64::MAX, |until| until.as_millisecond());
    let postgres = control.postgres.clone();
    let caller = caller.clone();
    let receipts = async_stream::try_stream! {
        loop {
            let batch = directory::receipts(&postgres.connection().await?, &caller.org.id, &cursor, until_ms).await?;
            let Some(last) = batch.last() else { break };
            cursor = EndingCursor { ended_at_ms: last.ended_at.as_millisecond(), id: last.id.to_string() };
            for receipt in batch {
                if metadata.is_within(&receipt.metadata) && caller.sees(&receipt.id, &receipt.owner) {
                    yield receipt;
                }
            }
        }
    };
    Ok(json_array(receipts.take(limit)))
}

async fn visible_snapshots(control: &Control, caller: &Caller) -> Result<Vec<Snapshot>> {
    let mut all = directory::snapshots(&control.db().await?, &caller.org.id).await?;
    all.retain(|snapshot| caller.may_use(&snapshot.owner, &snapshot.id));
    Ok(all)
}

async fn snapshots(control: &Control, caller: &Caller, filter: SnapshotFilter) -> Result<Response> {
    let limit = limits::page(filter.limit)?;
    let mut all = visible_snapshots(control, caller).await?;
    if let Some(after) = &filter.after {
        let last = all.iter().position(|snapshot| snapshot.id == *after);
        all.drain(
            ..=last
                .ok_or_else(|| Code::NotFound.with(format!("there is no snapshot {:?}", format!("{after:.128}"))))?,
        );
    }
    all.retain(|snapshot| filter.sandbox_id.as_ref().is_none_or(|source| source == snapshot.sandbox_id.as_str()));
    all.truncate(limit);
    Ok(Json(all).into_response())
}
