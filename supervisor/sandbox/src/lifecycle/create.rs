//! Creating a sandbox: admit it, record all that it will have, and only then make any of it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use mayfly_catalog::{Blueprint, Catalog, Class, Contents, Environment, Settings};
use mayfly_chunks::Digest;
use mayfly_ledger::{Connection, resource};
use mayfly_tenancy::events::Act;
use mayfly_tenancy::{Caller, IdempotencyKey};
use mayfly_types::{
    BootMode, Code, CreateSandbox, DEFAULT_TTL_SECONDS, Error, Lease, Mib, Mount, NetworkPolicy, OnIdle, Org, OrgId,
    Result, RunAs, Sandbox, SandboxId, Shape, Source, Status, Visibility, check_mounts, limits,
};
use mayfly_util::{answer_if_awaited, lock};
use serde_json::json;
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use crate::model::admission::{self, Ticket};
use crate::images::built_in::Template;
use crate::instance::disposal::Disposal;
use crate::instance::handle::{Entry, Reply};
use crate::host::context::Host;
use crate::model::state_machine::Life;
use crate::machine::plan::{Files, Plan, memory_needed, unless_cancelled};
use crate::instance::driver::Owner;
use crate::db::sandboxes::{self, Record};
use crate::model::redact::Redactor;
use crate::service::front::Sandboxes;
use crate::images::sources::Saved;
use crate::images::templates::Chosen;
use crate::model::trace::Trace;

/// What a sandbox has from where it comes from, unless its request says otherwise.
#[derive(Default)]
pub struct Heritage {
    pub template: String,
    pub shape: Shape,
    pub network: NetworkPolicy,
    pub copies: Vec<Mount>,
    pub environment: Environment,
    pub run_as: RunAs,
    pub template_digest: Option<String>,
    pub previews: Option<Visibility>,
}

/// What its machine is started from.
pub enum Start {
    Bake(Arc<Template>),
    Saved(Saved),
    /// With the digests of the root, the kernel and the initramfs.
    Boot(Box<Files>, [Digest; 3]),
}

/// A create that has been admitted.
pub struct Order {
    pub caller: Caller,
    pub sandbox: Sandbox,
    pub environment: Environment,
    pub start: Start,
    pub idempotency_key: IdempotencyKey,
    pub ticket: Ticket,
    pub began: Instant,
}

type Admitted = (Sandbox, Environment, Start, Ticket);

impl Heritage {
    fn of(blueprint: &Blueprint, request: &CreateSandbox) -> Result<Self> {
        let Settings { shape, env, run_as, previews, .. } = blueprint.settings.clone();
        if let Some(asked) = request.disk_mb.filter(|asked| blueprint.disk.is_some() && *asked != shape.disk_mb) {
            let why = format!("`disk_mb` is {}, but the prebuild's is {}", asked.0, shape.disk_mb.0);
            return Err(Code::ImpossibleSize.with(format!("{why}: set `hostRequirements.storage`")));
        }
        let template = blueprint.name.clone();
        let template_digest = Some(format!("sha256:{}", blueprint.digest()));
        let environment = Environment { variables: env, ..Environment::default() };
        Ok(Self { template, shape, environment, run_as, template_digest, previews, ..Self::default() })
    }
}

/// What it may come to hold on the host, its own copies of volumes included.
pub fn footprint(sandbox: &Sandbox) -> Shape {
    let copies = sandbox.volumes.iter().filter(|mount| mount.copy && !mount.read_only).map(|mount| mount.size_mb.0);
    let memory_mb = memory_needed(sandbox.shape, sandbox.in_memory);
    Shape { memory_mb, disk_mb: Mib(sandbox.shape.disk_mb.0 + copies.sum::<u64>()), ..sandbox.shape }
}

impl Sandboxes {
    /// Returns once the sandbox is ready for use. If the caller stops waiting first, the sandbox is destroyed, unless
    /// the request has an idempotency key with which to come back for it.
    pub async fn create(
        self: &Arc<Self>,
        caller: &Caller,
        request: CreateSandbox,
        idempotency_key: IdempotencyKey,
    ) -> Result<Sandbox> {
        self.create_for(caller, request, None, idempotency_key).await
    }

    /// The same, for an environment of a repository.
    pub async fn create_for(
        self: &Arc<Self>,
        caller: &Caller,
        request: CreateSandbox,
        source: Option<Source>,
        idempotency_key: IdempotencyKey,
    ) -> Result<Sandbox> {
        self.create_as(caller, request, |sandbox| Sandbox { source, ..sandbox }, idempotency_key).await
    }

    /// The same, on a lease. `keep_hibernated_seconds` takes the place of its organization's.
    pub async fn create_leased(
        self: &Arc<Self>,
        caller: &Caller,
        request: CreateSandbox,
        lease: Lease,
        keep_hibernated_seconds: Option<u64>,
        idempotency_key: IdempotencyKey,
    ) -> Result<Sandbox> {
        let finish = |sandbox: Sandbox| Sandbox {
            lease: Some(lease),
            keep_hibernated_seconds: keep_hibernated_seconds.or(sandbox.keep_hibernated_seconds),
            ..sandbox
        };
        self.create_as(caller, request, finish, idempotency_key).await
    }

    async fn create_as(
        self: &Arc<Self>,
        caller: &Caller,
        request: CreateSandbox,
        finish: impl FnOnce(Sandbox) -> Sandbox,
        idempotency_key: IdempotencyKey,
    ) -> Result<Sandbox> {
        let began = Instant::now();
        let result = async {
            request.validate()?;
            let (sandbox, environment, start, ticket) = match request.from_snapshot.clone() {
                Some(id) => self.admit_restore(caller, request, &id).await?,
                None => self.admit_fresh(caller, request, false).await?,
            };
            let sandbox = finish(sandbox);
            self.carry_out(Order {
                caller: caller.clone(),
                sandbox,
                environment,
                start,
                idempotency_key,
                ticket,
                began,
            })
            .await
        }
        .await;
        self.stats.created(&result, began.elapsed());
        result
    }

    pub(crate) async fn admit_fresh(
        self: &Arc<Self>,
        caller: &Caller,
        request: CreateSandbox,
        in_memory: bool,
    ) -> Result<Admitted> {
        let chosen = self.choose(&caller.org.id, request.template()).await?;
        let heritage = match &chosen {
            Chosen::BuiltIn(template) => Heritage { template: template.name.into(), ..Heritage::default() },
            Chosen::Own(item, _) => Heritage::of(item.built()?, &request)?,
        };
        let (sandbox, environment) = self.draft(caller, request, heritage)?;
        let sandbox = Sandbox { in_memory, ..sandbox };
        let start = match chosen {
            Chosen::BuiltIn(template) => Start::Bake(template),
            // Its bake is admitted as a sandbox of the same size, so the two must not be counted at once.
            Chosen::Own(item, hold) => Start::Saved(self.bake_of(caller, &item, hold, sandbox.shape).await?),
        };
        let ticket = self.admit(&caller.org, &sandbox, true).await?;
        Ok((sandbox, environment, start, ticket))
    }

    async fn admit_restore(&self, caller: &Caller, request: CreateSandbox, id: &str) -> Result<Admitted> {
        let heritage = self.heritage(caller, &request, id).await?;
        let cold = request.cold == Some(true);
        let (sandbox, environment) = self.draft(caller, request, heritage)?;
        let ticket = self.admit(&caller.org, &sandbox, true).await?;
        let (item, hold) = self.host.catalog.open_saved(&caller.org.id, Class::Snapshot, id).await?;
        let saved = Saved { contents: Arc::new(item.saved()?.clone()), hold: Arc::new(hold), cold, is_fresh: false };
        Ok((sandbox, environment, Start::Saved(saved), ticket))
    }

    async fn heritage(&self, caller: &Caller, request: &CreateSandbox, id: &str) -> Result<Heritage> {
        let catalog = &self.host.catalog;
        let cold = request.cold == Some(true);
        let item = catalog.find(&caller.org.id, Class::Snapshot, id).await?;
        let contents = item.saved()?.clone();
        let environment = catalog.environment(&item).await?;
        let asked = request.shape(contents.shape);
        let had = contents.shape;
        for (field, asked, had, is_fixed) in [
            ("cpu", asked.cpu, had.cpu, !cold),
            ("memory_mb", asked.memory_mb.0, had.memory_mb.0, !cold),
            ("disk_mb", asked.disk_mb.0, had.disk_mb.0, true),
        ] {
            if is_fixed && asked != had {
                return Err(Code::ImpossibleSize.with(format!("`{field}` is {asked}, but the snapshot's is {had}")));
            }
        }
        if !cold {
            self.require_resumable(&contents, &format!("snapshot {id}"), "give `cold`")?;
        }
        let copies = contents.mounts();
        let Contents { template, network, run_as, .. } = contents;
        Ok(Heritage { template, shape: had, network, copies, environment, run_as, ..Heritage::default() })
    }

    /// The sandbox that a valid request asks for.
    pub(crate) fn draft(
        &self,
        caller: &Caller,
        request: CreateSandbox,
        heritage: Heritage,
    ) -> Result<(Sandbox, Environment)> {
        let Heritage {
            template,
            shape,
            network,
            copies: mut volumes,
            mut environment,
            run_as,
            template_digest,
            previews,
        } = heritage;
        let shape = request.shape(shape);
        let persistent = request.on_idle()? == OnIdle::Hibernate;
        let created_at = self.host.now();
        if persistent {
            self.host.catalog.require_durable("hibernated sandboxes")?;
        }
        limits::at_most("volumes", request.volumes.len(), limits::VOLUMES_PER_SANDBOX, "entries")?;
        volumes.extend(request.volumes.iter().map(|volume| volume.mount()).collect::<Result<Vec<_>>>()?);
        check_mounts(&volumes)?;
        let inherits = !environment.variables.is_empty();
        environment.secrets.extend(request.secret_env.values().cloned());
        environment.variables.extend(request.env.into_iter().chain(request.secret_env));
        if inherits {
            limits::env("env, with what it inherits,", &environment.variables)?;
        }
        let sandbox = Sandbox {
            id: SandboxId::generate(),
            template,
            shape,
            status: Status::Creating,
            created_at,
            metadata: request.metadata,
            boot_ms: None,
            boot_mode: None,
            ttl_seconds: request.ttl_seconds.unwrap_or(DEFAULT_TTL_SECONDS),
            expires_at: request.max_lifetime_seconds.map(|seconds| created_at + Duration::from_secs(seconds)),
            network: request.network.unwrap_or(network),
            persistent,
            owner: request.owner.unwrap_or_else(|| caller.name()),
            keep_hibernated_seconds: caller.org.retention.hibernated_seconds,
            volumes,
            previews: request.previews.or(previews).unwrap_or(caller.org.previews),
            from_snapshot: request.from_snapshot,
            forked_from: None,
            tree_id: None,
            template_digest,
            run_as,
            source: None,
            purpose: None,
            connections: request.connections,
            in_memory: false,
            lease: None,
            wakes_cold: false,
        };
        Ok((sandbox, environment))
    }

    /// Refuses a size that could not be admitted even on an empty host.
    pub fn require_possible(&self, org: &Org, shape: Shape) -> Result<()> {
        let room = self.room().map_err(Error::internal)?;
        let nothing = admission::Promised::default();
        let fits = admission::check_quota(org.quota, nothing, shape).and(admission::check(
            &self.host.config,
            room,
            nothing,
            shape,
        ));
        fits.or_else(|error| if error.code == Code::ImpossibleSize { Err(error) } else { Ok(()) })
    }

    /// What the organization keeps counts against a sandbox that `is_new`. It never keeps a sleeper from waking.
    pub(crate) async fn admit(&self, org: &Org, sandbox: &Sandbox, is_new: bool) -> Result<Ticket> {
        self.require_open()?;
        let readers = sandbox.volumes.iter().filter(|mount| mount.read_only).count();
        if let Some(why) = self.host.driver.obstacle(sandbox.shape, readers) {
            return Err(Code::Unsupported.with(why));
        }
        let shape = footprint(sandbox);
        let id = org.id.clone();
        let kept = match org.quota.storage_mb.filter(|_| is_new) {
            Some(_) => self.host.ledger.read(move |db| Catalog::kept_mb(db, &id)).await?,
            None => Mib(0),
        };
        let within_quota = |held: admission::Promised| {
            admission::check_quota(org.quota, admission::Promised { disk: Mib(held.disk.0 + kept.0), ..held }, shape)
        };
        // A create that will be refused anyway must not cost the other organizations their spares.
        within_quota(self.admission.held_by(&org.id))?;
        if self.pools.are_in_use() && self.require_possible(org, shape).is_ok() && !self.has_room_beside_spares(shape) {
            self.give_up_spares(None).await;
        }
        let room = self.room().map_err(Error::internal)?;
        self.admission.admit(&org.id, shape, |promised, held| {
            within_quota(held)?;
            admission::check(&self.host.config, room, promised, shape)
        })
    }

    pub(crate) async fn carry_out(self: &Arc<Self>, order: Order) -> Result<Sandbox> {
        let can_return = order.idempotency_key.seed().is_some();
        let (reply, answer) = oneshot::channel();
        let span = tracing::info_span!("sandbox", sandbox = %order.sandbox.id);
        self.tasks.spawn(self.clone().own_new(order, reply).instrument(span));
        let answer = if can_return { tokio::spawn(answer).await.map_err(Error::internal)? } else { answer.await };
        answer.map_err(Error::internal)?
    }

    async fn own_new(self: Arc<Self>, order: Order, reply: Reply<Sandbox>) {
        let mut trace = Trace::since(order.began);
        trace.lap("admit");
        let prepared = async {
            let redactor =
                Redactor::new(&Vec::from_iter(order.environment.secrets.clone())).map_err(Error::internal)?;
            let (record, machine, plan) = match self.claim(&order, &mut trace).await? {
                Some((record, machine)) => (record, Some(machine), None),
                None => self.record(&order).await.map(|(plan, record)| (record, None, Some(plan)))?,
            };
            Ok((record, machine, plan, redactor))
        };
        let (record, machine, plan, redactor) = match prepared.await {
            Ok(prepared) => prepared,
            Err(error) => return answer_if_awaited(reply, Err(error)),
        };
        let Order { caller, environment, start, idempotency_key, ticket, began, .. } = order;
        let life = Life::of(&record.sandbox, record.sandbox.created_at);
        let (entry, requests) = Entry::new(caller.org.id, record, redactor, Some(ticket));
        lock(&entry.published).machine = machine;
        let service = self.clone();
        let own = entry.clone();
        let work = move |cancel| {
            async move {
                if let Some(plan) = plan {
                    trace.lap("record");
                    let started = service.start_new(&own, plan, environment, start, &cancel, &mut trace).await;
                    let (record, _bake) = started.map_err(Error::internal)?;
                    let finish = conclude(&service.host, &own.org, began, idempotency_key);
                    lock(&own.published).record = service.host.ledger.write("running", |db| finish(db, record)).await?;
                    trace.lap("commit");
                }
                tracing::info!(boot_ms = lock(&own.published).record.sandbox.boot_ms, "created");
                service.stats.traced("create", &trace);
                service.pools.refill();
                Ok(())
            }
            .boxed()
        };
        let owner = Owner::new(self.clone(), entry.clone(), requests, life, Disposal::default());
        self.register(entry);
        owner.creating(Box::new(work), reply).run().await;
    }

    async fn record(&self, order: &Order) -> Result<(Plan, Record)> {
        let host = &self.host;
        let plan = Plan::new(host)
            .await
            .map_err(|error| error.downcast().unwrap_or_else(|error| Code::CreateFailed.with(error)))?;
        let record = Record::new(order.sandbox.clone(), order.caller.key.id.clone(), &plan, host);
        let enter = self.entering(order, &plan);
        match host.ledger.write("plan", |db| enter(db, record)).await {
            Ok(record) => Ok((plan, record)),
            Err(error) => {
                plan.abandon(host).await;
                Err(error.into())
            }
        }
    }

    /// The write that puts a sandbox and all that it will have on record.
    pub(crate) fn entering(&self, order: &Order, plan: &Plan) -> impl Write + use<> {
        let Order { caller, sandbox, environment, start, .. } = order;
        let act = Act::by(caller, sandbox.created_at);
        let vault = self.host.vault.clone();
        let planned = plan.resources();
        let needed = if let Start::Saved(saved) = start { Some(self.origin_of(saved).1) } else { None };
        let environment = environment.clone();
        move |db: &Connection, mut record: Record| {
            let id = record.sandbox.id.clone();
            Catalog::attach(db, &act, &id, &mut record.sandbox.volumes)?;
            record.seal(db, &vault, &environment)?;
            records::insert(db, &act.org, &record)?;
            needed
                .iter()
                .try_for_each(|files| Catalog::add_machine(db, &act.org, id.as_str(), &record.machine, files))?;
            resource::record(db, &act.org, id.as_str(), &planned)?;
            let Sandbox { template, shape, network, volumes, from_snapshot, forked_from, .. } = &record.sandbox;
            from_snapshot.iter().try_for_each(|snapshot| Catalog::touch(db, snapshot, act.at))?;
            if let Some(digest) = &record.sandbox.template_digest {
                Catalog::touch_template(db, &act.org, &format!("{template}@{digest}"), act.at)?;
            }
            let detail = json!({
                "template": template, "shape": shape, "network": network, "volumes": volumes,
                "from_snapshot": from_snapshot, "forked_from": forked_from,
            });
            act.record(db, "sandbox.created", id.as_str(), detail).map(|()| record)
        }
    }

    /// Gives its record as it is to be, and the bake that must be kept until that has committed.
    async fn start_new(
        &self,
        entry: &Entry,
        plan: Plan,
        environment: Environment,
        start: Start,
        cancel: &CancellationToken,
        trace: &mut Trace,
    ) -> anyhow::Result<(Record, Option<Arc<crate::images::bakes::Bake>>)> {
        let mut record = entry.record();
        let (files, origin, mode, bake) = match &start {
            Start::Saved(saved) => {
                let warm = if saved.is_fresh { BootMode::Bake } else { BootMode::Snapshot };
                let mode = if saved.cold { BootMode::Cold } else { warm };
                (unless_cancelled(cancel, self.unpack(saved)).await?, self.origin_of(saved).0, mode, None)
            }
            Start::Bake(template) => {
                let (bake, mode) =
                    unless_cancelled(cancel, self.bakes.get(template.clone(), record.sandbox.shape)).await?;
                (bake.files.clone(), self.origin(template.digests, Some(bake.memory)), mode, Some(bake))
            }
            Start::Boot(files, boot) => (Files::clone(files), self.origin(*boot, None), BootMode::Cold, None),
        };
        trace.lap("template");
        let started = async {
            let (machine, volumes) = self.make(&entry.org, &record.sandbox, &plan, files, cancel, trace).await?;
            lock(&entry.published).machine = Some(machine.clone());
            unless_cancelled(cancel, self.identify(&machine, &record.sandbox, environment, volumes)).await
        };
        if let Err(error) = started.await {
            // Its unpacked files may have been damaged or removed.
            if let Start::Bake(template) = &start
                && !cancel.is_cancelled()
            {
                self.bakes.forget((template.name, record.sandbox.shape));
            }
            return Err(error);
        }
        trace.lap("identify");
        record.sandbox.status = Status::Running;
        record.sandbox.boot_mode = Some(mode);
        record.origin = Some(origin);
        Ok((record, bake))
    }
}

/// A part of a commit, which gives the record as it has stored it.
pub trait Write: FnOnce(&Connection, Record) -> mayfly_ledger::Result<Record> + Send + 'static {}

impl<F: FnOnce(&Connection, Record) -> mayfly_ledger::Result<Record> + Send + 'static> Write for F {}

/// The write after which a create is answered.
pub fn conclude(host: &Host, org: &OrgId, began: Instant, idempotency_key: IdempotencyKey) -> impl Write + use<> {
    let boot_ms = began.elapsed().as_millis() as u64;
    let now = host.now();
    let org = org.clone();
    move |db: &Connection, mut record: Record| {
        record.sandbox.boot_ms = Some(boot_ms);
        record.reply = idempotency_key.name();
        records::update(db, &record)?;
        records::set_idle_since(db, &record.sandbox.id, Some(now))?;
        Catalog::mounted(db, &org, &record.sandbox.volumes)?;
        idempotency_key.remember(db, &record.sandbox).map(drop).map(|()| record)
    }
}
