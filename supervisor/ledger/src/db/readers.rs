//! A few connections that read, and the queue for them.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::sync::{Arc, Mutex};

use mayfly_util::{at_low_priority, lock};
use rusqlite::Connection;
use tokio::sync::Semaphore;

use crate::db::connection;
use crate::error::{Error, Result};

#[derive(Clone, Copy)]
pub enum Priority {
    Normal,
    Low,
}

/// Clones share the connections.
#[derive(Clone)]
pub struct Readers {
    idle: Arc<Mutex<Vec<Connection>>>,
    /// Has one permit for each idle connection.
    permits: Arc<Semaphore>,
    priority: Priority,
}

impl Readers {
    pub fn open(path: &Path, count: usize, priority: Priority) -> Result<Self> {
        let mut readers = Vec::new();
        for _ in 0..count {
            readers.push(connection::open_reader(path)?);
        }
        Ok(Self { idle: Arc::new(Mutex::new(readers)), permits: Arc::new(Semaphore::new(count)), priority })
    }

    /// Runs `work` on one consistent view of what has been committed.
    pub async fn read<T, F>(&self, work: F) -> Result<T>
    where
        T: Send + 'static,
        F: FnOnce(&Connection) -> Result<T> + Send + 'static,
    {
        let idle = self.idle.clone();
        let permit = self.permits.clone().acquire_owned().await.map_err(Error::failed)?;
        let read = move || {
            let mut reader = lock(&idle).pop().ok_or_else(|| Error::failed("a reader has been lost"))?;
            // A panic must not cost the connection. Its transaction is rolled back as the panic unwinds.
            let outcome = catch_unwind(AssertUnwindSafe(|| work(&*reader.transaction()?)));
            lock(&idle).push(reader);
            drop(permit);
            outcome.unwrap_or_else(|_| Err(Error::failed("a read has panicked")))
        };
        match self.priority {
            Priority::Normal => tokio::task::spawn_blocking(read).await.map_err(Error::failed)?,
            Priority::Low => at_low_priority(read).await.map_err(Error::failed)?,
        }
    }
}
