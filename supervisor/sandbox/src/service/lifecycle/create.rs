//! Carries out a create: record all that the sandbox will have, and only then make any of it.
//!
//! Every sandbox comes into being in [`Creator::run`], whether it is pooled, restored, forked or internal. From the
//! moment that it is on record it has a state driver, so a create that fails is disposed of as any other sandbox is.

use std::sync::{Arc, OnceLock, Weak};
use std::time::Instant;

use mayfly_catalog::Environment;
use mayfly_tenancy::IdempotencyKey;
use mayfly_types::{BootMode, Code, Error, Result, Sandbox, Shape, Status};
use mayfly_util::answer_if_awaited;
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use crate::host::context::Host;
use crate::host::stats::Stats;
use crate::host::tasks::Tasks;
use crate::images::bakes::Bake;
use crate::images::library::Images;
use crate::instance::disposal::Disposal;
use crate::instance::driver::{DriverContext, InitialState, StateDriver};
use crate::instance::published::Update;
use crate::instance::task::TaskContext;
use crate::machine::Machine;
use crate::machine::cancel::unless_cancelled;
use crate::machine::plan::{Plan, PlanError};
use crate::machine::recipe::{Beginning, Files};
use crate::model::record::{Origin, Record};
use crate::model::redact::Redactor;
use crate::model::state_machine::StateMachine;
use crate::model::trace::Trace;
use crate::pool::pools::Pools;
use crate::pool::spare::Spare;
use crate::service::lifecycle::claim::{Claimed, SpareClaimer, starts_after_commit};
use crate::service::lifecycle::commits::{self, Completion, Insertion};
use crate::service::lifecycle::databases::DatabaseProvider;
use crate::service::lifecycle::order::{Order, Start};

/// Turns orders into running sandboxes.
pub struct Creator {
    pub host: Arc<Host>,
    pub tasks: Tasks,
    pub stats: Arc<Stats>,
    pub images: Arc<Images>,
    pub pools: Arc<Pools>,
    pub spares: SpareClaimer,
    pub drivers: Arc<DriverContext>,
    pub databases: OnceLock<Weak<dyn DatabaseProvider>>,
}

/// A sandbox that is on record.
struct Recorded {
    record: Record,
    /// The machine of the spare that the sandbox has claimed, if it has.
    machine: Option<Arc<Machine>>,
    rest: Rest,
    redactor: Redactor,
}

/// What is left to do before a sandbox runs.
enum Rest {
    Nothing,
    StartSpare(Box<Spare>),
    MakeMachine(Box<Plan>),
}

/// What a sandbox that does not run yet still needs of its order.
struct Pending {
    start: Start,
    environment: Environment,
    began: Instant,
    idempotency_key: IdempotencyKey,
}

/// The files that a new machine starts from.
struct Source {
    files: Files,
    origin: Origin,
    mode: BootMode,
    /// The bake must stay in the store until the sandbox's record names it.
    _bake: Option<Arc<Bake>>,
}

impl Creator {
    /// Returns once the sandbox is ready for use.
    ///
    /// If the caller stops waiting first, the sandbox is destroyed, unless the order has an idempotency key with which
    /// the caller can come back for it.
    pub async fn create(self: &Arc<Self>, mut order: Order) -> Result<Sandbox> {
        self.provide_database(&mut order).await?;
        let can_come_back = order.idempotency_key.seed().is_some();
        let span = tracing::info_span!("sandbox", sandbox = %order.sandbox.id);
        let (reply, answer) = oneshot::channel();
        self.tasks.spawn(self.clone().run(order, reply).instrument(span));

        // The state driver takes a dropped receiver for a caller that has left, so a task keeps it open.
        let answer = if can_come_back { tokio::spawn(answer).await.map_err(Error::internal)? } else { answer.await };
        answer.map_err(Error::internal)?
    }

    async fn provide_database(&self, order: &mut Order) -> Result<()> {
        let Some(wanted) = order.wanted_database.take() else { return Ok(()) };
        let provider = self.databases.get().and_then(Weak::upgrade);
        let provider = provider.ok_or_else(|| Code::NotReady.with("databases are not served yet"))?;
        let provided = provider.provide(&order.caller, &order.sandbox, wanted).await?;
        order.sandbox.database = Some(provided.database.clone());
        order.provided_database = Some(provided);
        Ok(())
    }

    /// The sandbox's own task, from its first record to its disposal.
    async fn run(self: Arc<Self>, order: Order, reply: oneshot::Sender<Result<Sandbox>>) {
        let mut trace = Trace::since(order.began);
        trace.lap("admit");

        // Put the sandbox on record. If this fails, there is nothing to dispose of.
        let Recorded { record, machine, rest, redactor } = match self.record(&order, &mut trace).await {
            Ok(recorded) => recorded,
            Err(error) => return answer_if_awaited(reply, Err(error)),
        };

        // Give it a state driver, which makes it visible and answers for it from here on.
        let Order { caller, environment, start, ticket, began, idempotency_key, provided_database, .. } = order;
        drop(provided_database);
        let initial = InitialState {
            org: caller.org.id,
            state: StateMachine::of(&record.sandbox, record.sandbox.created_at),
            record,
            machine,
            ticket: Some(ticket),
            redactor,
            disposal: Disposal::default(),
        };
        let mut driver = StateDriver::register(self.drivers.clone(), initial);

        // Make its machine, unless it has a spare's. The driver then replies, or disposes of what was made.
        let pending = Pending { start, environment, began, idempotency_key };
        driver.begin_create(reply, |task| async move {
            match rest {
                Rest::Nothing => {}
                Rest::StartSpare(spare) => self.start_spare(&task, *spare, pending, &mut trace).await?,
                Rest::MakeMachine(plan) => {
                    trace.lap("record");
                    self.start_machine(&task, *plan, pending, &mut trace).await?;
                }
            }
            tracing::info!(boot_ms = task.handle.with_record(|record| record.sandbox.boot_ms), "created");
            self.stats.observe_phases("create", &trace);
            self.pools.refill();
            Ok(())
        });
        driver.run().await;
    }

    /// Claims a spare, or else records the plan for a new machine.
    async fn record(&self, order: &Order, trace: &mut Trace) -> Result<Recorded> {
        let host = &self.host;
        let secrets = Vec::from_iter(order.environment.secrets.clone());
        let redactor = Redactor::new(&secrets).map_err(Error::internal)?;

        if let Some(Claimed { record, spare }) = self.spares.claim(order, trace).await? {
            let machine = Some(spare.machine.clone());
            let rest =
                if starts_after_commit(&record.sandbox) { Rest::StartSpare(spare.into()) } else { Rest::Nothing };
            return Ok(Recorded { record, machine, rest, redactor });
        }

        let mut plan = Plan::new(host).await.map_err(|error| match error {
            PlanError::Refused(refusal) => refusal,
            PlanError::Failed(cause) => Code::CreateFailed.with(cause),
        })?;
        if matches!(&order.start, Start::Saved(saved) if saved.lazy.is_some()) {
            plan.add_pager(host);
        }
        let record = commits::new_record(host, order, &plan);
        let insertion = Insertion::new(host, &self.images, order, &plan);
        match host.ledger.write("plan", |db| insertion.write(db, record)).await {
            Ok(record) => Ok(Recorded { record, machine: None, rest: Rest::MakeMachine(plan.into()), redactor }),
            Err(error) => {
                plan.abandon(host).await;
                Err(error.into())
            }
        }
    }

    /// Gives a spare the sandbox's volumes and its identity, and records the sandbox as running.
    async fn start_spare(&self, task: &TaskContext, spare: Spare, pending: Pending, trace: &mut Trace) -> Result<()> {
        let Pending { environment, began, idempotency_key, .. } = pending;
        let org = &task.handle.org;
        let mut record = task.handle.record();

        let volumes = self.images.attach_volumes(org, &record.sandbox, &spare.machine, &task.cancel).await?;
        trace.lap("disk");
        let starting = spare.machine.start_as(&self.host, &record.sandbox, Beginning::Resume, environment, volumes);
        unless_cancelled(&task.cancel, starting).await?;
        trace.lap("identify");

        record.sandbox.boot_mode = Some(BootMode::Snapshot);
        record.origin = Some(spare.origin.clone());
        self.complete(task, record, Completion::now(&self.host, org, began, idempotency_key), trace).await
    }

    async fn complete(
        &self,
        task: &TaskContext,
        mut record: Record,
        completion: Completion,
        trace: &mut Trace,
    ) -> Result<()> {
        record.sandbox.status = Status::Running;
        let record = self.host.ledger.write("running", |db| completion.write(db, record)).await?;
        task.publish(Update::Record(record)).await;
        trace.lap("commit");
        Ok(())
    }

    /// Makes the planned machine, gives its guest an identity, and records the sandbox as running.
    async fn start_machine(&self, task: &TaskContext, plan: Plan, pending: Pending, trace: &mut Trace) -> Result<()> {
        let Pending { start, environment, began, idempotency_key } = pending;
        let org = &task.handle.org;
        let mut record = task.handle.record();

        let source = self.source_of(&start, record.sandbox.shape, &task.cancel).await?;
        trace.lap("template");

        let beginning = source.files.beginning();
        let started: Result<()> = async {
            let made = self.images.make_machine(org, &record.sandbox, &plan, source.files, &task.cancel, trace).await?;
            task.publish(Update::Machine(made.machine.clone())).await;
            let starting = made.machine.start_as(&self.host, &record.sandbox, beginning, environment, made.volumes);
            Ok(unless_cancelled(&task.cancel, starting).await?)
        }
        .await;
        if let Err(error) = started {
            // The bake's unpacked files may have been damaged or removed.
            if let Start::Bake(template) = &start
                && !task.cancel.is_cancelled()
            {
                self.images.bakes.forget(template, record.sandbox.shape);
            }
            return Err(error);
        }
        trace.lap("identify");

        record.sandbox.boot_mode = Some(source.mode);
        record.origin = Some(source.origin);
        self.complete(task, record, Completion::now(&self.host, org, began, idempotency_key), trace).await
    }

    /// Unpacks or bakes what a machine is to start from.
    async fn source_of(&self, start: &Start, shape: Shape, cancel: &CancellationToken) -> Result<Source> {
        let images = &self.images;
        match start {
            Start::Saved(saved) => {
                let files = unless_cancelled(cancel, images.unpack(saved)).await?;
                let mode = if saved.cold {
                    BootMode::Cold
                } else if saved.is_fresh {
                    BootMode::Bake
                } else {
                    BootMode::Snapshot
                };
                Ok(Source { files, origin: images.origin_of(saved), mode, _bake: None })
            }
            Start::Bake(template) => {
                let obtained = unless_cancelled(cancel, images.bakes.get(template.clone(), shape)).await?;
                let bake = obtained.bake;
                let origin = images.origin(template.digests, Some(bake.memory));
                Ok(Source { files: bake.files.clone(), origin, mode: obtained.mode, _bake: Some(bake) })
            }
            Start::Boot { files, digests } => {
                let origin = images.origin(*digests, None);
                Ok(Source { files: Files::clone(files), origin, mode: BootMode::Cold, _bake: None })
            }
        }
    }
}
