//! Threads for bulk work that one organization can ask for without end, such as reports and the hashing of uploads.
//!
//! They are a pool of their own, because a thread that has lowered its priority may not raise it again.

use std::sync::LazyLock;

use mayfly_types::Error;
use tokio::runtime::{Builder, Runtime};

/// At this niceness a thread gets about a tenth of a processor that an ordinary thread wants too.
const NICENESS: i32 = 10;

/// Only this runtime's pool of blocking threads is used.
static POOL: LazyLock<std::io::Result<Runtime>> =
    LazyLock::new(|| Builder::new_current_thread().thread_name("low-priority").on_thread_start(lower_priority).build());

/// On Linux, this changes the calling thread alone.
fn lower_priority() {
    if let Err(error) = rustix::process::nice(NICENESS) {
        tracing::warn!("cannot lower a thread's priority: {error}");
    }
}

/// Runs blocking work on a thread that gives way to every other.
pub async fn at_low_priority<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T, Error> {
    let pool = POOL.as_ref().map_err(Error::internal)?;
    pool.spawn_blocking(work).await.map_err(Error::internal)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_pools_threads_are_nicer() {
        let niceness = || rustix::process::getpriority_process(None).unwrap();
        let own = niceness();
        let runtime = Builder::new_current_thread().build().unwrap();

        let in_pool = runtime.block_on(at_low_priority(niceness)).unwrap();

        assert_eq!(in_pool, (own + NICENESS).min(19));
        assert_eq!(niceness(), own);
    }
}
