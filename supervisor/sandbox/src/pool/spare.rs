//! A spare: a machine that is made ahead of its create, and waits with its processors stopped.
//!
//! Until it is claimed it is a job of the host's own, so it is billed to nobody, and after a crash it is released as
//! any other job is.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use mayfly_catalog::Environment;
use mayfly_protocol::{Command, Program};
use mayfly_types::config::Pooling;
use mayfly_types::{Describe, OrgId, Result, Sandbox, Shape};
use tokio_util::sync::CancellationToken;

use crate::host::context::Host;
use crate::images::bakes::Bake;
use crate::images::built_in::Template;
use crate::images::library::Images;
use crate::images::saved::Saved;
use crate::machine::cancel::unless_cancelled;
use crate::machine::job::{self, RecordedJob};
use crate::machine::plan::Plan;
use crate::machine::recipe::Recipe;
use crate::machine::{Machine, meter};
use crate::model::record::Origin;
use crate::model::trace::Trace;

/// A spare that hangs while it is made must not hold up the other pools.
const MAKE_TIMEOUT: Duration = Duration::from_secs(120);
const HOSTNAME: &str = "spare";

#[derive(Clone)]
enum Source {
    BuiltIn(Arc<Template>),
    /// The bake of an organization's template.
    Own(Saved),
}

/// What a pool's machines are made from.
#[derive(Clone)]
pub struct Pattern {
    /// Two patterns with the same key give the same machine.
    pub key: String,
    /// The organization that may use the pool, or the system if every organization may.
    pub org: OrgId,
    pub template: String,
    /// The version of the template, if it is an organization's.
    pub digest: Option<String>,
    pub shape: Shape,
    source: Source,
}

impl Pattern {
    /// Gives the pattern of the spares that could serve a sandbox of a built-in template, if any could.
    pub fn of_built_in(sandbox: &Sandbox, template: &Arc<Template>) -> Option<Self> {
        Self::new(sandbox, template.name, OrgId::system(), Source::BuiltIn(template.clone()))
    }

    /// Gives the pattern of the spares that could serve a sandbox from a saved guest. Only templates have pools.
    pub fn of_saved(sandbox: &Sandbox, org: &OrgId, saved: &Saved) -> Option<Self> {
        if sandbox.template_digest.is_none() || saved.cold {
            return None;
        }
        let name = format!("{org} {}", saved.contents.memory);
        Self::new(sandbox, &name, org.clone(), Source::Own(saved.clone()))
    }

    fn new(sandbox: &Sandbox, name: &str, org: OrgId, source: Source) -> Option<Self> {
        // A VMM is given its drives when it starts.
        if sandbox.in_memory || !sandbox.volumes.is_empty() {
            return None;
        }
        Some(Self {
            key: format!("{name} {:?}", sandbox.shape),
            org,
            template: sandbox.template.clone(),
            digest: sandbox.template_digest.clone(),
            shape: sandbox.shape,
            source,
        })
    }
}

/// A machine that waits for a create. It must be either claimed or released.
pub struct Spare {
    /// The name under which the ledger has its resources.
    pub holder: String,
    pub plan: Plan,
    pub machine: Arc<Machine>,
    pub origin: Origin,
    pub made_at: Timestamp,
    /// The bake must stay in the store until a sandbox's record names it.
    _bake: Option<Arc<Bake>>,
}

impl Spare {
    /// Makes a spare. If this fails, all that it had made is released.
    pub async fn make(
        host: &Arc<Host>,
        images: &Images,
        pattern: &Pattern,
        cancel: &CancellationToken,
    ) -> Result<Self> {
        let (files, origin, bake) = match &pattern.source {
            Source::Own(saved) => {
                let files = unless_cancelled(cancel, images.unpack(saved)).await?;
                (files, images.origin_of(saved), None)
            }
            Source::BuiltIn(template) => {
                let bake = unless_cancelled(cancel, images.bakes.get(template.clone(), pattern.shape)).await?.bake;
                (bake.files.clone(), images.origin(template.digests, Some(bake.memory)), Some(bake))
            }
        };
        let recipe = Recipe::new(files, pattern.shape, images.platform.accelerator);
        // An organization's programs run only in its sandboxes.
        let warms_up = host.config.pool == Pooling::Warm && matches!(pattern.source, Source::BuiltIn(_));

        let RecordedJob { holder, plan } = job::record(host, "spare").await?;
        match start_in_time(host, &plan, recipe, warms_up, cancel.child_token()).await {
            Ok(machine) => Ok(Self { holder, plan, machine, origin, made_at: host.now(), _bake: bake }),
            Err(error) => {
                job::release(host, &holder).await;
                Err(error)
            }
        }
    }
}

/// Starts a spare's machine. One that takes too long is cancelled and waited for, so that nothing is still being made
/// when it is released.
async fn start_in_time(
    host: &Arc<Host>,
    plan: &Plan,
    recipe: Recipe,
    warms_up: bool,
    cancel: CancellationToken,
) -> Result<Arc<Machine>> {
    let mut starting = std::pin::pin!(async {
        let machine = plan.make(host, recipe, &cancel, &mut Trace::default()).await?;
        if warms_up {
            unless_cancelled(&cancel, warm_up(host, &machine)).await?;
        }
        anyhow::Ok(Arc::new(machine))
    });

    tokio::select! {
        started = &mut starting => Ok(started?),
        () = tokio::time::sleep(MAKE_TIMEOUT) => {
            cancel.cancel();
            starting.await.describe("it hangs")
        }
    }
}

/// Does what every sandbox does, so that those pages are mapped, and under emulation that code is translated.
async fn warm_up(host: &Host, machine: &Machine) -> anyhow::Result<()> {
    // A sandbox comes after an earlier identity and an earlier command, as only the second round does.
    for _ in 0..2 {
        machine.set_identity(host, HOSTNAME.into(), Environment::default(), Vec::new()).await?;
        machine.run_command(Command { hold: true, ..Command::new(Program::Shell("echo ready".into())) }).await?;
    }
    if let Err(error) = meter::read_guest(machine, host.now()).await {
        tracing::debug!("a spare is slow to give its figures: {error:#}");
    }
    machine.processors.park().await
}
