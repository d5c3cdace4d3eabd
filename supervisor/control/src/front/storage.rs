//! Finds the host of a new sandbox's volumes and its database. Volumes on several hosts are brought together.

use mayfly_fleet::protocol::changes::Kind;
use mayfly_tenancy::Caller;
use mayfly_types::{Code, Error, Result, limits};

use crate::db::directory::Located;
use crate::front::finding;
use crate::model::host::Host;
use crate::operations::{moves, volumes};
use crate::state::control::Control;

/// The names of what a sandbox is to have.
#[derive(Default)]
pub struct Storage {
    pub volumes: Vec<String>,
    pub database: Option<String>,
}

impl Storage {
    /// Finds those things that the caller may use. A host words the refusal of the others.
    async fn find(&self, control: &Control, caller: &Caller) -> Result<Vec<Located>> {
        limits::at_most("volumes", self.volumes.len(), limits::VOLUMES_PER_SANDBOX, "entries")?;
        let mut found: Vec<Located> = Vec::new();
        if let Some(name) = &self.database {
            found.extend(finding::find(control, caller, Kind::Database, name).await?);
        }
        for name in &self.volumes {
            let Some(volume) = finding::find(control, caller, Kind::Volume, name).await? else { continue };
            if found.iter().all(|other| other.id != volume.id) {
                found.push(moves::reach(control, volume).await?);
            }
        }
        Ok(found)
    }

    /// Gives the one host that has all of it, ready for use, or `None` if the sandbox needs none.
    pub async fn gather(&self, control: &Control, caller: &Caller) -> Result<Option<Host>> {
        let mut needed = self.find(control, caller).await?;
        // What cannot move decides on the host. Otherwise the largest volume does, unless its host is being drained.
        needed.sort_by_key(|thing| (!thing.is_detached, !is_draining(thing), thing.stored));
        let Some(mut anchor) = needed.pop() else { return Ok(None) };
        if anchor.is_detached && is_draining(&anchor) {
            anchor = volumes::bring(control, anchor.clone(), None).await?.unwrap_or(anchor);
        }
        let Some(host) = anchor.host.clone() else { return Ok(None) };
        host.require_reachable()?;

        let is_elsewhere = |thing: &Located| thing.host.as_ref().is_some_and(|own| own.id != host.id);
        if let Some(fixed) = needed.iter().find(|thing| is_elsewhere(thing) && !thing.is_detached) {
            return Err(apart(
                fixed,
                &host,
                "neither can move, since a database never does and a volume only when detached",
            ));
        }
        for mut thing in needed {
            if is_elsewhere(&thing) {
                let no_room = apart(&thing, &host, "that host is not open, or has no room for it");
                thing = volumes::bring(control, thing, Some(&host)).await?.ok_or(no_room)?;
            }
            volumes::make_usable(control, &thing).await?;
        }
        volumes::make_usable(control, &anchor).await?;
        Ok(Some(host))
    }
}

fn is_draining(thing: &Located) -> bool {
    thing.host.as_ref().is_some_and(|host| host.is_draining)
}

fn apart(thing: &Located, host: &Host, why: &str) -> Error {
    let name = thing.name.as_ref().unwrap_or(&thing.id);
    let own = thing.host.as_ref().map_or("", |own| &own.name);
    Code::Conflict
        .with(format!("{name:?} is on host {own}, and the sandbox's other storage is on {}: {why}", host.name))
}
