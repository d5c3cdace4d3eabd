//! The one task that owns a sandbox. It feeds events to [`Life`] and carries out what that decides.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{BoxFuture, FutureExt, OptionFuture};
use jiff::Timestamp;
use mayfly_ledger::resource::Left;
use mayfly_types::{Code, Error, KeyId, Reason, Result, Sandbox, Snapshots, Status, limits};
use mayfly_util::{answer_if_awaited, lock};
use mayfly_vmm::Ending;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use crate::guest::access::Activity;
use crate::instance::disposal::Disposal;
use crate::instance::handle::{Asked, Entry, Reply, Request, Work};
use crate::model::state_machine::{Action, Event, Life, Task, Verdict};
use crate::db::sandboxes as records;
use crate::service::front::Sandboxes;

/// Deadlines are wall-clock times, and the clock may be set while a timer runs.
const LONGEST_SLEEP: Duration = Duration::from_secs(30);
/// How stale the idle timer in the ledger may be.
const ACTIVITY_SAVE_INTERVAL: Duration = Duration::from_secs(1);

pub struct Owner {
    service: Arc<Sandboxes>,
    entry: Arc<Entry>,
    requests: UnboundedReceiver<Request>,
    life: Life,
    work: Option<JoinHandle<Result<()>>>,
    /// Fires when the sandbox ends during a task.
    cancel: CancellationToken,
    /// Who asked for the task.
    asker: Option<Reply<()>>,
    /// What is asked during a task.
    waiting: VecDeque<Asked>,
    /// Why the last task failed, until those who waited for it have been answered.
    failure: Option<(Task, Error)>,
    creator: Option<Reply<Sandbox>>,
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
    /// What `life` says is published at once, so a sandbox that was found dead is never seen as running.
    pub fn new(
        service: Arc<Sandboxes>,
        entry: Arc<Entry>,
        requests: UnboundedReceiver<Request>,
        life: Life,
        disposal: Disposal,
    ) -> Self {
        let mut owner = Self {
            service,
            entry,
            requests,
            life,
            work: None,
            cancel: CancellationToken::new(),
            asker: None,
            waiting: VecDeque::new(),
            failure: None,
            creator: None,
            guest_ending: None,
            disposal,
            destroyers: Vec::new(),
            saved_activity: (None, Instant::now() + ACTIVITY_SAVE_INTERVAL),
        };
        owner.publish();
        owner
    }

    pub fn creating(mut self, work: Work, reply: Reply<Sandbox>) -> Self {
        self.creator = Some(reply);
        self.begin(Task::Create, work, None);
        self
    }

    fn is_awake(&self) -> bool {
        matches!(self.life.status(), Status::Running | Status::Paused)
    }

    /// Runs until the sandbox is destroyed, or until the supervisor stops and leaves it to the next.
    pub async fn run(mut self) {
        let stopping = self.service.stopping.clone();
        while self.life.status() != Status::Destroyed {
            while self.work.is_none()
                && let Some(asked) = self.waiting.pop_front()
            {
                self.consider(asked).await;
            }
            self.failure = None;
            let until = |at: Timestamp| at.duration_since(self.service.host.now()).try_into().unwrap_or(Duration::ZERO);
            let wake = self.life.wake_at().map(|at| sleep(until(at).min(LONGEST_SLEEP)));
            let unsaved = self.is_awake() && self.life.idle_since() != self.saved_activity.0;
            let is_creating = self.life.status() == Status::Creating;
            let event = tokio::select! {
                Some(request) = self.requests.recv() => self.take(request).await,
                Some(joined) = OptionFuture::from(self.work.as_mut()) => {
                    self.work = None;
                    self.failure = self.life.task().zip(joined.map_err(Error::internal).flatten().err());
                    Some(Event::Finished(self.entry.record().status()))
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
        if self.is_awake() {
            self.save_activity().await;
        }
    }

    async fn advance(&mut self, event: Event) {
        let action = self.life.apply(event, self.service.host.now());
        self.publish();
        if matches!(event, Event::Finished(_)) {
            let failure = self.failure.clone().map(|(_, error)| error);
            match (self.asker.take(), failure) {
                (Some(asker), failure) => answer_if_awaited(asker, failure.map_or(Ok(()), Err)),
                (None, Some(error)) if self.creator.is_none() => tracing::warn!("{error}"),
                (None, _) => {}
            }
        }
        match action {
            Some(Action::CancelTask) => self.cancel.cancel(),
            Some(Action::Hibernate) => {
                let cold = self.entry.view().lease.is_some_and(|lease| !lease.keeps_memory);
                self.change_state(Task::Hibernate, None, cold, None);
            }
            Some(Action::Dispose) => self.dispose().await,
            None if matches!(event, Event::Finished(_)) => {
                let unheard = self.creator.take().is_some_and(|creator| creator.send(Ok(self.entry.view())).is_err());
                if unheard {
                    self.entry.end_unheard(Reason::CreateInterrupted);
                }
            }
            None => {}
        }
    }

    fn publish(&mut self) {
        let reason = self.life.reason();
        let is_watched = self.is_awake() && self.life.is_settled();
        let mut published = lock(&self.entry.published);
        published.status = self.life.status();
        published.idle_since = self.life.idle_since();
        published.is_settled = self.life.is_settled();
        self.guest_ending =
            published.machine.clone().filter(|_| is_watched).map(|machine| {
                self.guest_ending.take().unwrap_or_else(|| async move { machine.vm.ended().await }.boxed())
            });
        self.entry.reason.send_if_modified(|known| std::mem::replace(known, reason) != reason);
    }

    fn begin(&mut self, task: Task, work: Work, asker: Option<Reply<()>>) {
        self.life.apply(Event::Began(task), self.service.host.now());
        self.publish();
        self.work = Some(tokio::spawn(work(self.cancel.clone()).in_current_span()));
        self.asker = asker;
    }

    fn change_state(&mut self, task: Task, actor: Option<KeyId>, cold: bool, asker: Option<Reply<()>>) {
        let service = self.service.clone();
        let entry = self.entry.clone();
        self.begin(task, Box::new(move |cancel| service.change_state(entry, task, actor, cold, cancel).boxed()), asker);
    }

    async fn take(&mut self, request: Request) -> Option<Event> {
        match request {
            Request::End { reason, actor, snapshots, reply } => {
                if self.life.reason().is_none() {
                    self.disposal.actor = actor;
                }
                if snapshots == Snapshots::Delete {
                    self.disposal.snapshots = snapshots;
                }
                self.destroyers.extend(reply);
                Some(Event::End(reason))
            }
            Request::Expire => {
                let is_asleep = self.life.status() == Status::Hibernated && self.work.is_none();
                (is_asleep && self.service.has_overslept(&self.entry).await).then_some(Event::End(Reason::Expired))
            }
            Request::EndCall => Some(Event::CallEnded),
            Request::Ask(asked) => {
                self.consider(asked).await;
                None
            }
        }
    }

    async fn consider(&mut self, asked: Asked) {
        let too_many =
            || Code::TooManyCalls.with(format!("the sandbox has {} calls under way", limits::CALLS_PER_SANDBOX));
        match (self.life.consider(asked.wish()), asked) {
            (Verdict::Wait, asked) => {
                self.waiting.retain(Asked::is_awaited);
                let is_ours = matches!(asked, Asked::Become { actor: None, .. });
                match is_ours || self.waiting.len() < limits::CALLS_PER_SANDBOX as usize {
                    true => self.waiting.push_back(asked),
                    false => asked.refuse(too_many()),
                }
            }
            (Verdict::WakeFirst, asked) => match &self.failure {
                Some((Task::Wake, error)) => asked.refuse(error.clone()),
                _ => {
                    self.waiting.push_front(asked);
                    self.change_state(Task::Wake, None, false, None);
                }
            },
            (Verdict::Refuse, asked) if self.life.status() == Status::Running => asked.refuse(too_many()),
            (Verdict::Refuse, asked) => asked.refuse(self.entry.refusal()),
            (Verdict::Start(task), Asked::Become { actor, cold, reply, .. }) => {
                self.change_state(task, actor, cold, Some(reply));
            }
            (Verdict::Start(task), Asked::Still { work, reply, .. }) => self.begin(task, work, Some(reply)),
            (_, Asked::Become { reply, .. } | Asked::Still { reply, .. }) => answer_if_awaited(reply, Ok(())),
            (_, Asked::Call(reply)) => {
                let activity = self.entry.machine().map(|machine| Activity::new(self.entry.clone(), machine));
                if activity.is_some() {
                    self.life.apply(Event::CallBegan, self.service.host.now());
                    self.publish();
                }
                answer_if_awaited(reply, activity.ok_or_else(|| self.entry.refusal()));
            }
            (_, Asked::Change(change, actor, reply)) => {
                let changed = self.service.change(&self.entry, self.life.clone(), change, actor).await;
                let changed = changed.map(|life| (self.saved_activity.0, self.life) = (life.idle_since(), life));
                self.publish();
                answer_if_awaited(reply, changed);
            }
        }
    }

    async fn save_activity(&mut self) -> Option<Event> {
        let id = self.entry.id.clone();
        let since = self.life.idle_since();
        self.saved_activity = (since, Instant::now() + ACTIVITY_SAVE_INTERVAL);
        let save = move |db: &_| records::set_idle_since(db, &id, since);
        if let Err(error) = self.service.host.ledger.write_even_if_full("activity", save).await {
            tracing::warn!("cannot record the idle timer: {error}");
        }
        None
    }

    async fn dispose(&mut self) {
        let Some(reason) = self.life.reason() else { return };
        let create_error = self.failure.take().map(|(_, error)| error).filter(|_| reason == Reason::CreateFailed);
        self.disposal.notes.extend(create_error.as_ref().map(Error::to_string));
        // One attempt serves every destroy that is waiting. Nothing else in the queue matters to an ended sandbox.
        while let Ok(request) = self.requests.try_recv() {
            self.take(request).await;
        }
        self.waiting.drain(..).for_each(|asked| asked.refuse(self.entry.refusal()));

        let began = Instant::now();
        let outcome = self.disposal.attempt(&self.service.host, &self.entry, reason).await;
        let clean = outcome == Ok(Left::Nothing);
        match &outcome {
            Ok(Left::Nothing) => tracing::info!(reason = mayfly_types::wire_name(&reason), "destroyed"),
            Ok(_) => tracing::warn!("draining: something survived, and will be tried again"),
            Err(error) => tracing::error!("draining: {error}"),
        }
        if matches!(outcome, Ok(Left::Nothing | Left::OnlyRemote)) {
            lock(&self.entry.published).ticket = None;
        }
        lock(&self.entry.published).ledger_fault = outcome.err();
        self.life.apply(Event::Released { clean }, self.service.host.now());
        self.publish();
        if clean {
            self.service.stats.destroyed(&reason, began.elapsed());
            self.service.stats.traced("destroy", &self.disposal.trace);
            self.service.forget(&self.entry.id);
        } else {
            self.service.stats.failed_disposals.inc();
        }

        if let Some(creator) = self.creator.take() {
            let failed = |cause| Code::CreateFailed.with(format!("sandbox {} failed to start: {cause}", self.entry.id));
            answer_if_awaited(creator, Err(create_error.map_or_else(|| self.entry.refusal(), failed)));
        }
        for destroyer in self.destroyers.drain(..) {
            answer_if_awaited(destroyer, Ok(()));
        }
    }
}
