//! Snapshots. The SDKs start and delete one as they do a template.

use axum::http::StatusCode;
use mayfly_tenancy::IdempotencyKey;
use mayfly_types::{Code, Keep, Result, Snapshot, SnapshotFilter, SnapshotName};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::control::auth::Who;
use crate::control::listing::{self, Page};
use crate::control::templates::{Tagged, without_default_tag};
use crate::wire::reply::{self, Json, Query, Reply, refuse_any};

fn untagged(name: &str) -> Result<&str> {
    let name = without_default_tag(name)?;
    refuse_any([(Tagged::parse(name)?.tag.is_some(), "a tag on a snapshot")])?;
    Ok(name)
}

fn is_called(snapshot: &Snapshot, name: &str) -> bool {
    snapshot.id == name || snapshot.name.as_deref() == Some(name)
}

fn describe(snapshot: &Snapshot) -> Value {
    json!({"snapshotID": snapshot.id, "names": Vec::from_iter(&snapshot.name)})
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Take {
    name: Option<String>,
    memory: Option<bool>,
}

pub async fn take(who: Who, Json(Take { name, memory }): Json<Take>) -> Reply {
    refuse_any([(
        memory == Some(false),
        "a snapshot without `memory`: take a whole one, and start it `cold` through /v1",
    )])?;
    let name: Option<String> = name.as_deref().map(untagged).transpose()?.map(Into::into);
    if let Some(name) = &name {
        match who.core.host.templates.get(&who.caller, name).await {
            Ok(_) => return Err(Code::Conflict.with(format!("{name:?} is the name of a template")).into()),
            Err(error) if error.code == Code::UnknownTemplate => {}
            Err(error) => return Err(error.into()),
        }
    }
    let name = name.map(|text| SnapshotName { text, is_exclusive: false });
    let keep = Keep::default();
    let snapshot =
        who.core.host.snapshots.take(&who.caller, &who.sandbox(), name, keep, IdempotencyKey::default()).await?;
    reply::json(StatusCode::CREATED, describe(&snapshot))
}

impl Who {
    /// Lists the snapshots with this name or id, newest first.
    pub async fn snapshots_called(&self, name: &str) -> Result<Vec<Snapshot>> {
        let mut all = self.core.host.snapshots.list(&self.caller, SnapshotFilter::default()).await?;
        all.retain(|snapshot| is_called(snapshot, name));
        Ok(all)
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct Filter {
    #[serde(rename = "sandboxID")]
    sandbox: Option<String>,
    name: Option<String>,
    next_token: Option<String>,
    limit: Option<u64>,
}

pub async fn list(who: Who, Query(filter): Query<Filter>) -> Reply {
    select(who.core.host.snapshots.list(&who.caller, SnapshotFilter::default()).await?, filter)
}

/// Gives the page of a caller's snapshots that a filter asks for.
pub fn select(mut all: Vec<Snapshot>, filter: Filter) -> Reply {
    if let Some(name) = &filter.name {
        let name = untagged(name)?;
        all.retain(|snapshot| is_called(snapshot, name));
    }
    all.retain(|snapshot| filter.sandbox.as_ref().is_none_or(|id| id == snapshot.sandbox_id.as_str()));
    let page = Page { token: filter.next_token, limit: filter.limit, is_descending: true };
    let next = page.cut(&mut all, |snapshot| listing::cursor(snapshot.created_at, &snapshot.id))?;
    listing::page(all.iter().map(describe).collect(), next)
}
