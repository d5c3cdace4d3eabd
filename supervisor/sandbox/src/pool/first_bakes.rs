//! Bakes the built-in templates in their default sizes, so that a first create finds its bake ready.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use mayfly_types::config::Pooling;
use mayfly_types::{DEFAULT_TEMPLATE, Result, Shape};

use crate::host::capacity::Capacity;
use crate::host::context::Host;
use crate::host::tasks::Tasks;
use crate::images::library::Images;
use crate::pool::pools::Pools;

/// How soon a template is baked once its root has been added, or once the host has room for it.
const ROUND_INTERVAL: Duration = Duration::from_secs(10);

pub struct FirstBakes {
    pub host: Arc<Host>,
    pub capacity: Arc<Capacity>,
    pub images: Arc<Images>,
    pub pools: Arc<Pools>,
}

impl FirstBakes {
    /// Bakes in the background, one template at a time, unless the host is to make nothing ahead.
    pub fn start(self, tasks: &Tasks) {
        if self.host.config.pool == Pooling::Off {
            return;
        }
        let stopping = tasks.stopping().clone();
        tasks.spawn(stopping.run_until_cancelled_owned(self.run()));
    }

    /// Tries each template once. After a failure, its first create tries again and reports the cause.
    async fn run(self) {
        let mut tried = HashSet::new();
        loop {
            for name in self.images.built_in.present() {
                if tried.contains(name) || !self.has_room_for(name) {
                    continue;
                }
                tried.insert(name);
                if let Err(error) = self.bake(name).await {
                    tracing::warn!(template = name, "cannot bake ahead: {error}");
                }
            }
            tokio::time::sleep(ROUND_INTERVAL).await;
        }
    }

    fn has_room_for(&self, name: &str) -> bool {
        // A host that runs from memory would spend that on templates which may never be used.
        let may_keep = !self.host.config.volatile || name == DEFAULT_TEMPLATE;
        may_keep && !self.capacity.is_draining() && self.pools.have_room_beside(Shape::of_built_in(name))
    }

    async fn bake(&self, name: &str) -> Result<()> {
        let Some(template) = self.images.built_in.find(name).await? else { return Ok(()) };
        let shape = Shape::of_built_in(template.name);
        if self.images.bakes.is_worth_making(&template, shape).await? {
            self.images.bakes.get(template, shape).await?;
        }
        Ok(())
    }
}
