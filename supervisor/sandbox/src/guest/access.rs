//! A call's way into a running guest, and the waits that all kinds of call share.

use std::sync::Arc;
use std::time::Duration;

use mayfly_ledger::Ledger;
use mayfly_protocol::frame::{Frame, Sender};
use mayfly_protocol::{Call, FaultKind, Reply, Request};
use mayfly_tenancy::IdempotencyKey;
use mayfly_tenancy::events::Act;
use mayfly_types::{Circumstance, Code, Error, Process, Result, Status, limits};
use serde::Serialize;

use crate::instance::handle::{Activity, SandboxHandle};
use crate::machine::processors::Processors;

/// How long guest-init may take over something that should be immediate. Only the time in which the guest runs counts.
pub(super) const REPLY_TIMEOUT: Duration = Duration::from_secs(60);
/// A call that is open outlasts a pause that is shorter than this.
const PAUSE_TIMEOUT: Duration = Duration::from_secs(5);
/// A VMM's death breaks the channel a moment before the sandbox's driver says why.
const EXPLANATION_TIMEOUT: Duration = Duration::from_millis(300);

/// One caller's way into a running guest. The sandbox is not idle while this exists.
pub struct Access {
    activity: Activity,
    ledger: Ledger,
    /// Who the events that the call logs are attributed to.
    act: Act,
    /// Whether the call waits through a pause of any length. A tunnel does, since it has no way to say why it ends.
    outlasts_pauses: bool,
}

/// Both directions of a call to guest-init. The call stays open only for as long as both are kept.
pub(super) struct OpenCall {
    pub sender: Sender,
    pub receiver: Call,
}

/// Gives the error that a caller sees for a guest's. The guest wrote the message, so it is kept short.
fn translate(error: mayfly_protocol::Error) -> Error {
    let mayfly_protocol::Error::Refused(fault) = error else { return Code::GuestUnresponsive.with(error) };
    let code = match fault.kind {
        FaultKind::NotFound => Code::NotFound,
        FaultKind::CommandNotFound => Code::CommandNotFound,
        FaultKind::Invalid => Code::InvalidRequest,
        FaultKind::Conflict | FaultKind::Other => Code::Conflict,
        FaultKind::PortClosed => Code::PortClosed,
        FaultKind::DiskFull => Code::GuestDiskFull,
        FaultKind::Exhausted => Code::GuestExhausted,
    };
    code.with(format_args!("{:.5000}", fault.message))
}

/// Gives the error for a reply that does not fit its request.
pub(super) fn unexpected() -> Error {
    translate(mayfly_protocol::Error::unexpected())
}

impl Access {
    pub(crate) fn new(activity: Activity, ledger: Ledger, act: Act) -> Self {
        Self { activity, ledger, act, outlasts_pauses: false }
    }

    /// Makes this the way in of a tunnel.
    pub(crate) fn outlasting_pauses(self) -> Self {
        Self { outlasts_pauses: true, ..self }
    }

    pub(super) fn processors(&self) -> &Arc<Processors> {
        &self.activity.machine().processors
    }

    pub(super) fn handle(&self) -> &SandboxHandle {
        self.activity.handle()
    }

    pub(super) fn ledger(&self) -> &Ledger {
        &self.ledger
    }

    /// Logs what has been done in the guest. It has happened, so failing to log it does not fail the call.
    pub(super) async fn log(&self, action: &'static str, detail: serde_json::Value) {
        if self.handle().is_internal() {
            return;
        }
        let act = self.act.clone();
        let id = self.handle().id.clone();
        if let Err(error) = self.ledger.write("event", move |db| act.record(db, action, id.as_str(), detail)).await {
            tracing::error!(sandbox = %self.handle().id, action, "cannot record an event: {error}");
        }
    }

    /// Stores the reply to a start. If this fails, guest-init still knows the command's id, so a repeat starts nothing.
    pub(super) async fn remember(&self, idempotency_key: IdempotencyKey, started: Process) {
        if idempotency_key.name().is_none() {
            return;
        }
        if let Err(error) = self.ledger.write("reply", move |db| idempotency_key.remember(db, started)).await {
            tracing::error!(sandbox = %self.handle().id, "cannot store a reply: {error}");
        }
    }

    /// Waits on the guest for as long as it takes, unless the sandbox ends, is hibernated or stays paused.
    pub(super) async fn wait<T>(&self, work: impl Future<Output = Result<T, mayfly_protocol::Error>>) -> Result<T> {
        let outcome = tokio::select! {
            biased;
            error = self.handle().ended() => return Err(error),
            () = self.activity.machine().is_gone.cancelled() => return Err(self.hibernated()),
            outcome = work => outcome,
            error = self.left_paused(), if !self.outlasts_pauses => return Err(error),
        };

        match outcome.map_err(translate) {
            Err(error) if error.code == Code::GuestUnresponsive => Err(self.explain_silence(error).await),
            outcome => outcome,
        }
    }

    /// Completes once the sandbox has been paused for longer than a call waits.
    async fn left_paused(&self) -> Error {
        loop {
            self.processors().until_paused().await;
            tokio::time::sleep(PAUSE_TIMEOUT).await;
            if self.handle().status() == Status::Paused {
                let sequel = "what the call had started goes on when the sandbox is resumed";
                return Code::Conflict
                    .with(format!("sandbox {} was paused during the call; {sequel}", self.handle().id));
            }
        }
    }

    fn hibernated(&self) -> Error {
        let message = format!("sandbox {} was hibernated during the call", self.handle().id);
        Code::Conflict.with(message).because(Circumstance::HibernatedDuringCall)
    }

    /// Gives the sandbox's ending in place of a broken channel's error, if the ending follows shortly.
    async fn explain_silence(&self, error: Error) -> Error {
        tokio::time::timeout(EXPLANATION_TIMEOUT, self.handle().ended()).await.unwrap_or(error)
    }

    /// Waits for something that guest-init does at once. If it does not, its session is started again.
    pub(super) async fn promptly<T>(&self, work: impl Future<Output = Result<T, mayfly_protocol::Error>>) -> Result<T> {
        let deadline = self.processors().running_clock() + REPLY_TIMEOUT;
        match self.processors().before(deadline, self.wait(work)).await {
            Some(outcome) => outcome,
            None => {
                self.activity.machine().channel.restart();
                Err(Code::GuestUnresponsive.with(format!("guest-init has not answered for {REPLY_TIMEOUT:?}")))
            }
        }
    }

    /// Opens a call, and waits for no reply.
    pub(super) async fn open(&self, request: &Request) -> Result<OpenCall> {
        let open = async {
            let guest = self.activity.machine().channel.guest().await?;
            guest.open(request).await
        };
        let (sender, receiver) = self.promptly(open).await?;
        Ok(OpenCall { sender, receiver })
    }

    /// Opens a call, and gives its first reply and the rest of the call.
    pub(super) async fn call(&self, request: &Request) -> Result<(Reply, OpenCall)> {
        let mut call = self.open(request).await?;
        let first = self.promptly(call.receiver.reply()).await?;
        Ok((first, call))
    }

    /// Makes a call that has one prompt reply.
    pub(super) async fn ask(&self, request: &Request) -> Result<Reply> {
        let (reply, _call) = self.call(request).await?;
        Ok(reply)
    }

    /// Gathers a call's replies up to its end. The guest may send neither too many nor too much.
    pub(super) async fn list<T: Serialize>(
        &self,
        request: &Request,
        limit: usize,
        convert: impl Fn(Reply) -> Result<T>,
    ) -> Result<Vec<T>> {
        let mut call = self.open(request).await?;
        let mut items = Vec::new();
        let mut bytes = 0;
        loop {
            let item = match self.promptly(call.receiver.next()).await? {
                Frame::End => return Ok(items),
                _ if items.len() == limit => {
                    return Err(Code::TooLarge.with(format!("there are more than {limit} entries")));
                }
                Frame::Message(reply) => convert(reply)?,
                Frame::Bytes(..) => return Err(unexpected()),
            };

            bytes += serde_json::to_vec(&item).map_err(Error::internal)?.len();
            if bytes > limits::LISTING_BYTES {
                return Err(Code::TooLarge.with(format!("the listing is over {} bytes", limits::LISTING_BYTES)));
            }
            items.push(item);
        }
    }
}

#[cfg(test)]
mod tests {
    use mayfly_protocol::Fault;

    use super::*;

    fn refusal(kind: FaultKind, message: &str) -> Error {
        translate(Fault::new(kind, message).into())
    }

    #[test]
    fn a_refusal_keeps_its_kind_and_a_bounded_message() {
        let error = refusal(FaultKind::DiskFull, &"x".repeat(9000));

        assert_eq!(error, Code::GuestDiskFull.with("x".repeat(5000)));
    }

    #[test]
    fn a_refusal_of_no_particular_kind_is_a_conflict() {
        assert_eq!(refusal(FaultKind::Other, "it failed").code, Code::Conflict);
    }

    #[test]
    fn a_broken_channel_is_an_unresponsive_guest() {
        assert_eq!(translate(mayfly_protocol::Error::Closed).code, Code::GuestUnresponsive);
    }
}
