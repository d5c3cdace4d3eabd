//! A mutex for each key, which exists only while somebody holds it or waits for it.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};

use crate::mutex::lock;

/// Holds one key of a [`KeyedMutex`] until it is dropped.
pub type KeyedGuard = tokio::sync::OwnedMutexGuard<()>;

/// Clones share their keys.
#[derive(Clone, Default)]
pub struct KeyedMutex(Arc<Mutex<HashMap<String, Weak<tokio::sync::Mutex<()>>>>>);

impl KeyedMutex {
    fn mutex_for(&self, key: &str) -> Arc<tokio::sync::Mutex<()>> {
        let mut mutexes = lock(&self.0);
        mutexes.retain(|_, mutex| mutex.strong_count() > 0);
        let mutex = mutexes.get(key).and_then(Weak::upgrade).unwrap_or_default();
        mutexes.insert(key.into(), Arc::downgrade(&mutex));
        mutex
    }

    pub async fn lock(&self, key: &str) -> KeyedGuard {
        self.mutex_for(key).lock_owned().await
    }

    /// Gives `None` if somebody else holds the key.
    pub fn try_lock(&self, key: &str) -> Option<KeyedGuard> {
        self.mutex_for(key).try_lock_owned().ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_is_held_by_one_at_a_time_and_forgotten_afterwards() {
        let mutex = KeyedMutex::default();
        let guard = mutex.try_lock("one").unwrap();
        assert!(mutex.clone().try_lock("one").is_none());
        assert!(mutex.try_lock("two").is_some());

        drop(guard);
        let _guard = mutex.try_lock("one").unwrap();
        assert_eq!(lock(&mutex.0).len(), 1);
    }
}
