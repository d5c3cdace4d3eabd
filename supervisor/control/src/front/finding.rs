//! Finds what a name, an id or the start of an id means, by the rules that a host has.

use std::time::Instant;

use mayfly_catalog::versions;
use mayfly_fleet::protocol::changes::Kind;
use mayfly_tenancy::Caller;
use mayfly_types::{Reference, Result, complete_id};
use serde::Deserialize;

use crate::db::directory::{self, Located};
use crate::state::control::Control;

/// The part of a request that names a new thing. The `pandastack` client calls the name `label`.
#[derive(Deserialize)]
struct Naming {
    #[serde(alias = "label")]
    name: Option<String>,
    from_volume: Option<String>,
}

/// Gives the name that a request's body has for a new thing. A malformed body is left for the host to refuse.
pub fn name_in(body: &[u8]) -> Option<String> {
    mayfly_body::parse_json::<Naming>(body).ok()?.name
}

/// Gives the name of the volume that a request's body asks for a clone of.
pub fn original_in(body: &[u8]) -> Option<String> {
    mayfly_body::parse_json::<Naming>(body).ok()?.from_volume
}

fn is_visible(caller: &Caller, thing: &Located) -> bool {
    match thing.kind {
        _ if thing.org != caller.org.id => false,
        Kind::Sandbox => caller.sees(&thing.id.clone().into(), &thing.owner),
        Kind::Snapshot | Kind::Volume | Kind::Database => caller.may_use(&thing.owner, &thing.id),
        // The host decides.
        _ => true,
    }
}

/// Lists the things that have this name, newest first, or else the one whose id this is or begins.
pub async fn all_called(control: &Control, caller: &Caller, kind: Kind, text: &str) -> Result<Vec<Located>> {
    let db = control.db().await?;
    let org = &caller.org.id;
    let is_whole_id = kind == Kind::Sandbox && Reference::of_sandbox(text) == Reference::Id;
    let mut found = if is_whole_id {
        Vec::from_iter(directory::by_id(&db, text).await?)
    } else {
        directory::named(&db, org, kind, text).await?
    };
    if found.is_empty() && !is_whole_id {
        found = directory::with_prefix(&db, org, kind, text).await?;
        found.retain(|thing| is_visible(caller, thing));
        complete_id(text, found.iter().map(|thing| thing.id.clone()))?;
    }
    found.retain(|thing| is_visible(caller, thing));
    Ok(found)
}

/// Finds one thing. Of several with the name it takes the caller's own, and then the newest.
pub async fn find(control: &Control, caller: &Caller, kind: Kind, text: &str) -> Result<Option<Located>> {
    let began = Instant::now();
    let found = all_called(control, caller, kind, text).await?;
    if kind == Kind::Sandbox {
        control.stats.lookup.observe(began.elapsed().as_secs_f64());
    }
    Ok(found.iter().find(|thing| thing.owner == caller.name()).or(found.first()).cloned())
}

/// Finds the version of an organization's template that `NAME`, `NAME:TAG` or `NAME@DIGEST` stands for.
pub async fn template(control: &Control, caller: &Caller, named: &str) -> Result<Option<Located>> {
    let db = control.db().await?;
    let found = directory::named(&db, &caller.org.id, Kind::Template, versions::name_in(named)).await?;
    let mut items = Vec::new();
    for version in &found {
        items.extend(directory::portable(&db, &control.vault, &version.id).await?.map(|portable| portable.saved.item));
    }
    let Some(meant) = versions::meant_by(named, items).into_iter().next() else { return Ok(None) };
    Ok(found.into_iter().find(|version| version.id == meant.id))
}
