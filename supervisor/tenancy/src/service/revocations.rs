//! Tells whatever a key has open that the key has been revoked, or has expired.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use mayfly_types::{Code, Error, Key, KeyId};
use mayfly_util::Clock;
use tokio::sync::watch;

/// A request that read its key just before the revocation begins to listen well within this time.
const REMEMBERED_FOR: Duration = Duration::from_secs(600);
/// An expiry is a wall-clock time, and the clock may be set meanwhile.
const LONGEST_SLEEP: Duration = Duration::from_secs(30);

/// The keys that have lately been revoked, each with when.
#[derive(Clone, Default)]
pub struct Revocations(watch::Sender<HashMap<KeyId, Instant>>);

impl Revocations {
    /// Announces a revocation that has committed.
    pub fn announce(&self, key: KeyId) {
        self.0.send_modify(|revoked| {
            revoked.retain(|_, at| at.elapsed() < REMEMBERED_FOR);
            revoked.insert(key, Instant::now());
        });
    }

    /// Completes when a key is revoked or expires.
    pub fn key_ended(&self, key: &Key, clock: Clock) -> impl Future<Output = Error> + Send + use<> {
        let mut revocations = self.0.subscribe();
        let id = key.id.clone();
        let expires_at = key.expires_at;
        let expired = async move {
            let Some(expires_at) = expires_at else { return std::future::pending().await };
            while let Ok(left) = Duration::try_from(expires_at.duration_since(clock())) {
                tokio::time::sleep(left.min(LONGEST_SLEEP)).await;
            }
        };
        async move {
            let revoked = async { revocations.wait_for(|revoked| revoked.contains_key(&id)).await.is_ok() };
            let why = tokio::select! {
                true = revoked => "has been revoked",
                () = expired => "has expired",
            };
            Code::Unauthorized.with(format!("the API key {why}"))
        }
    }
}
