//! [`E2b`], which sends each request to the control plane or to the envd proxy.

use std::sync::Arc;

use axum::Router;
use axum::extract::Request;
use axum::response::{IntoResponse, Response};
use mayfly_broker::Broker;
use mayfly_interfaces::Interfaces;
use mayfly_ledger::vault::Vault;
use mayfly_preview::Previews;
use mayfly_templates::Templates;
use mayfly_tenancy::Tenancy;
use mayfly_types::config::Config;
use mayfly_util::{BoundedQueue, Clock, KeyedMutex};
use tower_service::Service;

use crate::control::routes;
use crate::envd::proxy;
use crate::envd::visitor::FileQuery;
use crate::state::core::{Core, WAITING_SEARCHES};
use crate::state::drafts::Drafts;
use crate::state::tokens;
use crate::wire::reply;
use axum::http::Uri;
use mayfly_types::SandboxId;

/// The services that [`E2b`] is made from.
pub struct Dependencies {
    pub host: Interfaces,
    pub builds: Arc<Templates>,
    pub broker: Arc<Broker>,
    pub tenancy: Arc<Tenancy>,
    pub config: Arc<Config>,
    /// The keys that sign tokens are derived from it.
    pub vault: Vault,
    pub clock: Clock,
}

pub struct E2b {
    core: Arc<Core>,
    control: Router,
}

/// Whether a request that is not for a preview's host is one of an E2B SDK's.
pub fn is_addressed(request: &Request) -> bool {
    proxy::is_addressed(request) || routes::has(request.uri().path())
}

impl E2b {
    pub fn open(dependencies: Dependencies) -> Self {
        let Dependencies { host, builds, broker, tenancy, config, vault, clock } = dependencies;
        let previews = Previews::new(&config, &vault, clock.clone());
        let tokens = tokens::Tokens::new(vault.derive("e2b tokens"));
        let core = Arc::new(Core {
            host,
            builds,
            broker,
            tenancy,
            clock,
            previews,
            tokens,
            drafts: Drafts::default(),
            lock_per_volume: KeyedMutex::default(),
            signer_searches: BoundedQueue::new(1, WAITING_SEARCHES),
        });
        Self { control: routes::router(core.clone()), core }
    }

    /// Tells whether a request for a preview's host must go through [`Self::serve`], and not straight to the preview.
    pub fn intercepts(&self, target: &mayfly_preview::Target, request: &Request) -> bool {
        target.port == proxy::ENVD_PORT
            || proxy::names_sandbox(request)
            || self.core.host.leases.is_leased(&target.sandbox)
            || proxy::has_token(&self.core, &target.sandbox, request.headers())
    }

    /// Finds the sandbox on this host that a signed URL is for.
    pub async fn signed_sandbox(&self, is_read: bool, uri: &Uri) -> mayfly_types::Result<Option<SandboxId>> {
        let query: FileQuery = reply::query(uri)?;
        let Some(signature) = query.signature.clone() else { return Ok(None) };
        let claim = query.claim(if is_read { "read" } else { "write" })?;
        let signer = self.core.search_for_signer(claim, signature).await?;
        Ok(signer.map(|(sandbox, _)| sandbox))
    }

    pub async fn serve(&self, request: Request) -> Response {
        match self.core.previews.target(request.headers()) {
            None if !proxy::is_addressed(&request) => self.control.clone().call(request).await.into_response(),
            target => proxy::serve(&self.core, target, request).await,
        }
    }
}
