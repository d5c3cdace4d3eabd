//! Who spent what.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::api::sandbox::disposal::Usage;

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Format {
    Json,
    Csv,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct UsageFilter {
    /// Usage is kept by the quarter-hour, and each part counts from its first reading.
    pub since: Option<Timestamp>,
    pub until: Option<Timestamp>,
    /// `sandbox` (the default), `key`, `org` or `metadata.KEY`.
    pub group_by: Option<String>,
    #[param(inline)]
    pub format: Option<Format>,
    /// For an operator: the name or id of another organization, or `*` for all and the host's own store.
    pub org: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct UsageRow {
    /// Null for sandboxes that lack the metadata key.
    pub group: Option<String>,
    #[serde(flatten)]
    pub usage: Usage,
}
