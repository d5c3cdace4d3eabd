//! A run's two ends. One commit starts it and reserves its budget; whatever happens then, one commit settles it.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::try_join_all;
use mayfly_ledger::Connection;
use mayfly_tenancy::events::Act;
use mayfly_tenancy::{Caller, IdempotencyKey};
use mayfly_types::{Code, CreateRun, Micros, OrgId, Result, Run, RunContent, RunFailure, RunStatus, limits, new_id};
use mayfly_util::detached;
use mayfly_util::lock;
use serde_json::json;

use crate::budget::Budget;
use crate::definition::Plan;
use crate::journal::Journal;
use crate::records::{self, Record};
use crate::{Runs, Stop, callbacks, credits, files};

const STOPPED: &str = "the supervisor stopped during the run";
const BRIEF_BYTES: usize = 16 << 10;
const RECOVERY_TIMEOUT: Duration = Duration::from_secs(30);
const SETTLE_PAUSE: Duration = Duration::from_secs(2);

/// What else commits with a run's start.
pub type Beside = Box<dyn FnOnce(&Connection, &Run) -> mayfly_ledger::Result<()> + Send>;

impl Runs {
    pub async fn create(
        self: &Arc<Self>,
        caller: &Caller,
        request: CreateRun,
        idempotency_key: IdempotencyKey,
    ) -> Result<Run> {
        self.submit(caller, request, None, idempotency_key).await
    }

    /// `schedule` is its name, with its record of this start.
    pub(crate) async fn submit(
        self: &Arc<Self>,
        caller: &Caller,
        request: CreateRun,
        schedule: Option<(String, Beside)>,
        idempotency_key: IdempotencyKey,
    ) -> Result<Run> {
        self.sandboxes.require_open()?;
        let workflow = request.workflow.clone();
        let request = self.apply_workflow(caller, request).await?;
        let plan = self.plan(caller, request).await?;
        let (schedule, beside) = schedule.unzip();
        let act = Act::by(caller, self.host.now());
        let is_zero_retention = plan.request.zero_data_retention == Some(true);
        let run = Run {
            id: new_id("run"),
            status: RunStatus::Queued,
            model: plan.model.name.clone(),
            workflow,
            schedule,
            owner: caller.name(),
            metadata: plan.request.metadata.clone(),
            zero_data_retention: is_zero_retention,
            content: RunContent::default(),
            error_code: None,
            max_cost_micros: plan.max_cost,
            cost_micros: Micros(0),
            cost: Default::default(),
            steps: 0,
            input_tokens: 0,
            output_tokens: 0,
            sandbox_id: None,
            created_at: act.at,
            ended_at: None,
            destroyed_at: None,
        };
        let journal = Arc::new(Journal {
            id: run.id.clone(),
            org: act.org.clone(),
            host: self.host.clone(),
            scrubber: plan.scrubber.clone(),
            is_zero_retention,
            cancel: self.stopping.child_token(),
            progress: Default::default(),
        });
        let surcharge = if is_zero_retention { self.host.config.zero_retention_surcharge_percent } else { 0 };
        let record = Record { run, org: act.org.clone(), budget: Budget::new(plan.max_cost, surcharge), events: 0 };
        let CreateRun { prompt, input, callback, .. } = plan.request.clone();
        let prompt = prompt.map(|text| plan.scrubber.text(&text));
        let input = input.map(|json| plan.scrubber.json(json));
        let content = RunContent { prompt, input, ..RunContent::default() };
        let vault = self.host.vault.clone();
        let insert = move |db: &Connection| {
            let Run { id, model, workflow, max_cost_micros, .. } = &record.run;
            if records::count_open(db, &act.org)? >= limits::RUNS_PER_ORG {
                return Err(Code::TooManyCalls
                    .with(format!("the organization has {} runs going", limits::RUNS_PER_ORG))
                    .into());
            }
            credits::reserve(db, &act.org, id, *max_cost_micros, act.at)?;
            record.insert(db)?;
            if !is_zero_retention {
                record.set_content(db, &vault, &content)?;
            }
            callback.iter().try_for_each(|callback| callbacks::register(db, &vault, id, callback))?;
            beside.into_iter().try_for_each(|beside| beside(db, &record.run))?;
            act.record(
                db,
                "run.created",
                id,
                json!({"model": model, "workflow": workflow, "max_cost_micros": max_cost_micros}),
            )?;
            idempotency_key.remember(db, record.run)
        };
        let runs = self.clone();
        let caller = caller.clone();
        detached(async move {
            lock(&runs.live).insert(journal.id.clone(), journal.clone());
            let run = runs.host.ledger.write("run", insert).await.inspect_err(|_| runs.forget(&journal))?;
            runs.tasks.spawn(runs.clone().see_through(caller, journal, plan));
            Ok(run)
        })
        .await
    }

    fn forget(&self, journal: &Journal) {
        lock(&self.live).remove(&journal.id);
        journal.progress.send_replace(true);
    }

    async fn see_through(self: Arc<Self>, caller: Caller, journal: Arc<Journal>, plan: Plan) {
        let limit = Duration::from_secs(plan.timeout_seconds);
        let work = std::panic::AssertUnwindSafe(tokio::time::timeout(limit, self.work(&caller, &journal, &plan)))
            .catch_unwind();
        let outcome = match journal.cancel.run_until_cancelled(work).await {
            Some(Ok(Ok(outcome))) => outcome,
            Some(Ok(Err(_))) => {
                Err(Stop(RunFailure::Timeout, format!("the run took more than its `timeout_seconds`, {limit:?}")))
            }
            Some(Err(_)) => Err(Stop(RunFailure::Internal, "the supervisor has a bug: its log says more".into())),
            None if self.stopping.is_cancelled() => Err(Stop(RunFailure::SupervisorStopped, STOPPED.into())),
            None => Err(Stop(RunFailure::Cancelled, "the run was cancelled".into())),
        };
        drop(plan);
        let outcome =
            outcome.map_err(|Stop(failure, why)| Stop(failure, format!("{:.2000}", journal.scrubber.text(&why))));
        self.end_at_last(&journal.org, &journal.id, outcome).await;
        self.forget(&journal);
    }

    /// Its credits stay reserved until this has committed, here or at the next start.
    async fn end_at_last(&self, org: &OrgId, id: &str, outcome: Result<RunContent, Stop>) {
        while let Err(error) = self.end(org, id, outcome.clone()).await {
            tracing::error!(run = id, "cannot settle it yet: {error}");
            if self.stopping.run_until_cancelled(tokio::time::sleep(SETTLE_PAUSE)).await.is_none() {
                return;
            }
        }
    }

    /// Disposes of its sandbox, and then settles it.
    async fn end(&self, org: &OrgId, id: &str, outcome: Result<RunContent, Stop>) -> Result<()> {
        self.sandboxes.close_workshops(id).await;
        let org = org.clone();
        let id = id.to_owned();
        let vault = self.host.vault.clone();
        let find = move |db: &Connection| records::find(db, &org, &id);
        let (compute, destroyed_at) = match self.host.ledger.read(find.clone()).await?.run.sandbox_id {
            Some(sandbox) => self.sandboxes.account_of(sandbox).await?,
            None => Default::default(),
        };
        let now = self.host.now();
        let settle = move |db: &Connection, is_disk_full: bool| {
            let mut record = find(db)?;
            if record.run.ended_at.is_some() {
                return Ok(());
            }
            let mut content = record.content(db, &vault)?;
            let id = record.run.id.clone();
            let mut outcome = outcome;
            // The space that is reserved is for disposals, and has no room for much text.
            if is_disk_full {
                content.prompt = None;
                content.input = None;
                if outcome.as_ref().is_ok_and(|made| json!(made).to_string().len() > BRIEF_BYTES) {
                    outcome = Err(Stop(RunFailure::Internal, "the host's disk is too full to keep the output".into()));
                }
            }
            match outcome {
                Ok(RunContent { output, files, .. }) => {
                    (record.run.status, content.output, content.files) = (RunStatus::Succeeded, output, files)
                }
                Err(Stop(failure, why)) => {
                    record.run.status =
                        if failure == RunFailure::Cancelled { RunStatus::Cancelled } else { RunStatus::Failed };
                    record.run.error_code = Some(failure);
                    content.error = Some(why);
                    files::delete_where(db, "run = ?", [&id])?;
                }
            }
            record.run.ended_at = Some(now);
            record.run.destroyed_at = destroyed_at;
            record.budget.set_compute(compute.0);
            credits::settle(db, &record.org, &id, &record.budget, now)?;
            let told = json!({"status": record.run.status, "error_code": record.run.error_code, "cost_micros": record.budget.total()});
            Act::by_supervisor(record.org.clone(), now).record(db, "run.ended", &id, told)?;
            let told =
                json!({"status": record.run.status, "error_code": record.run.error_code, "error": content.error});
            record.add_event(db, &vault, now, "ended", told)?;
            record.set_content(db, &vault, &content)?;
            record.save(db)?;
            records::set_due(db, &id, now)?;
            let shown = if record.run.zero_data_retention { RunContent::default() } else { content };
            callbacks::arm(db, &vault, &record.with(shown), now)
        };
        let ledger = &self.host.ledger;
        let again = settle.clone();
        match ledger.write("run_ended", move |db| settle(db, false)).await {
            Err(mayfly_ledger::Error::Full) => {
                ledger.write_even_if_full("run_ended", move |db| again(db, true)).await?
            }
            settled => settled?,
        }
        self.nudges.send_replace(());
        Ok(())
    }

    /// A run's conversation is only in memory, so none outlives its supervisor.
    pub(crate) async fn recover(self: &Arc<Self>) -> Result<()> {
        let left = self.host.ledger.read(|db| records::select(db, "ended_at IS NULL", [])).await?;
        let end = |Record { run, org, .. }| {
            let runs = self.clone();
            let stop = Err(Stop(RunFailure::SupervisorStopped, STOPPED.into()));
            self.tasks.spawn(async move { runs.end_at_last(&org, &run.id, stop).await })
        };
        // One that cannot be settled must not keep the supervisor from serving.
        match tokio::time::timeout(RECOVERY_TIMEOUT, try_join_all(left.into_iter().map(end).collect::<Vec<_>>())).await
        {
            Ok(Err(error)) => Err(mayfly_types::Error::internal(error)),
            Ok(Ok(_)) | Err(_) => Ok(()),
        }
    }
}
