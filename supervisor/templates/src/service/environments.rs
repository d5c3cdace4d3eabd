//! An environment: a sandbox of a prebuild, with what could not be put in that.

use std::sync::Arc;

use mayfly_catalog::{Catalog, Item, Settings, Workspace};
use mayfly_devcontainer::{Room, with_local_env};
use mayfly_tenancy::{Caller, IdempotencyKey};
use mayfly_types::{
    Build, Code, CreateEnvironment, CreateSandbox, DATABASE_VARIABLE, DevEnvironment, Error, Exec, OrgId, Result,
    Sandbox, SandboxFilter, Status, Step, limits,
};
use mayfly_util::detached;
use serde_json::json;

use crate::service::templates::Templates;

/// Somebody is working in it, so by default idleness hibernates it, and not soon.
const DEFAULT_TTL_SECONDS: u64 = 1800;
/// The key in an environment's metadata by which `reuse` finds it.
const REUSE_KEY: &str = "mayfly.up";

/// What a search for an environment to return to has found.
#[derive(Default)]
struct Earlier {
    /// One with the same definition.
    same: Option<Sandbox>,
    /// Those with another definition.
    outdated: Vec<Sandbox>,
}

/// Gives the definition's variables the values of those that the request has.
fn apply_local_env(settings: &Settings, request: &mut CreateSandbox) -> Result<()> {
    let mut room = Room::default();
    let given = request.env.clone().into_iter().chain(request.secret_env.clone()).collect();
    for (name, written) in settings.workspace.iter().flat_map(|workspace| &workspace.local_env) {
        let (value, used) = with_local_env(written, &given, &mut room)?;
        let is_secret = used.iter().any(|name| request.secret_env.contains_key(name));
        if !given.contains_key(name) {
            if is_secret { &mut request.secret_env } else { &mut request.env }.insert(name.clone(), value);
        }
    }
    Ok(())
}

fn names_database_url(request: &CreateSandbox) -> bool {
    request.env.contains_key(DATABASE_VARIABLE) || request.secret_env.contains_key(DATABASE_VARIABLE)
}

/// Asks for the definition's database, unless the request has chosen one. Gives the warnings that this leads to.
fn choose_database(build: &Build, settings: &Settings, request: &mut CreateSandbox) -> Vec<String> {
    let Some(wanted) = settings.workspace.as_ref().and_then(|workspace| workspace.database.clone()) else {
        return Vec::new();
    };
    if request.database.is_some() || names_database_url(request) {
        return Vec::new();
    }
    if build.source.as_ref().is_some_and(|source| !source.trusted) {
        let name = wanted.name;
        return vec![format!("it has no database, since its commit is not trusted: ask for {name:?} yourself")];
    }
    request.database = Some(wanted);
    Vec::new()
}

/// Describes a new environment of a prebuild with these settings.
fn describe(sandbox: Sandbox, settings: &Settings) -> DevEnvironment {
    let mut ports = settings.warm_up.ports.clone();
    for port in settings.workspace.iter().flat_map(|workspace| &workspace.service_ports) {
        if !ports.contains(port) {
            ports.push(*port);
        }
    }
    DevEnvironment { sandbox, ports, warnings: Vec::new(), reused: false, needs_source: false }
}

impl Templates {
    async fn version(&self, org: &OrgId, name: &str, digest: &str) -> Result<Option<Item>> {
        let org = org.clone();
        let version = format!("{name}@{digest}");
        Ok(self.host.ledger.read(move |db| Catalog::versions(db, &org, &version)).await?.pop())
    }

    /// Gives the settings of the prebuild that a sandbox was made from, unless that has been deleted.
    pub(super) async fn workspace_of(&self, org: &OrgId, sandbox: &Sandbox) -> Result<Option<Workspace>> {
        let Some(digest) = &sandbox.template_digest else { return Ok(None) };
        let Some(item) = self.version(org, &sandbox.template, digest).await? else { return Ok(None) };
        Ok(item.built()?.settings.workspace.clone())
    }

    pub async fn create_environment(
        self: &Arc<Self>,
        caller: &Caller,
        request: CreateEnvironment,
        idempotency_key: IdempotencyKey,
    ) -> Result<DevEnvironment> {
        let CreateEnvironment { build, sandbox: mut request, reuse, new } = request;
        limits::filled("build", &build, limits::NAME_BYTES)?;
        limits::text("reuse", reuse.as_deref().unwrap_or_default(), limits::URL_BYTES)?;
        if request.template.is_some() || request.from_snapshot.is_some() {
            return Err(Error::invalid(
                "an environment comes from its `build`, and takes no `template` or `from_snapshot`",
            ));
        }
        let build = self.build(caller, &build).await?;
        let digest =
            build.digest.as_ref().ok_or_else(|| Code::Conflict.with(format!("build {} is not done", build.id)))?;
        let item = self.version(&caller.org.id, &build.name, digest).await?;
        let item =
            item.ok_or_else(|| Code::UnknownTemplate.with("the prebuild has expired or been deleted: build it again"))?;
        item.require_open_to(caller)?;

        let mut _searching = None;
        let mut earlier = Earlier::default();
        if let Some(reuse) = reuse {
            // The request may have secrets, which nobody can guess from a fingerprint.
            let identity = json!([reuse, caller.identity(), build.name, request]).to_string();
            let mark = hex::encode(&self.host.vault.fingerprint(identity.as_bytes())[..8]);
            _searching = Some(self.environments.lock(&mark).await);
            if !new {
                earlier = self.find_earlier(caller, &mark, &item).await?;
            }
            request.metadata.insert(REUSE_KEY.into(), mark);
        }
        if let Some(sandbox) = earlier.same {
            let environment = self.return_to(caller, sandbox, &build, &item).await?;
            return self.remember(idempotency_key, environment).await;
        }

        let settings = item.built()?.settings.clone();
        request.template = Some(item.name);
        let warnings = choose_database(&build, &settings, &mut request);
        self.complete_request(caller, &build, &settings, &mut request).await?;
        let sandbox = self.sandboxes.create_for(caller, request, build.source, idempotency_key.clone()).await?;
        let mut environment = DevEnvironment { warnings, ..describe(sandbox, &settings) };
        for Sandbox { id, .. } in earlier.outdated {
            environment
                .warnings
                .push(format!("the definition has changed, so this is a new environment: {id} is still there"));
        }

        let templates = self.clone();
        let caller = caller.clone();
        detached(async move {
            for step in settings.workspace.iter().flat_map(|workspace| &workspace.attach) {
                let started = templates.attach(&caller, &environment.sandbox, step).await;
                environment.warnings.extend(started.err().map(|error| format!("{}: {error}", step.name)));
            }
            templates.remember(idempotency_key, environment).await
        })
        .await
    }

    pub(super) fn is_made_by(&self, caller: &Caller, sandbox: &Sandbox) -> bool {
        self.sandboxes.creator(&sandbox.id).is_some_and(|key| caller.has_made(&key, &sandbox.owner))
    }

    async fn remember(&self, idempotency_key: IdempotencyKey, environment: DevEnvironment) -> Result<DevEnvironment> {
        if idempotency_key.name().is_none() {
            return Ok(environment);
        }
        Ok(self.host.ledger.write("reply", move |db| idempotency_key.remember(db, environment)).await?)
    }

    /// Adds what the definition and the repository give an environment, and an environment's own defaults.
    async fn complete_request(
        &self,
        caller: &Caller,
        build: &Build,
        settings: &Settings,
        request: &mut CreateSandbox,
    ) -> Result<()> {
        let names_url = names_database_url(request);
        apply_local_env(settings, request)?;
        if let Some(source) = &build.source
            && let Some(id) = &source.repository
        {
            let (repository, secrets) = self.open_repository(&caller.org.id, id).await?;
            request.network.get_or_insert(repository.shown.network);
            for (name, value) in secrets.variables {
                if source.trusted && !request.env.contains_key(&name) {
                    request.secret_env.entry(name).or_insert(value);
                }
            }
        }
        if request.database.is_some() && !names_url {
            request.env.remove(DATABASE_VARIABLE);
            request.secret_env.remove(DATABASE_VARIABLE);
        }
        request.ttl_seconds.get_or_insert(DEFAULT_TTL_SECONDS);
        if request.on_idle.is_none() && request.persistent.is_none() {
            request.persistent = Some(!self.host.config.volatile);
        }
        Ok(())
    }

    /// Looks among the caller's own environments that have this mark. Of several with the definition it takes the newest.
    async fn find_earlier(&self, caller: &Caller, mark: &str, prebuild: &Item) -> Result<Earlier> {
        let wanted = prebuild.built()?.settings.workspace.as_ref().and_then(|workspace| workspace.definition);
        let filter = SandboxFilter { metadata: vec![format!("{REUSE_KEY}={mark}")], ..SandboxFilter::default() };
        let mut earlier = Earlier::default();
        for sandbox in self.sandboxes.list(caller, filter).await? {
            let is_own = self.is_made_by(caller, &sandbox);
            if !is_own || sandbox.status == Status::Draining || sandbox.forked_from.is_some() {
                continue;
            }
            match self.workspace_of(&caller.org.id, &sandbox).await? {
                Some(workspace) if wanted.is_some() && workspace.definition == wanted => earlier.same = Some(sandbox),
                _ => earlier.outdated.push(sandbox),
            }
        }
        Ok(earlier)
    }

    /// Wakes an environment, and describes it as against the prebuild that was asked for.
    async fn return_to(
        &self,
        caller: &Caller,
        sandbox: Sandbox,
        build: &Build,
        prebuild: &Item,
    ) -> Result<DevEnvironment> {
        if sandbox.status == Status::Paused {
            self.sandboxes.wake(caller, &sandbox.id, false).await?;
        }
        let has_source = self.source_digest(caller, &sandbox).await?;
        let org = caller.org.id.clone();
        let version = prebuild.name.clone();
        let now = self.host.now();
        self.host.ledger.write("template_used", move |db| Catalog::touch_template(db, &org, &version, now)).await?;

        let settings = &prebuild.built()?.settings;
        let directory = settings.workspace.as_ref().and_then(|workspace| workspace.directory);
        let mut environment = describe(self.sandboxes.get(caller, &sandbox.id).await?, settings);
        environment.reused = true;
        environment.needs_source = directory.is_some_and(|digest| Some(digest.to_string()) != has_source);
        if let Some((made_from, latest)) = sandbox.source.zip(build.source.as_ref())
            && made_from.commit != latest.commit
        {
            let commits =
                format!("it was made from {:.12}, and the latest commit is {:.12}", made_from.commit, latest.commit);
            environment.warnings.push(format!("{commits}: run `git pull` in it, or make a new one"));
        }
        Ok(environment)
    }

    /// Starts one of an environment's own commands. Such a command is often a server, so it is not waited for.
    async fn attach(&self, caller: &Caller, sandbox: &Sandbox, step: &Step) -> Result<()> {
        let access = self.sandboxes.access(caller, &sandbox.id).await?;
        for argv in &step.commands {
            access.start(Exec { argv: Some(argv.clone()), ..Exec::default() }, None, IdempotencyKey::default()).await?;
        }
        Ok(())
    }
}
