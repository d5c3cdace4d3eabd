//! A sandbox's console log. The VMM buffers it; what has been fetched is kept in the machine's directory.

use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use mayfly_types::{Error, limits};

use crate::entry::Entry;
use crate::machine::Machine;

const FILE: &str = "console.log";
const POLL: Duration = Duration::from_millis(200);

#[derive(Default)]
pub struct Log {
    /// The latest bytes, once they have been loaded.
    bytes: Option<Vec<u8>>,
    /// How many came before those.
    dropped: u64,
}

impl Log {
    /// Takes in what the guest has written since the last call.
    pub async fn refresh(&mut self, machine: &Machine) -> Result<()> {
        let path = machine.directory.join(FILE);
        let bytes = match &mut self.bytes {
            Some(bytes) => bytes,
            unloaded => unloaded.insert(match tokio::fs::read(&path).await {
                Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
                read => read.context("cannot read the console's log")?,
            }),
        };
        let fresh = machine.vm.read_console().await?;
        if fresh.is_empty() {
            return Ok(());
        }
        bytes.extend(fresh.into_iter().filter(|byte| *byte != b'\r'));
        self.dropped += bytes.drain(..bytes.len().saturating_sub(limits::CONSOLE_BYTES)).len() as u64;
        // The copy in memory still serves; only a later supervisor would miss this.
        if let Err(error) = tokio::fs::write(&path, &bytes).await {
            tracing::warn!("cannot save {path:?}: {error}");
        }
        Ok(())
    }

    pub fn tail(&self, length: usize) -> String {
        let bytes = self.bytes.as_deref().unwrap_or_default();
        String::from_utf8_lossy(&bytes[bytes.len().saturating_sub(length)..]).into_owned()
    }
}

/// Reads one sandbox's console. This is not activity.
pub struct Console {
    entry: Arc<Entry>,
    offset: u64,
}

impl Console {
    pub(crate) fn new(entry: Arc<Entry>) -> Self {
        Self { entry, offset: 0 }
    }

    /// What is new since the last call, which may be nothing.
    pub async fn read(&mut self) -> Result<Vec<u8>, Error> {
        let mut log = self.entry.console.lock().await;
        if let Some(machine) = self.entry.machine() {
            // Once the sandbox is ending, its disposal makes the last refresh.
            tokio::select! {
                biased;
                _ = self.entry.ended() => {}
                refreshed = log.refresh(&machine) => refreshed.map_err(Error::internal)?,
            }
        }
        let bytes = log.bytes.as_deref().unwrap_or_default();
        let fresh = bytes[self.offset.saturating_sub(log.dropped) as usize..].to_vec();
        self.offset = log.dropped + bytes.len() as u64;
        Ok(fresh)
    }

    /// Waits for more. Gives `None` once the machine has gone and all has been read.
    pub async fn follow(&mut self) -> Result<Option<Vec<u8>>, Error> {
        loop {
            let is_over = self.entry.reason().is_some() && self.entry.machine().is_none();
            match self.read().await? {
                fresh if !fresh.is_empty() => return Ok(Some(fresh)),
                _ if is_over => return Ok(None),
                _ => tokio::time::sleep(POLL).await,
            }
        }
    }
}
