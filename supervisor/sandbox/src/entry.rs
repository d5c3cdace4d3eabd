//! What the rest of the supervisor sees of a sandbox: its published state, and the queue to its owner.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use jiff::Timestamp;
use mayfly_ledger::lock;
use mayfly_types::{Code, Error, KeyId, NetworkPolicy, OrgId, Reason, Result, Sandbox, SandboxId, Status, limits};
use tokio::sync::{Semaphore, mpsc, oneshot, watch};

use crate::access::Activity;
use crate::console::Log;
use crate::machine::Machine;
use crate::records::{Ending, Record};
use crate::redact::Redactor;

/// A destroy that takes longer is answered as draining, before clients give up on it.
const END_PATIENCE: Duration = Duration::from_secs(25);

pub type Reply<T> = oneshot::Sender<Result<T>>;

pub enum Request {
    /// Answered when an attempt at disposal has finished, whatever it achieved.
    End(Reason, Option<KeyId>, Option<Reply<()>>),
    BeginCall(Reply<Activity>),
    EndCall,
    Change(Change, KeyId, Reply<()>),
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
    /// Known here before it is in the ledger.
    pub ending: Option<(Ending, Timestamp)>,
    /// Why the last disposal could not be recorded.
    pub ledger_fault: Option<Error>,
}

pub struct Entry {
    pub id: SandboxId,
    pub org: OrgId,
    pub published: Mutex<Published>,
    pub reason: watch::Sender<Option<Reason>>,
    pub console: tokio::sync::Mutex<Log>,
    /// Bytes of `stdin` that may still be held for its commands.
    pub stdin_room: Arc<Semaphore>,
    queue: mpsc::UnboundedSender<Request>,
}

impl Entry {
    pub fn new(org: OrgId, record: Record, redactor: Redactor) -> (Arc<Self>, mpsc::UnboundedReceiver<Request>) {
        let (queue, requests) = mpsc::unbounded_channel();
        let (id, status) = (record.sandbox.id.clone(), record.sandbox.status);
        let published =
            Mutex::new(Published { record, status, idle_since: None, machine: None, ending: None, ledger_fault: None });
        let (reason, console) = (watch::Sender::default(), Log::new(redactor).into());
        let stdin_room = Arc::new(Semaphore::new(limits::PENDING_STDIN_BYTES));
        (Arc::new(Self { id, org, published, reason, console, stdin_room, queue }), requests)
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
    async fn ask<T>(&self, request: impl FnOnce(Reply<T>) -> Request) -> Option<Result<T>> {
        let (reply, answer) = oneshot::channel();
        self.tell(request(reply));
        answer.await.ok()
    }

    /// Ends the sandbox, and waits a bounded time for an attempt at its disposal. The receipt says what came of it.
    pub async fn end(&self, reason: Reason, actor: Option<KeyId>) {
        if tokio::time::timeout(END_PATIENCE, self.ask(|reply| Request::End(reason, actor, Some(reply)))).await.is_err()
        {
            tracing::warn!(sandbox = %self.id, "its disposal is still under way after {END_PATIENCE:?}");
        }
    }

    /// Tries again now, if the sandbox is draining.
    pub async fn retry(&self) {
        if let Some(reason) = self.reason() {
            self.end(reason, None).await;
        }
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
