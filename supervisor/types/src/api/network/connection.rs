//! Connections: saved APIs and MCP servers, which a run or a sandbox calls without holding their credentials.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::api::storage::volume::check_volume_name;
use crate::base::error::{Error, Result};
use crate::base::limits;
use crate::base::wire::or_default;

pub const METHODS: [&str; 7] = ["GET", "HEAD", "OPTIONS", "POST", "PUT", "PATCH", "DELETE"];

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum ConnectionType {
    Http,
    Mcp,
}

#[derive(Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct CreateConnection {
    pub name: String,
    #[serde(rename = "type")]
    pub kind: ConnectionType,
    /// An API's base, or an MCP server's endpoint. It is not shown again.
    pub url: String,
    /// Added to every request. Their values are not shown again.
    #[serde(default, deserialize_with = "or_default")]
    pub headers: BTreeMap<String, String>,
    /// Tells an agent what it is for.
    pub description: Option<String>,
    /// For `http`. GET and HEAD by default.
    pub methods: Option<Vec<String>>,
    /// For `http`. `*` is one segment, or at the end all the rest. All by default.
    pub paths: Option<Vec<String>>,
    /// For `mcp`. All by default.
    pub tools: Option<Vec<String>>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct SavedConnection {
    pub id: String,
    pub name: String,
    #[serde(rename = "type")]
    pub kind: ConnectionType,
    pub description: Option<String>,
    pub header_names: Vec<String>,
    pub methods: Option<Vec<String>>,
    pub paths: Option<Vec<String>>,
    pub tools: Option<Vec<String>>,
    pub owner: String,
    pub created_at: Timestamp,
}

/// What may be done with a connection. A call must pass the connection's own lists too.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Grant {
    pub name: String,
    pub methods: Option<Vec<String>>,
    pub paths: Option<Vec<String>>,
    pub tools: Option<Vec<String>>,
}

impl From<String> for Grant {
    fn from(name: String) -> Self {
        Self { name, ..Self::default() }
    }
}

impl Grant {
    pub fn validate(&self) -> Result<()> {
        limits::at_most("a connection's name", self.name.len(), limits::CONNECTION_NAME_BYTES, "bytes")?;
        check_volume_name("a connection's name", &self.name)?;
        for (field, list) in [("methods", &self.methods), ("paths", &self.paths), ("tools", &self.tools)] {
            limits::at_most(field, list.as_ref().map_or(0, Vec::len), limits::ALLOW_ENTRIES, "entries")?;
            list.iter().flatten().try_for_each(|entry| limits::filled(field, entry, limits::RESOURCE_NAME_BYTES))?;
        }
        if let Some(method) = self.methods.iter().flatten().find(|one| !METHODS.contains(&&*one.to_ascii_uppercase())) {
            return Err(Error::invalid(format!("`methods` has {method:?}, which is none of {}", METHODS.join(", "))));
        }
        let is_clear =
            |path: &&String| path.starts_with('/') && path.split('/').all(|one| one == "*" || !one.contains('*'));
        match self.paths.iter().flatten().find(|path| !is_clear(path)) {
            Some(path) => {
                Err(Error::invalid(format!("`paths` has {path:?}: begin with /, and use * only as a whole segment")))
            }
            None => Ok(()),
        }
    }

    pub fn validate_all(grants: &[Self]) -> Result<()> {
        limits::at_most("connections", grants.len(), limits::CONNECTIONS_PER_RUN, "entries")?;
        grants.iter().enumerate().try_for_each(|(index, grant)| {
            grant.validate()?;
            match grants[..index].iter().any(|other| other.name == grant.name) {
                true => Err(Error::invalid(format!("`connections` has {:?} twice", grant.name))),
                false => Ok(()),
            }
        })
    }
}
