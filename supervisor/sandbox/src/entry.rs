//! What the rest of the supervisor sees of a sandbox: its published state, and the queue to its owner.

use std::sync::{Arc, Mutex};

use jiff::Timestamp;
use mayfly_ledger::lock;
use mayfly_types::{Code, Error, NetworkPolicy, OrgId, Reason, Result, Sandbox, SandboxId, Status};
use tokio::sync::{mpsc, oneshot, watch};

use crate::access::Access;
use crate::console::Log;
use crate::machine::Machine;
use crate::records::Record;

pub type Reply<T> = oneshot::Sender<Result<T>>;

pub enum Request {
    /// Answered when an attempt at disposal has finished, whatever it achieved.
    End(Reason, Option<Reply<()>>),
    BeginCall(Reply<Access>),
    EndCall,
    Change(Change, Reply<()>),
}

pub enum Change {
    Ttl(u64),
    Network(NetworkPolicy),
}

/// Only the owner writes this.
pub struct Published {
    pub record: Record,
    pub status: Status,
    pub idle_since: Option<Timestamp>,
    pub machine: Option<Arc<Machine>>,
}

pub struct Entry {
    pub id: SandboxId,
    pub org: OrgId,
    pub published: Mutex<Published>,
    pub reason: watch::Sender<Option<Reason>>,
    pub console: tokio::sync::Mutex<Log>,
    queue: mpsc::UnboundedSender<Request>,
}

impl Entry {
    pub fn new(org: OrgId, record: Record) -> (Arc<Self>, mpsc::UnboundedReceiver<Request>) {
        let (queue, requests) = mpsc::unbounded_channel();
        let (id, status) = (record.sandbox.id.clone(), record.sandbox.status);
        let published = Mutex::new(Published { record, status, idle_since: None, machine: None });
        let (reason, console) = Default::default();
        (Arc::new(Self { id, org, published, reason, console, queue }), requests)
    }

    pub fn record(&self) -> Record {
        lock(&self.published).record.clone()
    }

    pub fn status(&self) -> Status {
        lock(&self.published).status
    }

    pub fn view(&self) -> Sandbox {
        let published = lock(&self.published);
        Sandbox { status: published.status, ..published.record.sandbox.clone() }
    }

    pub fn machine(&self) -> Option<Arc<Machine>> {
        lock(&self.published).machine.clone()
    }

    pub fn reason(&self) -> Option<Reason> {
        *self.reason.borrow()
    }

    /// Why the sandbox cannot take a call now.
    pub fn refusal(&self) -> Error {
        match self.reason() {
            Some(reason) => Code::SandboxEnded.with(format!("sandbox {} {}", self.id, reason.describe())),
            None => Code::Conflict.with(format!("sandbox {} is still being created", self.id)),
        }
    }

    /// Completes when the sandbox ends, with the error for whatever was under way.
    pub async fn ended(&self) -> Error {
        match self.reason.subscribe().wait_for(Option::is_some).await.map(drop) {
            Ok(()) => self.refusal(),
            Err(closed) => Error::internal(closed),
        }
    }

    /// An owner that has gone has nothing left to do about any request.
    pub fn tell(&self, request: Request) {
        if self.queue.send(request).is_err() {
            tracing::trace!(sandbox = %self.id, "a request came after the end");
        }
    }

    /// `None` if the owner has gone.
    pub async fn ask<T>(&self, request: impl FnOnce(Reply<T>) -> Request) -> Option<Result<T>> {
        let (reply, answer) = oneshot::channel();
        self.tell(request(reply));
        answer.await.ok()
    }

    /// For requests that only a running sandbox takes. They do not wait behind its disposal.
    pub async fn ask_running<T>(&self, request: impl FnOnce(Reply<T>) -> Request) -> Result<T> {
        tokio::select! {
            biased;
            error = self.ended() => Err(error),
            answer = self.ask(request) => answer.unwrap_or_else(|| Err(Code::NotReady.with("the supervisor is stopping"))),
        }
    }
}
