//! What a state driver asks of the service: to pause, resume, hibernate or wake its sandbox.

use std::sync::Arc;

use async_trait::async_trait;
use mayfly_ledger::Connection;
use mayfly_tenancy::events::Act;
use mayfly_types::{Error, Result, SandboxId, Status};
use serde_json::json;

use crate::host::context::Host;
use crate::instance::task::{TaskContext, Transition, Transitions};
use crate::model::state_machine::Task;
use crate::service::lifecycle::hibernate::Hibernator;
use crate::service::lifecycle::pause;
use crate::service::lifecycle::wake::Waker;

/// Carries out transitions on this host. Each has one commit that decides it.
pub struct HostTransitions {
    pub host: Arc<Host>,
    pub hibernator: Hibernator,
    pub waker: Waker,
}

#[async_trait]
impl Transitions for HostTransitions {
    async fn run(&self, context: TaskContext, transition: Transition) -> Result<()> {
        let Transition { task, actor, cold } = transition;
        let handle = &context.handle;
        let act = Act { org: handle.org.clone(), actor, at: self.host.now() };

        let (verb, outcome) = match task {
            Task::Pause => ("pause", pause::pause(&self.host, &context, &act).await),
            Task::Resume => ("resume", pause::resume(&self.host, &context, &act).await),
            // A failure is retried in every round, and is no news to the sandbox's owner.
            Task::Hibernate if handle.status() == Status::Hibernated => {
                return self.hibernator.store_disk_in_place(&context, &act).await;
            }
            Task::Hibernate => ("hibernate", self.hibernator.hibernate(&context, &act, cold).await),
            Task::Wake => {
                let cold = cold || handle.with_record(|record| record.sandbox.wakes_cold);
                let wake = async {
                    self.hibernator.store_disk_in_place(&context, &act).await?;
                    self.waker.wake(&context, &act, cold).await
                };
                ("wake", wake.await)
            }
            Task::Create | Task::Capture | Task::Quiesce => {
                return Err(Error::internal(format!("{task:?} is not a transition")));
            }
        };

        let Err(cause) = outcome else { return Ok(()) };
        if context.cancel.is_cancelled() {
            return Err(handle.refusal());
        }
        let cause = self.host.catalog.disk.explain(cause);
        let error = cause.code.with(format!("cannot {verb} sandbox {}: {cause}", handle.id));
        if task == Task::Hibernate {
            self.record_failed_hibernation(act, handle.id.clone(), &error).await;
        }
        Err(error)
    }
}

impl HostTransitions {
    /// Logs an event, because a hibernation that a timer began has no caller to tell.
    async fn record_failed_hibernation(&self, act: Act, id: SandboxId, error: &Error) {
        let detail = json!({"error": error.error});
        let log = move |db: &Connection| act.record(db, "sandbox.hibernate_failed", id.as_str(), detail);
        if let Err(error) = self.host.ledger.write("event", log).await {
            tracing::error!("cannot record an event: {error}");
        }
    }
}
