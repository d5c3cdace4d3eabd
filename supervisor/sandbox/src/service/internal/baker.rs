//! Bakes an organization's template: boots it, runs its start commands, and saves it once it is ready.

use std::sync::Arc;
use std::time::Duration;

use mayfly_catalog::{Blueprint, Catalog, Item};
use mayfly_chunks::Hold;
use mayfly_tenancy::Caller;
use mayfly_types::{Code, Describe, Exec, Reason, Result, Shape, new_id};
use mayfly_util::{KeyedMutex, detached, run_blocking};

use crate::guest::exec::as_root;
use crate::host::capacity::Capacity;
use crate::host::context::Host;
use crate::images::bakes;
use crate::images::library::Images;
use crate::images::saved::Saved;
use crate::images::templates::unknown_template;
use crate::service::internal::factory::{InternalSandboxFactory, InternalSandboxSpec};
use crate::service::internal::lines::Log;
use crate::service::internal::warm_up;
use crate::service::lifecycle::saver::{Captured, Saver};

/// How long a bake may take, beyond what its own commands are allowed.
const BAKE_TIMEOUT: Duration = Duration::from_secs(600);

/// Bakes organizations' templates in internal sandboxes.
pub struct TemplateBaker {
    pub host: Arc<Host>,
    pub capacity: Arc<Capacity>,
    pub images: Arc<Images>,
    pub saver: Arc<Saver>,
    pub factory: Arc<InternalSandboxFactory>,
    /// This is held for a version and a shape while they are baked, so that creates share one bake.
    pub baking: KeyedMutex,
}

impl TemplateBaker {
    /// Gives the guest that is saved for this shape. If there is none, one is baked, even if the caller leaves.
    pub async fn find_or_bake(
        self: &Arc<Self>,
        caller: &Caller,
        version: &Item,
        hold: Arc<Hold>,
        shape: Shape,
    ) -> Result<Saved> {
        if let Some(saved) = self.images.find_bake(version.built()?, &hold, shape) {
            return Ok(saved);
        }

        let guard = self.baking.lock(&format!("{} {shape:?}", version.id)).await;
        let baker = self.clone();
        let caller = caller.clone();
        let name = version.name.clone();
        detached(async move {
            let _guard = guard;
            // Another create may have baked it while this one waited.
            let version = baker.host.catalog.open_template(&hold, &caller.org.id, &name).await?;
            let version = version.ok_or_else(|| unknown_template(&name))?;
            match baker.images.find_bake(version.built()?, &hold, shape) {
                Some(saved) => Ok(Saved { is_fresh: true, ..saved }),
                None => baker.add_bake(&caller, &version, &hold, shape).await,
            }
        })
        .await
    }

    /// Bakes a blueprint, whose files must be held. The caller closes the internal sandboxes of `purpose` afterwards.
    pub async fn bake(
        &self,
        caller: &Caller,
        purpose: &str,
        blueprint: &Blueprint,
        hold: &Arc<Hold>,
        shape: Shape,
        log: Log<'_>,
    ) -> Result<Captured> {
        let settings = &blueprint.settings;
        let root = self.images.root(hold, blueprint.root).await?;
        let mut disk = None;
        if let Some(digest) = blueprint.disk {
            let hold = hold.clone();
            disk = Some(run_blocking(move || hold.image(digest)).await?);
        }
        let spec = InternalSandboxSpec {
            purpose: purpose.into(),
            template: blueprint.name.clone(),
            root,
            disk,
            shape,
            network: settings.warm_up.network.clone(),
            env: settings.env.clone(),
            run_as: settings.run_as.clone(),
            volume: None,
            drives: Vec::new(),
        };
        let sandbox = self.factory.boot(caller, spec).await?;

        // These leave the shell in memory, and find a user or a directory that the image lacks. It may have no shell.
        let trial = Exec { cmd: Some("true".into()), timeout_seconds: Some(60), ..Exec::default() };
        for command in [as_root(["sh", "-c", bakes::WARM_UP]), trial] {
            if let Err(error) = sandbox.run(command, &|_| {}).await
                && error.code != Code::CommandNotFound
            {
                return Err(error);
            }
        }

        warm_up::run(&sandbox, &settings.warm_up, log).await?;
        sandbox.save(self.saver.clone()).await
    }

    /// Bakes a version of a template in one more shape, and adds the bake to the catalog.
    async fn add_bake(&self, caller: &Caller, version: &Item, hold: &Arc<Hold>, shape: Shape) -> Result<Saved> {
        let blueprint = version.built()?;
        let plan = &blueprint.settings.warm_up;
        let command_seconds = plan.steps.len() as u64 * plan.step_seconds + plan.ready_seconds;
        let limit = BAKE_TIMEOUT + Duration::from_secs(command_seconds);

        let purpose = new_id("bake");
        let outcome = tokio::time::timeout(limit, self.bake(caller, &purpose, blueprint, hold, shape, &|_| {})).await;
        let outcome = outcome.unwrap_or_else(|_| Err(Code::Timeout.with(format!("it took more than {limit:?}"))));
        self.factory.close(&purpose, Reason::BuildEnded).await;
        let baked = outcome.describe("cannot bake the template")?;

        let id = version.id.clone();
        let allowance = self.capacity.allowance(&caller.on_behalf_of(&version.owner));
        let basis = self.images.bakes.basis();
        let contents = baked.contents.clone();
        let added = baked.added;
        self.host.ledger.write("bake", move |db| Catalog::add_bake(db, &id, allowance, basis, contents, added)).await?;
        Ok(Saved { is_fresh: true, ..Saved::new(baked.contents.clone(), baked.share()) })
    }
}
