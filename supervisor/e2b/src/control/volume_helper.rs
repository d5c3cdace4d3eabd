//! The way to a volume's files. The host mounts none, so it is through a sandbox that has the volume.
//!
//! If none has, one is made: a volume helper. It is a sandbox like any other, which idles out soon after the last call.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::Duration;

use mayfly_interfaces::Access;
use mayfly_protocol::Place;
use mayfly_tenancy::{Caller, IdempotencyKey};
use mayfly_types::{
    AttachVolume, Code, CreateSandbox, Egress, NetworkPolicy, Result, Sandbox, Snapshots, Status, limits,
};
use mayfly_util::KeyedGuard;
use tokio::time::{Instant, sleep};

use crate::control::auth::Who;
use crate::state::core::Core;

const LABEL: &str = "mayfly.porter";
const IDLE_SECONDS: u64 = 10;
/// How long to wait for a helper to finish its calls, or to be gone.
const TIMEOUT: Duration = Duration::from_secs(20);
const POLL: Duration = Duration::from_millis(50);

pub fn is_helper(sandbox: &Sandbox) -> bool {
    sandbox.lease.is_none() && sandbox.metadata.contains_key(LABEL)
}

impl Core {
    async fn lock_volume(&self, caller: &Caller, volume: &str) -> KeyedGuard {
        self.lock_per_volume.lock(&format!("{} {volume}", caller.org.id)).await
    }

    async fn holders(&self, caller: &Caller, volume: &str) -> Result<Vec<Sandbox>> {
        let mut holders = Vec::new();
        for id in self.host.volumes.get(caller, volume.into()).await?.attached_to {
            match self.host.sandboxes.get(caller, &id).await {
                Err(error) if error.code == Code::NotFound => {}
                found => holders.push(found?),
            }
        }
        Ok(holders)
    }

    async fn start_helper(&self, caller: &Caller, volume: &str) -> Result<Sandbox> {
        let request = CreateSandbox {
            metadata: [(LABEL.into(), volume.into())].into(),
            ttl_seconds: Some(IDLE_SECONDS),
            network: Some(NetworkPolicy { egress: Egress::None, allow: Vec::new() }),
            volumes: vec![AttachVolume { name: volume.into(), ..AttachVolume::default() }],
            ..CreateSandbox::default()
        };
        self.host.sandboxes.create(caller, request, IdempotencyKey::default()).await
    }

    /// Gives a way into a sandbox that has the volume, and where the volume is mounted there.
    pub async fn reach(&self, caller: &Caller, volume: &str) -> Result<(Access, Place)> {
        let _guard = self.lock_volume(caller, volume).await;
        let deadline = Instant::now() + TIMEOUT;
        loop {
            let holders = self.holders(caller, volume).await?;
            let holder = match holders.iter().find(|holder| holder.status == Status::Running).or(holders.first()) {
                Some(holder) => holder.clone(),
                None => self.start_helper(caller, volume).await?,
            };
            if matches!(holder.status, Status::Paused | Status::Hibernated) {
                return Err(
                    Code::Conflict.with(format!("sandbox {} has the volume and is paused: resume it first", holder.id))
                );
            }
            let mount = holder.volumes.iter().find(|mount| mount.name == volume && !mount.copy);
            let is_inside =
                |path: &str| mount.is_some_and(|own| path != own.path && Path::new(path).starts_with(&own.path));
            if let Some(inner) = holder.volumes.iter().find(|other| is_inside(&other.path)) {
                let id = &holder.id;
                let name = &inner.name;
                return Err(
                    Code::Conflict.with(format!("sandbox {id} has the volume {name:?} mounted inside this one"))
                );
            }
            match (self.host.guests.access(caller, &holder.id).await, mount) {
                (Ok(access), Some(mount)) => return Ok((access, Place::Within(mount.path.clone()))),
                (Err(error), _) if Instant::now() > deadline => return Err(Code::Conflict.with(error)),
                (Err(error), _) if !matches!(error.code, Code::NotFound | Code::SandboxEnded | Code::Conflict) => {
                    return Err(error);
                }
                (Err(_), _) => sleep(POLL).await,
                (Ok(_), None) => {
                    return Err(Code::Internal.with(format!("sandbox {} has not mounted the volume", holder.id)));
                }
            }
        }
    }
}

impl Who {
    /// Frees volumes of their helpers. No new helper starts until the guards are dropped.
    pub async fn destroy_volume_helpers(&self, volumes: BTreeSet<String>) -> Result<Vec<KeyedGuard>> {
        limits::at_most("volumeMounts", volumes.len(), limits::VOLUMES_PER_SANDBOX, "entries")?;
        let Self { core, caller, .. } = self;
        let mut guards = Vec::new();
        for volume in &volumes {
            guards.push(core.lock_volume(caller, volume).await);
            for helper in core.holders(caller, volume).await?.iter().filter(|holder| is_helper(holder)) {
                let deadline = Instant::now() + TIMEOUT;
                while core.host.leases.is_busy(&helper.id) {
                    if Instant::now() > deadline {
                        return Err(
                            Code::Conflict.with(format!("a file of volume {volume:?} is still being transferred"))
                        );
                    }
                    sleep(POLL).await;
                }
                core.host.sandboxes.destroy(caller, &helper.id, Snapshots::Keep).await?;
            }
        }
        Ok(guards)
    }
}
