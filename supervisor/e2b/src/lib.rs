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
use mayfly_preview::Previews;
use mayfly_sandbox::Sandboxes;
use mayfly_templates::Templates;
use mayfly_tenancy::Tenancy;
use mayfly_util::KeyedMutex;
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
    previews: Previews,
    tokens: tokens::Tokens,
    drafts: builds::Drafts,
    /// One for each volume.
    porters: KeyedMutex,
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
    pub fn new(sandboxes: Arc<Sandboxes>, templates: Arc<Templates>, tenancy: Arc<Tenancy>) -> Self {
        let host = sandboxes.host().clone();
        let previews = Previews::new(&host.config, &host.vault, host.clock.clone());
        let tokens = tokens::Tokens::new(host.vault.derive("e2b tokens"));
        let (drafts, porters) = Default::default();
        let core = Arc::new(Core { sandboxes, templates, tenancy, previews, tokens, drafts, porters });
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
