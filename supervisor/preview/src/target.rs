//! What a preview shows.

use mayfly_types::SandboxId;

/// One port of one sandbox.
#[derive(Debug, Clone, PartialEq)]
pub struct Target {
    pub sandbox: SandboxId,
    pub port: u16,
}
