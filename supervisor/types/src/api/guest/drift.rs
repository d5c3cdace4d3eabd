//! What a sandbox holds that its template does not.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::base::units::ByteCount;

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum FileChange {
    Added,
    Changed,
    Deleted,
}

/// A file, or a directory that is wholly new.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Difference {
    pub path: String,
    pub change: FileChange,
    pub is_dir: bool,
    pub files: u64,
    pub size: ByteCount,
}

/// A git repository with work that is nowhere else.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Repository {
    pub path: String,
    /// The first 1,000 lines of `git status --porcelain`.
    pub uncommitted: Vec<String>,
    /// Commits and stashes that are on no remote.
    pub unpushed: u64,
    /// Why git could not tell.
    pub error: Option<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Drift {
    pub files: Vec<Difference>,
    pub repositories: Vec<Repository>,
}
