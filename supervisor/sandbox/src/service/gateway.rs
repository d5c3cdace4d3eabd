//! Tells whoever serves the guests' gateway which sandbox is calling.

use std::sync::{Arc, Weak};

use async_trait::async_trait;
use mayfly_types::{MachineId, OrgId, Sandbox, SandboxId};
use tokio::net::TcpStream;

use crate::model::index::Label;
use crate::service::front::Sandboxes;

#[async_trait]
pub trait Gateway: Send + Sync {
    /// This is dropped when the sandbox's machine is released.
    async fn serve(&self, sandbox: SandboxId, stream: TcpStream);
}

struct BySandbox(Weak<Sandboxes>, Arc<dyn Gateway>);

#[async_trait]
impl mayfly_net::Gateway for BySandbox {
    async fn serve(&self, machine: MachineId, stream: TcpStream) {
        let caller = self.0.upgrade().and_then(|service| service.labelled(Label::Machine(machine)).pop());
        if let Some(id) = caller.map(|entry| entry.id.clone()) {
            self.1.serve(id, stream).await;
        }
    }
}

impl Sandboxes {
    pub fn open_gateway(self: &Arc<Self>, gateway: Arc<dyn Gateway>) {
        self.host.network.open_gateway(Arc::new(BySandbox(Arc::downgrade(self), gateway)));
    }

    /// A sandbox that has not ended, as it is now, and whose it is.
    pub fn behind_gateway(&self, id: &SandboxId) -> Option<(OrgId, Sandbox)> {
        self.entry(id.as_str()).filter(|entry| entry.reason().is_none()).map(|entry| (entry.org.clone(), entry.view()))
    }
}
