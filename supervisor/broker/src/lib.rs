//! Calls saved APIs, MCP servers and web sites for an agent or a guest, which never holds the credential.
//!
//! The caller chooses only a method, a path below the saved URL, a body and a few harmless headers. No redirect takes a
//! credential anywhere, and all that comes back passes a [`Scrubber`].

mod body;
mod connections;
mod http;
mod mcp;
mod page;
mod relay;
mod rules;
mod screen;
mod scrub;
mod web;

use std::sync::Arc;

use mayfly_ledger::Ledger;
use mayfly_ledger::vault::Vault;
use mayfly_outbound::Outbound;
use mayfly_sandbox::Sandboxes;
use mayfly_types::{Code, Error};
use mayfly_util::Clock;

pub use body::Answer;
pub use connections::Granted;
pub use http::{HttpRequest, Permit};
pub use mcp::{McpSession, McpTool};
pub use screen::Screen;
pub use scrub::{Scrubber, Scrubbing};
pub use web::{Browser, Fetched, check_web};

/// What a [`Broker`] needs from the rest of the supervisor.
pub struct BrokerParts {
    pub ledger: Ledger,
    pub vault: Vault,
    pub clock: Clock,
    pub outbound: Arc<Outbound>,
    pub sandboxes: Arc<Sandboxes>,
}

pub struct Broker {
    ledger: Ledger,
    vault: Vault,
    clock: Clock,
    outbound: Arc<Outbound>,
    sandboxes: Arc<Sandboxes>,
}

impl Broker {
    pub fn from_parts(parts: BrokerParts) -> Arc<Self> {
        let BrokerParts { ledger, vault, clock, outbound, sandboxes } = parts;
        Arc::new(Self { ledger, vault, clock, outbound, sandboxes })
    }
}

/// The cause of a failed call, without its URL.
fn unreachable(error: reqwest::Error) -> Error {
    Code::ConnectionFailed.with(anyhow::Error::from(error.without_url()).root_cause())
}
