//! Sets a guest's clock.

use std::time::{Duration, Instant};

use mayfly_util::Clock;

const MAX_CLOCK_LAG: Duration = Duration::from_millis(500);
const CLOCK_TRIES: u32 = 3;

/// Has `send` give a guest the time, in nanoseconds since the epoch, and does so again if the guest was slow.
///
/// The guest's clock is behind by however long it takes to answer, and a second try finds its code warm.
pub async fn send_time<F, E>(clock: &Clock, send: impl Fn(u64) -> F) -> Result<(), E>
where
    F: Future<Output = Result<(), E>>,
{
    for _ in 0..CLOCK_TRIES {
        let sent = Instant::now();
        let unix_nanos = clock().as_nanosecond().try_into().unwrap_or_default();
        send(unix_nanos).await?;
        if sent.elapsed() <= MAX_CLOCK_LAG {
            break;
        }
    }
    Ok(())
}
