//! Everything on this host that machines are made from.

use std::collections::HashSet;
use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use jiff::Timestamp;

use mayfly_ledger::resource::{self, Kinds};
use mayfly_ledger::vault::Vault;
use mayfly_ledger::{Clock, Ledger};
use mayfly_net::{NameServers, Network};
use mayfly_outbound::{Lookup, Outbound, SystemLookup};
use mayfly_store::Store;
use mayfly_tenancy::SandboxKeys;
use mayfly_types::InstanceId;
use mayfly_types::config::Config;
use mayfly_vmm::Driver;
use mayfly_vmm::enclosure::Enclosures;
use mayfly_vmm::launcher::Launcher;
use mayfly_vmm::qemu::Qemu;

use crate::external::Externals;
use crate::paths::{self, Directories, Disks};
use crate::site::{self, Site};

/// The name servers that the operator configured, for the supervisor's own calls.
struct ConfiguredLookup(NameServers);

#[async_trait::async_trait]
impl Lookup for ConfiguredLookup {
    async fn addresses(&self, name: &str) -> Result<Vec<IpAddr>> {
        Ok(self.0.addresses(name).await?.into_iter().map(IpAddr::V4).collect())
    }
}

pub struct Host {
    pub(crate) config: Arc<Config>,
    pub(crate) ledger: Ledger,
    pub(crate) vault: Vault,
    pub(crate) outbound: Arc<Outbound>,
    pub(crate) site: Site,
    pub(crate) store: Arc<Store>,
    pub(crate) network: Arc<Network>,
    pub(crate) enclosures: Enclosures,
    pub(crate) launcher: Arc<Launcher>,
    pub(crate) driver: Arc<dyn Driver>,
    pub(crate) kinds: Kinds,
    /// Changes when the host reboots.
    pub(crate) boot_id: String,
    /// Bakes and probes that are running or being released. Open rows of any other holder that is no sandbox are left over.
    pub(crate) jobs: Mutex<HashSet<String>>,
    clock: Clock,
}

impl Host {
    pub async fn open(
        config: Config,
        instance: &InstanceId,
        ledger: Ledger,
        vault: Vault,
        clock: Clock,
    ) -> Result<Arc<Self>> {
        let lookup: Arc<dyn Lookup> = match config.dns.is_empty() && config.dns_search.is_empty() {
            true => Arc::new(SystemLookup),
            false => Arc::new(ConfiguredLookup(NameServers::new(&config)?)),
        };
        let authorities = site::authorities(&config)?;
        let outbound = Arc::new(Outbound::new(&config, authorities.as_deref(), lookup)?);
        let site = Site::new(&config, authorities, outbound.proxy_for_guests());
        let qemu = Qemu::find(&config)?;
        let launcher = Arc::new(Launcher::new(instance, config.uid_base, qemu.program())?);
        let enclosures = Enclosures::open(config.launcher, instance, launcher.uids()).await?;
        let store = Arc::new(Store::open(&config.data_dir.join("store/system"))?);
        let machines = config.data_dir.join(paths::MACHINES);
        std::fs::create_dir_all(&machines).with_context(|| format!("cannot create {machines:?}"))?;

        let open = ledger.read(resource::all_open).await?;
        let slots_in_use = open.iter().any(|row| row.resource.kind == mayfly_net::KIND);
        let network = Network::open(&config, instance, &ledger, slots_in_use).await?;
        // In the order of release.
        let mut kinds = Kinds(vec![Arc::new(SandboxKeys(ledger.clone())), launcher.clone()]);
        kinds.0.extend(enclosures.kinds());
        kinds.0.extend::<[Arc<dyn resource::Kind>; 4]>([
            network.clone(),
            Arc::new(Disks(config.data_dir.clone())),
            Arc::new(Directories(config.data_dir.clone())),
            Arc::new(Externals { ledger: ledger.clone(), vault: vault.clone(), outbound: outbound.clone() }),
        ]);
        let boot_id = procfs::sys::kernel::random::boot_id().context("cannot read the host's boot id")?;
        let (config, driver, jobs) = (Arc::new(config), Arc::new(qemu), Mutex::default());
        Ok(Arc::new(Self {
            config,
            ledger,
            vault,
            outbound,
            site,
            store,
            network,
            enclosures,
            launcher,
            driver,
            kinds,
            boot_id,
            jobs,
            clock,
        }))
    }

    pub fn now(&self) -> Timestamp {
        (self.clock)()
    }

    /// Until an appliance's boot is marked good, the version before may come back, and need all that it left.
    pub(crate) fn may_delete(&self) -> bool {
        !self.config.appliance || std::path::Path::new(mayfly_types::appliance::BOOT_IS_GOOD).exists()
    }

    /// For what must not be lost to a reboot.
    pub(crate) fn require_durable(&self, what: &str) -> mayfly_types::Result<()> {
        if self.config.volatile {
            let why = format!("this host keeps its data in memory, so it cannot keep {what}: give it a data disk");
            return Err(mayfly_types::Code::Unsupported.with(why));
        }
        Ok(())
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
