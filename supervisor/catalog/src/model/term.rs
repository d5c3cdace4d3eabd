//! When something expires. This is a pure function of its use and the time.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::model::watch::Gap;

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
    /// When the notice of that expiry ends, if the host was down or its clock was set during the notice.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub notice_ends: Option<Timestamp>,
    /// An item that was restored from a backup does not expire before this, whatever its rule is changed to.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reprieve_ends: Option<Timestamp>,
}

#[derive(Debug, PartialEq)]
pub enum Due {
    Warning(Timestamp),
    Expiry,
}

/// What a gap in the host's watch did to a term.
#[derive(Debug, PartialEq)]
pub enum Amended {
    No,
    Quietly,
    /// Its owner must be told of its new expiry.
    WithWarning,
}

impl Term {
    pub fn new(rule: Rule, since: Option<Timestamp>) -> Self {
        Self { rule, since, warned_of: None, notice_ends: None, reprieve_ends: None }
    }

    /// Gives the expiry that a warning announces.
    fn planned_expiry(&self) -> Option<Timestamp> {
        let by_rule = match self.rule {
            Rule::Never => return None,
            Rule::At(time) => time,
            Rule::After(seconds) => self.since?.checked_add(Duration::from_secs(seconds)).ok()?,
        };
        Some(by_rule.max(self.reprieve_ends.unwrap_or(by_rule)))
    }

    pub fn expires_at(&self) -> Option<Timestamp> {
        let planned = self.planned_expiry()?;
        let notice_ends = self.notice_ends.filter(|_| self.warned_of == Some(planned));
        Some(planned.max(notice_ends.unwrap_or(planned)))
    }

    /// `notice` is how long ahead the warning comes.
    pub fn due(&self, now: Timestamp, notice: Duration, is_in_use: bool) -> Option<Due> {
        let planned = self.planned_expiry()?;
        if self.warned_of != Some(planned) {
            return (planned <= now + notice).then_some(Due::Warning(planned));
        }
        (self.expires_at()? <= now && !is_in_use).then_some(Due::Expiry)
    }

    /// Notes a warning that came on time.
    pub fn warn_of(&mut self, expiry: Timestamp) {
        self.warned_of = Some(expiry);
        self.notice_ends = None;
    }

    /// Gives back the notice that passed while nobody could be warned, or act on a warning.
    pub fn make_up_for(&mut self, gap: Gap, notice: Duration) -> Amended {
        let (Some(planned), Some(expiry)) = (self.planned_expiry(), self.expires_at()) else { return Amended::No };
        let whole_notice_ends = gap.to + notice;
        let is_warned = self.warned_of == Some(planned);

        // Only a clock that has been set back leaves a warning so far ahead of its expiry.
        if is_warned && planned > whole_notice_ends {
            *self = Self { warned_of: None, notice_ends: None, ..*self };
            return Amended::Quietly;
        }
        if is_warned && expiry > whole_notice_ends {
            self.notice_ends = Some(whole_notice_ends);
            return Amended::Quietly;
        }

        let is_overdue = expiry <= gap.to;
        if planned > whole_notice_ends || !(is_overdue || gap.is_long_beside(notice)) {
            return Amended::No;
        }
        let notice_left = match gap.from {
            Some(from) if is_warned && expiry <= from => return Amended::No,
            Some(from) if is_warned => expiry.duration_since(from).unsigned_abs().min(notice),
            _ => notice,
        };
        self.warned_of = Some(planned);
        self.notice_ends = Some(gap.to + notice_left);
        Amended::WithWarning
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

    #[test]
    fn a_reprieve_outlasts_every_change_of_the_rule_and_leaves_the_rule_in_force() {
        let mut term = Term { reprieve_ends: Some(at(100)), ..Term::new(Rule::After(30), Some(at(0))) };
        assert_eq!(term.expires_at(), Some(at(100)));
        term.since = Some(at(90));
        assert_eq!(term.expires_at(), Some(at(120)));
        term.rule = Rule::At(at(5));
        assert_eq!(term.expires_at(), Some(at(100)));
    }

    #[test]
    fn a_clock_that_was_far_ahead_for_a_while_changes_nothing() {
        let notice = Duration::from_secs(10);
        let original = Term::new(Rule::At(at(50)), None);
        let mut term = original.clone();
        assert_eq!(term.make_up_for(Gap { from: Some(at(0)), to: at(9000) }, notice), Amended::WithWarning);
        assert_eq!(term.due(at(9009), notice, false), None);
        term.make_up_for(Gap { from: Some(at(9009)), to: at(9) }, notice);
        assert_eq!(term, original);
    }

    proptest! {
        #[test]
        fn downtime_takes_nothing_from_the_notice(
            expiry in 20..200u64,
            outages in prop::collection::btree_map(0..200u64, 2..300u64, 0..4),
        ) {
            let notice = Duration::from_secs(10);
            let mut term = Term::new(Rule::At(at(expiry)), None);
            let mut now = 0;
            let mut seconds_of_notice = 0;
            loop {
                match term.due(at(now), notice, false) {
                    Some(Due::Warning(time)) => term.warn_of(time),
                    Some(Due::Expiry) => break,
                    None => {}
                }
                if let Some(length) = outages.get(&now) {
                    term.make_up_for(Gap { from: Some(at(now)), to: at(now + length) }, notice);
                    now += length;
                } else {
                    seconds_of_notice += u64::from(term.warned_of.is_some());
                    now += 1;
                }
            }
            prop_assert_eq!(seconds_of_notice, notice.as_secs());
            prop_assert!(now >= expiry);
        }


        #[test]
        fn nothing_expires_early_in_use_or_unannounced(
            steps in prop::collection::vec((prop::option::weighted(0.2, rule()), any::<bool>(), 0..20u64), 0..40),
        ) {
            let mut term = Term::new(Rule::After(30), None);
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
