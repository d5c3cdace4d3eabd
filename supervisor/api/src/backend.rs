//! What the API is a front for.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use axum::http::{HeaderMap, header};
use mayfly_broker::Broker;
use mayfly_databases::{Databases, Listener};
use mayfly_e2b::E2b;
use mayfly_identity::Identities;
use mayfly_interfaces::{HostAdmin, Interfaces, ResourceRecords};
use mayfly_ledger::Ledger;
use mayfly_preview::Previews;
use mayfly_runs::Runs;
use mayfly_templates::Templates;
use mayfly_tenancy::Tenancy;
use mayfly_types::{Code, Result};
use mayfly_util::Clock;

/// All that needs a host on which sandboxes can run.
pub struct Services {
    /// Whatever runs the sandboxes.
    pub host: Interfaces,
    pub builds: Arc<Templates>,
    pub broker: Arc<Broker>,
    pub runs: Arc<Runs>,
    pub e2b: E2b,
    pub identities: Arc<Identities>,
    pub databases: Arc<Databases>,
}

/// The state of every route. All but `services` works even when no sandbox can be created.
pub struct Backend {
    pub ledger: Ledger,
    pub records: Arc<dyn ResourceRecords>,
    pub tenancy: Arc<Tenancy>,
    pub previews: Previews,
    /// Serves the clients that speak PostgreSQL's protocol.
    pub database_listener: Listener,
    pub clock: Clock,
    /// Set once sandboxes can be created, or it is known why they cannot.
    pub services: OnceLock<Result<Arc<Services>>>,
    pub public_url: Option<String>,
    /// On an appliance, the file whose key the console shows.
    pub console_key: Option<PathBuf>,
}

/// Gives the host and the port by which a client has reached the API.
pub(crate) fn host_of(headers: &HeaderMap) -> &str {
    let host = headers.get(header::HOST).and_then(|host| host.to_str().ok());
    host.filter(|host| host.chars().all(|c| c.is_ascii_alphanumeric() || "_.-:[]".contains(c))).unwrap_or("localhost")
}

impl Backend {
    pub(crate) fn services(&self) -> Result<Arc<Services>> {
        self.services.get().cloned().ok_or_else(|| Code::NotReady.with("the supervisor is still starting"))?
    }

    pub(crate) fn identities(&self) -> Result<Arc<Identities>> {
        Ok(self.services()?.identities.clone())
    }

    /// The API's own URL as this client knows it, with no final slash.
    pub(crate) fn origin(&self, headers: &HeaderMap) -> String {
        let host = host_of(headers);
        let scheme = if self.previews.is_secure(headers) { "https" } else { "http" };
        self.public_url.as_ref().map_or_else(|| format!("{scheme}://{host}"), |url| url.trim_end_matches('/').into())
    }

    pub(crate) fn admin(&self) -> Result<Arc<dyn HostAdmin>> {
        Ok(self.services()?.host.admin.clone())
    }
}
