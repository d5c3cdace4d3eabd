//! Things outside the host that must die with a sandbox.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::base::outcome::Outcome;
use crate::base::wire::or_default;

/// Stored encrypted. Only its method and server are ever shown.
#[derive(Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct HttpCall {
    /// `DELETE` by default.
    pub method: Option<String>,
    pub url: String,
    #[serde(default, deserialize_with = "or_default")]
    pub headers: BTreeMap<String, String>,
    pub body: Option<String>,
}

#[derive(Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct RegisterResource {
    /// Unique within the sandbox.
    pub name: String,
    /// 2xx means released, except 202, which means not yet. 404 and 410 mean already absent.
    pub destroy: HttpCall,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct ExternalResource {
    pub name: String,
    /// The method and the server.
    pub destroy: String,
    /// Null until its release has been tried.
    pub outcome: Option<Outcome>,
    pub error: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct AbandonResource {
    pub name: String,
    /// Goes on the receipt.
    pub reason: Option<String>,
}
