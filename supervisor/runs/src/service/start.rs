//! Starts a run, and sees it to its end. One commit records the run and reserves its whole budget.

use std::panic::AssertUnwindSafe;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures_util::FutureExt;
use jiff::Timestamp;
use mayfly_ledger::Connection;
use mayfly_ledger::vault::Vault;
use mayfly_sandbox::{Claim, HeldClaim};
use mayfly_tenancy::events::Act;
use mayfly_tenancy::{Budget, Caller, IdempotencyKey, credits};
use mayfly_types::{
    Callback, Code, Cost, CreateRun, Micros, Result, Run, RunContent, RunFailure, RunStatus, ScheduledStart,
    StartOutcome, limits, new_id,
};
use mayfly_util::{detached, lock};
use serde_json::json;
use tokio::sync::watch;

use crate::agent::execution::Execution;
use crate::agent::plan::Plan;
use crate::db::callbacks;
use crate::db::runs::{self, RunRecord};
use crate::db::schedules::{self, ScheduleRecord};

use crate::rules::failure::Failure;
use crate::service::front::Runs;
use crate::shared::journal::Journal;

/// How long the files of a run that has failed are waited for.
const SALVAGE_TIMEOUT: Duration = Duration::from_secs(60);

/// The schedule that starts a run. It is saved in the same commit as the run.
pub struct ScheduledBy {
    pub schedule: ScheduleRecord,
    pub due_at: Timestamp,
}

/// All that commits when a run starts.
struct NewRun {
    record: RunRecord,
    /// The prompt and the input, with secrets masked.
    content: RunContent,
    callback: Option<Callback>,
    scheduled_by: Option<ScheduledBy>,
    act: Act,
}

impl NewRun {
    fn insert(self, db: &Connection, vault: &Vault) -> mayfly_ledger::Result<Run> {
        let Self { record, content, callback, scheduled_by, act } = self;
        let run = &record.run;
        if runs::count_open(db, &act.org)? >= limits::RUNS_PER_ORG {
            let message = format!("the organization has {} runs going", limits::RUNS_PER_ORG);
            return Err(Code::TooManyCalls.with(message).into());
        }
        credits::reserve(db, &act.org, &run.id, run.max_cost_micros, act.at)?;
        record.insert(db)?;
        if !run.zero_data_retention {
            record.set_content(db, vault, &content)?;
        }
        if let Some(callback) = callback {
            callbacks::register(db, vault, &run.id, callback)?;
        }
        if let Some(ScheduledBy { schedule, due_at }) = scheduled_by {
            schedules::save(db, vault, &schedule)?;
            let start = ScheduledStart { run: Some(run.id.clone()), ..scheduled_start(due_at, StartOutcome::Started) };
            schedules::add_start(db, &schedule.id, start)?;
        }
        let details = json!({"model": run.model, "workflow": run.workflow, "max_cost_micros": run.max_cost_micros});
        act.record(db, "run.created", &run.id, details)?;
        Ok(record.run)
    }
}

/// An entry for a schedule's history.
pub fn scheduled_start(due_at: Timestamp, outcome: StartOutcome) -> ScheduledStart {
    ScheduledStart { due_at, outcome, error: None, run: None, status: None, cost_micros: None }
}

pub(super) fn queued_run(owner: String, request: &CreateRun, created_at: Timestamp) -> Run {
    Run {
        id: new_id("run"),
        status: RunStatus::Queued,
        model: request.model.clone().unwrap_or_default(),
        workflow: None,
        schedule: None,
        owner,
        metadata: request.metadata.clone(),
        zero_data_retention: request.zero_data_retention == Some(true),
        content: RunContent::default(),
        error_code: None,
        max_cost_micros: request.max_cost_micros.unwrap_or_default(),
        cost_micros: Micros(0),
        cost: Cost::default(),
        steps: 0,
        input_tokens: 0,
        output_tokens: 0,
        sandbox_id: None,
        created_at,
        ended_at: None,
        destroyed_at: None,
    }
}

impl Runs {
    pub async fn create(
        self: &Arc<Self>,
        caller: &Caller,
        request: CreateRun,
        idempotency_key: IdempotencyKey,
    ) -> Result<Run> {
        self.start(caller, request, None, idempotency_key).await
    }

    pub(super) async fn start(
        self: &Arc<Self>,
        caller: &Caller,
        request: CreateRun,
        scheduled_by: Option<ScheduledBy>,
        idempotency_key: IdempotencyKey,
    ) -> Result<Run> {
        self.sandboxes.require_open()?;
        let workflow = request.workflow.clone();
        let request = self.apply_workflow(caller, request).await?;
        let plan = self.plan(caller, request).await?;

        let new_run = self.new_run(caller, &plan, workflow, scheduled_by);
        let claim = self.claim_budget(&new_run).await?;

        let journal = Arc::new(Journal {
            id: new_run.record.run.id.clone(),
            org: caller.org.id.clone(),
            context: self.context.clone(),
            scrubber: plan.scrubber.clone(),
            is_zero_retention: new_run.record.run.zero_data_retention,
            cancel: self.stopping.child_token(),
            progress: watch::Sender::new(false),
        });
        let vault = self.context.vault.clone();
        let insert = move |db: &Connection| {
            let run = new_run.insert(db, &vault)?;
            idempotency_key.remember(db, run)
        };

        // A run that has been committed must be seen through, even if the caller has stopped waiting.
        let runs = self.clone();
        let caller = caller.clone();
        detached(async move {
            lock(&runs.live).insert(journal.id.clone(), journal.clone());
            let committed = runs.context.ledger.write("run", insert).await;
            drop(claim);
            if committed.is_ok() {
                runs.tasks.spawn(runs.clone().see_through(caller, journal, plan));
            } else {
                runs.unregister(&journal);
            }
            Ok(committed?)
        })
        .await
    }

    /// In a fleet, reserves a run's budget at the centre. A schedule's start that another host has made is refused.
    async fn claim_budget(&self, new_run: &NewRun) -> Result<Option<HeldClaim>> {
        let Some(fleet) = self.sandboxes.fleet() else { return Ok(None) };
        let run = &new_run.record.run;
        let claim = Claim {
            org: new_run.act.org.clone(),
            subject: run.id.clone(),
            machine: None,
            budget: Some(run.max_cost_micros),
            once: new_run.scheduled_by.as_ref().map(|by| format!("{} {}", by.schedule.id, by.due_at)),
        };
        fleet.claim(claim).await.map(Some)
    }

    fn new_run(
        &self,
        caller: &Caller,
        plan: &Plan,
        workflow: Option<String>,
        scheduled_by: Option<ScheduledBy>,
    ) -> NewRun {
        let act = Act::by(caller, self.context.now());
        let schedule = scheduled_by.as_ref().map(|by| by.schedule.schedule.definition.name.clone());
        let run = Run { workflow, schedule, ..queued_run(caller.name(), &plan.request, act.at) };
        let surcharge = if run.zero_data_retention { self.context.config.zero_retention_surcharge_percent } else { 0 };
        let budget = Budget::new(plan.max_cost, surcharge);
        let content = RunContent {
            prompt: plan.request.prompt.as_ref().map(|text| plan.scrubber.text(text)),
            input: plan.request.input.clone().map(|json| plan.scrubber.json(json)),
            ..RunContent::default()
        };
        let record = RunRecord { run, org: act.org.clone(), budget, event_count: 0 };
        NewRun { record, content, callback: plan.request.callback.clone(), scheduled_by, act }
    }

    async fn see_through(self: Arc<Self>, caller: Caller, journal: Arc<Journal>, plan: Plan) {
        let mut outcome = self.execute(&caller, &journal, &plan).await;
        // The plan has credentials and input files, and settling may take long.
        drop(plan);
        if let Err(failure) = &mut outcome {
            failure.message = format!("{:.2000}", journal.scrubber.text(&failure.message));
        }
        self.settle_with_retries(&journal.org, &journal.id, outcome).await;
        self.unregister(&journal);
    }

    /// Runs the agent until it ends, times out, panics or is cancelled.
    async fn execute(&self, caller: &Caller, journal: &Journal, plan: &Plan) -> Result<RunContent, Failure> {
        let execution = Execution {
            sandboxes: &self.sandboxes,
            broker: &self.broker,
            files: &self.file_store,
            schemas: &self.schemas,
            caller,
            journal,
            plan,
            workspace: OnceLock::new(),
        };
        let limit = Duration::from_secs(plan.timeout_seconds);
        let whole = async {
            let output = execution.run().await?;
            Ok(RunContent { output: Some(output), files: execution.keep_files().await?, ..RunContent::default() })
        };
        let timed = async {
            tokio::time::timeout(limit, whole).await.unwrap_or_else(|_| {
                let why = format!("the run took more than its `timeout_seconds`, {limit:?}");
                Err(Failure::new(RunFailure::Timeout, why))
            })
        };
        let mut failure = match journal.cancel.run_until_cancelled(AssertUnwindSafe(timed).catch_unwind()).await {
            Some(Ok(Ok(content))) => return Ok(content),
            Some(Ok(Err(failure))) => failure,
            Some(Err(_panic)) => Failure::new(RunFailure::Internal, "the supervisor has a bug: its log says more"),
            None if self.stopping.is_cancelled() => return Err(Failure::supervisor_stopped()),
            None => Failure::new(RunFailure::Cancelled, "the run was cancelled"),
        };
        match self.stopping.run_until_cancelled(tokio::time::timeout(SALVAGE_TIMEOUT, execution.keep_files())).await {
            Some(Ok(Ok(files))) => failure.files = files,
            Some(Ok(Err(error))) => tracing::debug!(run = journal.id, "its files are lost: {:?}", error.code),
            Some(Err(_)) | None => tracing::debug!(run = journal.id, "its files did not come in time"),
        }
        Err(failure)
    }

    /// Takes a run off the live ones, and wakes whoever waits for its end.
    fn unregister(&self, journal: &Journal) {
        lock(&self.live).remove(&journal.id);
        journal.progress.send_replace(true);
    }
}
