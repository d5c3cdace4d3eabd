//! The resource kind for things outside the host, which a caller registers so that they are destroyed with a sandbox.

use std::sync::Arc;

use anyhow::{Context, bail};
use async_trait::async_trait;
use mayfly_catalog::kind::REMOTE_OBJECT;
use mayfly_ledger::Ledger;
use mayfly_ledger::resource::{self, Gone, Kind, Resource};
use mayfly_ledger::vault::{Sealed, Vault};
use mayfly_outbound::{Outbound, Request};
use mayfly_types::{Result, SandboxId};
use serde::{Deserialize, Serialize};

use crate::model::resources::EXTERNAL_KIND;

/// The detail in an external resource's row. Released versions read and write these bytes.
#[derive(Serialize, Deserialize)]
pub struct ExternalDetail {
    /// The sandbox whose key seals the call.
    pub owner: SandboxId,
    /// The call as it may be shown, without its secrets.
    pub shown: String,
    /// The HTTP call that destroys the resource.
    pub call: Sealed,
}

/// Releases an external resource by making the HTTP call that was registered with it.
pub struct ExternalKind {
    pub ledger: Ledger,
    pub vault: Vault,
    pub outbound: Arc<Outbound>,
}

#[async_trait]
impl Kind for ExternalKind {
    fn name(&self) -> &'static str {
        EXTERNAL_KIND
    }

    fn is_remote(&self) -> bool {
        true
    }

    /// There is no call that lists external resources.
    fn is_listed(&self) -> bool {
        false
    }

    async fn release(&self, resource: &Resource) -> anyhow::Result<Gone> {
        let ExternalDetail { owner, shown, call } = serde_json::from_value(resource.detail.clone())?;
        let vault = self.vault.clone();
        let call = self.ledger.read(move |db| vault.open(db, owner.as_str(), &call)).await?;

        let status = self.outbound.send(Request::new(&call)?).await.with_context(|| shown.clone())?;
        match status {
            202 => bail!("{shown} answered 202: accepted, but not confirmed gone yet"),
            200..300 => Ok(Gone::Released),
            404 | 410 => Ok(Gone::AlreadyAbsent),
            _ => bail!("{shown} answered {status}"),
        }
    }

    async fn observe(&self) -> anyhow::Result<Vec<Resource>> {
        Ok(Vec::new())
    }
}

/// Counts the resources outside the host that are not confirmed gone. The host need not be able to run a sandbox.
pub async fn outside_resources_left(ledger: &Ledger) -> Result<usize> {
    let open = ledger.read(resource::all_open).await?;
    let outside = open.iter().filter(|row| [EXTERNAL_KIND, REMOTE_OBJECT].contains(&row.resource.kind.as_str()));
    Ok(outside.count())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_detail_keeps_its_bytes() {
        let json = r#"{"owner":"sb_1","shown":"DELETE https://example.com/1","call":"c2VhbGVk"}"#;
        let detail: ExternalDetail = serde_json::from_str(json).unwrap();

        assert_eq!(serde_json::to_string(&detail).unwrap(), json);
    }
}
