//! Keeps a freeze from coming between the two calls that give an upload its name.

use std::sync::{Mutex, MutexGuard, TryLockError};
use std::time::{Duration, Instant};

use crate::system::lock;

/// A rename may itself be waiting for a filesystem that a program has frozen.
const TIMEOUT: Duration = Duration::from_secs(1);
const POLL_INTERVAL: Duration = Duration::from_millis(1);

static RENAMING: Mutex<()> = Mutex::new(());

/// Holds off a freeze until the result is dropped. Blocks.
pub fn begin() -> MutexGuard<'static, ()> {
    lock(&RENAMING)
}

/// Waits a bounded time for a rename that is under way, and holds off the next until the result is dropped. Blocks.
pub fn hold_off() -> Option<MutexGuard<'static, ()>> {
    let began = Instant::now();
    loop {
        match RENAMING.try_lock() {
            Err(TryLockError::WouldBlock) if began.elapsed() < TIMEOUT => std::thread::sleep(POLL_INTERVAL),
            outcome => return outcome.ok(),
        }
    }
}
