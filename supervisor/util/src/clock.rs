//! The wall clock, as a value that tests can replace.

use std::sync::Arc;

use jiff::Timestamp;

/// Gives the time in whole milliseconds, which is how the ledger stores it.
pub type Clock = Arc<dyn Fn() -> Timestamp + Send + Sync>;

pub fn system_clock() -> Clock {
    Arc::new(|| {
        let milliseconds = Timestamp::now().as_millisecond();
        Timestamp::from_millisecond(milliseconds).unwrap_or_default()
    })
}
