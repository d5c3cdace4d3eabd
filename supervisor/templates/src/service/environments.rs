//! An environment: a sandbox of a prebuild, with what could not be put in that.

use mayfly_catalog::{Catalog, Settings};
use mayfly_devcontainer::{Room, with_local_env};
use mayfly_tenancy::{Caller, IdempotencyKey};
use mayfly_types::{
    Code, CreateEnvironment, CreateSandbox, DevEnvironment, Error, Exec, Result, Sandbox, Step, limits,
};
use mayfly_util::detached;

use crate::service::templates::Templates;

/// Somebody is working in it, so by default idleness hibernates it, and not soon.
const DEFAULT_TTL_SECONDS: u64 = 1800;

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

impl Templates {
    pub async fn create_environment(
        self: &std::sync::Arc<Self>,
        caller: &Caller,
        request: CreateEnvironment,
        idempotency_key: IdempotencyKey,
    ) -> Result<DevEnvironment> {
        let CreateEnvironment { build, sandbox: mut request } = request;
        limits::filled("build", &build, limits::NAME_BYTES)?;
        if request.template.is_some() || request.from_snapshot.is_some() {
            return Err(Error::invalid(
                "an environment comes from its `build`, and takes no `template` or `from_snapshot`",
            ));
        }
        let build = self.build(caller, &build).await?;
        let org = caller.org.id.clone();
        let digest = build.digest.ok_or_else(|| Code::Conflict.with(format!("build {} is not done", build.id)))?;
        let version = request.template.insert(format!("{}@{digest}", build.name)).clone();
        let item = self.host.ledger.read(move |db| Catalog::versions(db, &org, &version)).await?.pop();
        let item =
            item.ok_or_else(|| Code::UnknownTemplate.with("the prebuild has expired or been deleted: build it again"))?;
        let settings = item.built()?.settings.clone();
        apply_local_env(&settings, &mut request)?;

        if let Some((source, id)) = build.source.as_ref().and_then(|source| Some((source, source.repository.as_ref()?)))
        {
            let (repository, secrets) = self.open_repository(&caller.org.id, id).await?;
            request.network.get_or_insert(repository.shown.network);
            for (name, value) in
                secrets.variables.into_iter().filter(|(name, _)| source.trusted && !request.env.contains_key(name))
            {
                request.secret_env.entry(name).or_insert(value);
            }
        }
        request.ttl_seconds.get_or_insert(DEFAULT_TTL_SECONDS);
        if request.on_idle.is_none() && request.persistent.is_none() {
            request.persistent = Some(!self.host.config.volatile);
        }
        let sandbox = self.sandboxes.create_for(caller, request, build.source, idempotency_key.clone()).await?;
        let templates = self.clone();
        let caller = caller.clone();
        detached(async move {
            let mut warnings = Vec::new();
            for step in settings.workspace.iter().flat_map(|workspace| &workspace.attach) {
                let started = templates.attach(&caller, &sandbox, step).await;
                warnings.extend(started.err().map(|error| format!("{}: {error}", step.name)));
            }
            let environment = DevEnvironment { sandbox, ports: settings.warm_up.ports, warnings };
            match idempotency_key.name() {
                Some(_) => Ok(templates
                    .host
                    .ledger
                    .write("reply", move |db| idempotency_key.remember(db, environment))
                    .await?),
                None => Ok(environment),
            }
        })
        .await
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
