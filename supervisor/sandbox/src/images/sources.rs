//! Starting a sandbox's machine: what it is made from, and what its guest is told.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use mayfly_catalog::{Contents, Environment, Opened};
use mayfly_chunks::{Digest, Hold};
use mayfly_protocol::{Identity, Request, Volume};
use mayfly_types::{Code, Mount, OrgId, Sandbox, Shape, random_bytes};
use mayfly_util::blocking;
use mayfly_util::failpoint;
use tokio_util::sync::CancellationToken;

use crate::machine::job::{self, Job};
use crate::machine::plan::{Backing, Files, Machine, Plan, Recipe, unless_cancelled};
use crate::db::sandboxes::Origin;
use crate::service::front::Sandboxes;
use crate::machine::quiesce::{run, with_time};
use crate::model::trace::Trace;

/// For a guest's first answer, on a host that may be starting hundreds at once.
const TIMEOUT: Duration = Duration::from_secs(120);

/// A saved guest whose files are held, and whether its memory is left behind.
#[derive(Clone)]
pub struct Saved {
    pub contents: Arc<Contents>,
    pub hold: Arc<Hold>,
    pub cold: bool,
    /// Whether it was baked just now.
    pub is_fresh: bool,
}

impl Sandboxes {
    pub(crate) fn origin(&self, boot: [Digest; 3], memory: Option<Digest>) -> Origin {
        let software = self.platform.software.clone();
        let accelerator = self.platform.accelerator;
        Origin { boot, memory, software, accelerator, is_stored: self.built_in.is_stored(boot[0]) }
    }

    /// With the files of the store that it goes on needing. A cold boot keeps its root, and has this host's kernel.
    pub(crate) fn origin_of(&self, Saved { contents, cold, .. }: &Saved) -> (Origin, Vec<Digest>) {
        let [root, ..] = contents.boot;
        let [_, kernel, initramfs] = self.built_in.base.digests;
        match cold {
            true => {
                let guest = self.built_in.base.stored().into_iter().flat_map(|_| [kernel, initramfs]);
                (self.origin([root, kernel, initramfs], None), guest.chain([root]).collect())
            }
            false => {
                (self.origin(contents.boot, Some(contents.memory)), [&contents.boot[..], &[contents.memory]].concat())
            }
        }
    }

    /// `what` is named in the refusal, and `instead` says how to ask for a cold boot.
    pub(crate) fn require_resumable(&self, contents: &Contents, what: &str, instead: &str) -> mayfly_types::Result<()> {
        contents.platform.obstacle(&self.platform).map_or(Ok(()), |why| Err(cannot_resume(what, &why, instead)))
    }

    /// Verified, and unpacked if the cache does not have them.
    pub(crate) async fn unpack(&self, saved: &Saved) -> Result<Files> {
        let boot = self.origin_of(saved).0.boot;
        let built_in = self.built_in.clone();
        let Saved { contents, hold, cold, .. } = saved.clone();
        blocking(move || {
            let image = |file| built_in.image_of(file).map_or_else(|| hold.image(file), Ok);
            let resume =
                (!cold).then(|| anyhow::Ok([image(contents.memory)?, image(contents.devices)?])).transpose()?;
            let copies = contents.volumes.iter().map(|volume| volume.copy.map(image).transpose());
            anyhow::Ok(Files {
                boot: [image(boot[0])?, image(boot[1])?, image(boot[2])?],
                disk: Some(image(contents.disk)?),
                resume,
                copies: copies.collect::<Result<_, _>>()?,
                drives: Vec::new(),
            })
        })
        .await
    }

    /// Gives the machine, which has not run yet if it is a restore, and the volumes that its guest is to mount.
    pub(crate) async fn make(
        &self,
        org: &OrgId,
        sandbox: &Sandbox,
        plan: &Plan,
        files: Files,
        cancel: &CancellationToken,
        trace: &mut Trace,
    ) -> Result<(Arc<Machine>, Vec<Volume>)> {
        let mut backings = Vec::new();
        let mut volumes = Vec::new();
        for (index, Mount { name, path, read_only, .. }) in sandbox.volumes.iter().cloned().enumerate() {
            let (backing, grow_to, is_routine) = match files.copies.get(index).cloned().flatten() {
                Some(image) => (Backing::Copy(image), None, files.resume.is_some()),
                None => {
                    if read_only {
                        self.mend(org, &name, cancel).await.with_context(|| format!("cannot mend volume {name:?}"))?;
                    }
                    let Opened { file, grow_to, is_routine, .. } =
                        unless_cancelled(cancel, self.host.catalog.open_volume(org, &name, !read_only)).await?;
                    (Backing::Attached(file), grow_to.map(|size| size.bytes().0), is_routine)
                }
            };
            backings.push((backing, read_only));
            volumes.push(Volume { path, read_only, grow_to, is_routine });
        }
        backings.extend(files.drives.iter().map(|(file, read_only)| (Backing::Scratch(file.clone()), *read_only)));
        let shape = sandbox.shape;
        let accelerator = self.platform.accelerator;
        let rules = sandbox.network.rules()?;
        let recipe = Recipe { files, shape, accelerator, rules, volumes: backings, in_memory: sandbox.in_memory };
        Ok((Arc::new(plan.make(&self.host, recipe, cancel, trace).await?), volumes))
    }

    /// A reader cannot replay the journal that a writer's crash left, so a machine of the host's own does.
    async fn mend(&self, org: &OrgId, name: &str, cancel: &CancellationToken) -> Result<()> {
        let catalog = &self.host.catalog;
        let _turn = unless_cancelled(cancel, async { Ok(catalog.mending_turn(org, name).await) }).await?;
        if !unless_cancelled(cancel, catalog.open_volume(org, name, false)).await?.needs_replay {
            return Ok(());
        }
        let (bake, _) = unless_cancelled(cancel, self.bakes.get(self.built_in.base.clone(), Shape::default())).await?;
        let Opened { file, .. } = unless_cancelled(cancel, catalog.open_volume(org, name, true)).await?;
        let job = Job::new("mend", bake.files.clone(), Shape::default(), self.platform.accelerator, TIMEOUT);
        let replay = async |machine: Machine| {
            let volumes = vec![Volume { path: "/mnt".into(), read_only: false, grow_to: None, is_routine: false }];
            let unix_nanos = self.host.now().as_nanosecond().try_into()?;
            unless_cancelled(cancel, machine.ask(&Request::Resume { unix_nanos, volumes }, TIMEOUT)).await?;
            unless_cancelled(cancel, machine.flush()).await
        };
        job::run(&self.host, job.with_volume(file), cancel, replay).await
    }

    /// Sets a guest running as a sandbox of its own.
    pub(crate) async fn identify(
        &self,
        machine: &Machine,
        sandbox: &Sandbox,
        environment: Environment,
        volumes: Vec<Volume>,
    ) -> Result<()> {
        let env = self.name(machine, sandbox.id.to_string(), environment, volumes).await?;
        crate::machine::interpreter::introduce(machine, sandbox, &env).await;
        Ok(())
    }

    /// Sets a guest running under a new identity, and gives the variables that it has.
    pub(crate) async fn name(
        &self,
        machine: &Machine,
        hostname: String,
        environment: Environment,
        volumes: Vec<Volume>,
    ) -> Result<BTreeMap<String, String>> {
        run(&*machine.vm, &volumes).await?;
        failpoint::step("identify").await?;
        let identity = &Identity {
            hostname,
            machine_id: random_bytes(),
            boot_id: random_bytes(),
            seed: random_bytes(),
            unix_nanos: 0,
            env: self.host.site.env.clone().into_iter().chain(environment.variables).collect(),
            volumes,
        };
        let send = |unix_nanos| async move {
            machine.insist(&Request::Identify(Identity { unix_nanos, ..identity.clone() }), TIMEOUT).await.map(drop)
        };
        with_time(&self.host.clock, send).await?;
        Ok(identity.env.clone())
    }
}

pub fn cannot_resume(what: &str, why: &str, instead: &str) -> mayfly_types::Error {
    let choice = format!("{instead} to boot it from its disk, without the programs that were running");
    Code::CannotResume.with(format!("this host cannot resume {what}: {why}; {choice}"))
}
