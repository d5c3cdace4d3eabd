//! Opens the host: finds its VMM, and opens its cgroups, catalog and network.

use std::net::IpAddr;
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result};
use mayfly_catalog::{Catalog, FleetBucket, Parts};
use mayfly_chunks::{Digest, Root};
use mayfly_ledger::resource::{self, Kind, Kinds};
use mayfly_ledger::vault::Vault;
use mayfly_ledger::{Connection, Ledger};
use mayfly_net::{NameServers, Network};
use mayfly_outbound::{Lookup, Outbound, SystemLookup};
use mayfly_tenancy::SandboxKeys;
use mayfly_types::config::Config;
use mayfly_types::{DEFAULT_TEMPLATE, InstanceId, OrgId};
use mayfly_util::Clock;
use mayfly_vmm::enclosure::Enclosures;
use mayfly_vmm::launcher::Launcher;

use crate::db::{bakes, sandboxes};
use crate::host::context::{ActiveJobs, Host};
use crate::host::external::ExternalKind;
use crate::host::fleet::Fleet;
use crate::host::paths::{self, Directories, Disks};
use crate::host::pressure::PressureWatch;
use crate::host::site::{self, Site};

/// What a host is opened with.
#[derive(Clone)]
pub struct HostParts {
    pub config: Arc<Config>,
    pub instance: InstanceId,
    pub ledger: Ledger,
    pub vault: Vault,
    pub clock: Clock,
    /// The kinds of resource that sandboxes get from the services that are built on them.
    pub kinds: Vec<Arc<dyn Kind>>,
    /// This is set on a host that has joined a fleet.
    pub fleet: Option<Arc<dyn Fleet>>,
    /// This is set on such a host too.
    pub fleet_bucket: Option<Arc<dyn FleetBucket>>,
}

/// An open host, and the parts of it that the other services are handed.
pub struct OpenedHost {
    pub host: Arc<Host>,
    pub outbound: Arc<Outbound>,
    pub catalog: Arc<Catalog>,
}

/// Opens the host without starting or adopting any machine. [`Host::close`] must follow.
pub async fn open_host(parts: HostParts) -> Result<OpenedHost> {
    let HostParts { config, instance, ledger, vault, clock, mut kinds, fleet, fleet_bucket } = parts;
    let lookup = lookup(&config)?;
    let authorities = site::authorities(&config)?;
    let outbound = Arc::new(Outbound::new(&config, authorities.as_deref(), lookup)?);
    let site = Site::new(&config, authorities, outbound.proxy_for_guests())?;

    let vmm = mayfly_vmm::find(&config)?;
    let launcher = Arc::new(Launcher::new(&instance, config.uid_base, &*vmm)?);
    let enclosures = Enclosures::open(config.launcher, &instance, launcher.uids()).await?;

    let template_files = Arc::<OnceLock<Vec<Digest>>>::default();
    let machines = config.data_dir.join(paths::MACHINES);
    std::fs::create_dir_all(&machines).with_context(|| format!("cannot create {machines:?}"))?;
    let catalog_parts = Parts {
        machines,
        fleet_bucket,
        config: config.clone(),
        ledger: ledger.clone(),
        vault: vault.clone(),
        clock: clock.clone(),
        system_roots: Box::new({
            let template_files = template_files.clone();
            move |db| system_roots(db, &template_files)
        }),
    };
    let catalog = Catalog::open(catalog_parts, &instance, &outbound).await?;

    let disk_pressure = Arc::new(PressureWatch::start(catalog.disk.clone())?);

    let open = ledger.read(resource::all_open).await?;
    let slots_in_use = open.iter().any(|row| row.resource.kind == mayfly_net::KIND);
    let network = Network::open(&config, &instance, &ledger, slots_in_use).await?;

    // A repair removes orphans in this order, so dependents come first. Recorded resources are released newest first.
    kinds.push(Arc::new(SandboxKeys(ledger.clone())));
    kinds.push(launcher.clone());
    kinds.extend(enclosures.kinds());
    kinds.push(network.clone());
    kinds.push(Arc::new(Disks(config.data_dir.clone())));
    kinds.push(Arc::new(Directories(config.data_dir.clone())));
    kinds.push(Arc::new(ExternalKind { ledger: ledger.clone(), vault: vault.clone(), outbound: outbound.clone() }));
    kinds.extend(catalog.kinds().0);

    let boot_id = procfs::sys::kernel::random::boot_id().context("cannot read the host's boot id")?;
    let host = Host {
        config,
        ledger,
        vault,
        outbound: outbound.clone(),
        catalog: catalog.clone(),
        disk_pressure,
        clock,
        site,
        template_files,
        network,
        enclosures,
        launcher,
        vmm,
        kinds: Kinds(kinds),
        boot_id,
        jobs: ActiveJobs::default(),
        fleet,
    };
    Ok(OpenedHost { host: Arc::new(host), outbound, catalog })
}

/// Opens the client for outside calls of a process that runs no sandboxes.
pub fn open_outbound(config: &Config) -> Result<Outbound> {
    Outbound::new(config, site::authorities(config)?.as_deref(), lookup(config)?)
}

/// Gives the files that the store must keep although the catalog does not list them.
fn system_roots(db: &Connection, template_files: &OnceLock<Vec<Digest>>) -> mayfly_ledger::Result<Vec<Root>> {
    let files = template_files.get().cloned().unwrap_or_default();
    let stores_kernel = !files.is_empty();

    let mut roots = vec![Root { name: DEFAULT_TEMPLATE.into(), scope: OrgId::system(), files, is_remote: false }];
    roots.extend(bakes::roots(db)?);
    roots.extend(sandboxes::roots(db, stores_kernel)?);
    Ok(roots)
}

/// Chooses how the supervisor's own calls look up names.
fn lookup(config: &Config) -> Result<Arc<dyn Lookup>> {
    if config.dns.is_empty() && config.dns_search.is_empty() {
        return Ok(Arc::new(SystemLookup));
    }
    Ok(Arc::new(ConfiguredLookup(NameServers::new(config)?)))
}

/// Looks up names with the name servers that the operator configured.
struct ConfiguredLookup(NameServers);

#[async_trait::async_trait]
impl Lookup for ConfiguredLookup {
    async fn addresses(&self, name: &str) -> Result<Vec<IpAddr>> {
        let addresses = self.0.addresses(name).await?;
        Ok(addresses.into_iter().map(IpAddr::V4).collect())
    }
}
