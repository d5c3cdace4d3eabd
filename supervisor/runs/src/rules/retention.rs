//! How long an ended run, its events, its content and its files are kept.

use std::time::Duration;

use jiff::Timestamp;
use mayfly_types::config::Config;

#[derive(Debug, Clone, Copy)]
pub struct Retention {
    /// How long an ordinary run and all of its parts are kept.
    pub ordinary: Duration,
    pub zero_retention_events: Duration,
    pub zero_retention_output: Duration,
}

/// When each part of one run is to be deleted.
#[derive(Debug, PartialEq)]
pub struct Expiry {
    pub events: Timestamp,
    pub content: Timestamp,
    pub record: Timestamp,
}

impl Retention {
    pub fn of(config: &Config) -> Self {
        Self {
            ordinary: Duration::from_secs_f64(config.keep_runs_days * 86_400.0),
            zero_retention_events: Duration::from_secs(config.zero_retention_events_seconds),
            zero_retention_output: Duration::from_secs(config.zero_retention_output_seconds),
        }
    }

    pub fn expiry(&self, ended_at: Timestamp, is_zero_retention: bool) -> Expiry {
        let record = ended_at + self.ordinary;
        if !is_zero_retention {
            return Expiry { events: record, content: record, record };
        }
        Expiry {
            events: ended_at + self.zero_retention_events.min(self.ordinary),
            content: ended_at + self.zero_retention_output.min(self.ordinary),
            record,
        }
    }
}

impl Expiry {
    /// When the next part expires, or `None` if all have.
    pub fn next_after(&self, now: Timestamp) -> Option<Timestamp> {
        [self.events, self.content, self.record].into_iter().filter(|at| *at > now).min()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    #[test]
    fn no_part_of_a_run_outlives_its_record() {
        let retention = Retention {
            ordinary: Duration::from_secs(100),
            zero_retention_events: Duration::from_secs(10),
            zero_retention_output: Duration::from_secs(500),
        };
        assert_eq!(retention.expiry(at(0), false), Expiry { events: at(100), content: at(100), record: at(100) });

        let expiry = retention.expiry(at(0), true);
        assert_eq!(expiry, Expiry { events: at(10), content: at(100), record: at(100) });
        assert_eq!(expiry.next_after(at(9)), Some(at(10)));
        assert_eq!(expiry.next_after(at(10)), Some(at(100)));
        assert_eq!(expiry.next_after(at(100)), None);
    }
}
