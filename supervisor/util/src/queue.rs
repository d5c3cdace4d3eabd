//! A semaphore whose queue has a bound.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// Lets a few callers in at once, and lets a bounded number wait, in order of arrival.
pub struct BoundedQueue {
    /// Has a permit for each caller that may be in or waiting.
    places: Arc<Semaphore>,
    turns: Arc<Semaphore>,
}

/// A caller's turn, which ends when this is dropped.
pub struct Turn {
    _place: OwnedSemaphorePermit,
    _turn: OwnedSemaphorePermit,
}

impl BoundedQueue {
    pub fn new(at_once: usize, waiting: usize) -> Self {
        Self { places: Arc::new(Semaphore::new(at_once + waiting)), turns: Arc::new(Semaphore::new(at_once)) }
    }

    /// Waits for a turn. Gives `None` at once if the queue is full.
    pub async fn enter(&self) -> Option<Turn> {
        let place = self.places.clone().try_acquire_owned().ok()?;
        let turn = self.turns.clone().acquire_owned().await.ok()?;
        Some(Turn { _place: place, _turn: turn })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn callers_wait_up_to_the_bound_and_are_refused_past_it() {
        let queue = BoundedQueue::new(1, 1);
        let first = queue.enter().await.unwrap();
        let past_the_bound = async {
            assert!(queue.enter().await.is_none());
            drop(first);
        };
        let (second, ()) = tokio::join!(biased; queue.enter(), past_the_bound);
        assert!(second.is_some());
    }
}
