//! Running work on other tasks and threads, and answering whoever waits for it.

use mayfly_types::Error;
use tokio::sync::oneshot;

/// Runs blocking work off the async threads. Use [`run_blocking`] for work that can fail with an error code.
pub async fn blocking<T, E>(work: impl FnOnce() -> Result<T, E> + Send + 'static) -> anyhow::Result<T>
where
    T: Send + 'static,
    E: Into<anyhow::Error> + Send + 'static,
{
    tokio::task::spawn_blocking(work).await?.map_err(Into::into)
}

/// Runs blocking work off the async threads. A failure keeps its error code.
pub async fn run_blocking<T, E>(work: impl FnOnce() -> Result<T, E> + Send + 'static) -> Result<T, Error>
where
    T: Send + 'static,
    E: Into<Error> + Send + 'static,
{
    let outcome = tokio::task::spawn_blocking(work).await.map_err(Error::internal)?;
    outcome.map_err(Into::into)
}

/// Runs `work` to its end even if the caller stops waiting.
pub async fn detached<T: Send + 'static>(
    work: impl Future<Output = Result<T, Error>> + Send + 'static,
) -> Result<T, Error> {
    tokio::spawn(work).await.map_err(Error::internal)?
}

/// Sends an answer. A caller that has stopped waiting for it is no error.
pub fn answer_if_awaited<T>(reply: oneshot::Sender<T>, value: T) {
    if reply.send(value).is_err() {
        tracing::trace!("a caller left before its answer");
    }
}

/// The status with which the process exits after a panic. It is that of any Rust program whose main thread panics.
const PANIC_EXIT_CODE: i32 = 101;

/// Ends the process if the thread or task that holds this panics. The field names that thread or task.
///
/// It is for work without which the supervisor would only seem to run. Guests outlive the exit, and the next start
/// finishes whatever was half done.
pub struct ExitOnPanic(pub &'static str);

impl Drop for ExitOnPanic {
    fn drop(&mut self) {
        if std::thread::panicking() {
            tracing::error!("exiting, because {} has panicked", self.0);
            std::process::exit(PANIC_EXIT_CODE);
        }
    }
}
