//! What may follow what in a sandbox's life. This is a pure function of events and the time; `owner` does the I/O.

use std::time::Duration;

use jiff::Timestamp;
use mayfly_types::{Lease, Reason, Sandbox, Status, limits};

const FIRST_RETRY: Duration = Duration::from_secs(1);
const LONGEST_RETRY: Duration = Duration::from_secs(60);

#[derive(Debug, Clone, Copy, PartialEq)]
enum Phase {
    Creating,
    Running,
    Paused,
    Hibernated,
    /// Ended during a task. Nothing is released until that has stopped making things.
    Cancelling,
    Disposing,
    Draining {
        retry_at: Timestamp,
    },
    Destroyed,
}

/// Work that takes a while. A sandbox has one at a time.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Task {
    Create,
    Pause,
    Resume,
    Hibernate,
    Wake,
    /// For a snapshot or a fork.
    Capture,
    /// Stands still while a volume is copied. That is no activity of its own.
    HoldStill,
}

/// What a caller wants.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Wish {
    Call,
    Change,
    Run,
    Pause,
    Hibernate,
    Capture,
    HoldStill,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Verdict {
    /// It needs no task.
    Now,
    Start(Task),
    /// Until the task under way has finished.
    Wait,
    WakeFirst,
    Refuse,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Event {
    /// Always answered by `Finished`.
    Began(Task),
    /// With the status that the task left in the ledger.
    Finished(Status),
    /// Also asks a draining sandbox to try again now.
    End(Reason),
    CallBegan,
    CallEnded,
    SetTtl(Duration),
    SetPersistent(bool),
    /// The time has passed `Life::wake_at`, or may have.
    Tick,
    Released {
        clean: bool,
    },
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Action {
    CancelTask,
    /// Always answered by `Event::Began`.
    Hibernate,
    /// Always answered by `Event::Released`.
    Dispose,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Life {
    phase: Phase,
    task: Option<Task>,
    /// The first reason given is the one that stands.
    reason: Option<Reason>,
    calls: u32,
    active_at: Timestamp,
    ttl: Duration,
    is_persistent: bool,
    lease: Option<Lease>,
    /// When a hibernation that failed is worth trying again.
    not_before: Timestamp,
    expires_at: Option<Timestamp>,
    failures: u32,
}

fn after(time: Timestamp, wait: Duration) -> Timestamp {
    time.checked_add(wait).unwrap_or(Timestamp::MAX)
}

fn phase_of(status: Status) -> Phase {
    match status {
        Status::Paused => Phase::Paused,
        Status::Hibernated => Phase::Hibernated,
        _ => Phase::Running,
    }
}

impl Life {
    fn new(active_at: Timestamp, ttl: Duration, expires_at: Option<Timestamp>) -> Self {
        Self {
            phase: Phase::Creating,
            task: Some(Task::Create),
            reason: None,
            calls: 0,
            active_at,
            ttl,
            is_persistent: false,
            lease: None,
            not_before: Timestamp::MIN,
            expires_at,
            failures: 0,
        }
    }

    pub fn of(sandbox: &Sandbox, active_at: Timestamp) -> Self {
        let life = Self::new(active_at, Duration::from_secs(sandbox.ttl_seconds), sandbox.expires_at);
        Self { is_persistent: sandbox.persistent, lease: sandbox.lease, ..life }
    }

    /// For a sandbox that an earlier supervisor created. Its timers go on from where they were.
    pub fn adopted(self, status: Status) -> Self {
        Self { phase: phase_of(status), task: None, ..self }
    }

    /// For a sandbox that an earlier supervisor left dead or half disposed of. Its disposal is due at once.
    pub fn found_ended(&self, reason: Reason) -> Self {
        Self { phase: Phase::Draining { retry_at: Timestamp::UNIX_EPOCH }, task: None, reason: Some(reason), ..*self }
    }

    pub fn status(&self) -> Status {
        match self.phase {
            Phase::Creating => Status::Creating,
            Phase::Running => Status::Running,
            Phase::Paused => Status::Paused,
            Phase::Hibernated => Status::Hibernated,
            Phase::Cancelling | Phase::Disposing | Phase::Draining { .. } => Status::Draining,
            Phase::Destroyed => Status::Destroyed,
        }
    }

    pub fn reason(&self) -> Option<Reason> {
        self.reason
    }

    pub fn task(&self) -> Option<Task> {
        self.task
    }

    /// Whether it should have all its resources now, rather than be making or releasing some.
    pub fn is_settled(&self) -> bool {
        self.reason.is_none() && !matches!(self.task, Some(Task::Create | Task::Hibernate | Task::Wake))
    }

    /// When its `ttl` began to run. Unless it has a lease, `None` while a call is under way.
    pub fn idle_since(&self) -> Option<Timestamp> {
        (self.calls == 0 || self.lease.is_some()).then_some(self.active_at)
    }

    pub fn consider(&self, wish: Wish) -> Verdict {
        match (self.phase, self.task, wish) {
            (Phase::Running, None | Some(Task::Capture | Task::HoldStill), Wish::Call) => {
                if self.calls < limits::CALLS_PER_SANDBOX { Verdict::Now } else { Verdict::Refuse }
            }
            (Phase::Running | Phase::Paused | Phase::Hibernated, Some(_), _) => Verdict::Wait,
            (Phase::Running | Phase::Paused | Phase::Hibernated, _, Wish::Change)
            | (Phase::Running, _, Wish::Run)
            | (Phase::Paused, _, Wish::Pause)
            | (Phase::Hibernated, _, Wish::Hibernate | Wish::HoldStill) => Verdict::Now,
            (Phase::Running, _, Wish::Pause) => Verdict::Start(Task::Pause),
            (Phase::Paused, _, Wish::Run) => Verdict::Start(Task::Resume),
            (Phase::Running | Phase::Paused, _, Wish::Hibernate) => Verdict::Start(Task::Hibernate),
            (Phase::Running | Phase::Paused, _, Wish::Capture) => Verdict::Start(Task::Capture),
            (Phase::Running | Phase::Paused, _, Wish::HoldStill) => Verdict::Start(Task::HoldStill),
            (Phase::Hibernated, _, Wish::Run) => Verdict::Start(Task::Wake),
            (Phase::Hibernated, _, Wish::Call | Wish::Capture)
                if self.lease.is_some_and(|lease| !lease.wakes_on_use) =>
            {
                Verdict::Refuse
            }
            (Phase::Hibernated, _, Wish::Call | Wish::Capture) => Verdict::WakeFirst,
            _ => Verdict::Refuse,
        }
    }

    fn deadline(&self) -> Option<(Timestamp, Reason)> {
        let can_idle = matches!(self.phase, Phase::Running | Phase::Paused) && self.task.is_none();
        let not_before = if self.is_persistent { self.not_before } else { Timestamp::MIN };
        let idle = self.idle_since().filter(|_| can_idle).map(|since| after(since, self.ttl).max(not_before));
        let deadlines = [self.expires_at.map(|at| (at, Reason::MaxLifetime)), idle.map(|at| (at, Reason::Idle))];
        deadlines.into_iter().flatten().min_by_key(|(at, _)| *at)
    }

    /// When a `Tick` will next change something.
    pub fn wake_at(&self) -> Option<Timestamp> {
        match self.phase {
            Phase::Draining { retry_at } => Some(retry_at),
            _ => self.deadline().map(|(at, _)| at).filter(|_| self.reason.is_none()),
        }
    }

    pub fn apply(&mut self, event: Event, now: Timestamp) -> Option<Action> {
        let is_due = self.wake_at().is_some_and(|at| at <= now);
        match (self.phase, event) {
            (_, Event::Began(task)) => self.task = Some(task),
            (_, Event::Finished(status)) => return self.finish(status, now),
            (Phase::Draining { .. }, Event::End(reason)) => return self.dispose(Some(reason)),
            (_, Event::End(reason)) if self.reason.is_none() && self.task.is_some() => {
                self.phase = Phase::Cancelling;
                self.reason = Some(reason);
                return Some(Action::CancelTask);
            }
            (_, Event::End(reason)) if self.reason.is_none() => return self.dispose(Some(reason)),
            (Phase::Draining { .. }, Event::Tick) if is_due => return self.dispose(None),
            (_, Event::Tick) if is_due => {
                let is_over = self.expires_at.is_some_and(|at| at <= now);
                return match self.deadline()?.1 {
                    Reason::Idle if self.is_persistent && !is_over => Some(Action::Hibernate),
                    Reason::Idle if self.is_persistent || self.lease.is_some() => {
                        self.apply(Event::End(Reason::MaxLifetime), now)
                    }
                    reason => self.apply(Event::End(reason), now),
                };
            }
            (Phase::Running, Event::CallBegan) => self.calls += 1,
            (_, Event::CallEnded) if self.lease.is_some() => self.calls = self.calls.saturating_sub(1),
            (_, Event::CallEnded) => (self.calls, self.active_at) = (self.calls.saturating_sub(1), now),
            (_, Event::SetTtl(ttl)) => (self.ttl, self.active_at) = (ttl, now),
            (_, Event::SetPersistent(is_so)) => self.is_persistent = is_so,
            (Phase::Disposing, Event::Released { clean: true }) => self.phase = Phase::Destroyed,
            (Phase::Disposing, Event::Released { clean: false }) => {
                let wait = FIRST_RETRY.saturating_mul(2u32.saturating_pow(self.failures)).min(LONGEST_RETRY);
                self.phase = Phase::Draining { retry_at: after(now, wait) };
                self.failures = self.failures + 1;
            }
            _ => {}
        }
        None
    }

    fn finish(&mut self, status: Status, now: Timestamp) -> Option<Action> {
        let task = self.task.take()?;
        if self.phase == Phase::Cancelling || status == Status::Creating {
            return self.dispose(Some(Reason::CreateFailed));
        }
        self.phase = phase_of(status);
        match task {
            Task::HoldStill => {}
            Task::Hibernate if status != Status::Hibernated => self.not_before = after(now, LONGEST_RETRY),
            Task::Capture | Task::Pause | Task::Resume if self.lease.is_some() => {}
            _ => self.active_at = now,
        }
        None
    }

    fn dispose(&mut self, reason: Option<Reason>) -> Option<Action> {
        self.phase = Phase::Disposing;
        self.reason = self.reason.or(reason);
        Some(Action::Dispose)
    }
}

#[cfg(test)]
mod tests;
