//! Starts the services that need a host on which sandboxes can run, and hands each what it needs.

use std::sync::Arc;

use anyhow::Result;
use mayfly_api::{GuestGateway, Services};
use mayfly_broker::{Broker, BrokerParts};
use mayfly_e2b::E2b;
use mayfly_runs::{Runs, RunsParts};
use mayfly_sandbox::{Host, Sandboxes};
use mayfly_templates::Templates;
use mayfly_tenancy::Tenancy;
use tokio_util::sync::CancellationToken;

/// The services of a supervisor that has started.
pub struct Started {
    pub sandboxes: Arc<Sandboxes>,
    /// What the API calls.
    pub services: Arc<Services>,
}

impl Started {
    /// Adopts what the last supervisor left, starts each service after those that it uses, and opens the gateway.
    pub async fn start(host: &Arc<Host>, tenancy: &Arc<Tenancy>, stop: &CancellationToken) -> Result<Self> {
        let sandboxes = Sandboxes::start(host.clone(), stop).await?;

        let templates = Templates::open(mayfly_templates::Dependencies {
            sandboxes: sandboxes.clone(),
            tenancy: tenancy.clone(),
            catalog: host.catalog.clone(),
            config: host.config.clone(),
            ledger: host.ledger.clone(),
            vault: host.vault.clone(),
            outbound: host.outbound.clone(),
            clock: host.clock.clone(),
        })
        .await?;

        let broker = Broker::from_parts(BrokerParts {
            ledger: host.ledger.clone(),
            vault: host.vault.clone(),
            clock: host.clock.clone(),
            outbound: host.outbound.clone(),
            sandboxes: sandboxes.clone(),
        });

        let e2b = E2b::open(mayfly_e2b::Dependencies {
            sandboxes: sandboxes.clone(),
            templates: templates.clone(),
            tenancy: tenancy.clone(),
            catalog: host.catalog.clone(),
            config: host.config.clone(),
            vault: host.vault.clone(),
            clock: host.clock.clone(),
        });

        let runs = Runs::open(RunsParts {
            config: host.config.clone(),
            ledger: host.ledger.clone(),
            vault: host.vault.clone(),
            clock: host.clock.clone(),
            outbound: host.outbound.clone(),
            catalog: host.catalog.clone(),
            sandboxes: sandboxes.clone(),
            tenancy: tenancy.clone(),
            broker: broker.clone(),
        })
        .await?;

        let services = Arc::new(Services { sandboxes: sandboxes.clone(), templates, broker, runs, e2b });
        sandboxes.open_gateway(Arc::new(GuestGateway::new(&services)));
        Ok(Self { sandboxes, services })
    }

    /// Ends runs and builds first, because they dispose of their sandboxes as they end.
    pub async fn stop(&self) -> Result<()> {
        tokio::join!(self.services.runs.stop(), self.services.templates.stop());
        self.sandboxes.stop().await
    }
}
