//! Starts and stops a guest's processors, and keeps them stopped while the host's disk has no room for its writes.
//!
//! Two parties stop a guest: its holder, for a pause or a save, and the host, for a **stall**. It runs only when neither
//! wants it stopped, so the end of a stall never disturbs a save.
//!
//! QEMU holds a write that fails for lack of room, and stops its guest by itself. Firecracker passes the error on, so its
//! guests are stalled before the disk is full.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;
use mayfly_catalog::Pressure;
use mayfly_types::{Stall, StallCause};
use mayfly_util::Clock;
use mayfly_vmm::Vm;
use tokio::sync::{Mutex, watch};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use crate::host::pressure::PressureWatch;

/// A filesystem can show free room and still refuse a write, so each quick relapse doubles the wait, up to the longest.
const SHORTEST_STALL: Duration = Duration::from_millis(250);
const LONGEST_RETRY: Duration = Duration::from_secs(16);
/// A guest that stalls again within this time has had a relapse.
const RELAPSE_TIME: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
struct State {
    /// Whether the guest's holder wants it to run.
    is_wanted: bool,
    stalled_since: Option<Timestamp>,
    /// Since when the guest has not been running, if it is not.
    stopped_at: Option<Instant>,
    /// How long it had been stopped for, in all, when it last started.
    stopped_for: Duration,
}

impl State {
    fn is_running(&self) -> bool {
        self.is_wanted && self.stalled_since.is_none()
    }

    /// Brings the time for which the guest has been stopped up to date with the other fields.
    fn count_time(&mut self) {
        if !self.is_running() {
            self.stopped_at.get_or_insert_with(Instant::now);
        } else if let Some(stopped_at) = self.stopped_at.take() {
            self.stopped_for += stopped_at.elapsed();
        }
    }
}

/// The only way in which a machine's processors are started and stopped.
pub struct Processors {
    vm: Arc<dyn Vm>,
    state: watch::Sender<State>,
    /// This is held while the state and the VMM are brought into agreement.
    switching: Mutex<()>,
    /// This fires when the guest is about to flush for the last time.
    last_flush: CancellationToken,
}

impl Processors {
    /// Takes over a VMM's processors. They do not start until [`Self::resume`] is called.
    pub fn new(vm: Arc<dyn Vm>) -> Arc<Self> {
        let stopped_at = Some(Instant::now());
        let state = State { is_wanted: false, stalled_since: None, stopped_at, stopped_for: Duration::ZERO };
        Arc::new(Self {
            vm,
            state: watch::Sender::new(state),
            switching: Mutex::new(()),
            last_flush: CancellationToken::new(),
        })
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        self.state.send_modify(|state| {
            change(state);
            state.count_time();
        });
    }

    async fn until(&self, is_awaited: impl FnMut(&State) -> bool) -> State {
        let mut state = self.state.subscribe();
        *state.wait_for(is_awaited).await.expect("`self` has the sender")
    }

    pub async fn pause(&self) -> Result<()> {
        let _switching = self.switching.lock().await;
        self.change(|state| state.is_wanted = false);
        self.vm.pause().await
    }

    /// Pauses, and does now whatever would make [`Self::resume`] slow.
    pub async fn park(&self) -> Result<()> {
        let _switching = self.switching.lock().await;
        self.change(|state| state.is_wanted = false);
        self.vm.park().await
    }

    /// Lets the guest run. One that is stalled starts when its stall ends.
    pub async fn resume(&self) -> Result<()> {
        let _switching = self.switching.lock().await;
        self.change(|state| state.is_wanted = true);
        if self.stall().is_some() {
            return Ok(());
        }
        self.vm.resume().await
    }

    /// Waits until the guest's holder has stopped it.
    pub async fn until_paused(&self) {
        self.until(|state| !state.is_wanted).await;
    }
}

// The guest's running time, which is the only time in which it can be expected to answer.
impl Processors {
    /// Reads a clock that stands still while the guest does.
    pub fn running_clock(&self) -> Instant {
        let state = *self.state.borrow();
        state.stopped_at.unwrap_or_else(Instant::now) - state.stopped_for
    }

    /// Waits for `work`, or gives `None` once [`Self::running_clock`] has reached `deadline`.
    pub async fn before<T>(&self, deadline: Instant, work: impl Future<Output = T>) -> Option<T> {
        let time_is_up = async {
            while self.running_clock() < deadline {
                let state = self.until(State::is_running).await;
                tokio::time::sleep_until(deadline + state.stopped_for).await;
            }
        };
        tokio::select! {
            biased;
            outcome = work => Some(outcome),
            () = time_is_up => None,
        }
    }
}

// Stalls.
impl Processors {
    pub fn stall(&self) -> Option<Stall> {
        let since = self.state.borrow().stalled_since?;
        Some(Stall { cause: StallCause::HostDiskFull, since })
    }

    /// Waits until the guest's stall is not the `known` one, and gives it.
    pub async fn stall_other_than(&self, known: Option<Stall>) -> Option<Stall> {
        let known_since = known.map(|stall| stall.since);
        self.until(|state| state.stalled_since != known_since).await;
        self.stall()
    }

    pub async fn until_not_stalled(&self) {
        self.until(|state| state.stalled_since.is_none()).await;
    }

    /// Lets the guest use what room is left. It is about to end, so a stall as a precaution would only lose its writes.
    pub fn allow_last_flush(&self) {
        self.last_flush.cancel();
    }

    /// Stalls the guest whenever the disk is too full for it, until the result is dropped.
    pub fn watch_disk(self: &Arc<Self>, disk: Arc<PressureWatch>, clock: Clock) -> AbortOnDropHandle<()> {
        let processors = self.clone();
        AbortOnDropHandle::new(tokio::spawn(async move { processors.stall_when_short(&disk, &clock).await }))
    }

    async fn stall_when_short(&self, disk: &PressureWatch, clock: &Clock) {
        let mut least_wait = SHORTEST_STALL;
        loop {
            let went_on_at = Instant::now();
            let needed = tokio::select! {
                () = self.out_of_room() => Pressure::Critical,
                () = self.at_risk(disk) => Pressure::Low,
            };
            let is_relapse = went_on_at.elapsed() < RELAPSE_TIME;
            least_wait = if is_relapse { LONGEST_RETRY.min(least_wait * 2) } else { SHORTEST_STALL };

            if let Err(error) = self.begin_stall(clock()).await {
                tracing::error!("cannot stop a guest that the disk has no room for: {error:#}");
            }
            tokio::time::sleep(least_wait).await;
            loop {
                self.until_room(disk, needed).await;
                let turn = disk.ending_stall.lock().await;
                let Err(error) = self.end_stall().await else { break };
                drop(turn);
                tracing::error!("cannot let a stalled guest go on: {error:#}");
                tokio::time::sleep(LONGEST_RETRY).await;
            }
        }
    }

    async fn until_room(&self, disk: &PressureWatch, needed: Pressure) {
        self.last_flush.run_until_cancelled(disk.until(|pressure| pressure >= needed)).await;
        disk.until(|pressure| pressure > Pressure::Full).await;
    }

    /// Waits until the VMM has stopped a guest that is wanted to run.
    async fn out_of_room(&self) {
        self.until(|state| state.is_wanted).await;
        self.vm.out_of_room().await;
    }

    /// Waits until the disk is nearly full, if the VMM cannot hold a write that finds no room.
    async fn at_risk(&self, disk: &PressureWatch) {
        disk.until(|pressure| pressure <= Pressure::Critical).await;
        if self.last_flush.is_cancelled() {
            disk.until(|pressure| pressure == Pressure::Full).await;
        }
        // A VMM that cannot say is taken for one that cannot hold a write.
        if self.vm.waits_for_room().await.unwrap_or(false) {
            std::future::pending::<()>().await;
        }
    }

    async fn begin_stall(&self, now: Timestamp) -> Result<()> {
        let _switching = self.switching.lock().await;
        self.change(|state| state.stalled_since = Some(now));
        self.vm.pause().await
    }

    async fn end_stall(&self) -> Result<()> {
        let _switching = self.switching.lock().await;
        let is_wanted = self.state.borrow().is_wanted;
        if is_wanted {
            self.vm.resume().await?;
        }
        self.change(|state| state.stalled_since = None);
        Ok(())
    }
}
