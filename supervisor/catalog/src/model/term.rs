//! When something expires. This is a pure function of its use and the time.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Rule {
    Never,
    At(Timestamp),
    /// It expires this many seconds after it was last wanted.
    After(u64),
}

impl Rule {
    pub fn after(seconds: Option<u64>) -> Self {
        seconds.map_or(Self::Never, Self::After)
    }

    pub fn at(time: Option<Timestamp>) -> Self {
        time.map_or(Self::Never, Self::At)
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Term {
    pub rule: Rule,
    /// Since when a snapshot has had no source, a volume no sandbox, or a hibernated sandbox no machine.
    pub since: Option<Timestamp>,
    /// The expiry that an `expiring` event has announced.
    pub warned_of: Option<Timestamp>,
}

#[derive(Debug, PartialEq)]
pub enum Due {
    Warning(Timestamp),
    Expiry,
}

impl Term {
    pub fn expires_at(&self) -> Option<Timestamp> {
        match self.rule {
            Rule::Never => None,
            Rule::At(time) => Some(time),
            Rule::After(seconds) => self.since?.checked_add(Duration::from_secs(seconds)).ok(),
        }
    }

    /// `notice` is how long ahead the warning comes.
    pub fn due(&self, now: Timestamp, notice: Duration, is_in_use: bool) -> Option<Due> {
        let at = self.expires_at()?;
        if self.warned_of != Some(at) {
            return (at <= now + notice).then_some(Due::Warning(at));
        }
        (at <= now && !is_in_use).then_some(Due::Expiry)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn at(seconds: u64) -> Timestamp {
        Timestamp::UNIX_EPOCH + Duration::from_secs(seconds)
    }

    fn rule() -> impl Strategy<Value = Rule> {
        prop_oneof![
            Just(Rule::Never),
            (0..200u64).prop_map(|time| Rule::At(at(time))),
            (1..50u64).prop_map(Rule::After)
        ]
    }

    proptest! {
        #[test]
        fn nothing_expires_early_in_use_or_unannounced(
            steps in prop::collection::vec((prop::option::weighted(0.2, rule()), any::<bool>(), 0..20u64), 0..40),
        ) {
            let mut term = Term { rule: Rule::After(30), since: None, warned_of: None };
            let mut now = 0;
            let mut announced = Vec::new();
            let notice = Duration::from_secs(10);
            for (change, is_in_use, wait) in steps {
                now += wait;
                term.rule = change.unwrap_or(term.rule);
                term.since = (!is_in_use).then(|| term.since.unwrap_or(at(now)));
                match term.due(at(now), notice, is_in_use) {
                    Some(Due::Warning(time)) => { announced.push(time); term.warned_of = Some(time); }
                    Some(Due::Expiry) => {
                        let time = term.expires_at().unwrap();
                        prop_assert!(!is_in_use && time <= at(now) && announced.contains(&time));
                    }
                    None => {}
                }
            }

            // Left alone, all but what is kept for ever goes within two rounds.
            term.since = term.since.or(Some(at(now)));
            if let Some(Due::Warning(time)) = term.due(at(9999), notice, false) {
                term.warned_of = Some(time);
            }
            prop_assert_eq!(term.due(at(9999), notice, false), (term.rule != Rule::Never).then_some(Due::Expiry));
        }
    }
}
