//! Schedules. The commit that starts a run also moves its schedule on, so no crash makes a start happen twice.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use jiff::Timestamp;
use mayfly_ledger::vault::{Sealed, Vault};
use mayfly_ledger::{Connection, Json, Time, change, rows};
use mayfly_tenancy::events::Act;
use mayfly_tenancy::{Caller, IdempotencyKey, Need};
use mayfly_types::{
    Code, CreateRun, CreateSchedule, KeyId, Missed, OrgId, Overlap, Result, Run, Schedule, ScheduledStart,
    StartOutcome, check_volume_name, limits, new_id,
};
use mayfly_util::KeyedGuard;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::cron::Pattern;
use crate::{Runs, records, workflows};

/// A start that was due longer than this before the supervisor started has been missed.
const GRACE: Duration = Duration::from_secs(60);
const KEPT_STARTS: u32 = 1000;
const AT_ONCE: u32 = 32;

#[derive(Clone, Serialize, Deserialize)]
struct Stored {
    id: String,
    org: OrgId,
    /// It acts as the key that made it, or last resumed it.
    key: KeyId,
    schedule: Schedule,
}

fn select(
    db: &Connection,
    vault: &Vault,
    condition: &str,
    parameters: impl rusqlite::Params,
) -> mayfly_ledger::Result<Vec<Stored>> {
    let sql = format!("SELECT id, sealed, next_at FROM schedules WHERE {condition}");
    let found = rows(db, &sql, parameters, |row| Ok((row.get(0)?, row.get(1)?, row.get(2)?)))?;
    let open = |(id, Json(sealed), next_at): (String, Json<Sealed>, Option<Time>)| {
        let mut stored: Stored = vault.open(db, &id, &sealed)?;
        // The restore of a backup takes its time away.
        stored.schedule.paused |= stored.schedule.next_at.is_some() && next_at.is_none();
        stored.schedule.next_at = next_at.map(|Time(at)| at);
        Ok(stored)
    };
    found.into_iter().map(open).collect()
}

fn start_of(due_at: Timestamp, outcome: StartOutcome) -> ScheduledStart {
    ScheduledStart { due_at, outcome, error: None, run: None, status: None, cost_micros: None }
}

impl Stored {
    fn pattern(&self) -> Result<Pattern> {
        Pattern::parse(&self.schedule.definition.cron, self.schedule.definition.timezone.as_deref())
    }

    fn save(&self, db: &Connection, vault: &Vault, start: Option<ScheduledStart>) -> mayfly_ledger::Result<()> {
        let Schedule { definition: CreateSchedule { name, workflow, .. }, next_at, .. } = &self.schedule;
        let sql =
            "INSERT INTO schedules VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (id) DO UPDATE SET sealed = ?5, next_at = ?6";
        change(
            db,
            sql,
            (&self.id, self.org.as_str(), name, workflow, Json(vault.seal(db, &self.id, self)?), next_at.map(Time)),
        )?;
        start.into_iter().try_for_each(|start| {
            change(db, "INSERT INTO schedule_starts VALUES (?, ?)", (&self.id, Json(start)))?;
            let forget = "DELETE FROM schedule_starts WHERE rowid IN
                          (SELECT rowid FROM schedule_starts WHERE schedule = ? ORDER BY rowid DESC LIMIT -1 OFFSET ?)";
            change(db, forget, (&self.id, KEPT_STARTS)).map(drop)
        })
    }

    fn has_run_going(&self, db: &Connection) -> mayfly_ledger::Result<bool> {
        let condition = "org = ? AND ended_at IS NULL AND record ->> '$.run.schedule' = ?";
        Ok(!records::select(db, condition, [self.org.as_str(), &self.schedule.definition.name])?.is_empty())
    }
}

fn request_of(CreateSchedule { workflow, input, max_cost_micros, .. }: CreateSchedule) -> CreateRun {
    CreateRun { workflow: Some(workflow), input, max_cost_micros, ..CreateRun::default() }
}

impl Runs {
    pub async fn create_schedule(
        &self,
        caller: &Caller,
        definition: CreateSchedule,
        idempotency_key: IdempotencyKey,
    ) -> Result<Schedule> {
        check_volume_name("name", &definition.name)?;
        limits::filled("workflow", &definition.workflow, limits::NAME_BYTES)?;
        let act = Act::by(caller, self.host.now());
        let vault = self.host.vault.clone();
        let next_at = Some(Pattern::parse(&definition.cron, definition.timezone.as_deref())?.require_after(act.at)?);
        self.plan(caller, self.apply_workflow(caller, request_of(definition.clone())).await?).await?;
        let schedule = Schedule { definition, paused: false, next_at, owner: caller.name(), created_at: act.at };
        let stored = Stored { id: new_id("schedule"), org: act.org.clone(), key: caller.key.id.clone(), schedule };
        let insert = move |db: &Connection| {
            let CreateSchedule { name, workflow, cron, .. } = &stored.schedule.definition;
            let names: Vec<String> =
                rows(db, "SELECT name FROM schedules WHERE org = ?", [act.org.as_str()], |row| row.get(0))?;
            if names.contains(name) {
                return Err(Code::Conflict.with(format!("there is a schedule {name:?} already")).into());
            }
            limits::at_most("the organization", names.len() + 1, limits::DEFINITIONS_PER_ORG, "schedules")?;
            workflows::find(db, &vault, &act.org, workflow)?;
            stored.save(db, &vault, None)?;
            act.record(db, "schedule.created", name, json!({"workflow": workflow, "cron": cron}))?;
            idempotency_key.remember(db, stored.schedule)
        };
        let schedule = self.host.ledger.write("schedule", insert).await?;
        self.nudges.send_replace(());
        Ok(schedule)
    }

    pub async fn schedules(&self, caller: &Caller) -> Result<Vec<Schedule>> {
        let org = caller.org.id.clone();
        let vault = self.host.vault.clone();
        let all = self.host.ledger.read(move |db| select(db, &vault, "org = ? ORDER BY name", [org.as_str()])).await?;
        Ok(all.into_iter().map(|stored| stored.schedule).collect())
    }

    /// Nothing else changes it while its turn is held.
    async fn take_schedule(&self, org: &OrgId, name: &str) -> Result<(Stored, KeyedGuard)> {
        let turn = self.turns.lock(&format!("{org}/{name}")).await;
        let org = org.clone();
        let name = name.to_owned();
        let vault = self.host.vault.clone();
        let absent = Code::NotFound.with(format!("there is no schedule {name:?}"));
        // The writer looks, since the last holder may have left with its commit still under way.
        let find = move |db: &Connection| select(db, &vault, "org = ? AND name = ?", [org.as_str(), &name]);
        Ok((self.host.ledger.write_even_if_full("lookup", find).await?.pop().ok_or(absent)?, turn))
    }

    pub async fn schedule(&self, caller: &Caller, name: &str) -> Result<Schedule> {
        Ok(self.take_schedule(&caller.org.id, name).await?.0.schedule)
    }

    /// What was due while it was paused is not made up for.
    pub async fn set_paused(&self, caller: &Caller, name: &str, paused: bool) -> Result<Schedule> {
        let (mut stored, _turn) = self.take_schedule(&caller.org.id, name).await?;
        let act = Act::by(caller, self.host.now());
        let next_at = stored.schedule.next_at.or(stored.pattern()?.after(act.at)).filter(|_| !paused);
        stored.schedule.paused = paused;
        stored.schedule.next_at = next_at;
        if !paused {
            stored.key = caller.key.id.clone();
            stored.schedule.owner = caller.name();
        }
        let vault = self.host.vault.clone();
        let save = move |db: &Connection| {
            act.record(
                db,
                if paused { "schedule.paused" } else { "schedule.resumed" },
                &stored.schedule.definition.name,
                json!({}),
            )?;
            stored.save(db, &vault, None).map(|()| stored.schedule)
        };
        let schedule = self.host.ledger.write_even_if_full("schedule", save).await?;
        self.nudges.send_replace(());
        Ok(schedule)
    }

    /// Its runs go on.
    pub async fn delete_schedule(&self, caller: &Caller, name: &str) -> Result<()> {
        let (stored, _turn) = self.take_schedule(&caller.org.id, name).await?;
        let act = Act::by(caller, self.host.now());
        let delete = move |db: &Connection| {
            change(db, "DELETE FROM schedules WHERE id = ?", [&stored.id])?;
            Vault::destroy_key(db, &stored.id)?;
            act.record(db, "schedule.deleted", &stored.schedule.definition.name, json!({}))
        };
        Ok(self.host.ledger.write_even_if_full("schedule_deleted", delete).await?)
    }

    /// Newest first.
    pub async fn starts(&self, caller: &Caller, name: &str) -> Result<Vec<ScheduledStart>> {
        let Stored { id, .. } = self.take_schedule(&caller.org.id, name).await?.0;
        let sql = "SELECT start.record, runs.record FROM schedule_starts start LEFT JOIN runs ON runs.id = start.record ->> 'run'
                   WHERE schedule = ? ORDER BY start.rowid DESC";
        let start = |row: &rusqlite::Row<'_>| {
            let (Json(start), run): (Json<ScheduledStart>, Option<Json<records::Record>>) = (row.get(0)?, row.get(1)?);
            let (status, cost_micros) = run.map(|Json(record)| (record.run.status, record.run.cost_micros)).unzip();
            Ok(ScheduledStart { status, cost_micros, ..start })
        };
        Ok(self.host.ledger.read(move |db| rows(db, sql, [id], start)).await?)
    }

    /// `stored` is saved with the run.
    async fn start_run(
        self: &Arc<Self>,
        caller: &Caller,
        stored: Stored,
        due_at: Timestamp,
        idempotency_key: IdempotencyKey,
    ) -> Result<Run> {
        let mut definition = stored.schedule.definition.clone();
        let vault = self.host.vault.clone();
        // The workflow's may have been lowered since.
        let most = self.workflow(caller, definition.workflow.clone()).await?.definition.run.max_cost_micros;
        definition.max_cost_micros = definition.max_cost_micros.into_iter().chain(most).min();
        let record = move |db: &Connection, run: &Run| {
            stored.save(
                db,
                &vault,
                Some(ScheduledStart { run: Some(run.id.clone()), ..start_of(due_at, StartOutcome::Started) }),
            )
        };
        self.submit(caller, request_of(definition.clone()), Some((definition.name, Box::new(record))), idempotency_key)
            .await
    }

    /// Even if it is paused, or has a run going.
    pub async fn run_now(
        self: &Arc<Self>,
        caller: &Caller,
        name: &str,
        idempotency_key: IdempotencyKey,
    ) -> Result<Run> {
        let runs = self.clone();
        let caller = caller.clone();
        let name = name.to_owned();
        mayfly_util::detached(async move {
            let (stored, _turn) = runs.take_schedule(&caller.org.id, &name).await?;
            runs.start_run(&caller, stored, runs.host.now(), idempotency_key).await
        })
        .await
    }

    async fn fire(self: &Arc<Self>, org: OrgId, name: String) -> Result<()> {
        let (mut stored, _turn) = self.take_schedule(&org, &name).await?;
        let now = self.host.now();
        let Some(due_at) = stored.schedule.next_at.filter(|at| *at <= now) else { return Ok(()) };
        let CreateSchedule { overlap, missed, .. } = &stored.schedule.definition;
        let pattern = stored.pattern()?;
        let is_missed = due_at + GRACE < self.started_at && *missed == Missed::Skip;
        let skips = *overlap == Overlap::Skip;
        let own = stored.clone();
        // Of those that were missed, the last may still be within its grace.
        stored.schedule.next_at = pattern.after(if is_missed { self.started_at - GRACE } else { now });
        let start = if is_missed {
            start_of(due_at, StartOutcome::Missed)
        } else if skips && self.host.ledger.read(move |db| own.has_run_going(db)).await? {
            start_of(due_at, StartOutcome::Overlapped)
        } else {
            let started = async {
                let lapsed = |error| Code::Forbidden.with(format!("{error}: resume the schedule with another"));
                let caller = self.tenancy.caller(stored.key.clone()).await.map_err(lapsed)?;
                caller.require(Need::Manage)?;
                self.start_run(&caller, stored.clone(), due_at, IdempotencyKey::default()).await
            };
            let Err(error) = started.await else { return Ok(()) };
            ScheduledStart { error: Some(error.error), ..start_of(due_at, StartOutcome::Refused) }
        };
        let vault = self.host.vault.clone();
        Ok(self
            .host
            .ledger
            .write_even_if_full("schedule_skipped", move |db| stored.save(db, &vault, Some(start)))
            .await?)
    }

    /// One for each organization, so that none holds up the others for long.
    pub(crate) async fn start_due(self: &Arc<Self>) -> Result<()> {
        let sql = "SELECT org, name, min(next_at) FROM schedules WHERE next_at <= ? GROUP BY org ORDER BY 3 LIMIT ?";
        let now = self.host.now();
        let read = move |db: &Connection| {
            rows(db, sql, (Time(now), AT_ONCE), |row| Ok((row.get::<_, String>(0)?, row.get(1)?)))
        };
        let due = self.host.ledger.read(read).await?.into_iter().map(|(org, name)| self.fire(org.into(), name));
        join_all(due.collect::<Vec<_>>()).await.into_iter().collect()
    }
}
