//! Puts this host behind every interface.

use std::sync::Arc;

use mayfly_catalog::Catalog;
use mayfly_sandbox::Sandboxes;

use crate::bundle::Interfaces;
use crate::local::host::LocalHost;

impl Interfaces {
    /// Gives interfaces that all lead to the sandboxes of this host.
    pub fn local(sandboxes: Arc<Sandboxes>, catalog: Arc<Catalog>) -> Self {
        let host = Arc::new(LocalHost { sandboxes, catalog });
        Self {
            sandboxes: host.clone(),
            leases: host.clone(),
            external_resources: host.clone(),
            guests: host.clone(),
            preview_access: host.clone(),
            snapshots: host.clone(),
            volumes: host.clone(),
            templates: host.clone(),
            archives: host.clone(),
            reports: host.clone(),
            admin: host,
        }
    }
}
