//! A spare: a machine that is made ahead of its create, and waits with its processors stopped.
//!
//! Until it is claimed it is a job of the host's own, so it is billed to nobody and a crash disposes of it as of any other.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use jiff::Timestamp;
use mayfly_protocol::Program;
use mayfly_types::config::Pooling;
use mayfly_types::{EgressRules, OrgId, Shape};
use tokio_util::sync::CancellationToken;

use crate::images::bakes::{self, Bake};
use crate::images::built_in::Template;
use crate::lifecycle::create::{Order, Start};
use crate::machine::plan::{Machine, Plan, Recipe, unless_cancelled};
use crate::db::sandboxes::Origin;
use crate::service::front::Sandboxes;
use crate::images::sources::Saved;
use crate::model::trace::Trace;
use crate::machine::job;
use crate::machine::meter;

/// One that hangs must not hold up the other pools.
const TIMEOUT: Duration = Duration::from_secs(120);
const HOSTNAME: &str = "spare";

#[derive(Clone)]
enum Source {
    BuiltIn(Arc<Template>),
    Own(Saved),
}

/// What a pool's machines are made from.
#[derive(Clone)]
pub struct Pattern {
    /// Two patterns with the same key give the same machine.
    pub key: String,
    /// The system's, if every organization may use it.
    pub org: OrgId,
    pub template: String,
    /// Of an organization's template.
    pub digest: Option<String>,
    pub shape: Shape,
    source: Source,
}

impl Pattern {
    /// `None` unless a spare could serve it. Volumes are given to a VMM when it starts.
    pub fn of(Order { caller, sandbox, start, .. }: &Order) -> Option<Self> {
        let (org, key, source) = match start {
            _ if sandbox.in_memory || !sandbox.volumes.is_empty() => return None,
            Start::Bake(template) => (OrgId::system(), template.name.into(), Source::BuiltIn(template.clone())),
            Start::Saved(saved) if sandbox.template_digest.is_some() && !saved.cold => {
                let key = format!("{} {}", caller.org.id, saved.contents.memory);
                (caller.org.id.clone(), key, Source::Own(saved.clone()))
            }
            _ => return None,
        };
        let template = sandbox.template.clone();
        let shape = sandbox.shape;
        Some(Self {
            key: format!("{key} {shape:?}"),
            org,
            template,
            digest: sandbox.template_digest.clone(),
            shape,
            source,
        })
    }
}

pub struct Spare {
    /// Its name in the ledger.
    pub holder: String,
    pub plan: Plan,
    pub machine: Arc<Machine>,
    pub origin: Origin,
    pub made_at: Timestamp,
    /// It must stay in the store until a sandbox's record names it.
    _bake: Option<Arc<Bake>>,
}

impl Sandboxes {
    pub(crate) async fn make_spare(&self, pattern: &Pattern, cancel: &CancellationToken) -> Result<Spare> {
        let host = &self.host;
        let shape = pattern.shape;
        let (files, origin, _bake) = match &pattern.source {
            Source::Own(saved) => (unless_cancelled(cancel, self.unpack(saved)).await?, self.origin_of(saved).0, None),
            Source::BuiltIn(template) => {
                let (bake, _) = unless_cancelled(cancel, self.bakes.get(template.clone(), shape)).await?;
                (bake.files.clone(), self.origin(template.digests, Some(bake.memory)), Some(bake))
            }
        };
        let accelerator = self.platform.accelerator;
        let rules = EgressRules::default();
        let recipe = Recipe { files, shape, accelerator, rules, volumes: Vec::new(), in_memory: false };
        let (holder, plan) = job::record(host, "spare").await?;
        let cancel = &cancel.child_token();
        let timer = tokio::time::sleep(TIMEOUT);
        let mut made = std::pin::pin!(async {
            let machine = plan.make(host, recipe, cancel, &mut Trace::default()).await?;
            // An organization's programs run only in its sandboxes.
            if host.config.pool == Pooling::Warm && matches!(pattern.source, Source::BuiltIn(_)) {
                unless_cancelled(cancel, self.rehearse(&machine)).await?;
            }
            anyhow::Ok(Arc::new(machine))
        });
        let made = tokio::select! {
            made = &mut made => made,
            () = timer => {
                cancel.cancel();
                made.await.context("it hangs")
            }
        };
        match made {
            Ok(machine) => Ok(Spare { holder, plan: plan.clone(), machine, origin, made_at: host.now(), _bake }),
            Err(error) => {
                job::release(host, &holder).await;
                Err(error)
            }
        }
    }

    /// Does what every sandbox does, so that those pages are mapped, and under emulation that code is translated.
    async fn rehearse(&self, machine: &Machine) -> Result<()> {
        self.name(machine, HOSTNAME.into(), Default::default(), Vec::new()).await?;
        bake::run(machine, Program::Shell("true".into())).await?;
        if let Err(error) = meter::read_guest(machine, self.host.now()).await {
            tracing::debug!("a spare is slow to give its figures: {error:#}");
        }
        machine.vm.park().await
    }
}
