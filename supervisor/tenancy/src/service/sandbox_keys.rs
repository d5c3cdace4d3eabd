//! The resource kind for keys that are minted for one sandbox. The table of keys is what holds them.

use async_trait::async_trait;
use mayfly_ledger::Ledger;
use mayfly_ledger::resource::{Gone, Kind, Resource};

use crate::db::keys;

pub const KIND: &str = "api_key";

/// Releases and lists the keys of sandboxes.
pub struct SandboxKeys(pub Ledger);

#[async_trait]
impl Kind for SandboxKeys {
    fn name(&self) -> &'static str {
        KIND
    }

    async fn release(&self, resource: &Resource) -> anyhow::Result<Gone> {
        let id = resource.name.clone();
        let was_there = self.0.write_even_if_full("sandbox_key", move |db| keys::delete_sandbox_key(db, &id)).await?;
        Ok(if was_there { Gone::Released } else { Gone::AlreadyAbsent })
    }

    async fn observe(&self) -> anyhow::Result<Vec<Resource>> {
        let ids = self.0.read(keys::sandbox_key_ids).await?;
        Ok(ids.into_iter().map(|id| Resource::new(KIND, id)).collect())
    }
}
