//! Turns the next rows of the outbox into changes, from one view of the ledger.

use mayfly_catalog::{Catalog, Class, Item};
use mayfly_ledger::{Connection, Result};
use mayfly_sandbox::Portable;
use mayfly_types::{Error, Mib, Status};
use serde_json::json;

use crate::db::outbox::{self, Pending};
use crate::db::{definitions, membership, records};
use crate::member::state::MemberParts;
use crate::protocol::changes::{Change, Entry, Kind, Life, Movable, Thing};

const ROWS: u32 = 500;

pub struct Batch {
    pub entries: Vec<Entry>,
    /// The last number that the batch covers.
    pub through: i64,
    pub reaches_end: bool,
}

pub fn read(db: &Connection, parts: &MemberParts, after: i64) -> Result<Batch> {
    let mut entries = Vec::new();
    let mut through = after;
    for pending in outbox::pending(db, after, ROWS)? {
        through = pending.number;
        entries.extend(change_of(db, parts, &pending)?.map(|change| Entry { number: pending.number, change }));
    }
    Ok(Batch { entries, through, reaches_end: !outbox::has_more(db, through)? })
}

fn change_of(db: &Connection, parts: &MemberParts, pending: &Pending) -> Result<Option<Change>> {
    let Pending { source, key, .. } = pending;
    let location = |kind| records::location(db, source, kind, key).map(Some);
    match source.as_str() {
        "sandboxes" => sandbox(db, parts, key),
        "kept" => item(db, parts, key).map(Some),
        "events" => records::event(db, key),
        "usage" => records::usage(db, key),
        "usage_labels" => records::label(db, key),
        "postings" => records::transfer(db, key),
        "databases" => location(Kind::Database),
        "builds" => location(Kind::Build),
        "runs" => location(Kind::Run),
        "files" => location(Kind::File),
        _ => Ok(definitions::proposal(db, &parts.vault, pending)?.map(Change::Definition)),
    }
}

fn movable(portable: Portable) -> Movable {
    Movable {
        item: portable.saved.shared_name().into(),
        revision: portable.saved.revision(),
        portable: json!(portable),
    }
}

fn sandbox(db: &Connection, parts: &MemberParts, id: &str) -> Result<Option<Change>> {
    if membership::is_foreign(db, id)? {
        return Ok(None);
    }
    let Some(described) = parts.sandboxes.describe(db, &id.to_owned().into())? else { return Ok(None) };
    let sandbox = described.sandbox;
    let receipt = described.receipt.ok_or_else(|| Error::internal("a sandbox has no receipt so far"))?;
    let is_awake = matches!(sandbox.status, Status::Running | Status::Paused);
    let moves_on_drain = described.is_self_contained && sandbox.persistent && is_awake;
    Ok(Some(Change::Thing(Box::new(Thing {
        id: id.into(),
        org: described.org,
        kind: Kind::Sandbox,
        name: sandbox.name.clone(),
        owner: sandbox.owner.clone(),
        created_at: sandbox.created_at,
        stored: described.stored,
        snapshot: None,
        life: Some(Life { sandbox, receipt, has_ended: described.has_ended, moves_on_drain }),
        movable: described.portable.map(movable),
        is_detached: false,
    }))))
}

fn item(db: &Connection, parts: &MemberParts, id: &str) -> Result<Change> {
    let found = Catalog::ready_item(db, id)?;
    if membership::is_foreign(db, id)? {
        return Ok(Change::Copy { id: id.into(), is_present: found.is_some() });
    }
    let Some(item) = found else { return Ok(Change::Gone(id.into())) };

    let kind = kind_of(&item);
    let mut thing = Thing {
        id: id.into(),
        org: item.org.clone(),
        kind,
        name: None,
        owner: item.owner.clone(),
        created_at: item.created_at,
        stored: Mib(item.volume_size().0 + item.held.whole_mib().0),
        snapshot: None,
        life: None,
        movable: None,
        is_detached: kind == Kind::Volume && Catalog::is_detached(db, id)?,
    };
    match kind {
        Kind::Snapshot => {
            thing.name.clone_from(&item.label);
            thing.snapshot = Some(item.describe_snapshot(&parts.sandboxes.platform())?);
        }
        Kind::Template => thing.name = Some(item.built()?.name.clone()),
        _ => thing.name = Some(item.name.clone()),
    }
    if matches!(kind, Kind::Snapshot | Kind::Template) || item.is_frozen() {
        thing.movable = Some(movable(Portable { saved: parts.catalog.portable(db, item)?, sandbox: None }));
    }
    Ok(Change::Thing(thing.into()))
}

fn kind_of(item: &Item) -> Kind {
    match item.class {
        _ if item.database.is_some() => Kind::DatabasePart,
        Class::Volume => Kind::Volume,
        Class::Template => Kind::Template,
        Class::Snapshot | Class::Hibernated => Kind::Snapshot,
    }
}
