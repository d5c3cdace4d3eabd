//! What the E2B SDKs speak, translated to the same sandbox core as /v1.
//!
//! It has two sides. The control plane (`routes`) takes an API key. The other (`door`) is what E2B serves from inside a
//! sandbox: here the supervisor serves it, so its tokens never reach a guest.

mod auth;
mod builds;
mod connect;
mod door;
mod filesystem;
mod listing;
mod network;
mod porter;
mod process;
mod recipe;
mod reply;
mod routes;
mod sandboxes;
mod snapshots;
mod templates;
mod tokens;
mod transfer;
mod view;
mod volume_content;
mod volumes;

use std::sync::Arc;

use axum::Router;
use axum::extract::Request;
use axum::response::{IntoResponse, Response};
use mayfly_catalog::Catalog;
use mayfly_ledger::vault::Vault;
use mayfly_preview::Previews;
use mayfly_sandbox::Sandboxes;
use mayfly_templates::Templates;
use mayfly_tenancy::Tenancy;
use mayfly_types::config::Config;
use mayfly_util::{Clock, KeyedMutex};
use tower_service::Service;

pub use auth::api_key;
pub use reply::Failure;

/// The SDKs decide by this what they may ask for.
const ENVD_VERSION: &str = "0.6.4";
/// Unless the template has one of its own.
const DEFAULT_USER: &str = "user";

struct Core {
    sandboxes: Arc<Sandboxes>,
    templates: Arc<Templates>,
    tenancy: Arc<Tenancy>,
    catalog: Arc<Catalog>,
    clock: Clock,
    previews: Previews,
    tokens: tokens::Tokens,
    drafts: builds::Drafts,
    /// One for each volume.
    porters: KeyedMutex,
}

impl Core {
    fn now(&self) -> jiff::Timestamp {
        (self.clock)()
    }
}

/// The services that [`E2b`] is made from.
pub struct Dependencies {
    pub sandboxes: Arc<Sandboxes>,
    pub templates: Arc<Templates>,
    pub tenancy: Arc<Tenancy>,
    pub catalog: Arc<Catalog>,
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
    door::is_addressed(request) || routes::has(request.uri().path())
}

impl E2b {
    pub fn open(dependencies: Dependencies) -> Self {
        let Dependencies { sandboxes, templates, tenancy, catalog, config, vault, clock } = dependencies;
        let previews = Previews::new(&config, &vault, clock.clone());
        let tokens = tokens::Tokens::new(vault.derive("e2b tokens"));
        let (drafts, porters) = Default::default();
        let core = Arc::new(Core { sandboxes, templates, tenancy, catalog, clock, previews, tokens, drafts, porters });
        Self { control: routes::router(core.clone()), core }
    }

    /// Whether a request for this preview is one for `serve`.
    pub fn stands_before(&self, target: &mayfly_preview::Target, request: &Request) -> bool {
        target.port == door::ENVD_PORT
            || door::names_sandbox(request)
            || self.core.sandboxes.is_leased(&target.sandbox)
            || door::has_token(&self.core, &target.sandbox, request.headers())
    }

    pub async fn serve(&self, request: Request) -> Response {
        match self.core.previews.target(request.headers()) {
            None if !door::is_addressed(&request) => self.control.clone().call(request).await.into_response(),
            target => door::serve(&self.core, target, request).await,
        }
    }
}
