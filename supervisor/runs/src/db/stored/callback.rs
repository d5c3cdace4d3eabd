//! A run's callback as it is stored.

use jiff::Timestamp;
use mayfly_types::{Callback, CallbackAttempt};
use serde::{Deserialize, Serialize};

/// What is sealed in `callbacks.sealed`.
#[derive(Serialize, Deserialize)]
pub struct StoredDelivery {
    pub callback: StoredCallback,
    /// Empty until the run has ended.
    pub body: String,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct StoredCallback {
    url: String,
    secret: String,
}

impl From<Callback> for StoredCallback {
    fn from(callback: Callback) -> Self {
        Self { url: callback.url, secret: callback.secret }
    }
}

impl From<StoredCallback> for Callback {
    fn from(stored: StoredCallback) -> Self {
        Self { url: stored.url, secret: stored.secret }
    }
}

/// One item of the list in `callbacks.attempts`.
#[derive(Serialize, Deserialize)]
pub struct StoredAttempt {
    at: Timestamp,
    delivered: bool,
    status: Option<u16>,
    error: Option<String>,
    next_at: Option<Timestamp>,
}

impl From<CallbackAttempt> for StoredAttempt {
    fn from(attempt: CallbackAttempt) -> Self {
        Self {
            at: attempt.at,
            delivered: attempt.delivered,
            status: attempt.status,
            error: attempt.error,
            next_at: attempt.next_at,
        }
    }
}

impl From<StoredAttempt> for CallbackAttempt {
    fn from(stored: StoredAttempt) -> Self {
        Self {
            at: stored.at,
            delivered: stored.delivered,
            status: stored.status,
            error: stored.error,
            next_at: stored.next_at,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::db::stored::assert_round_trip;

    #[test]
    fn a_callback_is_stored_as_the_release_stored_it() {
        let released = r#"{"callback":{"url":"https://a.test/","secret":"s"},"body":"{}"}"#;
        let delivery: StoredDelivery = serde_json::from_str(released).unwrap();
        assert_eq!(serde_json::to_string(&delivery).unwrap(), released);
        assert_round_trip::<StoredAttempt, CallbackAttempt>(
            r#"{"at":"2026-01-01T00:00:00Z","delivered":false,"status":500,"error":null,"next_at":"2026-01-01T00:00:01Z"}"#,
        );
    }
}
