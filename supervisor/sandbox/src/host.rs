//! Everything on this host that machines are made from.

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use jiff::Timestamp;
use mayfly_ledger::Ledger;
use mayfly_ledger::resource::{self, Kinds};
use mayfly_net::Network;
use mayfly_store::Store;
use mayfly_types::InstanceId;
use mayfly_types::config::Config;
use mayfly_vmm::Driver;
use mayfly_vmm::cgroup::Cgroups;
use mayfly_vmm::launcher::Launcher;
use mayfly_vmm::qemu::Qemu;

use crate::paths::{self, Directories, Disks};

/// The wall clock.
pub type Clock = Arc<dyn Fn() -> Timestamp + Send + Sync>;

pub struct Host {
    pub(crate) config: Config,
    pub(crate) ledger: Ledger,
    pub(crate) store: Arc<Store>,
    pub(crate) network: Arc<Network>,
    pub(crate) cgroups: Arc<Cgroups>,
    pub(crate) launcher: Arc<Launcher>,
    pub(crate) driver: Arc<dyn Driver>,
    pub(crate) kinds: Kinds,
    /// Changes when the host reboots.
    pub(crate) boot_id: String,
    /// Bakes and probes that are under way. Open rows of any other holder that is no sandbox are left over.
    pub(crate) jobs: Mutex<HashSet<String>>,
    clock: Clock,
}

impl Host {
    pub async fn open(config: Config, instance: &InstanceId, ledger: Ledger, clock: Clock) -> Result<Arc<Self>> {
        let qemu = Qemu::find(&config)?;
        let launcher = Arc::new(Launcher::new(instance, config.uid_base, qemu.program())?);
        let cgroups = Arc::new(Cgroups::detect(instance)?);
        let store = Arc::new(Store::open(&config.data_dir.join("store/system"))?);
        let machines = config.data_dir.join(paths::MACHINES);
        std::fs::create_dir_all(&machines).with_context(|| format!("cannot create {machines:?}"))?;

        let open = ledger.read(resource::all_open).await?;
        let slots = open.iter().filter(|row| row.resource.kind == mayfly_net::KIND).map(|row| &*row.resource.name);
        let network = Network::open(&config, instance, &ledger, &slots.collect::<Vec<_>>()).await?;
        let kinds = Kinds(vec![
            launcher.clone(),
            cgroups.clone(),
            network.clone(),
            Arc::new(Disks(config.data_dir.clone())),
            Arc::new(Directories(config.data_dir.clone())),
        ]);
        let boot_id = procfs::sys::kernel::random::boot_id().context("cannot read the host's boot id")?;
        let (driver, jobs) = (Arc::new(qemu), Mutex::default());
        Ok(Arc::new(Self { config, ledger, store, network, cgroups, launcher, driver, kinds, boot_id, jobs, clock }))
    }

    /// In whole milliseconds, as the ledger keeps it.
    pub fn now(&self) -> Timestamp {
        let now = (self.clock)();
        Timestamp::from_millisecond(now.as_millisecond()).unwrap_or(now)
    }

    /// Where a directory or disk resource is.
    pub(crate) fn path(&self, resource: &resource::Resource) -> PathBuf {
        self.config.data_dir.join(&resource.name)
    }

    /// Gives up what the supervisor holds for itself. Running machines keep what they need.
    pub async fn close(&self) -> Result<()> {
        self.network.close().await
    }
}

/// Runs blocking work off the async threads.
pub(crate) async fn blocking<T, E>(work: impl FnOnce() -> Result<T, E> + Send + 'static) -> Result<T>
where
    T: Send + 'static,
    E: Into<anyhow::Error> + Send + 'static,
{
    tokio::task::spawn_blocking(work).await?.map_err(Into::into)
}
