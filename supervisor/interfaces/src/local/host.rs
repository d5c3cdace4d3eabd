//! The type for which the traits are implemented.

use std::sync::Arc;

use mayfly_catalog::Catalog;
use mayfly_sandbox::Sandboxes;

/// Stands behind the front doors when the supervisor serves its own host alone.
pub struct LocalHost {
    pub(super) sandboxes: Arc<Sandboxes>,
    pub(super) catalog: Arc<Catalog>,
}
