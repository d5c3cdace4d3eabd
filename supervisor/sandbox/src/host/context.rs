//! Everything on this host that machines are made from.

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, OnceLock};

use jiff::Timestamp;
use mayfly_catalog::{Catalog, Environment};
use mayfly_chunks::Digest;
use mayfly_ledger::Ledger;
use mayfly_ledger::resource::{self, Kinds, Left, Resource};
use mayfly_ledger::vault::Vault;
use mayfly_net::Network;
use mayfly_outbound::Outbound;
use mayfly_types::config::Config;
use mayfly_types::{Code, Result, SandboxId};
use mayfly_util::{Clock, lock};
use mayfly_vmm::Driver;
use mayfly_vmm::enclosure::Enclosures;
use mayfly_vmm::launcher::Launcher;

use crate::db::sandboxes::{self, SandboxRow};
use crate::db::secrets;
use crate::host::fleet::Fleet;
use crate::host::pressure::PressureWatch;
use crate::host::site::Site;
use crate::model::record::Record;

/// The ledger, the store, the network and the VMM of this host. [`open_host`](crate::open_host) makes one.
pub struct Host {
    pub(crate) config: Arc<Config>,
    pub(crate) ledger: Ledger,
    pub(crate) vault: Vault,
    pub(crate) outbound: Arc<Outbound>,
    pub(crate) catalog: Arc<Catalog>,
    pub(crate) disk_pressure: Arc<PressureWatch>,
    pub(crate) clock: Clock,
    pub(crate) site: Site,
    /// The files of the default template that are in the store, once that template has been opened.
    pub(crate) template_files: Arc<OnceLock<Vec<Digest>>>,
    pub(crate) network: Arc<Network>,
    pub(crate) enclosures: Enclosures,
    pub(crate) launcher: Arc<Launcher>,
    pub(crate) vmm: Arc<dyn Driver>,
    /// Every kind of resource, in the order in which orphans are removed.
    pub(crate) kinds: Kinds,
    /// This changes when the host reboots.
    pub(crate) boot_id: String,
    pub(crate) jobs: ActiveJobs,
    pub(crate) fleet: Option<Arc<dyn Fleet>>,
}

impl Host {
    pub(crate) fn now(&self) -> Timestamp {
        (self.clock)()
    }

    /// Gives up what the supervisor holds for itself. Running machines keep what they need.
    pub async fn close(&self) -> anyhow::Result<()> {
        self.network.close().await
    }

    /// Gives the path of a directory or disk resource.
    pub(crate) fn path(&self, resource: &Resource) -> PathBuf {
        self.config.data_dir.join(&resource.name)
    }

    /// Reads a sandbox's row from the ledger.
    pub(crate) async fn sandbox_row(&self, id: &SandboxId) -> Result<Option<SandboxRow>> {
        let id = id.clone();
        Ok(self.ledger.read(move |db| sandboxes::find(db, &id)).await?)
    }

    /// Unseals a sandbox's variables and secrets.
    pub(crate) async fn environment_of(&self, record: &Record) -> Result<Environment> {
        let vault = self.vault.clone();
        let record = record.clone();
        Ok(self.ledger.read(move |db| secrets::open(db, &vault, &record)).await?)
    }

    /// Releases the resources that a holder which lives on has finished with. The error names those that survive.
    pub(crate) async fn release_retired(&self, holder: &str) -> Result<()> {
        let left = self.kinds.release_retired(&self.ledger, holder, || self.now()).await?;
        if left == Left::Nothing {
            return Ok(());
        }

        let holder = holder.to_owned();
        let mut survivors = Vec::new();
        for row in self.ledger.read(move |db| resource::retired(db, &holder)).await? {
            let cause = row.error.unwrap_or_default();
            survivors.push(format!("{} {}: {cause}", row.resource.kind, row.resource.name));
        }
        Err(Code::Draining.with(survivors.join("; ")))
    }
}

/// The holders of the bakes, probes and spares that are running or being released.
///
/// The open rows of any other holder that is no sandbox are left over.
#[derive(Default)]
pub struct ActiveJobs(Mutex<HashSet<String>>);

impl ActiveJobs {
    /// Marks a holder as active, and tells whether it was not so already.
    pub fn insert(&self, holder: &str) -> bool {
        lock(&self.0).insert(holder.to_owned())
    }

    pub fn remove(&self, holder: &str) {
        lock(&self.0).remove(holder);
    }
}
