//! Changes to the settings of a sandbox that exists.

use std::time::Duration;

use jiff::Timestamp;
use mayfly_types::{ChangeLifecycle, NetworkPolicy, OnIdle, Result, Sandbox, Visibility};

use crate::model::state_machine::{Event, StateMachine};

/// A change to a sandbox's timers, its network policy, or who may open its previews.
pub enum Change {
    Lifecycle(ChangeLifecycle),
    Network(NetworkPolicy),
    Previews(Visibility),
}

impl Change {
    /// Makes the change to a sandbox and to its timers.
    pub fn apply(self, sandbox: &mut Sandbox, state: &mut StateMachine, now: Timestamp) -> Result<()> {
        match self {
            Self::Lifecycle(change) => change_lifecycle(change, sandbox, state, now)?,
            Self::Network(policy) => sandbox.network = policy,
            Self::Previews(choice) => sandbox.previews = choice,
        }
        Ok(())
    }
}

fn change_lifecycle(
    change: ChangeLifecycle,
    sandbox: &mut Sandbox,
    state: &mut StateMachine,
    now: Timestamp,
) -> Result<()> {
    if let Some(seconds) = change.ttl_seconds {
        sandbox.ttl_seconds = seconds;
        state.apply(Event::SetTtl(Duration::from_secs(seconds)), now);
    }
    if let Some(on_idle) = change.on_idle()? {
        sandbox.persistent = on_idle == OnIdle::Hibernate;
    }
    state.apply(Event::SetPersistent(sandbox.persistent), now);
    if let Some(seconds) = change.keep_hibernated_seconds {
        sandbox.keep_hibernated_seconds = seconds;
    }
    if let Some(owner) = change.owner {
        sandbox.owner = owner;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use mayfly_types::Status;

    use super::*;
    use crate::model::examples::{self, at};
    use crate::model::state_machine::Action;

    fn changed(change: ChangeLifecycle) -> (Sandbox, StateMachine) {
        let mut sandbox = examples::sandbox();
        let mut state = StateMachine::of(&sandbox, at(0)).adopted(Status::Running);
        Change::Lifecycle(change).apply(&mut sandbox, &mut state, at(100)).unwrap();
        (sandbox, state)
    }

    #[test]
    fn a_new_ttl_runs_from_the_change() {
        let change = ChangeLifecycle { ttl_seconds: Some(30), persistent: Some(true), ..ChangeLifecycle::default() };
        let (sandbox, mut state) = changed(change);

        assert_eq!(sandbox.ttl_seconds, 30);
        assert_eq!(state.next_tick_at(), Some(at(130)));
        assert_eq!(state.apply(Event::Tick, at(130)), Some(Action::Hibernate));
    }

    #[test]
    fn what_a_change_does_not_name_stays() {
        let (sandbox, state) = changed(ChangeLifecycle { owner: Some("grace".into()), ..ChangeLifecycle::default() });

        assert_eq!(sandbox.owner, "grace");
        assert_eq!(sandbox.keep_hibernated_seconds, Some(60));
        assert_eq!(state.idle_since(), Some(at(0)));
    }
}
