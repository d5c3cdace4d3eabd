//! Which of the builds' sandboxes may read which repository through the gateway just now.

use std::collections::HashMap;
use std::sync::Mutex;

use mayfly_protocol::{GATEWAY_ADDRESS, GATEWAY_PORT};
use mayfly_types::SandboxId;
use mayfly_util::lock;

use crate::input::git::Remote;

/// The URL at which a guest finds its repository.
pub fn gateway_url() -> String {
    format!("http://{GATEWAY_ADDRESS}:{GATEWAY_PORT}/git")
}

#[derive(Default)]
pub struct FetchPermits(Mutex<HashMap<SandboxId, Remote>>);

/// Lets a sandbox read a repository until this is dropped.
pub struct FetchPermit<'a> {
    permits: &'a FetchPermits,
    sandbox: SandboxId,
}

impl FetchPermits {
    pub fn grant(&self, sandbox: &SandboxId, remote: Remote) -> FetchPermit<'_> {
        lock(&self.0).insert(sandbox.clone(), remote);
        FetchPermit { permits: self, sandbox: sandbox.clone() }
    }

    pub fn remote_of(&self, sandbox: &SandboxId) -> Option<Remote> {
        lock(&self.0).get(sandbox).cloned()
    }
}

impl Drop for FetchPermit<'_> {
    fn drop(&mut self) {
        lock(&self.permits.0).remove(&self.sandbox);
    }
}
