//! Reads a sandbox's console log.

use std::sync::Arc;
use std::time::Duration;

use mayfly_types::{Error, Result};

use crate::instance::handle::SandboxHandle;
use crate::machine::Machine;

const POLL_INTERVAL: Duration = Duration::from_millis(200);

/// Reads one sandbox's console. Reading does not count as activity.
pub struct Console {
    handle: Arc<SandboxHandle>,
    offset: u64,
}

struct Piece {
    bytes: Vec<u8>,
    /// The offset just past the last of the bytes.
    end: u64,
}

impl Console {
    pub(crate) fn new(handle: Arc<SandboxHandle>) -> Self {
        Self { handle, offset: 0 }
    }

    /// Gives what is new since the last call, which may be nothing.
    pub async fn read(&mut self) -> Result<Vec<u8>> {
        // A client that stops reading stops this future, and must not leave the log locked.
        let reading = tokio::spawn(read_since(self.handle.clone(), self.offset));
        let piece = reading.await.map_err(Error::internal)??;
        self.offset = piece.end;
        Ok(piece.bytes)
    }

    /// Waits for more. Gives `None` once the machine has gone and all has been read.
    pub async fn follow(&mut self) -> Result<Option<Vec<u8>>> {
        loop {
            let is_over = self.handle.reason().is_some() && self.handle.machine().is_none();
            let fresh = self.read().await?;
            if !fresh.is_empty() {
                return Ok(Some(fresh));
            }
            if is_over {
                return Ok(None);
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }
}

async fn read_since(handle: Arc<SandboxHandle>, offset: u64) -> Result<Piece> {
    let mut log = handle.console.lock().await;
    if let Some(machine) = handle.machine() {
        // Once the sandbox is ending, its disposal makes the last refresh.
        tokio::select! {
            biased;
            _ = handle.ended() => {}
            () = machine.is_gone.cancelled() => {}
            refreshed = log.refresh(&machine, false) => refreshed.map_err(Error::internal)?,
        }
    }
    Ok(Piece { bytes: log.since(offset).to_vec(), end: log.end() })
}

/// Takes in the last output of a guest that has been stopped, and gives the last `length` bytes of its log.
pub async fn final_tail(handle: &SandboxHandle, machine: &Machine, length: usize) -> anyhow::Result<String> {
    let mut log = handle.console.lock().await;
    log.refresh(machine, true).await?;
    Ok(log.tail(length))
}
