//! A sandbox's console log. The VMM buffers it; what has been fetched is kept in the machine's directory.

use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use mayfly_types::{Error, limits};

use crate::instance::handle::Entry;
use crate::machine::plan::Machine;
use crate::model::redact::Redactor;

const FILE: &str = "console.log";
const POLL: Duration = Duration::from_millis(200);

pub struct Log {
    /// The latest bytes, once they have been loaded.
    bytes: Option<Vec<u8>>,
    /// How many came before those.
    dropped: u64,
    redactor: Redactor,
}

impl Log {
    /// `tail` is what a sleeper has kept of it.
    pub fn new(redactor: Redactor, tail: &str) -> Self {
        Self { redactor, bytes: (!tail.is_empty()).then(|| tail.into()), dropped: 0 }
    }

    /// Takes in what the guest has written since the last call. `last` says that it will write no more.
    pub async fn refresh(&mut self, machine: &Machine, last: bool) -> Result<()> {
        if machine.in_memory {
            return Ok(());
        }
        let path = machine.directory.join(FILE);
        let bytes = match &mut self.bytes {
            Some(bytes) => bytes,
            unloaded => unloaded.insert(match tokio::fs::read(&path).await {
                Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
                read => read.context("cannot read the console's log")?,
            }),
        };
        let fresh =
            self.redactor.push(machine.vm.read_console().await?.into_iter().filter(|byte| *byte != b'\r'), last);
        if fresh.is_empty() {
            return Ok(());
        }
        bytes.extend(fresh);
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
        let entry = self.entry.clone();
        let offset = self.offset;
        // In a task of its own: a client that stops reading stops this future, and must not leave the log locked.
        let read = tokio::spawn(async move {
            let mut log = entry.console.lock().await;
            if let Some(machine) = entry.machine() {
                // Once the sandbox is ending, its disposal makes the last refresh.
                tokio::select! {
                                   biased;
                                   _ = entry.ended() => {}
                                   () = machine.is_gone.cancelled() => {}
                refreshed = log.refresh(&machine, false) => refreshed.map_err(Error::internal)?,
                               }
            }
            let bytes = log.bytes.as_deref().unwrap_or_default();
            Ok::<_, Error>((
                bytes[offset.saturating_sub(log.dropped) as usize..].to_vec(),
                log.dropped + bytes.len() as u64,
            ))
        });
        let fresh;
        (fresh, self.offset) = read.await.map_err(Error::internal)??;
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
