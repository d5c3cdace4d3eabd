//! A sandbox's console log. The VMM buffers it, and what has been fetched is kept in the machine's directory.

use std::io::ErrorKind;
use std::path::Path;

use anyhow::{Context, Result};
use mayfly_types::limits;

use crate::machine::Machine;
use crate::model::redact::Redactor;

const FILE: &str = "console.log";

/// The end of what a guest has written to its console, with its secrets masked.
pub struct ConsoleLog {
    /// The latest bytes, once they have been loaded.
    bytes: Option<Vec<u8>>,
    /// How many bytes came before those that are kept.
    dropped: u64,
    redactor: Redactor,
}

impl ConsoleLog {
    /// Starts from `tail`, which is what a hibernated sandbox has kept of its log.
    pub fn new(redactor: Redactor, tail: &str) -> Self {
        let bytes = (!tail.is_empty()).then(|| tail.into());
        Self { redactor, bytes, dropped: 0 }
    }

    /// Takes in what the guest has written since the last call. `is_last` says that it will write no more.
    pub async fn refresh(&mut self, machine: &Machine, is_last: bool) -> Result<()> {
        if machine.in_memory {
            return Ok(());
        }
        let path = machine.directory.join(FILE);
        if self.bytes.is_none() {
            self.bytes = Some(load(&path).await?);
        }

        let written = machine.vm.read_console().await?;
        if !self.append(written, is_last) {
            return Ok(());
        }
        // The copy in memory still serves. Only a later supervisor would miss the file.
        if let Err(error) = tokio::fs::write(&path, self.kept()).await {
            tracing::warn!("cannot save {path:?}: {error}");
        }
        Ok(())
    }

    /// Adds what the guest wrote, and tells whether any of it can be shown yet.
    fn append(&mut self, mut written: Vec<u8>, is_last: bool) -> bool {
        written.retain(|byte| *byte != b'\r');
        let fresh = self.redactor.push(written, is_last);
        if fresh.is_empty() {
            return false;
        }

        let bytes = self.bytes.get_or_insert_default();
        bytes.extend(fresh);
        let excess = bytes.len().saturating_sub(limits::CONSOLE_BYTES);
        bytes.drain(..excess);
        self.dropped += excess as u64;
        true
    }

    /// Gives the last `length` bytes as text.
    pub fn tail(&self, length: usize) -> String {
        let bytes = self.kept();
        let start = bytes.len().saturating_sub(length);
        String::from_utf8_lossy(&bytes[start..]).into_owned()
    }

    /// Gives what is kept of the log from `offset` on.
    pub fn since(&self, offset: u64) -> &[u8] {
        let start = offset.saturating_sub(self.dropped) as usize;
        &self.kept()[start..]
    }

    /// Gives the offset just past the last byte.
    pub fn end(&self) -> u64 {
        self.dropped + self.kept().len() as u64
    }

    fn kept(&self) -> &[u8] {
        self.bytes.as_deref().unwrap_or_default()
    }
}

async fn load(path: &Path) -> Result<Vec<u8>> {
    match tokio::fs::read(path).await {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
        read => read.context("cannot read the console's log"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_that_arrives_in_two_pieces_is_masked() {
        let mut log = ConsoleLog::new(Redactor::new(&["hunter2".into()]).unwrap(), "before\n");

        assert!(!log.append(b"it is hun".into(), false));
        assert!(log.append(b"ter2\r\n".into(), false));
        assert_eq!(log.tail(100), "before\nit is [secret]\n");
    }

    #[test]
    fn a_reader_keeps_its_place_when_the_start_is_dropped() {
        let mut log = ConsoleLog::new(Redactor::default(), "");
        log.append(vec![b'a'; limits::CONSOLE_BYTES], false);
        let offset = log.end();

        log.append(b"new".into(), false);

        assert_eq!(log.since(offset), b"new");
        assert_eq!(log.since(0).len(), limits::CONSOLE_BYTES);
        assert_eq!(log.end(), offset + 3);
    }
}
