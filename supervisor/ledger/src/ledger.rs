//! The handle through which every crate reads and writes the ledger.

use std::path::Path;
use std::sync::{Arc, Mutex};

use mayfly_util::{KeyedGuard, KeyedMutex, failpoint, lock};
use rusqlite::Connection;
use tokio::sync::{Semaphore, watch};

use crate::db::writer::Writer;
use crate::db::{connection, reserve, settings};
use crate::error::{Error, Result};

/// There are several readers, so that a long report does not hold up authentication.
const READERS: usize = 3;

#[derive(Clone)]
pub struct Ledger {
    path: Arc<Path>,
    writer: Writer,
    idle_readers: Arc<Mutex<Vec<Connection>>>,
    /// Has one permit for each idle reader.
    reader_permits: Arc<Semaphore>,
    releasing: KeyedMutex,
}

impl Ledger {
    pub fn open(path: &Path) -> Result<Self> {
        let writer = connection::open_writer(path)?;
        let mut readers = Vec::new();
        for _ in 0..READERS {
            readers.push(connection::open_reader(path)?);
        }
        Ok(Self {
            path: path.into(),
            writer: Writer::spawn(writer)?,
            idle_readers: Arc::new(Mutex::new(readers)),
            reader_permits: Arc::new(Semaphore::new(READERS)),
            releasing: KeyedMutex::default(),
        })
    }

    /// Gives a receiver that changes after each commit.
    pub fn commits(&self) -> watch::Receiver<()> {
        self.writer.commits()
    }

    /// Runs `work` atomically. When this returns `Ok`, the change survives a power cut. `step` names its failpoints.
    pub async fn write<T, F>(&self, step: &str, work: F) -> Result<T>
    where
        T: Send + 'static,
        F: FnOnce(&Connection) -> Result<T> + Send + 'static,
    {
        reserve::require_room(&self.path)?;
        self.write_even_if_full(step, work).await
    }

    /// Like [`Self::write`], but may use the reserved space. It is for what must work on a full disk.
    pub async fn write_even_if_full<T, F>(&self, step: &str, work: F) -> Result<T>
    where
        T: Send + 'static,
        F: FnOnce(&Connection) -> Result<T> + Send + 'static,
    {
        failpoint::step(&format!("commit.{step}")).await.map_err(Error::failed)?;
        let value = self.writer.write(work).await?;
        failpoint::passed(&format!("committed.{step}"));
        Ok(value)
    }

    /// Runs `work` on one consistent view of what has been committed.
    pub async fn read<T, F>(&self, work: F) -> Result<T>
    where
        T: Send + 'static,
        F: FnOnce(&Connection) -> Result<T> + Send + 'static,
    {
        let idle_readers = self.idle_readers.clone();
        let permit = self.reader_permits.clone().acquire_owned().await.map_err(Error::failed)?;
        let read = move || {
            let mut reader = lock(&idle_readers).pop().ok_or_else(|| Error::failed("a reader has been lost"))?;
            let result = match reader.transaction() {
                Ok(view) => work(&view),
                Err(error) => Err(error.into()),
            };
            lock(&idle_readers).push(reader);
            drop(permit);
            result
        };
        tokio::task::spawn_blocking(read).await.map_err(Error::failed)?
    }

    /// Writes a backup's copy of the ledger to a new or empty file, while writes go on. Blocks.
    pub fn copy_to(&self, target: &Path) -> Result<()> {
        connection::copy_for_backup(&self.path, target)
    }

    pub async fn setting(&self, name: &'static str) -> Result<Option<String>> {
        self.read(move |db| settings::setting(db, name)).await
    }

    pub async fn set(&self, name: &'static str, value: String) -> Result<()> {
        self.write_even_if_full("setting", move |db| settings::set_setting(db, name, &value)).await
    }

    /// Tops up the free pages that are reserved in the main file.
    pub async fn replenish(&self) -> Result<()> {
        let Some(bytes) = self.read(reserve::filler_needed).await? else { return Ok(()) };
        // This takes two commits, because pages that are freed in the commit that made them are never written.
        self.write("reserve", move |db| reserve::add_filler(db, bytes)).await?;
        self.write_even_if_full("reserve", reserve::remove_filler).await
    }

    /// A holder's resources are released by one task at a time, which holds this lock.
    pub(crate) async fn lock_for_release(&self, holder: &str) -> KeyedGuard {
        self.releasing.lock(holder).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::db::query::{change, rows};

    #[tokio::test]
    async fn a_failed_write_undoes_itself_and_none_of_its_neighbours() {
        let directory = tempfile::tempdir().unwrap();
        let ledger = Ledger::open(&directory.path().join("ledger.db")).unwrap();
        let mut writes = tokio::task::JoinSet::new();
        for number in 0..100 {
            let ledger = ledger.clone();
            let work = move |db: &Connection| {
                change(db, "INSERT INTO settings VALUES (?, 'test')", [format!("{number:02}")])?;
                if number % 2 == 1 { Err(Error::failed("odd")) } else { Ok(()) }
            };
            writes.spawn(async move { assert_eq!(ledger.write("test", work).await.is_ok(), number % 2 == 0) });
        }
        writes.join_all().await;
        let sql = "SELECT name FROM settings WHERE value = 'test' ORDER BY name";
        let kept: Vec<String> = ledger.read(|db| rows(db, sql, [], |row| row.get(0))).await.unwrap();
        assert_eq!(kept, (0..100).step_by(2).map(|number| format!("{number:02}")).collect::<Vec<_>>());
    }

    #[tokio::test]
    async fn replenishing_leaves_free_pages_in_the_file() {
        let directory = tempfile::tempdir().unwrap();
        let ledger = Ledger::open(&directory.path().join("ledger.db")).unwrap();
        assert!(ledger.read(reserve::filler_needed).await.unwrap().is_some());
        ledger.replenish().await.unwrap();
        assert_eq!(ledger.read(reserve::filler_needed).await.unwrap(), None);
    }
}
