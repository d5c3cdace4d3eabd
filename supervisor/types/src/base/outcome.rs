//! What became of a resource, on the receipt of a sandbox or of a database.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Released,
    AlreadyAbsent,
    /// Also when it is not known whether the resource is gone.
    Failed,
    /// An admin gave up on it. It may still exist.
    Abandoned,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct ResourceOutcome {
    pub kind: String,
    pub name: String,
    pub outcome: Outcome,
    pub error: Option<String>,
    /// Whether its first release has yet to finish. It is then `failed` only in that it is not known to be gone.
    #[serde(default)]
    pub under_way: bool,
}
