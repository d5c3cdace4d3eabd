//! How the supervisor and its host are doing.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Accelerator {
    Kvm,
    /// QEMU's software emulation.
    Tcg,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Ready {
    pub accelerator: Accelerator,
    /// Why guests are emulated although KVM was preferred.
    pub fallback: Option<String>,
    pub version: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Ok,
    Warning,
    Failed,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Check {
    pub name: String,
    pub verdict: Verdict,
    pub detail: String,
}

impl Check {
    pub fn new(name: &str, verdict: Verdict, detail: impl std::fmt::Display) -> Self {
        Self { name: name.into(), verdict, detail: format!("{detail:#}") }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Drain {
    /// Whether creates are refused.
    pub draining: bool,
    /// How many sandboxes are left, in all organizations. Hibernated ones do not count.
    pub sandboxes: u64,
    /// How many of these sandboxes a shutdown would hibernate rather than destroy.
    #[serde(default)]
    pub persistent: u64,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct SetDrain {
    pub draining: bool,
}
