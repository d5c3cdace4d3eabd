//! The /v1 HTTP API. It translates and holds no state of its own.

mod agent;
mod appliance;
mod archives;
mod auth;
mod disposal;
mod divert;
mod environments;
mod exec;
mod extract;
mod files;
mod form;
mod gateway;
mod host;
mod logs;
mod mcp;
mod oauth;
mod ports;
mod processes;
mod repl;
mod reply;
mod reports;
mod routes;
mod runs;
mod sandboxes;
mod server;
mod snapshots;
mod sse;
mod states;
mod store;
mod supplies;
mod templates;
mod tenancy;
mod text;
mod tied;
mod volumes;
mod workflows;

use std::sync::{Arc, OnceLock};

use mayfly_broker::Broker;
use mayfly_runs::Runs;
use mayfly_sandbox::Sandboxes;
use mayfly_templates::Templates;
use mayfly_tenancy::Tenancy;
use mayfly_types::{Code, Result};

pub use gateway::GuestGateway;
pub use routes::openapi;
pub use server::serve;

/// All that needs a host on which sandboxes can run.
pub struct Services {
    pub sandboxes: Arc<Sandboxes>,
    pub templates: Arc<Templates>,
    pub broker: Arc<Broker>,
    pub runs: Arc<Runs>,
    pub e2b: mayfly_e2b::E2b,
}

/// What the API is a front for.
pub struct Backend {
    pub ledger: mayfly_ledger::Ledger,
    pub tenancy: Arc<Tenancy>,
    pub previews: mayfly_preview::Previews,
    /// Set once sandboxes can be created, or it is known why they cannot.
    pub services: OnceLock<Result<Arc<Services>>>,
    pub public_url: Option<String>,
    /// On an appliance, the file whose key the console shows.
    pub console_key: Option<std::path::PathBuf>,
}

impl Backend {
    fn services(&self) -> Result<Arc<Services>> {
        self.services.get().cloned().ok_or_else(|| Code::NotReady.with("the supervisor is still starting"))?
    }

    fn sandboxes(&self) -> Result<Arc<Sandboxes>> {
        Ok(self.services()?.sandboxes.clone())
    }

    fn templates(&self) -> Result<Arc<Templates>> {
        Ok(self.services()?.templates.clone())
    }
}
