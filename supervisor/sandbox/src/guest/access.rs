//! A call's way into a running guest. While one exists the sandbox is active.

use std::sync::Arc;
use std::time::Duration;

use mayfly_ledger::Ledger;
use mayfly_protocol::frame::{Frame, Sender};
use mayfly_protocol::{FaultKind, Reply};
use mayfly_tenancy::IdempotencyKey;
use mayfly_tenancy::events::Act;
use mayfly_types::{Code, Error, Result, limits};

use crate::instance::handle::{Entry, Request};
use crate::machine::plan::Machine;

/// How long guest-init may take over something that should be immediate.
pub const TIMEOUT: Duration = Duration::from_secs(60);
/// A VMM's death breaks the channel a moment before its owner says why.
const EXPLANATION_TIMEOUT: Duration = Duration::from_millis(300);

/// One call that the sandbox's owner has counted.
pub struct Activity {
    entry: Arc<Entry>,
    machine: Arc<Machine>,
}

impl Activity {
    pub fn new(entry: Arc<Entry>, machine: Arc<Machine>) -> Self {
        Self { entry, machine }
    }
}

impl Drop for Activity {
    fn drop(&mut self) {
        self.entry.tell(Request::EndCall);
    }
}

pub struct Access {
    activity: Activity,
    ledger: Ledger,
    act: Act,
}

/// The guest wrote the message, so it is kept short.
fn translate(error: mayfly_protocol::Error) -> Error {
    let mayfly_protocol::Error::Refused(fault) = error else { return Code::GuestUnresponsive.with(error) };
    let code = match fault.kind {
        FaultKind::NotFound => Code::NotFound,
        FaultKind::CommandNotFound => Code::CommandNotFound,
        FaultKind::Invalid => Code::InvalidRequest,
        FaultKind::Other if fault.message.contains("unknown variant") => {
            return Code::Unsupported.with("the sandbox was saved with a guest-init that is too old for this call");
        }
        FaultKind::Conflict | FaultKind::Other => Code::Conflict,
        FaultKind::PortClosed => Code::PortClosed,
        FaultKind::DiskFull => Code::GuestDiskFull,
        FaultKind::Exhausted => Code::GuestExhausted,
    };
    code.with(format_args!("{:.5000}", fault.message))
}

pub fn unexpected() -> Error {
    translate(mayfly_protocol::Error::unexpected())
}

impl Access {
    pub(crate) fn new(activity: Activity, ledger: Ledger, act: Act) -> Self {
        Self { activity, ledger, act }
    }

    pub(crate) fn entry(&self) -> &Entry {
        &self.activity.entry
    }

    /// Logs what has been done in the guest. It has happened, so failing to log it does not fail the call.
    pub(crate) async fn log(&self, action: &'static str, detail: serde_json::Value) {
        if mayfly_util::lock(&self.entry().published).record.sandbox.purpose.is_some() {
            return;
        }
        let act = self.act.clone();
        let id = self.activity.entry.id.clone();
        if let Err(error) = self.ledger.write("event", move |db| act.record(db, action, id.as_str(), detail)).await {
            tracing::error!(sandbox = %self.activity.entry.id, action, "cannot record an event: {error}");
        }
    }

    /// If this fails, guest-init still knows the command by its id, so a repeat starts nothing.
    pub(crate) async fn remember(&self, idempotency_key: IdempotencyKey, started: mayfly_types::Process) {
        if idempotency_key.name().is_some()
            && let Err(error) = self.ledger.write("reply", move |db| idempotency_key.remember(db, started)).await
        {
            tracing::error!(sandbox = %self.activity.entry.id, "cannot store a reply: {error}");
        }
    }

    /// Waits on the guest for as long as it takes, unless the sandbox ends.
    pub(crate) async fn wait<T>(&self, work: impl Future<Output = Result<T, mayfly_protocol::Error>>) -> Result<T> {
        let error = tokio::select! {
            biased;
            error = self.entry().ended() => return Err(error),
            () = self.activity.machine.is_gone.cancelled() => {
                return Err(Code::Conflict.with(format!("sandbox {} was hibernated during the call", self.entry().id)));
            }
            result = work => match result {
                Ok(value) => return Ok(value),
                Err(error) => translate(error),
            },
        };
        if error.code != Code::GuestUnresponsive {
            return Err(error);
        }
        Err(tokio::time::timeout(EXPLANATION_TIMEOUT, self.entry().ended()).await.unwrap_or(error))
    }

    /// The same, for something that guest-init does at once.
    pub(crate) async fn promptly<T>(&self, work: impl Future<Output = Result<T, mayfly_protocol::Error>>) -> Result<T> {
        tokio::time::timeout(TIMEOUT, self.wait(work)).await.unwrap_or_else(|_| {
            self.activity.machine.channel.restart();
            Err(Code::GuestUnresponsive.with(format!("guest-init has not answered for {TIMEOUT:?}")))
        })
    }

    pub(crate) async fn open(&self, request: &mayfly_protocol::Request) -> Result<(Sender, mayfly_protocol::Call)> {
        self.promptly(async { self.activity.machine.channel.guest().await?.open(request).await }).await
    }

    /// Opens a call and takes its first reply.
    pub(crate) async fn call(
        &self,
        request: &mayfly_protocol::Request,
    ) -> Result<(Reply, Sender, mayfly_protocol::Call)> {
        let (sender, mut call) = self.open(request).await?;
        Ok((self.promptly(call.reply()).await?, sender, call))
    }

    /// Gathers a call's replies up to its end. The guest may send neither too many nor too much.
    pub(crate) async fn list<T: serde::Serialize>(
        &self,
        request: &mayfly_protocol::Request,
        limit: usize,
        convert: impl Fn(Reply) -> Result<T>,
    ) -> Result<Vec<T>> {
        let (_sender, mut call) = self.open(request).await?;
        let mut items = Vec::new();
        let mut bytes = 0;
        loop {
            match self.promptly(call.next()).await? {
                Frame::End => return Ok(items),
                _ if items.len() == limit => {
                    return Err(Code::TooLarge.with(format!("there are more than {limit} entries")));
                }
                Frame::Message(reply) => {
                    let item = convert(reply)?;
                    bytes += serde_json::to_vec(&item).map_err(Error::internal)?.len();
                    if bytes > limits::LISTING_BYTES {
                        return Err(Code::TooLarge.with(format!("the listing is over {} bytes", limits::LISTING_BYTES)));
                    }
                    items.push(item);
                }
                Frame::Bytes(..) => return Err(unexpected()),
            }
        }
    }
}
