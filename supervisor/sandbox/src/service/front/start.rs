//! Puts the parts of the service together, and takes over what an earlier supervisor left.

use std::sync::{Arc, OnceLock};

use mayfly_types::Result;
use mayfly_util::KeyedMutex;
use tokio_util::sync::CancellationToken;

use crate::host::capacity::Capacity;
use crate::host::context::Host;
use crate::host::stats::Stats;
use crate::host::tasks::Tasks;
use crate::images::library::Images;
use crate::instance::driver::DriverContext;
use crate::instance::registry::Registry;
use crate::pool::first_bakes::FirstBakes;
use crate::pool::minimums::Minimums;
use crate::pool::pools::Pools;
use crate::service::front::Sandboxes;
use crate::service::internal::baker::TemplateBaker;
use crate::service::internal::factory::InternalSandboxFactory;
use crate::service::lifecycle::admission::Admitter;
use crate::service::lifecycle::claim::SpareClaimer;
use crate::service::lifecycle::create::Creator;
use crate::service::lifecycle::destroy::Destroyer;
use crate::service::lifecycle::external::ExternalResources;
use crate::service::lifecycle::forks::Forks;
use crate::service::lifecycle::hibernate::Hibernator;
use crate::service::lifecycle::recovery::Recovery;
use crate::service::lifecycle::saver::Saver;
use crate::service::lifecycle::snapshots::SnapshotTaker;
use crate::service::lifecycle::transitions::HostTransitions;
use crate::service::lifecycle::wake::Waker;
use crate::service::orders::Orders;
use crate::service::queries::directory::Directory;
use crate::service::queries::receipts::Receipts;
use crate::service::templates::Templates;
use crate::service::upkeep::context::{Upkeep, UpkeepParts};
use crate::service::upkeep::meter::Meter;

impl Sandboxes {
    /// Returns once `base` can be created, and every sandbox that an earlier supervisor left has a state driver again.
    pub async fn start(host: Arc<Host>, interrupted: &CancellationToken) -> Result<Arc<Self>> {
        let shared = Shared::open(host, interrupted).await?;
        let drivers = shared.driver_context();
        let recovery =
            Recovery { host: &shared.host, tasks: &shared.tasks, capacity: &shared.capacity, drivers: &drivers };
        recovery.run().await?;

        let sandboxes = shared.into_front(drivers);
        sandboxes.upkeep.tidy_at_start().await?;
        sandboxes.pools.start();
        sandboxes.upkeep.start_rounds().await?;
        let first_bakes = FirstBakes {
            host: sandboxes.host.clone(),
            capacity: sandboxes.capacity.clone(),
            images: sandboxes.images.clone(),
            pools: sandboxes.pools.clone(),
        };
        first_bakes.start(&sandboxes.tasks);
        let minimums =
            Minimums { host: sandboxes.host.clone(), images: sandboxes.images.clone(), pools: sandboxes.pools.clone() };
        minimums.start(&sandboxes.tasks)?;
        Ok(Arc::new(sandboxes))
    }
}

/// The state that the parts of the service share. Each part is handed only what it uses of this.
struct Shared {
    host: Arc<Host>,
    tasks: Tasks,
    stats: Arc<Stats>,
    capacity: Arc<Capacity>,
    images: Arc<Images>,
    registry: Arc<Registry>,
    pools: Arc<Pools>,
    saver: Arc<Saver>,
}

impl Shared {
    async fn open(host: Arc<Host>, interrupted: &CancellationToken) -> Result<Self> {
        let tasks = Tasks::default();
        let images = Images::open(host.clone(), tasks.clone(), interrupted).await?;
        let capacity = Arc::new(Capacity::open(host.clone()).await?);
        let pools = Arc::new(Pools::new(host.clone(), capacity.clone(), images.clone(), tasks.clone()));
        let processors = std::thread::available_parallelism()?.get();
        let saver = Arc::new(Saver::new(host.clone(), images.clone(), processors));
        Ok(Self { host, tasks, stats: Arc::default(), capacity, images, registry: Arc::default(), pools, saver })
    }

    fn admitter(&self) -> Admitter {
        Admitter { host: self.host.clone(), capacity: self.capacity.clone(), pools: self.pools.clone() }
    }

    fn receipts(&self) -> Receipts {
        Receipts::new(self.host.ledger.clone(), self.registry.clone(), self.host.clock.clone())
    }

    fn directory(&self) -> Directory {
        Directory::new(self.host.clone(), self.registry.clone(), self.receipts())
    }

    fn driver_context(&self) -> Arc<DriverContext> {
        let hibernator = Hibernator {
            host: self.host.clone(),
            capacity: self.capacity.clone(),
            images: self.images.clone(),
            saver: self.saver.clone(),
        };
        let waker = Waker {
            host: self.host.clone(),
            tasks: self.tasks.clone(),
            images: self.images.clone(),
            admitter: self.admitter(),
        };
        Arc::new(DriverContext {
            host: self.host.clone(),
            registry: self.registry.clone(),
            stats: self.stats.clone(),
            transitions: Arc::new(HostTransitions { host: self.host.clone(), hibernator, waker }),
            stopping: self.tasks.stopping().clone(),
        })
    }

    fn creator(&self, drivers: Arc<DriverContext>) -> Arc<Creator> {
        let spares = SpareClaimer {
            host: self.host.clone(),
            capacity: self.capacity.clone(),
            images: self.images.clone(),
            pools: self.pools.clone(),
        };
        Arc::new(Creator {
            host: self.host.clone(),
            tasks: self.tasks.clone(),
            stats: self.stats.clone(),
            images: self.images.clone(),
            pools: self.pools.clone(),
            spares,
            drivers,
            databases: OnceLock::new(),
        })
    }

    fn upkeep(&self, meter: Arc<Meter>) -> Arc<Upkeep> {
        Arc::new(Upkeep::new(UpkeepParts {
            host: self.host.clone(),
            tasks: self.tasks.clone(),
            stats: self.stats.clone(),
            capacity: self.capacity.clone(),
            registry: self.registry.clone(),
            pools: self.pools.clone(),
            images: self.images.clone(),
            meter,
        }))
    }

    fn forks(&self, creator: Arc<Creator>) -> Arc<Forks> {
        Arc::new(Forks {
            host: self.host.clone(),
            images: self.images.clone(),
            registry: self.registry.clone(),
            directory: self.directory(),
            admitter: self.admitter(),
            saver: self.saver.clone(),
            creator,
        })
    }

    fn snapshot_taker(&self) -> Arc<SnapshotTaker> {
        Arc::new(SnapshotTaker {
            host: self.host.clone(),
            capacity: self.capacity.clone(),
            images: self.images.clone(),
            saver: self.saver.clone(),
            directory: self.directory(),
        })
    }

    fn internal_factory(&self, creator: Arc<Creator>) -> Arc<InternalSandboxFactory> {
        Arc::new(InternalSandboxFactory {
            host: self.host.clone(),
            images: self.images.clone(),
            registry: self.registry.clone(),
            admitter: self.admitter(),
            creator,
        })
    }

    fn baker(&self, factory: Arc<InternalSandboxFactory>) -> Arc<TemplateBaker> {
        Arc::new(TemplateBaker {
            host: self.host.clone(),
            capacity: self.capacity.clone(),
            images: self.images.clone(),
            saver: self.saver.clone(),
            factory,
            baking: KeyedMutex::default(),
        })
    }

    fn into_front(self, drivers: Arc<DriverContext>) -> Sandboxes {
        let meter = Arc::new(Meter::new(self.host.clone(), self.registry.clone()));
        let upkeep = self.upkeep(meter.clone());
        let creator = self.creator(drivers);
        let internal = self.internal_factory(creator.clone());
        let baker = self.baker(internal.clone());

        Sandboxes {
            directory: self.directory(),
            receipts: self.receipts(),
            orders: Orders {
                host: self.host.clone(),
                images: self.images.clone(),
                admitter: self.admitter(),
                baker: baker.clone(),
            },
            destroyer: Destroyer {
                ledger: self.host.ledger.clone(),
                directory: self.directory(),
                receipts: self.receipts(),
                upkeep: upkeep.clone(),
            },
            forks: self.forks(creator.clone()),
            snapshot_taker: self.snapshot_taker(),
            external: ExternalResources {
                host: self.host.clone(),
                registry: self.registry.clone(),
                directory: self.directory(),
            },
            templates: Templates {
                host: self.host.clone(),
                images: self.images.clone(),
                pools: self.pools.clone(),
                upkeep: upkeep.clone(),
            },
            creator,
            internal,
            baker,
            meter,
            upkeep,
            host: self.host,
            images: self.images,
            registry: self.registry,
            tasks: self.tasks,
            stats: self.stats,
            capacity: self.capacity,
            pools: self.pools,
        }
    }
}
