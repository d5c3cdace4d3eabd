//! The life of a build, whatever it is of: it is queued, run, and ended by one commit.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::stream::{self, BoxStream, StreamExt};
use mayfly_catalog::{Catalog, Item, Lifetime};
use mayfly_chunks::Digest;
use mayfly_ledger::Connection;
use mayfly_tenancy::events::Act;
use mayfly_tenancy::{Caller, IdempotencyKey};
use mayfly_types::{
    Build, BuildStatus, Code, Error, OrgId, Reference, Result, Source, TemplateFilter, complete_id, limits, new_id,
};
use mayfly_util::detached;
use mayfly_util::lock;
use serde_json::json;
use tokio_util::sync::CancellationToken;

use crate::db::builds;
use crate::service::templates::Templates;
use crate::work::job::{Job, Live, Product};
use crate::work::log::Log;

pub const DEFAULT_TIMEOUT_SECONDS: u64 = 3600;
/// This is among the inputs of whatever a builder makes, so that no version from another builder is taken for up to date.
pub const BUILDER_VERSION: &str = "buildkit 1";

/// What is asked for.
pub struct Order {
    pub caller: Caller,
    pub name: String,
    pub inputs: Digest,
    pub source: Option<Source>,
    /// Whether it is built even if a version has these inputs.
    pub is_forced: bool,
    /// Whether somebody waits for it. If not, a later commit takes its place while it is queued.
    pub is_awaited: bool,
    pub lifetime: Lifetime,
    pub timeout_seconds: u64,
    /// The values to mask in the log.
    pub secrets: Vec<String>,
}

enum Enqueued {
    New(Arc<Live>),
    /// A build of the same thing is queued or running.
    AlreadyUnderWay(Box<Build>),
}

fn done(build: Build, item: &Item, act: &Act) -> Result<Build> {
    let digest = Some(item.describe_template()?.digest);
    let warnings = item.built()?.warnings.clone();
    Ok(Build { status: BuildStatus::Done, digest, warnings, ended_at: Some(act.at), ..build })
}

/// Tells whether a caller may know of a build. The prebuilds of the organization's repositories are there for all.
fn is_visible(caller: &Caller, build: &Build) -> bool {
    caller.may_own(&build.owner) || build.source.as_ref().is_some_and(|source| source.repository.is_some())
}

impl Templates {
    /// Gives a build that is done if a version has these inputs, and the one under way if there is one.
    pub(crate) async fn submit<F>(
        self: &Arc<Self>,
        order: Order,
        idempotency_key: IdempotencyKey,
        work: impl FnOnce(Arc<Job>) -> F + Send + 'static,
    ) -> Result<Build>
    where
        F: Future<Output = Result<Product>> + Send + 'static,
    {
        self.require_name_free_for(&order).await?;
        let templates = self.clone();
        detached(async move {
            let build = Build {
                id: new_id("build"),
                name: order.name.clone(),
                owner: order.caller.name(),
                status: BuildStatus::Queued,
                error: None,
                error_code: None,
                line: None,
                digest: None,
                inputs: format!("sha256:{}", order.inputs),
                reused: false,
                warnings: Vec::new(),
                source: order.source.clone(),
                started_at: templates.host.now(),
                ended_at: None,
            };
            if let Some(build) = templates.reuse(&order, build.clone(), Some(idempotency_key.clone())).await? {
                return Ok(build);
            }
            let _submitting = templates.submissions.lock(&format!("{} {}", order.caller.org.id, order.name)).await;
            let live = match templates.enqueue(&order, build.clone())? {
                Enqueued::New(live) => live,
                Enqueued::AlreadyUnderWay(same) => {
                    return Ok(templates
                        .host
                        .ledger
                        .write("reply", move |db| idempotency_key.remember(db, *same))
                        .await?);
                }
            };
            let act = Act::by(&order.caller, build.started_at);
            let id = build.id.clone();
            let insert = move |db: &Connection| {
                builds::insert(db, &act.org, &build)?;
                act.record(db, "build.started", &build.id, json!({"template": build.name, "source": build.source}))?;
                idempotency_key.remember(db, build)
            };
            let build =
                templates.host.ledger.write("build", insert).await.inspect_err(|_| templates.forget(&id, &live))?;
            templates.tasks.spawn(templates.clone().run(order, live, work));
            Ok(build)
        })
        .await
    }

    /// Keeps a developer from building under a name that is built in, or that has a version of somebody else's.
    async fn require_name_free_for(&self, Order { caller, name, .. }: &Order) -> Result<()> {
        if !caller.is_developer() {
            return Ok(());
        }
        let mut templates = self.sandboxes.templates(caller, TemplateFilter { versions: true }).await?;
        templates.retain(|template| template.name == *name || template.aliases.contains(name));
        templates.iter().try_for_each(|template| caller.require_owner(&template.owner, &format!("the template {name}")))
    }

    /// Ends a build at once if a version has its inputs. `idempotency_key` is given for a build that has no row yet.
    async fn reuse(
        &self,
        order: &Order,
        build: Build,
        idempotency_key: Option<IdempotencyKey>,
    ) -> Result<Option<Build>> {
        let act = Act::by(&order.caller, self.host.now());
        let inputs = order.inputs;
        let name = order.name.clone();
        let org = act.org.clone();
        let lifetime = order.lifetime.clone();
        let find = move |db: &Connection| {
            let is_same = |item: &Item| item.built().is_ok_and(|blueprint| blueprint.inputs == inputs);
            Ok(Catalog::versions(db, &org, &name)?.into_iter().find(is_same))
        };
        let Some(same) = self.host.ledger.read(find.clone()).await?.filter(|_| !order.is_forced) else {
            return Ok(None);
        };
        for (name, digest) in &same.built()?.parents {
            // A parent that has gone is no reason to give up what was built on it.
            if self.sandboxes.parent(&act.org, name).await.is_ok_and(|parent| parent.digest != *digest) {
                return Ok(None);
            }
        }
        let allowance = self.sandboxes.allowance(&order.caller);
        let promote = move |db: &Connection| {
            let Some(item) = find(db)? else { return Ok(None) };
            let build = Build { reused: true, ..done(build, &item, &act)? };
            let log = format!("Nothing has changed: {} is up to date\n", item.name);
            Catalog::publish_template(db, &act, allowance, item, lifetime)?;
            if idempotency_key.is_some() {
                builds::insert(db, &act.org, &build)?;
            }
            builds::end(db, &build, &log)?;
            idempotency_key.unwrap_or_default().remember(db, build).map(Some)
        };
        Ok(self.host.ledger.write("build_reused", promote).await?)
    }

    fn enqueue(&self, order: &Order, build: Build) -> Result<Enqueued> {
        self.sandboxes.require_open()?;
        self.host.catalog.disk.require_any_room()?;
        let log = Log::new(&order.secrets).map_err(Error::internal)?;
        let mut all = lock(&self.live);
        let own = all.values().filter(|live| live.org == order.caller.org.id && !live.cancel.is_cancelled());
        let mut own: Vec<_> = own.map(|live| (live, lock(&live.build).clone())).collect();
        let is_same = |other: &Build| {
            (&other.name, &other.inputs, &other.source) == (&build.name, &build.inputs, &build.source)
                && is_visible(&order.caller, other)
        };
        let under_way = own.iter().find(|(live, other)| is_same(other) && live.tags == order.lifetime.tags);
        if let Some((live, same)) = under_way.filter(|_| !order.is_forced) {
            live.is_awaited.fetch_or(order.is_awaited, Ordering::Relaxed);
            return Ok(Enqueued::AlreadyUnderWay(Box::new(same.clone())));
        }
        let is_overtaken = |(live, other): &mut (&Arc<Live>, Build)| {
            let is_unwanted = other.status == BuildStatus::Queued && !live.is_awaited.load(Ordering::Relaxed);
            is_unwanted && other.name == build.name && other.inputs != build.inputs
        };
        own.extract_if(.., is_overtaken).for_each(|(live, _)| live.cancel.cancel());
        if own.len() >= limits::BUILDS_PER_ORG {
            return Err(Code::TooManyCalls.with(format!("the organization has {} builds waiting", own.len())));
        }
        let org = order.caller.org.id.clone();
        let id = build.id.clone();
        let cancel = self.stopping.child_token();
        let is_awaited = order.is_awaited.into();
        let live = Arc::new(Live {
            org,
            build: build.into(),
            tags: order.lifetime.tags.clone(),
            is_awaited,
            log,
            cancel,
            ended: CancellationToken::new(),
        });
        all.insert(id, live.clone());
        Ok(Enqueued::New(live))
    }

    fn forget(&self, id: &str, live: &Live) {
        lock(&self.live).remove(id);
        live.log.end();
        live.ended.cancel();
    }

    async fn run<F>(self: Arc<Self>, order: Order, live: Arc<Live>, work: impl FnOnce(Arc<Job>) -> F)
    where
        F: Future<Output = Result<Product>>,
    {
        let id = lock(&live.build).id.clone();
        let org = &order.caller.org.id;
        let job = Arc::new(Job::new(self.host.clone(), self.shared.clone(), order.caller.clone(), live.clone()));
        let made = async {
            let mut turn = Box::pin(self.turns.take(org, &order.name));
            let turn = match (&mut turn).now_or_never() {
                Some(turn) => turn?,
                None => {
                    job.say("Waiting for an earlier build");
                    turn.await?
                }
            };
            job.turn.get_or_init(|| turn);
            self.require_name_free_for(&order).await?;
            let build = lock(&live.build).clone();
            if self.reuse(&order, build, None).await?.is_some() {
                return Ok(None);
            }
            lock(&live.build).status = BuildStatus::Running;
            let limit = Duration::from_secs(order.timeout_seconds);
            let made = tokio::time::timeout(limit, async { job.bake(order.inputs, work(job.clone()).await?).await });
            made.await.map_err(|_| Code::Timeout.with(format!("the build took more than {limit:?}")))?.map(Some)
        };
        let why = || {
            if self.stopping.is_cancelled() {
                Code::NotReady.with("the supervisor stopped during the build")
            } else {
                Code::Conflict.with("the build was cancelled")
            }
        };
        let made = live.cancel.run_until_cancelled(made).await.unwrap_or_else(|| Err(why()));
        job.close().await;
        let published = match made {
            Ok(Some((item, _held))) => self.publish(&order, &live, item).await,
            other => other.map(drop),
        };
        // The job's hold on the store has to end before a failure's garbage is collected.
        drop(job);
        if let Err(error) = published
            && let Err(error) = self.fail(&live, error).await
        {
            tracing::error!(build = id, "cannot record its failure: {error}");
            // It is reported from memory until the next start fails it.
            live.cancel.cancel();
            live.log.end();
            return live.ended.cancel();
        }
        self.forget(&id, &live);
    }

    async fn publish(&self, order: &Order, live: &Live, item: Item) -> Result<()> {
        let act = Act::by(&order.caller, self.host.now());
        let build = done(lock(&live.build).clone(), &item, &act)?;
        let lifetime = order.lifetime.clone();
        live.log.say(&format!("Saving {}", item.name));
        let log = live.log.text();
        let allowance = self.sandboxes.allowance(&order.caller);
        let publish = move |db: &Connection| {
            Catalog::publish_template(db, &act, allowance, item, lifetime)?;
            builds::end(db, &build, &log)?;
            act.record(db, "build.done", &build.id, json!({"template": build.name, "digest": build.digest}))
        };
        Ok(self.host.ledger.write("built", publish).await?)
    }

    async fn fail(&self, live: &Live, error: Error) -> Result<()> {
        let act = Act::by_supervisor(live.org.clone(), self.host.now());
        let code = error.code;
        let error = live.log.clean(&format!("{:.8000}", error.error));
        // A step's output is in the log already.
        let is_told = error.lines().last().is_some_and(|last| live.log.text().contains(&format!("] {last}\n")));
        live.log.say(&format!("Failed: {}", error.lines().next().filter(|_| is_told).unwrap_or(&error)));
        if let Err(error) = self.host.catalog.collect_garbage(&live.org).await {
            tracing::warn!("cannot clear away a failed build yet: {error:#}");
        }
        let build = {
            let mut build = lock(&live.build);
            build.status = BuildStatus::Failed;
            build.error = Some(error);
            build.error_code = Some(code);
            build.ended_at = Some(act.at);
            build.clone()
        };
        let log = live.log.text();
        let fail = move |db: &Connection| {
            builds::end(db, &build, &log)?;
            act.record(db, "build.failed", &build.id, json!({"template": build.name}))
        };
        Ok(self.host.ledger.write("build_failed", fail).await?)
    }

    fn live(&self, org: &OrgId, id: &str) -> Option<Arc<Live>> {
        lock(&self.live).get(id).filter(|live| live.org == *org).cloned()
    }

    fn up_to_date(&self, org: &OrgId, recorded: Build) -> Build {
        let live = self.live(org, &recorded.id).filter(|_| recorded.ended_at.is_none());
        live.map_or(recorded, |live| lock(&live.build).clone())
    }

    pub async fn build(&self, caller: &Caller, id: &str) -> Result<Build> {
        let org = caller.org.id.clone();
        let wanted = id.to_owned();
        let build = self.host.ledger.read(move |db| builds::find(db, &org, &wanted)).await?;
        if !is_visible(caller, &build) {
            return Err(Code::NotFound.with(format!("there is no build {id:?}")));
        }
        Ok(self.up_to_date(&caller.org.id, build))
    }

    /// Gives the id that the start of an id stands for, or the text itself if the caller knows of no such build.
    pub async fn resolve(&self, caller: &Caller, text: &str) -> Result<String> {
        if Reference::of("build", text) != Reference::Prefix {
            return Ok(text.into());
        }
        complete_id(text, self.builds(caller).await?.into_iter().map(|build| build.id))
    }

    /// Lists an organization's builds, newest first.
    pub async fn builds(&self, caller: &Caller) -> Result<Vec<Build>> {
        let org = caller.org.id.clone();
        let all = self.host.ledger.read_for(&caller.org.id, move |db| builds::all(db, &org)).await?;
        Ok(all
            .into_iter()
            .filter(|build| is_visible(caller, build))
            .map(|build| self.up_to_date(&caller.org.id, build))
            .collect())
    }

    /// Streams a build's log. With `follow`, the stream ends only once the build has ended.
    pub async fn log(&self, caller: &Caller, id: &str, follow: bool) -> Result<BoxStream<'static, String>> {
        let id = self.build(caller, id).await?.id;
        let text = match self.live(&caller.org.id, &id) {
            Some(live) if follow => return Ok(live.log.follow().boxed()),
            Some(live) => live.log.text(),
            None => self.host.ledger.read(move |db| builds::log(db, &id)).await?,
        };
        Ok(stream::iter(text.lines().map(str::to_owned).collect::<Vec<_>>()).boxed())
    }

    /// Cancels a build, and returns once it has ended.
    pub async fn cancel(&self, caller: &Caller, id: &str) -> Result<Build> {
        caller.require_owner(&self.build(caller, id).await?.owner, id)?;
        if let Some(live) = self.live(&caller.org.id, id) {
            live.cancel.cancel();
            live.ended.cancelled().await;
        }
        self.build(caller, id).await
    }

    /// Cancels the builds for which `is_moot` holds, and does not wait for them to end.
    pub(crate) fn cancel_where(&self, org: &OrgId, is_moot: impl Fn(&Build) -> bool) {
        let all = lock(&self.live);
        all.values()
            .filter(|live| live.org == *org && is_moot(&lock(&live.build)))
            .for_each(|live| live.cancel.cancel());
    }
}
