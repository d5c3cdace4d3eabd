//! Creating a sandbox: admit it, record all that it will have, and only then make any of it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use mayfly_ledger::{answer_if_awaited, failpoint, lock, resource};
use mayfly_protocol::{Identity, Request};
use mayfly_tenancy::events::Act;
use mayfly_tenancy::{Caller, Once};
use mayfly_types::{Code, CreateSandbox, DEFAULT_TTL_SECONDS, Error, Result, Sandbox, SandboxId, Status, random_bytes};
use serde_json::json;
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
use crate::redact::Redactor;
use crate::service::Sandboxes;

/// For a restored guest's first answer, on a host that may be starting hundreds at once.
const PATIENCE: Duration = Duration::from_secs(120);

const MAX_CLOCK_LAG: Duration = Duration::from_millis(500);
const CLOCK_TRIES: u32 = 3;

/// A create that has been admitted.
struct Order {
    id: SandboxId,
    caller: Caller,
    request: CreateSandbox,
    once: Once,
    began: Instant,
}

impl Sandboxes {
    /// Returns once the sandbox is ready for use. If the caller stops waiting first, the sandbox is destroyed, unless
    /// the request has an idempotency key with which to come back for it.
    pub async fn create(self: &Arc<Self>, caller: &Caller, request: CreateSandbox, once: Once) -> Result<Sandbox> {
        let (began, can_return) = (Instant::now(), once.seed().is_some());
        let order = Order { id: SandboxId::generate(), caller: caller.clone(), request, once, began };
        let result = async {
            let (ticket, (reply, answer)) = (self.admit(&order)?, oneshot::channel());
            let span = tracing::info_span!("sandbox", sandbox = %order.id);
            self.tasks.spawn(self.clone().own_new(order, ticket, reply).instrument(span));
            let answer = if can_return { tokio::spawn(answer).await.map_err(Error::internal)? } else { answer.await };
            answer.map_err(Error::internal)?
        }
        .await;
        self.stats.created(&result, began.elapsed());
        result
    }

    fn admit(&self, Order { caller, request, .. }: &Order) -> Result<Ticket> {
        request.validate()?;
        self.template(request.template())?;
        self.require_open()?;
        let (shape, room) = (request.shape(), self.room().map_err(Error::internal)?);
        self.admission.admit(&caller.org.id, shape, |promised, held| {
            admission::check_quota(caller.org.quota, held, shape)?;
            admission::check(&self.host.config, room, promised, shape)
        })
    }

    async fn own_new(self: Arc<Self>, order: Order, ticket: Ticket, reply: Reply<Sandbox>) {
        let prepared = async {
            let secrets: Vec<_> = order.request.secret_env.values().cloned().collect();
            let redactor = Redactor::new(&secrets).map_err(Error::internal)?;
            Ok((self.record(&order, secrets).await?, redactor))
        };
        let ((plan, record), redactor) = match prepared.await {
            Ok(prepared) => prepared,
            Err(error) => return answer_if_awaited(reply, Err(error)),
        };
        let Sandbox { created_at, ttl_seconds, expires_at, .. } = record.sandbox;
        let life = Life::new(created_at, Duration::from_secs(ttl_seconds), expires_at);
        let (entry, requests) = Entry::new(order.caller.org.id.clone(), record, redactor);
        self.register(entry.clone());
        let cancel = CancellationToken::new();
        let work = self.clone().restore(entry.clone(), plan, order, cancel.clone()).boxed();
        let owner = Owner::new(self, entry, requests, life, ticket, Disposal::default());
        owner.creating(Creating { work, cancel, reply }).run().await;
    }

    async fn record(&self, Order { id, caller, request, .. }: &Order, secrets: Vec<String>) -> Result<(Plan, Record)> {
        let (host, created_at) = (&self.host, self.host.now());
        let sandbox = Sandbox {
            id: id.clone(),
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
        let plan = Plan::new(host)
            .await
            .map_err(|error| error.downcast().unwrap_or_else(|error| Code::CreateFailed.with(error)))?;
        let (key, machine, host_boot_id) = (caller.key.id.clone(), plan.id.clone(), host.boot_id.clone());
        let mut record = Record {
            sandbox,
            key,
            machine,
            traffic_before: plan.traffic_before,
            host_boot_id,
            secrets: None,
            reply: None,
        };
        let (act, vault, planned, id) =
            (Act::by(caller, created_at), host.vault.clone(), plan.resources(), id.to_string());
        let insert = move |db: &_| {
            record.secrets = (!secrets.is_empty()).then(|| vault.seal(db, &id, &secrets)).transpose()?;
            records::insert(db, &act.org, &record)?;
            resource::record(db, &act.org, &id, &planned)?;
            let Sandbox { template, shape, network, .. } = &record.sandbox;
            act.record(db, "sandbox.created", &id, json!({"template": template, "shape": shape, "network": network}))?;
            Ok(record)
        };
        match host.ledger.write("plan", insert).await {
            Ok(record) => Ok((plan, record)),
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
        Order { request, once, began, .. }: Order,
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
                let mut identity = Identity {
                    hostname: entry.id.to_string(),
                    machine_id: random_bytes(),
                    boot_id: random_bytes(),
                    seed: random_bytes(),
                    unix_nanos: 0,
                    env: host.site.env.clone().into_iter().chain(request.env).chain(request.secret_env).collect(),
                };
                // The guest's clock is behind by however long this takes, and a second try finds its code warm.
                for _ in 0..CLOCK_TRIES {
                    let sent = Instant::now();
                    identity.unix_nanos = host.now().as_nanosecond().try_into()?;
                    machine.ask(&Request::Identify(identity.clone()), PATIENCE).await?;
                    if sent.elapsed() <= MAX_CLOCK_LAG {
                        break;
                    }
                }
                Ok(())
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
        record.reply = once.name();
        let (saved, now) = (record.clone(), host.now());
        let run = move |db: &_| {
            records::update(db, &saved)?;
            records::set_idle_since(db, &saved.sandbox.id, Some(now))?;
            once.remember(db, saved.sandbox)
        };
        host.ledger.write("running", run).await?;
        lock(&entry.published).record = record;
        tracing::info!(boot_ms, "created");
        Ok(())
    }
}
