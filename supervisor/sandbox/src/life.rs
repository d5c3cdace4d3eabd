//! What may follow what in a sandbox's life. This is a pure function of events and the time; `owner` does the I/O.

use std::time::Duration;

use jiff::Timestamp;
use mayfly_types::{Reason, Status, limits};

const FIRST_RETRY: Duration = Duration::from_secs(1);
const LONGEST_RETRY: Duration = Duration::from_secs(60);

#[derive(Debug, Clone, Copy, PartialEq)]
enum Phase {
    Creating,
    /// Ended while being created. Nothing is released until the create has stopped making things.
    Cancelling,
    Running,
    Disposing,
    Draining {
        retry_at: Timestamp,
    },
    Destroyed,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Event {
    Created,
    CreateFailed,
    /// Also asks a draining sandbox to try again now.
    End(Reason),
    CallBegan,
    CallEnded,
    SetTtl(Duration),
    /// The time has passed `Life::wake_at`, or may have.
    Tick,
    Released {
        clean: bool,
    },
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Action {
    CancelCreate,
    /// Always answered by `Event::Released`.
    Dispose,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Life {
    phase: Phase,
    /// The first reason given is the one that stands.
    reason: Option<Reason>,
    calls: u32,
    active_at: Timestamp,
    ttl: Duration,
    expires_at: Option<Timestamp>,
    failures: u32,
}

fn after(time: Timestamp, wait: Duration) -> Timestamp {
    time.checked_add(wait).unwrap_or(Timestamp::MAX)
}

impl Life {
    pub fn new(active_at: Timestamp, ttl: Duration, expires_at: Option<Timestamp>) -> Self {
        Self { phase: Phase::Creating, reason: None, calls: 0, active_at, ttl, expires_at, failures: 0 }
    }

    /// For a sandbox that an earlier supervisor created. Its timers go on from where they were.
    pub fn adopted(self) -> Self {
        Self { phase: Phase::Running, ..self }
    }

    /// For a sandbox that an earlier supervisor left dead or half disposed of. Its disposal is due at once.
    pub fn found_ended(&self, reason: Reason) -> Self {
        Self { phase: Phase::Draining { retry_at: Timestamp::UNIX_EPOCH }, reason: Some(reason), ..*self }
    }

    pub fn status(&self) -> Status {
        match self.phase {
            Phase::Creating => Status::Creating,
            Phase::Running => Status::Running,
            Phase::Cancelling | Phase::Disposing | Phase::Draining { .. } => Status::Draining,
            Phase::Destroyed => Status::Destroyed,
        }
    }

    pub fn reason(&self) -> Option<Reason> {
        self.reason
    }

    /// `None` while a call is under way.
    pub fn idle_since(&self) -> Option<Timestamp> {
        (self.calls == 0).then_some(self.active_at)
    }

    pub fn takes_calls(&self) -> bool {
        self.phase == Phase::Running && self.calls < limits::CALLS_PER_SANDBOX
    }

    fn deadline(&self) -> Option<(Timestamp, Reason)> {
        let idle = self.idle_since().filter(|_| self.phase == Phase::Running).map(|since| after(since, self.ttl));
        let deadlines = [self.expires_at.map(|at| (at, Reason::MaxLifetime)), idle.map(|at| (at, Reason::Idle))];
        deadlines.into_iter().flatten().min_by_key(|(at, _)| *at)
    }

    /// When a `Tick` will next change something.
    pub fn wake_at(&self) -> Option<Timestamp> {
        match self.phase {
            Phase::Creating | Phase::Running => self.deadline().map(|(at, _)| at),
            Phase::Draining { retry_at } => Some(retry_at),
            Phase::Cancelling | Phase::Disposing | Phase::Destroyed => None,
        }
    }

    pub fn apply(&mut self, event: Event, now: Timestamp) -> Option<Action> {
        let is_due = self.wake_at().is_some_and(|at| at <= now);
        match (self.phase, event) {
            (Phase::Creating, Event::Created) => (self.phase, self.active_at) = (Phase::Running, now),
            (Phase::Creating, Event::End(reason)) => {
                (self.phase, self.reason) = (Phase::Cancelling, Some(reason));
                return Some(Action::CancelCreate);
            }
            (Phase::Creating, Event::CreateFailed) => return self.dispose(Some(Reason::CreateFailed)),
            (Phase::Cancelling, Event::Created | Event::CreateFailed) => return self.dispose(None),
            (Phase::Running | Phase::Draining { .. }, Event::End(reason)) => return self.dispose(Some(reason)),
            (Phase::Draining { .. }, Event::Tick) if is_due => return self.dispose(None),
            (Phase::Creating | Phase::Running, Event::Tick) if is_due => {
                return self.deadline().and_then(|(_, reason)| self.apply(Event::End(reason), now));
            }
            (Phase::Running, Event::CallBegan) => self.calls += 1,
            (_, Event::CallEnded) => (self.calls, self.active_at) = (self.calls.saturating_sub(1), now),
            (Phase::Running, Event::SetTtl(ttl)) => (self.ttl, self.active_at) = (ttl, now),
            (Phase::Disposing, Event::Released { clean: true }) => self.phase = Phase::Destroyed,
            (Phase::Disposing, Event::Released { clean: false }) => {
                let wait = FIRST_RETRY.saturating_mul(2u32.saturating_pow(self.failures)).min(LONGEST_RETRY);
                (self.phase, self.failures) = (Phase::Draining { retry_at: after(now, wait) }, self.failures + 1);
            }
            _ => {}
        }
        None
    }

    fn dispose(&mut self, reason: Option<Reason>) -> Option<Action> {
        (self.phase, self.reason) = (Phase::Disposing, self.reason.or(reason));
        Some(Action::Dispose)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn at(seconds: u64) -> Timestamp {
        after(Timestamp::UNIX_EPOCH, Duration::from_secs(seconds))
    }

    fn event() -> impl Strategy<Value = Event> {
        prop_oneof![
            3 => Just(Event::Created),
            1 => Just(Event::CreateFailed),
            1 => prop_oneof![Just(Reason::Requested), Just(Reason::VmmDied)].prop_map(Event::End),
            3 => Just(Event::CallBegan),
            3 => Just(Event::CallEnded),
            1 => (1..60u64).prop_map(|ttl| Event::SetTtl(Duration::from_secs(ttl))),
            6 => Just(Event::Tick),
            3 => any::<bool>().prop_map(|clean| Event::Released { clean }),
        ]
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(2000))]
        #[test]
        fn no_order_of_events_breaks_a_rule(
            steps in prop::collection::vec((event(), 0..20u64), 0..40),
            lifetime in prop::option::of(1..300u64),
        ) {
            let mut life = Life::new(at(0), Duration::from_secs(30), lifetime.map(at));
            let (mut now, mut making, mut releasing) = (0, true, false);
            for (event, wait) in steps {
                now += wait;
                let before = life.clone();
                let action = life.apply(event, at(now));
                making &= !matches!(event, Event::Created | Event::CreateFailed);
                let confirmed = releasing && event == Event::Released { clean: true };
                releasing &= !matches!(event, Event::Released { .. });

                if action == Some(Action::Dispose) {
                    prop_assert!(!making, "released while still being made");
                    prop_assert!(!releasing, "released twice at once");
                    releasing = true;
                }
                prop_assert_eq!(life.status() == Status::Destroyed, confirmed || before.status() == Status::Destroyed);
                prop_assert_eq!(life.reason.is_some(), matches!(life.status(), Status::Draining | Status::Destroyed));
                prop_assert!(before.reason.is_none() || before.reason == life.reason, "the reason changed");
                prop_assert!(life.reason.is_none() || !life.takes_calls());
                match life.reason.filter(|_| before.reason.is_none()) {
                    Some(Reason::Idle) => prop_assert!(before.calls == 0 && after(before.active_at, before.ttl) <= at(now)),
                    Some(Reason::MaxLifetime) => prop_assert!(lifetime.is_some_and(|lifetime| lifetime <= now)),
                    _ => {}
                }
                if event == Event::Tick {
                    prop_assert!(life.wake_at().is_none_or(|wake| wake > at(now)), "a deadline was missed");
                }
            }

            // Left alone, with its calls ended and its faults cleared, it is destroyed.
            life.apply(Event::Created, at(now));
            (0..life.calls).for_each(|_| assert_eq!(life.apply(Event::CallEnded, at(now)), None));
            if let Some(wake) = life.wake_at() {
                prop_assert_eq!(life.apply(Event::Tick, wake), Some(Action::Dispose));
            }
            life.apply(Event::Released { clean: true }, at(now));
            prop_assert_eq!(life.status(), Status::Destroyed);
        }
    }

    #[test]
    fn retries_back_off_to_a_minute() {
        let mut life = Life::new(at(0), Duration::from_secs(1), None).adopted();
        let waits = [1, 2, 4, 8, 16, 32, 60, 60].map(|expected| {
            assert_eq!(life.apply(Event::End(Reason::Requested), at(0)), Some(Action::Dispose));
            life.apply(Event::Released { clean: false }, at(0));
            (life.wake_at(), Some(at(expected)))
        });
        assert!(waits.iter().all(|(found, expected)| found == expected), "{waits:?}");
    }
}
