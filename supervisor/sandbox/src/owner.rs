//! The one task that owns a sandbox. It feeds events to [`Life`] and carries out what that decides.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{BoxFuture, FutureExt, OptionFuture};
use jiff::Timestamp;
use mayfly_ledger::resource::Left;
use mayfly_ledger::{answer_if_awaited, lock};
use mayfly_tenancy::events::Act;
use mayfly_types::{Code, EgressRules, Error, KeyId, Reason, Result, Sandbox, Status, limits};
use mayfly_vmm::Ending;
use serde_json::json;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::CancellationToken;

use crate::access::Activity;
use crate::admission::Ticket;
use crate::disposal::Disposal;
use crate::entry::{Change, Entry, Reply, Request};
use crate::life::{Action, Event, Life};
use crate::records;
use crate::service::Sandboxes;

/// Deadlines are wall-clock times, and the clock may be set while a timer runs.
const LONGEST_SLEEP: Duration = Duration::from_secs(30);
/// How stale the idle timer in the ledger may be.
const ACTIVITY_SAVE_INTERVAL: Duration = Duration::from_secs(1);

/// A create that is under way.
pub struct Creating {
    pub work: BoxFuture<'static, anyhow::Result<()>>,
    pub cancel: CancellationToken,
    pub reply: Reply<Sandbox>,
}

pub struct Owner {
    service: Arc<Sandboxes>,
    entry: Arc<Entry>,
    requests: UnboundedReceiver<Request>,
    life: Life,
    /// Its share of the host, until nothing of it is left there.
    ticket: Option<Ticket>,
    work: Option<BoxFuture<'static, anyhow::Result<()>>>,
    cancel: CancellationToken,
    creator: Option<Reply<Sandbox>>,
    create_error: Option<anyhow::Error>,
    guest_ending: Option<BoxFuture<'static, Ending>>,
    disposal: Disposal,
    destroyers: Vec<Reply<()>>,
    /// The idle timer as the ledger has it, and the earliest that it is written again.
    saved_activity: (Option<Timestamp>, Instant),
}

pub fn reason_for(ending: Ending) -> Reason {
    match ending {
        Ending::PoweredOff => Reason::GuestPoweredOff,
        Ending::Rebooted => Reason::GuestRebooted,
        Ending::Panicked => Reason::GuestPanicked,
        Ending::Died => Reason::VmmDied,
    }
}

impl Owner {
    pub fn new(
        service: Arc<Sandboxes>,
        entry: Arc<Entry>,
        requests: UnboundedReceiver<Request>,
        life: Life,
        ticket: Ticket,
        disposal: Disposal,
    ) -> Self {
        Self {
            service,
            entry,
            requests,
            life,
            ticket: Some(ticket),
            work: None,
            cancel: CancellationToken::new(),
            creator: None,
            create_error: None,
            guest_ending: None,
            disposal,
            destroyers: Vec::new(),
            saved_activity: (None, Instant::now() + ACTIVITY_SAVE_INTERVAL),
        }
    }

    pub fn creating(self, Creating { work, cancel, reply }: Creating) -> Self {
        Self { work: Some(work), cancel, creator: Some(reply), ..self }
    }

    /// For a sandbox that was found dead or half disposed of. It is never published as running.
    pub fn ended(mut self, reason: Reason) -> Self {
        self.life = self.life.found_ended(reason);
        self.publish();
        self
    }

    /// Runs until the sandbox is destroyed, or until the supervisor stops and leaves it to the next.
    pub async fn run(mut self) {
        self.publish();
        let stopping = self.service.stopping.clone();
        while self.life.status() != Status::Destroyed {
            let until = |at: Timestamp| at.duration_since(self.service.host.now()).try_into().unwrap_or(Duration::ZERO);
            let wake = self.life.wake_at().map(|at| sleep(until(at).min(LONGEST_SLEEP)));
            let unsaved = self.life.status() == Status::Running && self.life.idle_since() != self.saved_activity.0;
            let is_creating = self.life.status() == Status::Creating;
            let event = tokio::select! {
                Some(request) = self.requests.recv() => self.take(request).await,
                Some(result) = OptionFuture::from(self.work.as_mut()) => {
                    self.work = None;
                    self.create_error = result.err();
                    Some(if self.create_error.is_some() { Event::CreateFailed } else { Event::Created })
                }
                Some(()) = OptionFuture::from(self.creator.as_mut().map(Reply::closed)), if is_creating => {
                    Some(Event::End(Reason::CreateInterrupted))
                }
                Some(ending) = OptionFuture::from(self.guest_ending.as_mut()) => Some(Event::End(reason_for(ending))),
                Some(()) = OptionFuture::from(wake) => Some(Event::Tick),
                () = sleep_until(self.saved_activity.1), if unsaved => self.save_activity().await,
                () = stopping.cancelled(), if is_creating || self.work.is_none() => match is_creating {
                    true => Some(Event::End(Reason::CreateInterrupted)),
                    false => break,
                },
            };
            if let Some(event) = event {
                self.advance(event).await;
            }
        }
        if self.life.status() == Status::Running {
            self.save_activity().await;
        }
    }

    async fn advance(&mut self, event: Event) {
        let action = self.life.apply(event, self.service.host.now());
        self.publish();
        match action {
            Some(Action::CancelCreate) => self.cancel.cancel(),
            Some(Action::Dispose) => self.dispose().await,
            None if event == Event::Created => {
                let unheard = self.creator.take().is_some_and(|creator| creator.send(Ok(self.entry.view())).is_err());
                if unheard {
                    self.entry.tell(Request::End(Reason::CreateInterrupted, None, None));
                }
            }
            None => {}
        }
    }

    fn publish(&mut self) {
        let (status, reason) = (self.life.status(), self.life.reason());
        let mut published = lock(&self.entry.published);
        (published.status, published.idle_since) = (status, self.life.idle_since());
        self.guest_ending =
            published.machine.clone().filter(|_| status == Status::Running).map(|machine| {
                self.guest_ending.take().unwrap_or_else(|| async move { machine.vm.ended().await }.boxed())
            });
        self.entry.reason.send_if_modified(|known| std::mem::replace(known, reason) != reason);
    }

    async fn take(&mut self, request: Request) -> Option<Event> {
        match request {
            Request::End(reason, actor, reply) => {
                if self.life.reason().is_none() {
                    self.disposal.actor = actor;
                }
                self.destroyers.extend(reply);
                Some(Event::End(reason))
            }
            Request::EndCall => Some(Event::CallEnded),
            Request::BeginCall(reply) => {
                let access = match self.entry.machine() {
                    Some(machine) if self.life.takes_calls() => Ok(Activity::new(self.entry.clone(), machine)),
                    _ if self.life.status() != Status::Running => Err(self.entry.refusal()),
                    _ => Err(Code::TooManyCalls
                        .with(format!("the sandbox has {} calls under way", limits::CALLS_PER_SANDBOX))),
                };
                let began = access.is_ok().then_some(Event::CallBegan);
                answer_if_awaited(reply, access);
                began
            }
            Request::Change(change, actor, reply) => {
                let changed = self.change(change, actor).await;
                answer_if_awaited(reply, changed);
                None
            }
        }
    }

    async fn change(&mut self, change: Change, actor: KeyId) -> Result<()> {
        let machine = self.entry.machine().filter(|_| self.life.status() == Status::Running);
        let machine = machine.ok_or_else(|| self.entry.refusal())?;
        let (mut record, now) = (self.entry.record(), self.service.host.now());
        let (mut life, old_rules) = (self.life.clone(), record.sandbox.network.rules()?);
        let mut result = Ok(());
        match change {
            Change::Ttl(seconds) => {
                record.sandbox.ttl_seconds = seconds;
                life.apply(Event::SetTtl(Duration::from_secs(seconds)), now);
            }
            Change::Network(policy) => {
                result = machine.slot.set_policy(policy.rules()?).await.map_err(Error::internal);
                record.sandbox.network = policy;
            }
        }
        let (saved, idle_since) = (record.clone(), life.idle_since());
        if result.is_ok() {
            let act = Act { org: self.entry.org.clone(), actor: Some(actor), at: now };
            let save = move |db: &_| {
                let Sandbox { id, ttl_seconds, network, .. } = &saved.sandbox;
                records::update(db, &saved)?;
                records::set_idle_since(db, id, idle_since)?;
                act.record(db, "sandbox.changed", id.as_str(), json!({"ttl_seconds": ttl_seconds, "network": network}))
            };
            // A full disk must not keep a guest on the network, but nothing else here may use up the reserve.
            let (ledger, nothing) = (&self.service.host.ledger, EgressRules::default());
            let cuts_off = old_rules != nothing && record.sandbox.network.rules()? == nothing;
            let written = if cuts_off {
                ledger.write_even_if_full("change", save).await
            } else {
                ledger.write("change", save).await
            };
            result = written.map_err(Error::from);
        }
        if result.is_err() && record.sandbox.network.rules()? != old_rules {
            machine.slot.set_policy(old_rules).await.map_err(Error::internal)?;
        }
        result?;
        (lock(&self.entry.published).record, self.life, self.saved_activity.0) = (record, life, idle_since);
        self.publish();
        Ok(())
    }

    async fn save_activity(&mut self) -> Option<Event> {
        let (id, since) = (self.entry.id.clone(), self.life.idle_since());
        self.saved_activity = (since, Instant::now() + ACTIVITY_SAVE_INTERVAL);
        if let Err(error) = self
            .service
            .host
            .ledger
            .write_even_if_full("activity", move |db| records::set_idle_since(db, &id, since))
            .await
        {
            tracing::warn!("cannot record the idle timer: {error}");
        }
        None
    }

    async fn dispose(&mut self) {
        let Some(reason) = self.life.reason() else { return };
        if reason == Reason::CreateFailed {
            self.disposal.notes.extend(self.create_error.as_ref().map(|error| format!("{error:#}")));
        }
        // One attempt serves every destroy that is waiting. Nothing else in the queue matters to an ended sandbox.
        while let Ok(request) = self.requests.try_recv() {
            self.take(request).await;
        }
        let began = Instant::now();
        let outcome = self.disposal.attempt(&self.service.host, &self.entry, reason).await;
        let clean = outcome == Ok(Left::Nothing);
        match &outcome {
            Ok(Left::Nothing) => tracing::info!(reason = mayfly_types::wire_name(&reason), "destroyed"),
            Ok(_) => tracing::warn!("draining: something survived, and will be tried again"),
            Err(error) => tracing::error!("draining: {error}"),
        }
        if matches!(outcome, Ok(Left::Nothing | Left::OnlyRemote)) {
            self.ticket = None;
        }
        lock(&self.entry.published).ledger_fault = outcome.err();
        self.life.apply(Event::Released { clean }, self.service.host.now());
        self.publish();
        if clean {
            self.service.stats.destroyed(&reason, began.elapsed());
            self.service.forget(&self.entry.id);
        } else {
            self.service.stats.failed_disposals.inc();
        }
        if let Some(creator) = self.creator.take() {
            let error = match self.create_error.take().filter(|_| reason == Reason::CreateFailed) {
                Some(cause) => Code::CreateFailed.with(format!("sandbox {} failed to start: {cause:#}", self.entry.id)),
                None => self.entry.refusal(),
            };
            answer_if_awaited(creator, Err(error));
        }
        for destroyer in self.destroyers.drain(..) {
            answer_if_awaited(destroyer, Ok(()));
        }
    }
}
