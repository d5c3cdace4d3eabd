//! Keeps a session with guest-init open for as long as its machine lives.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use mayfly_protocol::Guest;
use mayfly_vmm::monitor_of;
use tokio::sync::{Notify, watch};
use tokio_util::task::AbortOnDropHandle;

/// Between the starts of sessions, so that a guest which breaks every session cannot keep the supervisor busy.
const RECONNECT_PAUSE: Duration = Duration::from_millis(250);

/// Whichever session is the current one.
#[derive(Clone)]
pub struct Session(watch::Receiver<Option<Guest>>);

impl Session {
    /// Waits until there is one.
    pub async fn guest(&self) -> Result<Guest, mayfly_protocol::Error> {
        let guest = self.0.clone().wait_for(Option::is_some).await.map(|guest| guest.clone());
        guest.ok().flatten().ok_or(mayfly_protocol::Error::Closed)
    }
}

pub struct Channel {
    session: Session,
    restart: Arc<Notify>,
    _task: AbortOnDropHandle<()>,
}

impl Channel {
    pub fn open(directory: PathBuf) -> Self {
        let (publish, session) = watch::channel(None);
        let restart = Arc::new(Notify::new());
        let restarted = restart.clone();
        let task = tokio::spawn(async move {
            loop {
                let earliest = tokio::time::Instant::now() + RECONNECT_PAUSE;
                let broken: Result<()> = async {
                    let stream = monitor_of(&directory).control(&directory).await?;
                    let (guest, connection) = Guest::connect(stream, mayfly_types::random_bytes()).await?;
                    publish.send_replace(Some(guest));
                    tokio::select! {
                        error = connection => Err(error.into()),
                        () = restarted.notified() => Ok(()),
                    }
                }
                .await;
                publish.send_replace(None);
                tracing::debug!(?directory, "the control session ended: {broken:?}");
                tokio::time::sleep_until(earliest).await;
            }
        });
        Self { session: Session(session), restart, _task: AbortOnDropHandle::new(task) }
    }

    pub fn session(&self) -> Session {
        self.session.clone()
    }

    pub async fn guest(&self) -> Result<Guest, mayfly_protocol::Error> {
        self.session.guest().await
    }

    /// Starts a new session. After rubbish, the old one may be waiting for the rest of a frame that never was.
    pub fn restart(&self) {
        self.restart.notify_waiters();
    }
}
