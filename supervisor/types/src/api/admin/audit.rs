//! The audit, which compares the ledger with what the host really holds, and the repair that follows it.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::api::sandbox::lifecycle::Shape;
use crate::base::id::{OrgId, SandboxId};
use crate::base::outcome::ResourceOutcome;
use crate::base::units::{ByteCount, Micros};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Finding {
    pub kind: String,
    pub name: String,
    /// The sandbox or bake that it belongs to, if that is known.
    pub holder: Option<String>,
    pub error: Option<String>,
}

/// Something kept on purpose.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Durable {
    /// `template`, `bake`, `snapshot`, `volume` or `hibernated`.
    pub kind: String,
    pub name: String,
    pub org: OrgId,
    pub owner: String,
    pub created_at: Option<Timestamp>,
    pub last_used_at: Option<Timestamp>,
    /// The URL of its objects, if it is in the bucket.
    pub remote: Option<String>,
    pub size_bytes: ByteCount,
    pub monthly_cost_micros: Micros,
    /// Null means never, unless there is an `expires_after_seconds`.
    pub expires_at: Option<Timestamp>,
    /// While its time has not begun to run: how long it is kept once its source is gone, or it is no longer attached.
    pub expires_after_seconds: Option<u64>,
    /// The sandbox that a snapshot was taken of, or that is hibernated.
    pub source: Option<SandboxId>,
    /// The name of a snapshot, whose `name` here is its id.
    pub label: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Audit {
    pub clean: bool,
    /// Resources that are on the host and have no record.
    pub orphans: Vec<Finding>,
    /// Resources that are recorded as in use and are not on the host.
    pub missing: Vec<Finding>,
    /// Resources that survived a disposal.
    pub draining: Vec<Finding>,
    /// Kinds that could not be listed. They spoil `clean` too.
    pub unobserved: Vec<Finding>,
    pub durable: Vec<Durable>,
    /// Spare machines. They are on record, and do not spoil `clean`.
    #[serde(default)]
    pub pooled: Vec<Pooled>,
}

/// A machine that waits for a create, and is billed to nobody.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Pooled {
    pub holder: String,
    /// The organization that owns its template.
    pub org: OrgId,
    pub template: String,
    #[serde(flatten)]
    pub shape: Shape,
    pub created_at: Timestamp,
}

/// What a repair did, and the audit after it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Repair {
    #[serde(flatten)]
    pub audit: Audit,
    /// The orphans, and what became of each.
    pub removed: Vec<ResourceOutcome>,
    /// Sandboxes that were destroyed because they had lost a resource.
    pub ended: Vec<SandboxId>,
    pub firewall_restored: bool,
}
