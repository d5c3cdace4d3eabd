//! What a supervisor that has joined a fleet starts beside its own services.

use std::sync::Arc;

use anyhow::Result;
use mayfly_fleet::{Link, Member, MemberParts, SharedStates};
use mayfly_sandbox::{HostParts, OpenedHost, open_outbound};
use mayfly_tenancy::Tenancy;
use mayfly_types::config::Config;
use tokio_util::sync::CancellationToken;

use crate::services::Started;

pub struct Joined {
    pub link: Arc<Link>,
    shared_states: Arc<SharedStates>,
}

impl Joined {
    pub fn new(link: Arc<Link>, config: &Config) -> Result<Self> {
        Ok(Self { shared_states: SharedStates::new(link.clone(), open_outbound(config)?), link })
    }

    /// Has the host ask the fleet for its claims, and release what it has in the fleet's bucket.
    pub fn add_to(&self, parts: &mut HostParts) {
        parts.fleet = Some(self.link.clone());
        parts.fleet_bucket = Some(self.shared_states.clone());
    }

    /// Starts the exchanges with the control planes, which go on until `stop`.
    pub async fn start(
        &self,
        parts: &HostParts,
        opened: &OpenedHost,
        started: &Started,
        tenancy: &Arc<Tenancy>,
        stop: &CancellationToken,
    ) -> Result<Arc<Member>> {
        let parts = MemberParts {
            config: parts.config.clone(),
            link: self.link.clone(),
            shared_states: self.shared_states.clone(),
            ledger: parts.ledger.clone(),
            vault: parts.vault.clone(),

            catalog: opened.catalog.clone(),
            tenancy: tenancy.clone(),
            sandboxes: started.sandboxes.clone(),
            services: started.services.clone(),
        };
        Member::start(parts, stop).await
    }
}
