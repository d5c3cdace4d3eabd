//! Gives up a wait when its work is cancelled.

use anyhow::anyhow;
use tokio_util::sync::CancellationToken;

/// Waits for `work`, or drops it and fails when `cancel` fires.
pub async fn unless_cancelled<T, E: From<anyhow::Error>>(
    cancel: &CancellationToken,
    work: impl Future<Output = Result<T, E>>,
) -> Result<T, E> {
    match cancel.run_until_cancelled(work).await {
        Some(outcome) => outcome,
        None => Err(anyhow!("it was cancelled").into()),
    }
}
