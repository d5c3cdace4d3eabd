//! Opens the images that this host can start guests from.

use std::sync::Arc;

use mayfly_types::Result;
use mayfly_types::platform::Platform;
use tokio_util::sync::CancellationToken;

use crate::host::context::Host;
use crate::host::platform;
use crate::host::tasks::Tasks;
use crate::images::bakes::Bakes;
use crate::images::built_in::BuiltIn;
use crate::machine::accelerator::{self, Selected};

/// The built-in templates, their bakes, and the platform that guests run on.
///
/// Its methods are in the modules `templates`, `saved` and `make`.
pub struct Images {
    pub platform: Platform,
    /// Why guests are emulated, if KVM was preferred.
    pub fallback: Option<String>,
    pub built_in: Arc<BuiltIn>,
    pub bakes: Arc<Bakes>,
    pub(super) host: Arc<Host>,
}

impl Images {
    /// Opens the default template and selects the accelerator, which may boot a guest until `interrupted` fires.
    pub async fn open(host: Arc<Host>, tasks: Tasks, interrupted: &CancellationToken) -> Result<Arc<Self>> {
        let built_in = BuiltIn::open(&host).await?;
        host.network.refill().await?;

        let Selected { accelerator, fallback } = accelerator::select(&host, built_in.base.files(), interrupted).await?;
        let platform = platform::of_this_host(host.vmm.software(), accelerator)?;
        let bakes = Arc::new(Bakes::new(host.clone(), built_in.clone(), &platform, tasks)?);
        Ok(Arc::new(Self { platform, fallback, built_in, bakes, host }))
    }
}
