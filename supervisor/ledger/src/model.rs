//! The one shape that every resource has.

use async_trait::async_trait;
use mayfly_types::{OrgId, Outcome};

/// Something on the host or outside it that must not outlive its holder.
#[derive(Debug, Clone, PartialEq)]
pub struct Resource {
    pub kind: String,
    /// Its name on the host. A name is never used for a second resource of the same kind.
    pub name: String,
    /// Whatever else its kind needs to find it.
    pub detail: serde_json::Value,
}

impl Resource {
    pub fn new(kind: &str, name: impl Into<String>) -> Self {
        Self { kind: kind.into(), name: name.into(), detail: serde_json::Value::Null }
    }
}

/// How a release succeeded. In both cases the resource has been seen to be gone.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Gone {
    Released,
    AlreadyAbsent,
}

/// A kind of resource. Whatever implements this is on receipts and in the audit.
#[async_trait]
pub trait Kind: Send + Sync {
    fn name(&self) -> &'static str;

    /// Whether resources of this kind are outside this host. They are released last, since that can be slow.
    fn is_remote(&self) -> bool {
        false
    }

    /// Whether several in a row are released at once, since they then share the work.
    fn shares_release(&self) -> bool {
        false
    }

    /// Whether `observe` can list resources of this kind, so that they are audited.
    fn is_listed(&self) -> bool {
        true
    }

    /// Removes the resource and confirms that it is gone. "Could not tell" is an error. Safe to repeat.
    async fn release(&self, resource: &Resource) -> anyhow::Result<Gone>;

    /// Lists this supervisor's resources of the kind by asking whatever holds them, never the ledger.
    async fn observe(&self) -> anyhow::Result<Vec<Resource>>;
}

/// The ledger's record of one resource.
#[derive(Debug, Clone)]
pub struct Row {
    pub id: i64,
    pub org: OrgId,
    /// The id of the sandbox or catalog item that the resource belongs to.
    pub holder: String,
    pub resource: Resource,
    /// What came of the last attempt to release it, if there has been one.
    pub outcome: Option<Outcome>,
    /// Why that attempt failed, or why the resource was abandoned.
    pub error: Option<String>,
    /// Whether its holder has finished with it, though the holder lives on.
    pub retired: bool,
}

/// What came of one attempt to release a resource.
#[derive(Debug, Clone, PartialEq)]
pub struct Attempt {
    pub outcome: Outcome,
    /// The cause, if the attempt failed.
    pub error: Option<String>,
}
