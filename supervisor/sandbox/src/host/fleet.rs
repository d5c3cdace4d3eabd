//! What a host that is one of a fleet must ask before it makes anything.

use async_trait::async_trait;
use jiff::Timestamp;
use mayfly_types::{KeyId, Mib, Micros, OrgId, Quota, Result, Sandbox, Shape};
use serde::{Deserialize, Serialize};

use crate::model::footprint::footprint;

/// Asks the fleet for a share of an organization's quotas and credits.
#[derive(Clone, Serialize, Deserialize)]
pub struct Claim {
    pub org: OrgId,
    /// The id of the sandbox or the run.
    pub subject: String,
    pub machine: Option<MachineClaim>,
    pub budget: Option<Micros>,
    /// Names a schedule's start, which only one claim may have.
    pub once: Option<String>,
}

/// The part of a claim that is for a sandbox's machine.
#[derive(Clone, Serialize, Deserialize)]
pub struct MachineClaim {
    pub owner: String,
    pub name: Option<String>,
    pub created_at: Timestamp,
    pub shape: Shape,
    /// Whether the sandbox is hibernated. If not, it is new.
    pub is_waking: bool,
    pub org_quota: Quota,
    pub owner_quota: Quota,
}

impl MachineClaim {
    /// Describes the machine of a new sandbox that no quota limits.
    pub(crate) fn of(sandbox: &Sandbox) -> Self {
        Self {
            owner: sandbox.owner.clone(),
            name: sandbox.name.clone(),
            created_at: sandbox.created_at,
            shape: footprint(sandbox),
            is_waking: false,
            org_quota: Quota::default(),
            owner_quota: Quota::default(),
        }
    }
}

impl Claim {
    pub(crate) fn of_machine(org: &OrgId, sandbox: &Sandbox, machine: MachineClaim) -> Self {
        Self { org: org.clone(), subject: sandbox.id.to_string(), machine: Some(machine), budget: None, once: None }
    }
}

/// A claim lasts until this is dropped. A budget that the ledger has recorded by then stays reserved.
pub type HeldClaim = Box<dyn Send + Sync>;

/// The storage that other hosts hold for a caller's organization, and for the caller.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct StoredElsewhere {
    pub by_org: Mib,
    pub by_owner: Mib,
}

/// The fleet, as one of its hosts sees it.
#[async_trait]
pub trait Fleet: Send + Sync {
    fn host_name(&self) -> &str;

    /// Refuses if the fleet cannot be reached, or has no room in a quota, or the sandbox is now another host's.
    async fn claim(&self, claim: Claim) -> Result<HeldClaim>;

    /// Tells the fleet of a machine that exists already.
    fn adopt(&self, claim: Claim) -> HeldClaim;

    fn stored_elsewhere(&self, key: &KeyId) -> StoredElsewhere;
}
