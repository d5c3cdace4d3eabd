//! Ways into a sandbox's servers: previews, tunnels and SSH.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::base::error::{Error, Result};
use crate::base::limits;

/// The `Upgrade` that turns a request's connection into a stream of bytes to a sandbox.
pub const TUNNEL_PROTOCOL: &str = "mayfly-tunnel";

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Visibility {
    /// It takes a signed link, or a key.
    #[default]
    Private,
    /// Anybody who has the URL.
    Public,
}

/// Who may open the previews of a sandbox, or of an organization's new sandboxes.
#[derive(Debug, Clone, Copy, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct SetPreviews {
    pub previews: Visibility,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Port {
    pub port: u16,
    /// Null if the host has no `preview_suffix`.
    pub url: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct Tunnel {
    pub port: u16,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct CreateLink {
    pub port: u16,
    /// How long the link works, and a browser that has opened it keeps its access. A day by default.
    pub expires_in_seconds: Option<u64>,
}

/// Opens one port of one sandbox, for as long as the key that asked for it is valid too.
#[derive(Clone, Serialize, Deserialize, ToSchema)]
pub struct Link {
    pub url: String,
    pub expires_at: Timestamp,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct SshKey {
    /// A line such as `ssh-ed25519 AAAA…`.
    pub public_key: String,
}

impl SshKey {
    /// Checks the line, and returns its type and its key, with no options and no comment.
    pub fn checked(&self) -> Result<String> {
        limits::filled("public_key", &self.public_key, limits::URL_BYTES)?;
        let is_of = |word: &str, others: &str| word.chars().all(|c| c.is_ascii_alphanumeric() || others.contains(c));
        let words: Vec<_> = self.public_key.split_whitespace().collect();
        match words[..] {
            [kind, key, ..] if is_of(kind, "-@.") && is_of(key, "+/=") && key.starts_with("AAAA") => {
                Ok(format!("{kind} {key}"))
            }
            _ => Err(Error::invalid("`public_key` must be an OpenSSH public key, such as `ssh-ed25519 AAAA…`")),
        }
    }
}

pub fn check_port(port: u16) -> Result<()> {
    limits::within("port", port.into(), 1..=u16::MAX.into())
}
