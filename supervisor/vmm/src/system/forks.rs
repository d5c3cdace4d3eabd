//! Keeps track of launches that are between fork and exec. During that time the child has a copy of every descriptor
//! of the supervisor.

use std::fs::File;
use std::sync::{PoisonError, RwLock, RwLockReadGuard};

static FORKS: RwLock<()> = RwLock::new(());

/// Gives a guard that a launch holds from before its fork until its exec.
pub fn begin() -> RwLockReadGuard<'static, ()> {
    FORKS.read().unwrap_or_else(PoisonError::into_inner)
}

/// Closes `file`, and returns once no launch has a copy of it either. Blocks.
pub fn close_everywhere(file: File) {
    drop(file);
    let no_forks = FORKS.write().unwrap_or_else(PoisonError::into_inner);
    drop(no_forks);
}
