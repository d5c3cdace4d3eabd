//! Bringing a guest to a standstill with its filesystems whole, and letting it go on.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use mayfly_protocol::{Request, Volume};
use mayfly_util::{Clock, failpoint, lock};
use mayfly_vmm::Vm;
use tokio_util::task::AbortOnDropHandle;

use crate::machine::plan::Machine;

/// A guest that takes longer to flush is stopped as it is.
pub const FLUSH_TIMEOUT: Duration = Duration::from_secs(15);
const RESUME_TIMEOUT: Duration = Duration::from_secs(10);
const RESUME_RETRY: Duration = Duration::from_secs(1);
const MAX_CLOCK_LAG: Duration = Duration::from_millis(500);
const CLOCK_TRIES: u32 = 3;

/// The guest's clock is behind by however long it takes to answer, and a second try finds its code warm.
pub async fn with_time<F, E>(clock: &Clock, send: impl Fn(u64) -> F) -> Result<(), E>
where
    F: Future<Output = Result<(), E>>,
{
    for _ in 0..CLOCK_TRIES {
        let sent = Instant::now();
        send(clock().as_nanosecond().try_into().unwrap_or_default()).await?;
        if sent.elapsed() <= MAX_CLOCK_LAG {
            break;
        }
    }
    Ok(())
}

/// Starts a guest's processors, and shows it the drives that have grown.
pub async fn run(vm: &dyn Vm, volumes: &[Volume]) -> Result<()> {
    vm.resume().await?;
    for (index, bytes) in volumes.iter().enumerate().filter_map(|(index, volume)| Some((index, volume.grow_to?))) {
        vm.announce_size(index, bytes).await?;
    }
    Ok(())
}

impl Machine {
    /// From here until `go_on`, the guest's programs wait.
    pub async fn flush(&self) -> Result<()> {
        *lock(&self.resuming) = None;
        self.ask(&Request::Freeze, FLUSH_TIMEOUT).await.map(drop)
    }

    /// Tells whether the guest flushed. A hung one does not, and may be just the one that is worth saving.
    /// A destroy waits for this, since it is the last chance for the volumes.
    pub async fn flush_if_it_can(&self) -> bool {
        let flushed = self.flush().await;
        failpoint::passed("flushed");
        flushed.inspect_err(|error| tracing::warn!("the guest has not flushed its disks: {error:#}")).is_ok()
    }

    /// Starts the guest's processors and tells guest-init to go on, trying each until it works.
    /// The result gives its answer.
    pub async fn go_on(&self, clock: &Clock, volumes: Vec<Volume>) -> Result<impl Future<Output = Result<()>> + use<>> {
        let resumed = run(&*self.vm, &volumes).await;
        let vm = self.vm.clone();
        let mut is_running = resumed.is_ok();
        let session = self.channel.session();
        let clock = clock.clone();
        let (tell, told) = tokio::sync::oneshot::channel();
        let resuming = tokio::spawn(async move {
            while !is_running {
                tokio::time::sleep(RESUME_RETRY).await;
                is_running = run(&*vm, &volumes).await.is_ok();
            }
            // The session may be one that a snapshot has broken, and the next follows at once.
            let mut pause = Duration::from_millis(5);
            loop {
                let resume = async {
                    let guest = &session.guest().await?;
                    let volumes = &volumes;
                    let send = |unix_nanos| async move {
                        guest.tell(&Request::Resume { unix_nanos, volumes: volumes.clone() }).await
                    };
                    with_time(&clock, send).await
                };
                match resume.await {
                    answer @ (Ok(()) | Err(mayfly_protocol::Error::Refused(_))) => {
                        return mayfly_util::answer_if_awaited(tell, answer);
                    }
                    Err(_) => tokio::time::sleep(pause).await,
                }
                pause = RESUME_RETRY.min(pause * 4);
            }
        });
        *lock(&self.resuming) = Some(AbortOnDropHandle::new(resuming));
        resumed?;
        Ok(async move {
            // One that is slow is running all the same.
            let Ok(Ok(answer)) = tokio::time::timeout(RESUME_TIMEOUT, told).await else { return Ok(()) };
            answer.map_err(|error| anyhow::anyhow!("{:.500}", error.to_string())).context("it runs, but with a fault")
        })
    }
}
