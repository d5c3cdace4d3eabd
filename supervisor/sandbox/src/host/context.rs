//! Everything on this host that machines are made from.

use std::collections::HashSet;
use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, OnceLock};

use anyhow::{Context, Result};
use jiff::Timestamp;

use mayfly_catalog::{Catalog, Parts};
use mayfly_chunks::{Digest, Root};
use mayfly_ledger::Ledger;
use mayfly_ledger::resource::{self, Kinds};
use mayfly_ledger::vault::Vault;
use mayfly_net::{NameServers, Network};
use mayfly_outbound::{Lookup, Outbound, SystemLookup};
use mayfly_tenancy::SandboxKeys;
use mayfly_types::config::Config;
use mayfly_types::{DEFAULT_TEMPLATE, InstanceId, OrgId};
use mayfly_util::Clock;
use mayfly_vmm::Driver;
use mayfly_vmm::enclosure::Enclosures;
use mayfly_vmm::launcher::Launcher;

use crate::host::external::Externals;
use crate::host::paths::{self, Directories, Disks};
use crate::host::site::{self, Site};
use crate::images::bakes as bake;
use crate::db::sandboxes as records;

/// The name servers that the operator configured, for the supervisor's own calls.
struct ConfiguredLookup(NameServers);

#[async_trait::async_trait]
impl Lookup for ConfiguredLookup {
    async fn addresses(&self, name: &str) -> Result<Vec<IpAddr>> {
        Ok(self.0.addresses(name).await?.into_iter().map(IpAddr::V4).collect())
    }
}

pub struct Host {
    pub config: Arc<Config>,
    pub ledger: Ledger,
    pub vault: Vault,
    pub outbound: Arc<Outbound>,
    pub(crate) site: Site,
    pub catalog: Arc<Catalog>,
    /// Those of the built-in template that are in the store.
    pub(crate) template_files: Arc<OnceLock<Vec<Digest>>>,
    pub(crate) network: Arc<Network>,
    pub(crate) enclosures: Enclosures,
    pub(crate) launcher: Arc<Launcher>,
    pub(crate) driver: Arc<dyn Driver>,
    pub(crate) kinds: Kinds,
    /// Changes when the host reboots.
    pub(crate) boot_id: String,
    /// Bakes, probes and spares that are running or being released. Open rows of any other holder that is no sandbox are left over.
    pub(crate) jobs: Mutex<HashSet<String>>,
    pub clock: Clock,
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
        let site = Site::new(&config, authorities, outbound.proxy_for_guests())?;
        let driver = mayfly_vmm::find(&config)?;
        let launcher = Arc::new(Launcher::new(instance, config.uid_base, &*driver)?);
        let enclosures = Enclosures::open(config.launcher, instance, launcher.uids()).await?;
        let config = Arc::new(config);
        let template_files = Arc::<OnceLock<Vec<Digest>>>::default();
        let built_in = template_files.clone();
        let system_roots = Box::new(move |db: &_| {
            let files = built_in.get().cloned().unwrap_or_default();
            let origins = records::origins(db, !files.is_empty())?;
            let template = Root { name: DEFAULT_TEMPLATE.into(), scope: OrgId::system(), files, is_remote: false };
            Ok([vec![template], bake::roots(db)?, origins].concat())
        });
        let parts = Parts {
            config: config.clone(),
            ledger: ledger.clone(),
            vault: vault.clone(),
            clock: clock.clone(),
            system_roots,
        };
        let catalog = Catalog::open(parts, instance, &outbound).await?;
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
        kinds.0.extend(catalog.kinds().0);
        let boot_id = procfs::sys::kernel::random::boot_id().context("cannot read the host's boot id")?;
        let jobs = Mutex::default();
        Ok(Arc::new(Self {
            config,
            ledger,
            vault,
            outbound,
            site,
            catalog,
            template_files,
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

    /// Where a directory or disk resource is.
    pub(crate) fn path(&self, resource: &resource::Resource) -> PathBuf {
        self.config.data_dir.join(&resource.name)
    }

    /// Gives up what the supervisor holds for itself. Running machines keep what they need.
    pub async fn close(&self) -> Result<()> {
        self.network.close().await
    }
}
