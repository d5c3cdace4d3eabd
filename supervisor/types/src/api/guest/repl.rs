//! Code contexts: interpreters in a sandbox that keep their variables from one call to the next.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::base::error::{Code, Result};
use crate::base::limits;

/// Where the server of the template `code-interpreter` listens, on the guest's loopback. Whoever reaches it runs code,
/// so a preview of it is never public.
pub const INTERPRETER_PORT: u16 = 49999;
const CODE_BYTES: usize = 1 << 20;

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct CreateCodeContext {
    /// `python`, which is the default, `bash`, `javascript` or `typescript`.
    pub language: Option<String>,
    /// `/home/user` by default.
    pub cwd: Option<String>,
}

impl CreateCodeContext {
    pub fn validate(&self) -> Result<()> {
        limits::filled_if_given("language", self.language.as_deref(), limits::NAME_BYTES)?;
        limits::filled_if_given("cwd", self.cwd.as_deref(), limits::PATH_BYTES)
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct CodeContext {
    pub id: String,
    pub language: String,
    /// Where it started.
    pub cwd: String,
}

#[derive(Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct RunCode {
    pub code: String,
    /// Variables for this code alone.
    #[serde(default)]
    pub env: BTreeMap<String, String>,
    /// The code is interrupted after this long. None by default.
    pub timeout_ms: Option<u64>,
}

impl RunCode {
    pub fn validate(&self) -> Result<()> {
        limits::text("code", &self.code, CODE_BYTES)?;
        limits::env("env", &self.env)?;
        limits::within_if_given("timeout_ms", self.timeout_ms, 1..=limits::SECONDS.end() * 1000)
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Execution {
    /// What it displayed, and the value of its last expression: each by MIME type, with images and PDF in base64.
    pub results: Vec<BTreeMap<String, String>>,
    pub stdout: String,
    pub stderr: String,
    /// The traceback if it raised; with `code`, why the call failed.
    pub error: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub code: Option<Code>,
    /// 1 if it raised, 124 after a timeout, and -1 if the call failed in another way.
    pub exit_code: i32,
    /// Whether output or results were left out.
    pub truncated: bool,
    pub duration_ms: u64,
}
