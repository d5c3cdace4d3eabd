//! The ledger: what exists, recorded before it does and closed only once it is seen to be gone.
//!
//! One thread writes. Writes that arrive together share one durable commit, and each is atomic on its own.

pub mod audit;
mod column;
mod release;
mod reserve;
pub mod resource;
mod schema;
pub mod vault;

use std::path::Path;
use std::sync::{Arc, Mutex, mpsc};

use mayfly_types::Code;
use mayfly_util::{KeyedMutex, answer_if_awaited, failpoint, lock};
pub use rusqlite::Connection;
use rusqlite::{OpenFlags, OptionalExtension};
use tokio::sync::{oneshot, watch};

pub use column::{Json, Time};
pub use schema::FORMAT;

/// The most writes in one commit.
const MAX_BATCH: usize = 256;
/// So that a long report does not hold up authentication.
const READERS: usize = 3;

#[derive(Debug, Clone, thiserror::Error)]
pub enum Error {
    #[error("the ledger cannot be written: its disk is full")]
    Full,
    #[error("the ledger failed: {0}")]
    Failed(String),
    /// A transaction chose not to go ahead.
    #[error(transparent)]
    Refused(#[from] mayfly_types::Error),
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

impl From<rusqlite::Error> for Error {
    fn from(error: rusqlite::Error) -> Self {
        match error.sqlite_error_code() {
            Some(rusqlite::ErrorCode::DiskFull) => Self::Full,
            _ => Self::failed(error),
        }
    }
}

impl Error {
    fn failed(cause: impl std::fmt::Display) -> Self {
        Self::Failed(format!("{cause:#}"))
    }
}

impl From<Error> for mayfly_types::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::Refused(refusal) => refusal,
            Error::Full => Code::HostFull.with(error),
            Error::Failed(_) => Self::internal(error),
        }
    }
}

/// Runs a write, and gives the function that answers its caller once the commit's fate is known.
type Write = Box<dyn FnOnce(Result<&mut Connection>) -> Answer + Send>;
type Answer = Box<dyn FnOnce(Result<()>)>;

#[derive(Clone)]
pub struct Ledger {
    writes: mpsc::Sender<Write>,
    readers: Arc<Mutex<Vec<Connection>>>,
    reading: Arc<tokio::sync::Semaphore>,
    commits: watch::Receiver<()>,
    path: Arc<Path>,
    /// A holder's resources are released by one task at a time.
    releasing: KeyedMutex,
}

impl Ledger {
    pub fn open(path: &Path) -> Result<Self> {
        let mut writer = Connection::open(path)?;
        writer.execute_batch("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA foreign_keys = ON")?;
        writer.execute_batch("PRAGMA temp_store = MEMORY; PRAGMA secure_delete = ON")?;
        writer.set_prepared_statement_cache_capacity(64);
        schema::migrate(&mut writer)?;
        reserve::for_log(&writer, path)?;
        let reader = |_| {
            let reader = Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_ONLY)?;
            reader.execute_batch("PRAGMA temp_store = MEMORY; PRAGMA cache_size = -512")?;
            // Opens its files now, while there is sure to be room for that.
            setting(&reader, "oldest_reader").map(|_| reader)
        };
        let readers = Arc::new(Mutex::new((0..READERS).map(reader).collect::<Result<_>>()?));
        let (writes, queue) = mpsc::channel::<Write>();
        let (committed, commits) = watch::channel(());
        let run = move || {
            while let Ok(first) = queue.recv() {
                commit(&mut writer, std::iter::once(first).chain(queue.try_iter()).take(MAX_BATCH));
                committed.send_replace(());
            }
        };
        std::thread::Builder::new().name("ledger".into()).spawn(run).map_err(Error::failed)?;
        Ok(Self {
            writes,
            readers,
            reading: Arc::new(tokio::sync::Semaphore::new(READERS)),
            commits,
            path: path.into(),
            releasing: KeyedMutex::default(),
        })
    }

    /// Changes after each commit.
    pub fn commits(&self) -> watch::Receiver<()> {
        self.commits.clone()
    }

    /// Runs `work` atomically. When this returns `Ok`, the change survives a power cut. `step` names it to tests.
    pub async fn write<T, F>(&self, step: &str, work: F) -> Result<T>
    where
        T: Send + 'static,
        F: FnOnce(&Connection) -> Result<T> + Send + 'static,
    {
        reserve::require_room(&self.path)?;
        self.write_even_if_full(step, work).await
    }

    /// The same, for what must work on a full disk. Only these writes may use the reserved space.
    pub async fn write_even_if_full<T, F>(&self, step: &str, work: F) -> Result<T>
    where
        T: Send + 'static,
        F: FnOnce(&Connection) -> Result<T> + Send + 'static,
    {
        failpoint::step(&format!("commit.{step}")).await.map_err(Error::failed)?;
        let (reply, answer) = oneshot::channel();
        let write: Write = Box::new(move |connection| {
            let result = connection.and_then(|connection| {
                let savepoint = connection.savepoint()?;
                let value = work(&savepoint)?;
                savepoint.commit()?;
                Ok(value)
            });
            Box::new(move |committed| answer_if_awaited(reply, result.and_then(|value| committed.map(|()| value))))
        });
        self.writes.send(write).map_err(Error::failed)?;
        let value = answer.await.map_err(Error::failed)??;
        failpoint::passed(&format!("committed.{step}"));
        Ok(value)
    }

    /// Runs `work` on one consistent view of what has been committed.
    pub async fn read<T, F>(&self, work: F) -> Result<T>
    where
        T: Send + 'static,
        F: FnOnce(&Connection) -> Result<T> + Send + 'static,
    {
        let readers = self.readers.clone();
        let turn = self.reading.clone().acquire_owned().await.map_err(Error::failed)?;
        let read = move || {
            let mut reader = lock(&readers).pop().ok_or_else(|| Error::failed("a reader has been lost"))?;
            let result = reader.transaction().map_err(Error::from).and_then(|view| work(&view));
            lock(&readers).push(reader);
            drop(turn);
            result
        };
        tokio::task::spawn_blocking(read).await.map_err(Error::failed)?
    }

    /// Writes what a backup takes of what has been committed to a new or empty file, while writes go on. Blocks.
    pub fn copy_to(&self, target: &Path) -> Result<()> {
        let reader = Connection::open_with_flags(&self.path, OpenFlags::SQLITE_OPEN_READ_ONLY)?;
        reader.execute("VACUUM INTO ?", [target.to_string_lossy()])?;
        Ok(Connection::open(target)?.execute_batch(include_str!("left_out.sql"))?)
    }

    pub async fn setting(&self, name: &'static str) -> Result<Option<String>> {
        self.read(move |db| setting(db, name)).await
    }

    pub async fn set(&self, name: &'static str, value: String) -> Result<()> {
        self.write_even_if_full("setting", move |db| set_setting(db, name, &value)).await
    }
}

pub fn set_setting(db: &Connection, name: &str, value: &str) -> Result<()> {
    change(db, "REPLACE INTO settings VALUES (?, ?)", (name, value)).map(drop)
}

pub fn setting(db: &Connection, name: &str) -> Result<Option<String>> {
    Ok(db.query_row("SELECT value FROM settings WHERE name = ?", [name], |row| row.get(0)).optional()?)
}

/// Every row of a query.
pub fn rows<T>(
    db: &Connection,
    sql: &str,
    parameters: impl rusqlite::Params,
    read: impl FnMut(&rusqlite::Row<'_>) -> rusqlite::Result<T>,
) -> Result<Vec<T>> {
    Ok(db.prepare_cached(sql)?.query_map(parameters, read)?.collect::<Result<_, _>>()?)
}

/// Runs a statement, and tells whether it changed a row.
pub fn change(db: &Connection, sql: &str, parameters: impl rusqlite::Params) -> Result<bool> {
    Ok(db.prepare_cached(sql)?.execute(parameters)? > 0)
}

fn commit(db: &mut Connection, batch: impl Iterator<Item = Write>) {
    let mut state = db.execute_batch("BEGIN IMMEDIATE").map_err(Error::from);
    let mut answers = Vec::new();
    for write in batch {
        answers.push(write(state.clone().map(|()| &mut *db)));
        // Some errors make SQLite roll back the whole transaction. What is still queued gets the next one.
        if db.is_autocommit() {
            state = state.and(Err(Error::failed("a write in the same commit failed and undid this one")));
            break;
        }
    }
    let mut committed = state.and_then(|()| Ok(db.execute_batch("COMMIT")?));
    if !db.is_autocommit()
        && let Err(error) = db.execute_batch("ROLLBACK")
    {
        committed = Err(error.into());
    }
    answers.into_iter().for_each(|answer| answer(committed.clone()));
}

#[cfg(test)]
mod tests {
    use super::*;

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
}
