//! Creating a sandbox: admit it, record all that it will have, and only then make any of it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use mayfly_ledger::{answer_if_awaited, failpoint, lock, resource};
use mayfly_protocol::{Identity, Request};
use mayfly_tenancy::Caller;
use mayfly_types::{CreateSandbox, DEFAULT_TTL_SECONDS, Error, Result, Sandbox, SandboxId, Status, random_bytes};
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use crate::admission::{self, Ticket};
use crate::disposal::Disposal;
use crate::entry::{Entry, Reply};
use crate::life::Life;
use crate::machine::{Plan, Recipe, unless_cancelled};
use crate::owner::{Creating, Owner};
use crate::records::{self, Record};
use crate::service::Sandboxes;

/// For a restored guest's first answer, on a host that may be starting hundreds at once.
const PATIENCE: Duration = Duration::from_secs(120);

impl Sandboxes {
    /// Returns once the sandbox is ready for use. If the caller stops waiting first, the sandbox is destroyed.
    pub async fn create(self: &Arc<Self>, caller: &Caller, request: CreateSandbox) -> Result<Sandbox> {
        let began = Instant::now();
        request.validate()?;
        self.template(request.template())?;
        let (shape, room) = (request.shape(), self.room().map_err(Error::internal)?);
        let ticket =
            self.admission.admit(shape, |promised| admission::check(&self.host.config, room, promised, shape))?;
        let (id, (reply, answer)) = (SandboxId::generate(), oneshot::channel());
        let span = tracing::info_span!("sandbox", sandbox = %id);
        self.tasks.spawn(self.clone().own_new(id, caller.clone(), request, ticket, began, reply).instrument(span));
        answer.await.map_err(Error::internal)?
    }

    async fn own_new(
        self: Arc<Self>,
        id: SandboxId,
        caller: Caller,
        request: CreateSandbox,
        ticket: Ticket,
        began: Instant,
        reply: Reply<Sandbox>,
    ) {
        let (plan, record) = match self.record(id, &caller, &request).await {
            Ok(recorded) => recorded,
            Err(error) => return answer_if_awaited(reply, Err(error)),
        };
        let Sandbox { created_at, ttl_seconds, expires_at, .. } = record.sandbox;
        let life = Life::new(created_at, Duration::from_secs(ttl_seconds), expires_at);
        let (entry, requests) = Entry::new(caller.org, record);
        self.register(entry.clone());
        let cancel = CancellationToken::new();
        let work = self.clone().restore(entry.clone(), plan, request.env, began, cancel.clone()).boxed();
        let owner = Owner::new(self, entry, requests, life, ticket, Disposal::default());
        owner.creating(Creating { work, cancel, reply }).run().await;
    }

    async fn record(&self, id: SandboxId, caller: &Caller, request: &CreateSandbox) -> Result<(Plan, Record)> {
        let (host, created_at) = (&self.host, self.host.now());
        let sandbox = Sandbox {
            id,
            template: self.template(request.template())?.name.clone(),
            shape: request.shape(),
            status: Status::Creating,
            created_at,
            metadata: request.metadata.clone(),
            boot_ms: None,
            boot_mode: None,
            ttl_seconds: request.ttl_seconds.unwrap_or(DEFAULT_TTL_SECONDS),
            expires_at: request.max_lifetime_seconds.map(|seconds| created_at + Duration::from_secs(seconds)),
            network: request.network.clone().unwrap_or_default(),
        };
        let plan = Plan::new(host).await.map_err(|error| mayfly_types::Code::CreateFailed.with(error))?;
        let (key, machine, host_boot_id) = (caller.key.clone(), plan.id.clone(), host.boot_id.clone());
        let record = Record { sandbox, key, machine, traffic_before: plan.traffic_before, host_boot_id };
        let (org, saved, planned) = (caller.org.clone(), record.clone(), plan.resources());
        let insert = move |db: &_| {
            records::insert(db, &org, &saved)?;
            resource::record(db, &org, saved.sandbox.id.as_str(), &planned)
        };
        match host.ledger.write("plan", insert).await {
            Ok(()) => Ok((plan, record)),
            Err(error) => {
                plan.abandon(host).await;
                Err(error.into())
            }
        }
    }

    async fn restore(
        self: Arc<Self>,
        entry: Arc<Entry>,
        plan: Plan,
        env: BTreeMap<String, String>,
        began: Instant,
        cancel: CancellationToken,
    ) -> anyhow::Result<()> {
        let (host, mut record) = (&self.host, entry.record());
        let shape = record.sandbox.shape;
        let (bake, mode) = unless_cancelled(&cancel, self.bakes.get(shape)).await?;
        let restored = async {
            let (template, restore) = (self.base.clone(), Some(bake.files.clone()));
            let recipe = Recipe {
                template,
                shape,
                accelerator: self.accelerator,
                rules: record.sandbox.network.rules()?,
                restore,
            };
            let machine = Arc::new(plan.make(host, recipe, &cancel).await?);
            lock(&entry.published).machine = Some(machine.clone());
            let identify = async {
                failpoint::step("identify").await?;
                let identity = Identity {
                    hostname: entry.id.to_string(),
                    machine_id: random_bytes(),
                    boot_id: random_bytes(),
                    seed: random_bytes(),
                    unix_nanos: host.now().as_nanosecond().try_into()?,
                    env,
                };
                machine.ask(&Request::Identify(identity), PATIENCE).await
            };
            unless_cancelled(&cancel, identify).await
        };
        if let Err(error) = restored.await {
            // Its unpacked files may have been damaged or removed.
            if !cancel.is_cancelled() {
                self.bakes.forget(shape);
            }
            return Err(error);
        }

        let boot_ms = began.elapsed().as_millis() as u64;
        (record.sandbox.status, record.sandbox.boot_mode, record.sandbox.boot_ms) =
            (Status::Running, Some(mode), Some(boot_ms));
        let (saved, now) = (record.clone(), host.now());
        let run = move |db: &_| {
            records::update(db, &saved).and_then(|()| records::set_idle_since(db, &saved.sandbox.id, Some(now)))
        };
        host.ledger.write("running", run).await?;
        lock(&entry.published).record = record;
        tracing::info!(boot_ms, "created");
        Ok(())
    }
}
