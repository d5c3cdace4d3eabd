//! What the rest of the supervisor sees of a sandbox: its published state, and the queue to its owner.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::{BoxFuture, FutureExt};
use jiff::Timestamp;
use mayfly_types::{
    ChangeLifecycle, Code, Error, KeyId, NetworkPolicy, OrgId, Reason, Result, Sandbox, SandboxId, Snapshots, Status,
    Visibility, limits,
};
use mayfly_util::{answer_if_awaited, lock};
use tokio::sync::{Semaphore, mpsc, oneshot, watch};
use tokio_util::sync::CancellationToken;

use crate::guest::access::Activity;
use crate::model::admission::Ticket;
use crate::instance::console::Log;
use crate::model::state_machine::Wish;
use crate::machine::plan::Machine;
use crate::db::sandboxes::{Ending, Record};
use crate::model::redact::Redactor;
use crate::model::samples::Samples;

/// A destroy that takes longer is answered as draining, before clients give up on it.
const END_TIMEOUT: Duration = Duration::from_secs(25);

pub type Reply<T> = oneshot::Sender<Result<T>>;

/// The work of a task. The token fires if the sandbox ends meanwhile.
pub type Work = Box<dyn FnOnce(CancellationToken) -> BoxFuture<'static, Result<()>> + Send>;

pub enum Request {
    /// Answered when an attempt at disposal has finished, whatever it achieved.
    End {
        reason: Reason,
        actor: Option<KeyId>,
        snapshots: Snapshots,
        reply: Option<Reply<()>>,
    },
    /// Ends it if it is still hibernated, and has been for too long.
    Expire,
    EndCall,
    Ask(Asked),
}

/// What depends on the sandbox's state, and may have to wait for a task.
pub enum Asked {
    Call(Reply<Activity>),
    Change(Change, KeyId, Reply<()>),
    /// To run, pause or hibernate.
    Become {
        wish: Wish,
        actor: Option<KeyId>,
        cold: bool,
        reply: Reply<()>,
    },
    /// For work that needs the machine to itself.
    Still {
        wish: Wish,
        work: Work,
        reply: Reply<()>,
    },
}

impl Asked {
    pub fn wish(&self) -> Wish {
        match self {
            Self::Call(_) => Wish::Call,
            Self::Change(..) => Wish::Change,
            Self::Become { wish, .. } | Self::Still { wish, .. } => *wish,
        }
    }

    pub fn is_awaited(&self) -> bool {
        match self {
            Self::Call(reply) => !reply.is_closed(),
            Self::Change(.., reply) | Self::Become { reply, .. } | Self::Still { reply, .. } => !reply.is_closed(),
        }
    }

    pub fn refuse(self, error: Error) {
        match self {
            Self::Call(reply) => answer_if_awaited(reply, Err(error)),
            Self::Change(.., reply) | Self::Become { reply, .. } | Self::Still { reply, .. } => {
                answer_if_awaited(reply, Err(error));
            }
        }
    }
}

pub enum Change {
    Lifecycle(ChangeLifecycle),
    Network(NetworkPolicy),
    Previews(Visibility),
}

/// Only the owner and its task write this.
pub struct Published {
    pub record: Record,
    pub status: Status,
    pub idle_since: Option<Timestamp>,
    pub is_settled: bool,
    pub machine: Option<Arc<Machine>>,
    /// Its share of the host, until nothing of it runs there.
    pub ticket: Option<Ticket>,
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
    pub tunnel_room: Arc<Semaphore>,
    pub samples: Mutex<Samples>,
    queue: mpsc::UnboundedSender<Request>,
}

impl Entry {
    pub fn new(
        org: OrgId,
        record: Record,
        redactor: Redactor,
        ticket: Option<Ticket>,
    ) -> (Arc<Self>, mpsc::UnboundedReceiver<Request>) {
        let (queue, requests) = mpsc::unbounded_channel();
        let id = record.sandbox.id.clone();
        let status = record.sandbox.status;
        let console = Log::new(redactor, &record.console_tail).into();
        let published = Mutex::new(Published {
            record,
            status,
            idle_since: None,
            is_settled: false,
            machine: None,
            ticket,
            ending: None,
            ledger_fault: None,
        });
        let reason = watch::Sender::default();
        let tunnel_room = Arc::new(Semaphore::new(limits::TUNNELS_PER_SANDBOX));
        let stdin_room = Arc::new(Semaphore::new(limits::PENDING_STDIN_BYTES));
        (
            Arc::new(Self {
                id,
                org,
                published,
                reason,
                console,
                stdin_room,
                tunnel_room,
                samples: Mutex::default(),
                queue,
            }),
            requests,
        )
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

    /// Its machine, with the record that goes with that.
    pub fn running(&self) -> Option<(Record, Arc<Machine>)> {
        let published = lock(&self.published);
        published.machine.clone().map(|machine| (published.record.clone(), machine))
    }

    pub fn reason(&self) -> Option<Reason> {
        *self.reason.borrow()
    }

    /// Why the sandbox cannot take a call now.
    pub fn refusal(&self) -> Error {
        match self.reason() {
            Some(reason) => Code::SandboxEnded.with(format!("sandbox {} {}", self.id, reason.describe())),
            None => Code::Conflict.with(match self.status() {
                Status::Creating => format!("sandbox {} is still being created", self.id),
                Status::Paused => format!("sandbox {} is paused: resume it first", self.id),
                _ => format!("sandbox {} is hibernated: wake it first", self.id),
            }),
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
        self.end_with(reason, actor, Snapshots::Keep).await;
    }

    pub async fn end_with(&self, reason: Reason, actor: Option<KeyId>, snapshots: Snapshots) {
        let end = self.ask(|reply| Request::End { reason, actor, snapshots, reply: Some(reply) });
        if tokio::time::timeout(END_TIMEOUT, end).await.is_err() {
            tracing::warn!(sandbox = %self.id, "its disposal is still under way after {END_TIMEOUT:?}");
        }
    }

    pub fn end_unheard(&self, reason: Reason) {
        self.tell(Request::End { reason, actor: None, snapshots: Snapshots::Keep, reply: None });
    }

    /// Tries again now, if the sandbox is draining.
    pub async fn retry(&self) {
        if let Some(reason) = self.reason() {
            self.end(reason, None).await;
        }
    }

    async fn ask_owner<T>(&self, asked: impl FnOnce(Reply<T>) -> Asked) -> Result<T> {
        let gone = || self.reason().map_or(Code::NotReady.with("the supervisor is stopping"), |_| self.refusal());
        self.ask(|reply| Request::Ask(asked(reply))).await.unwrap_or_else(|| Err(gone()))
    }

    /// This does not wait behind the sandbox's disposal.
    pub async fn ask_unless_ended<T>(&self, asked: impl FnOnce(Reply<T>) -> Asked) -> Result<T> {
        tokio::select! {
            biased;
            error = self.ended() => Err(error),
            answer = self.ask_owner(asked) => answer,
        }
    }

    pub async fn ask_to(&self, wish: Wish, actor: Option<KeyId>, cold: bool) -> Result<()> {
        self.ask_unless_ended(|reply| Asked::Become { wish, actor, cold, reply }).await
    }

    /// Runs `work` as a task of the sandbox's. Once it has begun, it goes on even if the caller leaves.
    pub async fn perform<T, F>(
        &self,
        wish: Wish,
        work: impl FnOnce(CancellationToken) -> F + Send + 'static,
    ) -> Result<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        if self.reason().is_some() {
            return Err(self.refusal());
        }
        let (tell, told) = oneshot::channel();
        let work: Work =
            Box::new(|cancel| work(cancel).map(|value| value.map(|value| answer_if_awaited(tell, value))).boxed());
        let done = self.ask_owner(|reply| Asked::Still { wish, work, reply }).await;
        done.map_err(|error| self.reason().map_or(error, |_| self.refusal()))?;
        told.await.map_err(|_| self.refusal())
    }
}
