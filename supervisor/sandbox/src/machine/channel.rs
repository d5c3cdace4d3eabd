//! Keeps a session with guest-init open for as long as its machine lives.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use mayfly_protocol::Guest;
use mayfly_vmm::monitor_of;
use tokio::sync::{Notify, watch};
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

/// The least time between the starts of two sessions, so that a guest which breaks each cannot keep the host busy.
const RECONNECT_PAUSE: Duration = Duration::from_millis(250);

/// Follows whichever session of a [`Channel`] is the current one.
#[derive(Clone)]
pub struct Session(watch::Receiver<Option<Guest>>);

impl Session {
    /// Waits until a session is open. This fails once the channel has been dropped.
    pub async fn guest(&self) -> Result<Guest, mayfly_protocol::Error> {
        let mut current = self.0.clone();
        let Ok(guest) = current.wait_for(Option::is_some).await else { return Err(mayfly_protocol::Error::Closed) };
        guest.clone().ok_or(mayfly_protocol::Error::Closed)
    }
}

/// The control channel to one guest. Whenever a session ends, it opens another.
pub struct Channel {
    session: Session,
    restart: Arc<Notify>,
    _task: AbortOnDropHandle<()>,
}

impl Channel {
    /// Begins to connect to the guest of the machine that has this directory.
    pub fn open(directory: PathBuf) -> Self {
        let (publish, session) = watch::channel(None);
        let restart = Arc::new(Notify::new());
        let task = tokio::spawn(stay_connected(directory, publish, restart.clone()));
        Self { session: Session(session), restart, _task: AbortOnDropHandle::new(task) }
    }

    pub fn session(&self) -> Session {
        self.session.clone()
    }

    /// Waits until a session is open.
    pub async fn guest(&self) -> Result<Guest, mayfly_protocol::Error> {
        self.session.guest().await
    }

    /// Starts a new session. After corrupt input, the old one may be waiting for the rest of a frame that never was.
    pub fn restart(&self) {
        self.restart.notify_waiters();
    }
}

async fn stay_connected(directory: PathBuf, publish: watch::Sender<Option<Guest>>, restart: Arc<Notify>) {
    loop {
        let next_attempt = Instant::now() + RECONNECT_PAUSE;
        let ended = run_session(&directory, &publish, &restart).await;
        publish.send_replace(None);
        tracing::debug!(?directory, "the control session ended: {ended:?}");
        tokio::time::sleep_until(next_attempt).await;
    }
}

/// Opens one session, and drives it until it breaks or a restart is asked for.
async fn run_session(directory: &Path, publish: &watch::Sender<Option<Guest>>, restart: &Notify) -> Result<()> {
    let stream = monitor_of(directory).control(directory).await?;
    let (guest, connection) = Guest::connect(stream, mayfly_types::random_bytes()).await?;
    publish.send_replace(Some(guest));
    tokio::select! {
        error = connection => Err(error.into()),
        () = restart.notified() => Ok(()),
    }
}
