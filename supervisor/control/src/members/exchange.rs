//! Takes a batch of a host's outbox. The batch and the note of its last number commit together, so each entry counts once.

use std::collections::{BTreeSet, HashMap};

use mayfly_fleet::protocol::calls::{Claims, Exchange, ExchangeReply, Task};
use mayfly_fleet::protocol::changes::{Change, Entry, Kind, Thing, id_in};
use mayfly_types::{Code, Result};
use serde_json::json;

use crate::db::connection::{Transaction, begin, commit};
use crate::db::things::Known;
use crate::db::{claims, credits, definitions, events, hosts, orders, orgs, saved, things, usage};
use crate::members::arrivals;
use crate::model::host::Host;
use crate::state::control::Control;

pub async fn exchange(control: &Control, host: &Host, exchange: Exchange) -> Result<ExchangeReply> {
    let lease_seconds = control.config.lease_seconds;
    let mut connection = control.db().await?;
    let db = begin(&mut connection).await?;
    let contact = hosts::renew_lease(&db, &host.id, &exchange, lease_seconds, control.now()).await?;
    let contact = contact.ok_or_else(|| Code::Conflict.with("a later exchange of this host has come first"))?;

    let Exchange { session, mut entries, claims, done, failed, definitions: known_version, .. } = exchange;
    let adopted = orders::delete_done(&db, &host.id, &done).await?;
    // A host that is admitted again sends its entries once more, less those of what it has just removed.
    if contact.is_lost {
        if hosts::readmit(&db, &host.id).await? {
            control.log(&db, None, "host.returned", &host.name, json!({})).await?;
        }
    } else {
        entries.retain(|entry| entry.number > contact.received);
        apply(control, &db, host, entries).await?;
        if let Some(claims) = claims {
            end_claims(control, &db, &host.id, session, claims).await?;
        }
    }
    for subject in adopted {
        arrivals::confirm(&db, &subject).await?;
    }
    for subject in orders::withdraw_failed(&db, &host.id, &failed).await? {
        arrivals::hand_back(&db, &host.id, &subject).await?;
    }
    commit(db).await?;

    let (definitions, orders, unsaved, homes) = tokio::try_join!(
        definitions::since(&connection, &control.vault, known_version),
        orders::waiting(&connection, &host.id),
        saved::wanted_from(&connection, &host.id),
        orgs::at_home_on(&connection, &host.id),
    )?;
    Ok(ExchangeReply {
        is_lost: contact.is_lost,
        epoch: contact.epoch,
        definitions,
        orders,
        unsaved,
        homes,
        lease_seconds,
    })
}

/// Gives the id of the thing that a change is about.
fn subject_of(change: &Change) -> Option<&str> {
    match change {
        Change::Thing(thing) => Some(&thing.id),
        Change::Gone(id) => Some(id),
        Change::Event(event) => Some(&event.subject),
        Change::Usage(entry) => Some(id_in(&entry.subject)),
        _ => None,
    }
}

fn org_to_lock(change: &Change) -> Option<&str> {
    match change {
        Change::Event(event) => Some(event.org.as_str()),
        Change::Transfer(transfer) => Some(transfer.org.as_str()),
        _ => None,
    }
}

async fn apply(control: &Control, db: &Transaction<'_>, host: &Host, entries: Vec<Entry>) -> Result<()> {
    let Some(last) = entries.last() else { return Ok(()) };
    hosts::set_received(db, &host.id, last.number).await?;
    let mut changes = Vec::from_iter(entries.into_iter().map(|entry| entry.change));
    orgs::lock(db, BTreeSet::from_iter(changes.iter().filter_map(org_to_lock))).await?;
    let known = things::lock(db, &Vec::from_iter(changes.iter().filter_map(subject_of))).await?;

    // What a host says of a thing that has moved away, or that ended while the host was lost, is out of date.
    let is_anothers = |id: &str| known.get(id).is_some_and(|thing| thing.host.as_ref() != Some(&host.id));
    changes.retain(|change| !subject_of(change).is_some_and(is_anothers));
    let charged_whole = credits::abandoned_on(db, &host.id).await?;
    changes.retain(|change| !matches!(change, Change::Usage(entry) if charged_whole.contains(&entry.subject)));
    // A sandbox that has ended frees its name for a later one.
    changes.sort_by_key(
        |change| !matches!(change, Change::Thing(thing) if thing.life.as_ref().is_some_and(|life| life.has_ended)),
    );

    let mut proposals = Vec::new();
    for change in changes {
        match change {
            Change::Definition(proposal) => proposals.push(proposal),
            Change::Event(event) => events::insert(db, &event).await?,
            Change::Usage(entry) => {
                let stay = known.get(id_in(&entry.subject)).map_or(0, |thing| thing.moves);
                usage::put(db, &host.id, stay, &entry).await?;
            }
            Change::Label(label) => usage::put_label(db, &label).await?,
            Change::Transfer(transfer) => credits::apply(db, &host.id, &transfer).await?,
            Change::Thing(thing) => put_thing(control, db, &host.id, &thing, &known).await?,
            Change::Gone(id) => things::delete(db, &id).await?,
            Change::Copy { id, is_present } => things::set_copy(db, &host.id, &id, is_present).await?,
        }
    }
    for table in definitions::propose(db, &control.vault, &host.id, proposals).await? {
        tracing::warn!("host {} has changed a row of `{table}` that another had changed first", host.name);
        control.log(db, None, "host.change_refused", &host.name, json!({"of": table})).await?;
    }
    Ok(())
}

async fn put_thing(
    control: &Control,
    db: &Transaction<'_>,
    host: &str,
    thing: &Thing,
    known: &HashMap<String, Known>,
) -> Result<()> {
    things::put(db, &control.vault, host, thing).await?;
    let earlier = known.get(&thing.id).and_then(|known| known.revision.as_ref());
    let is_revised = thing.movable.as_ref().zip(earlier).is_some_and(|(now, earlier)| now.revision != *earlier);
    if is_revised && matches!(thing.kind, Kind::Snapshot | Kind::Template) {
        orders::give_to_copies(db, &thing.id, &Task::Copy).await?;
    }
    Ok(())
}

/// Frees what the host no longer holds. All that it has made of those claims is in the directory by now.
async fn end_claims(control: &Control, db: &Transaction<'_>, host: &str, session: i64, held: Claims) -> Result<()> {
    for adopted in &held.adopted {
        claims::insert(db, host, adopted).await?;
    }
    let subjects = claims::delete_ended(db, host, session, &held).await?;
    if subjects.is_empty() {
        return Ok(());
    }
    things::delete_unmade(db, host, &subjects).await?;
    credits::refund_unrecorded(db, &subjects, control.now()).await
}
