//! Starts the services that need a host on which sandboxes can run, and hands each what it needs.

use std::sync::Arc;

use anyhow::Result;
use mayfly_api::{GuestGateway, Services};
use mayfly_broker::{Broker, BrokerParts};
use mayfly_databases::{DatabaseKinds, Databases, DatabasesParts};
use mayfly_e2b::E2b;
use mayfly_identity::{Identities, IdentitiesParts};
use mayfly_interfaces::Interfaces;
use mayfly_runs::{Runs, RunsParts};
use mayfly_sandbox::{HostParts, OpenedHost, Sandboxes};
use mayfly_templates::Templates;
use mayfly_tenancy::Tenancy;
use tokio_util::sync::CancellationToken;

/// The services of a supervisor that has started.
pub struct Started {
    pub sandboxes: Arc<Sandboxes>,
    /// What the API calls.
    pub services: Arc<Services>,
}

pub fn open_databases(
    parts: &HostParts,
    opened: &OpenedHost,
    tenancy: &Arc<Tenancy>,
    sandboxes: &Arc<Sandboxes>,
) -> Arc<Databases> {
    Databases::new(DatabasesParts {
        config: parts.config.clone(),
        ledger: parts.ledger.clone(),
        vault: parts.vault.clone(),
        clock: parts.clock.clone(),
        tenancy: tenancy.clone(),
        catalog: opened.catalog.clone(),
        sandboxes: sandboxes.clone(),
    })
}

impl Started {
    /// Adopts what the last supervisor left, starts each service after those that it uses, and opens the gateway.
    pub async fn start(
        parts: &HostParts,
        opened: &OpenedHost,
        tenancy: &Arc<Tenancy>,
        database_kinds: &DatabaseKinds,
        stop: &CancellationToken,
    ) -> Result<Self> {
        let HostParts { config, ledger, vault, clock, .. } = parts;
        let OpenedHost { host, outbound, catalog } = opened;
        let sandboxes = Sandboxes::start(host.clone(), stop).await?;
        let databases = open_databases(parts, opened, tenancy, &sandboxes);
        database_kinds.bind(&databases);

        let templates = Templates::open(mayfly_templates::Dependencies {
            sandboxes: sandboxes.clone(),
            tenancy: tenancy.clone(),
            catalog: catalog.clone(),
            config: config.clone(),
            ledger: ledger.clone(),
            vault: vault.clone(),
            outbound: outbound.clone(),
            clock: clock.clone(),
        })
        .await?;

        let broker = Broker::from_parts(BrokerParts {
            config: config.clone(),
            ledger: ledger.clone(),
            vault: vault.clone(),
            clock: clock.clone(),
            outbound: outbound.clone(),
            sandboxes: sandboxes.clone(),
        });

        let interfaces = Interfaces::local(sandboxes.clone(), catalog.clone());
        let e2b = E2b::open(mayfly_e2b::Dependencies {
            host: interfaces.clone(),
            builds: templates.clone(),
            broker: broker.clone(),
            tenancy: tenancy.clone(),
            config: config.clone(),
            vault: vault.clone(),
            clock: clock.clone(),
        });

        let runs = Runs::open(RunsParts {
            config: config.clone(),
            ledger: ledger.clone(),
            vault: vault.clone(),
            clock: clock.clone(),
            outbound: outbound.clone(),
            catalog: catalog.clone(),
            sandboxes: sandboxes.clone(),
            tenancy: tenancy.clone(),
            broker: broker.clone(),
        })
        .await?;

        let identities = Arc::new(Identities::new(IdentitiesParts {
            ledger: ledger.clone(),
            vault: vault.clone(),
            clock: clock.clone(),
            outbound: outbound.clone(),
            tenancy: tenancy.clone(),
        }));

        databases.serve().await;
        let services =
            Arc::new(Services { host: interfaces, builds: templates, broker, runs, e2b, identities, databases });
        sandboxes.open_gateway(Arc::new(GuestGateway::new(&services)));
        Ok(Self { sandboxes, services })
    }

    /// Ends runs, builds and databases first, because they dispose of their sandboxes as they end.
    pub async fn stop(&self) -> Result<()> {
        tokio::join!(self.services.runs.stop(), self.services.builds.stop(), self.services.databases.stop());
        Ok(self.sandboxes.stop().await?)
    }
}
