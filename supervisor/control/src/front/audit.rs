//! The fleet's audit: each host's own, the directory against each host's ledger, and the bucket against its records.

use std::collections::BTreeSet;

use axum::Json;
use axum::response::{IntoResponse, Response};
use futures_util::future::join_all;
use mayfly_fleet::protocol::calls::Inventory;
use mayfly_fleet::protocol::changes::Kind;
use mayfly_types::{Audit, Error, Finding, Outcome, Repair, ResourceOutcome, Result};

use crate::db::connection::{begin, commit};
use crate::db::{directory, hosts, saved};
use crate::front::head::Head;
use crate::model::host::Host;
use crate::operations::upkeep;
use crate::state::control::Control;

const DIRECTORY: &str = "directory_entry";
const OBJECT: &str = "bucket_object";

/// How what exists differs from what is recorded.
#[derive(Default)]
struct Difference {
    unrecorded: BTreeSet<String>,
    missing: BTreeSet<String>,
}

impl Difference {
    /// Compares twice if need be, and gives what differed both times. The rest was only on its way in or out.
    async fn lasting<F: Future<Output = Result<Self>>>(compare: impl Fn() -> F) -> Result<Self> {
        let first = compare().await?;
        if first.unrecorded.is_empty() && first.missing.is_empty() {
            return Ok(first);
        }
        let second = compare().await?;
        Ok(Self { unrecorded: &first.unrecorded & &second.unrecorded, missing: &first.missing & &second.missing })
    }

    fn add_to(self, audit: &mut Audit, kind: &str) {
        let finding = |name| Finding { kind: kind.into(), name, holder: None, error: None };
        audit.orphans.extend(self.unrecorded.into_iter().map(finding));
        audit.missing.extend(self.missing.into_iter().map(finding));
    }
}

async fn compare_directory(control: &Control, host: &Host) -> Result<Difference> {
    let mut present = BTreeSet::from_iter(control.peer(host)?.call(&Inventory {}).await?);
    let mut missing = BTreeSet::new();
    for thing in directory::on_host(&control.db().await?, &host.id).await? {
        let is_in_inventory = !matches!(thing.kind, Kind::Database | Kind::Build | Kind::Run | Kind::File);
        if !present.remove(&thing.id) && is_in_inventory && !thing.is_unmade && !thing.has_order {
            missing.insert(thing.id);
        }
    }
    Ok(Difference { unrecorded: present, missing })
}

async fn compare_bucket(control: &Control) -> Result<Difference> {
    let stored = BTreeSet::from_iter(saved::stored_objects(&control.db().await?).await?);
    let listed = BTreeSet::from_iter(control.bucket.names().await?);
    let recorded = BTreeSet::from_iter(saved::recorded_objects(&control.db().await?).await?);
    Ok(Difference { unrecorded: &listed - &recorded, missing: &stored - &listed })
}

fn empty_audit() -> Audit {
    Audit {
        clean: true,
        orphans: Vec::new(),
        missing: Vec::new(),
        draining: Vec::new(),
        unobserved: Vec::new(),
        durable: Vec::new(),
        pooled: Vec::new(),
    }
}

fn unobserved(kind: &str, name: &str, error: Error) -> Finding {
    Finding { kind: kind.into(), name: name.into(), holder: None, error: Some(error.error) }
}

/// Gives a host's own audit, with what its ledger and the directory disagree on.
async fn audit_host(head: &Head<'_>, host: &Host) -> Result<Audit> {
    let mut audit: Audit = head.ask(host).await?;
    Difference::lasting(|| compare_directory(head.control, host)).await?.add_to(&mut audit, DIRECTORY);
    for findings in [&mut audit.orphans, &mut audit.missing, &mut audit.draining, &mut audit.unobserved] {
        for finding in findings {
            finding.name = format!("{}: {}", host.name, finding.name);
        }
    }
    Ok(audit)
}

async fn audit_fleet(head: &Head<'_>) -> Result<Audit> {
    let control = head.control;
    let members = hosts::members(&control.db().await?).await?;
    let answers = join_all(Vec::from_iter(members.iter().map(|host| audit_host(head, host)))).await;
    let mut all = empty_audit();
    for (host, answer) in members.iter().zip(answers) {
        match answer {
            Ok(audit) => {
                all.orphans.extend(audit.orphans);
                all.missing.extend(audit.missing);
                all.draining.extend(audit.draining);
                all.unobserved.extend(audit.unobserved);
                all.durable.extend(audit.durable);
                all.pooled.extend(audit.pooled);
            }
            Err(error) => all.unobserved.push(unobserved("host", &host.name, error)),
        }
    }
    match Difference::lasting(|| compare_bucket(control)).await {
        Ok(difference) => difference.add_to(&mut all, OBJECT),
        Err(error) => all.unobserved.push(unobserved(OBJECT, "*", error)),
    }
    all.clean = [&all.orphans, &all.missing, &all.draining, &all.unobserved].iter().all(|findings| findings.is_empty());
    Ok(all)
}

pub async fn audit(head: &Head<'_>) -> Result<Response> {
    Ok(Json(audit_fleet(head).await?).into_response())
}

/// Repairs each host that can be reached, deletes the bucket's orphans, and has its missing objects sent again.
pub async fn repair(head: &Head<'_>) -> Result<Response> {
    let control = head.control;
    let mut repair = Repair { audit: empty_audit(), removed: Vec::new(), ended: Vec::new(), firewall_restored: false };
    let without_body = head.with_target(head.parts.method.clone(), head.parts.uri.path())?;
    let mut members = hosts::members(&control.db().await?).await?;
    members.retain(|host| host.is_reachable);
    for answer in join_all(Vec::from_iter(members.iter().map(|host| without_body.ask::<Repair>(host)))).await {
        let done = answer?;
        repair.removed.extend(done.removed);
        repair.ended.extend(done.ended);
        repair.firewall_restored |= done.firewall_restored;
    }

    upkeep::tidy_bucket(control).await?;
    let Difference { unrecorded, missing } = Difference::lasting(|| compare_bucket(control)).await?;
    control.bucket.delete(Vec::from_iter(unrecorded.clone())).await?;
    let released =
        |name| ResourceOutcome { kind: OBJECT.into(), name, outcome: Outcome::Released, error: None, under_way: false };
    repair.removed.extend(unrecorded.into_iter().map(released));
    let mut connection = control.db().await?;
    let db = begin(&mut connection).await?;
    saved::mark_missing(&db, &Vec::from_iter(missing)).await?;
    commit(db).await?;
    drop(connection);

    repair.audit = audit_fleet(&head.with_target(axum::http::Method::GET, "/v1/audit")?).await?;
    Ok(Json(repair).into_response())
}
