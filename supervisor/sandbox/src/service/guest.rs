//! The methods of [`Sandboxes`] that lead into a guest. They find the sandbox, and the layer `guest` does the rest.

use std::sync::Arc;
use std::time::{Duration, Instant};

use mayfly_ledger::Connection;
use mayfly_tenancy::events::Act;
use mayfly_tenancy::{Caller, IdempotencyKey};
use mayfly_types::{Code, CodeContext, CreateCodeContext, Drift, OrgId, Result, SandboxId, Status, Visibility};

use crate::db::sandboxes;
use crate::guest::access::Access;
use crate::guest::drift;
use crate::guest::tunnel::{self, Tunnel};
use crate::instance::console::Console;
use crate::instance::handle::SandboxHandle;
use crate::model::filter::no_such_sandbox;
use crate::model::record::database_variable;
use crate::service::front::Sandboxes;

/// How long a visitor who has woken a sandbox waits for its server, which may still be starting.
const PATIENCE_AFTER_WAKE: Duration = Duration::from_secs(10);
const PORT_RETRY: Duration = Duration::from_millis(200);

/// Who may open a sandbox's previews, and how requests reach them.
pub struct PreviewPolicy {
    /// The organization that the sandbox belongs to.
    pub org: OrgId,
    pub owner: String,
    pub visibility: Visibility,
    /// The sandbox's `preview_host`.
    pub host: Option<String>,
}

impl Sandboxes {
    /// Begins a call into a sandbox's guest, such as a command. A hibernated sandbox is woken for it.
    pub async fn access(&self, caller: &Caller, id: &SandboxId) -> Result<Access> {
        let handle = self.find(caller, id).await?;
        let activity = handle.begin_call().await?;
        Ok(Access::new(activity, self.host.ledger.clone(), Act::by(caller, self.host.now())))
    }

    pub async fn console(&self, caller: &Caller, id: &SandboxId) -> Result<Console> {
        let handle = self.find(caller, id).await?;
        Ok(Console::new(handle))
    }

    /// Gives the terms of a sandbox's previews. One that is internal or has ended has none.
    pub fn preview_policy(&self, id: &SandboxId) -> Result<PreviewPolicy> {
        let handle = self.registry.get(id).ok_or_else(|| no_such_sandbox(id))?;
        if matches!(handle.status(), Status::Creating | Status::Draining) || handle.is_internal() {
            return Err(no_such_sandbox(id));
        }
        Ok(handle.with_record(|record| PreviewPolicy {
            org: handle.org.clone(),
            owner: record.sandbox.owner.clone(),
            visibility: record.sandbox.previews,
            host: record.sandbox.preview_host.clone(),
        }))
    }

    /// Finds the sandbox that has a name, in the organization of this name or else in the one that operates the host.
    pub async fn named(&self, org: Option<String>, name: String) -> Result<SandboxId> {
        let absent = no_such_sandbox(&name.clone().into());
        let find = move |db: &Connection| {
            let org = match org {
                Some(org) => mayfly_tenancy::find_org(db, &org)?,
                None => mayfly_tenancy::operator_org(db)?,
            };
            let Some(org) = org else { return Ok(None) };
            sandboxes::last_named(db, &org.id, &name)
        };
        let row = self.host.ledger.read(find).await?.filter(|row| row.ending.is_none());
        Ok(row.ok_or(absent)?.record.sandbox.id)
    }

    /// Connects to a port in a sandbox's guest.
    pub async fn connect(&self, caller: &Caller, id: &SandboxId, port: u16) -> Result<Tunnel> {
        let handle = self.find(caller, id).await?;
        self.open_tunnel(&handle, port, Act::by(caller, self.host.now())).await
    }

    /// Connects a preview's visitor to a port. The caller must have checked that the visitor may enter.
    pub async fn visit(&self, id: &SandboxId, port: u16) -> Result<Tunnel> {
        let handle = self.registry.get(id).ok_or_else(|| no_such_sandbox(id))?;
        let patience = if handle.status() == Status::Hibernated { PATIENCE_AFTER_WAKE } else { Duration::ZERO };
        let deadline = Instant::now() + patience;
        loop {
            match self.open_tunnel(&handle, port, Act::by_supervisor(handle.org.clone(), self.host.now())).await {
                Err(error) if error.code == Code::PortClosed && Instant::now() < deadline => {
                    tokio::time::sleep(PORT_RETRY).await;
                }
                opened => return opened,
            }
        }
    }

    /// A connection that waits for its turn is not counted among the sandbox's calls.
    async fn open_tunnel(&self, handle: &Arc<SandboxHandle>, port: u16, act: Act) -> Result<Tunnel> {
        let turn = tunnel::await_turn(handle, port).await?;
        let activity = handle.begin_call().await?;
        Access::new(activity, self.host.ledger.clone(), act).connect_in_turn(port, turn).await
    }

    /// Finds what a sandbox holds that its template does not.
    pub async fn drift(&self, caller: &Caller, id: &SandboxId) -> Result<Drift> {
        drift::survey(|| self.access(caller, id)).await
    }

    /// Starts an SSH server in a sandbox, and connects to it.
    pub async fn ssh(&self, caller: &Caller, id: &SandboxId) -> Result<Tunnel> {
        let access = self.access(caller, id).await?;
        let record = self.find(caller, id).await?.record();
        let mut environment = self.host.environment_of(&record).await?;
        environment.variables.extend(database_variable(&record.sandbox));
        let variables = self.host.site.env_with(environment.variables);

        let server = access.outlasting_pauses().start_ssh_server(&variables).await?;
        let closing = self.access(caller, id).await?;
        Ok(server.into_tunnel(closing))
    }

    /// Creates a context in a sandbox's code interpreter.
    pub async fn create_code_context(
        &self,
        caller: &Caller,
        id: &SandboxId,
        request: CreateCodeContext,
        idempotency_key: IdempotencyKey,
    ) -> Result<CodeContext> {
        request.validate()?;
        let access = self.access(caller, id).await?;
        access.create_code_context(request, idempotency_key).await
    }
}
