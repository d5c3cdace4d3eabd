//! The handle through which every crate reads and writes the ledger.

use std::collections::HashMap;
use std::path::Path;
use std::sync::{Arc, Mutex};

use mayfly_types::{Code, OrgId, limits};
use mayfly_util::{BoundedQueue, KeyedGuard, KeyedMutex, failpoint, lock};
use rusqlite::Connection;
use tokio::sync::watch;

use crate::db::readers::{Priority, Readers};
use crate::db::writer::Writer;
use crate::db::{connection, reserve, settings};
use crate::error::{Error, Result};

/// Each kind of read has connections of its own, so that no report or long list holds up authentication.
const QUICK_READERS: usize = 3;
const PAGE_READERS: usize = 2;
const REPORT_READERS: usize = 2;

#[derive(Clone)]
pub struct Ledger {
    path: Arc<Path>,
    writer: Writer,
    quick_readers: Readers,
    page_readers: Readers,
    report_readers: Readers,
    /// An organization reads one page at a time, under its own key here.
    reading_pages: KeyedMutex,
    report_queues: Arc<Mutex<HashMap<OrgId, Arc<BoundedQueue>>>>,
    releasing: KeyedMutex,
}

impl Ledger {
    pub fn open(path: &Path) -> Result<Self> {
        let writer = connection::open_writer(path)?;
        Ok(Self {
            path: path.into(),
            writer: Writer::spawn(writer)?,
            quick_readers: Readers::open(path, QUICK_READERS, Priority::Normal)?,
            page_readers: Readers::open(path, PAGE_READERS, Priority::Normal)?,
            report_readers: Readers::open(path, REPORT_READERS, Priority::Low)?,
            reading_pages: KeyedMutex::default(),
            report_queues: Arc::default(),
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
        self.quick_readers.read(work).await
    }

    /// Reads one page of a list for an organization. Its pages wait for each other, and hold up no other organization's.
    pub async fn read_for<T, F>(&self, org: &OrgId, work: F) -> Result<T>
    where
        T: Send + 'static,
        F: FnOnce(&Connection) -> Result<T> + Send + 'static,
    {
        let turn = self.reading_pages.lock(org.as_str()).await;
        self.page_readers.read(holding(turn, work)).await
    }

    /// Runs a read that may take seconds. An organization has one at a time, and a bounded number that wait.
    pub async fn report<T, F>(&self, org: &OrgId, work: F) -> Result<T>
    where
        T: Send + 'static,
        F: FnOnce(&Connection) -> Result<T> + Send + 'static,
    {
        let new_queue = || Arc::new(BoundedQueue::new(1, limits::REPORTS_PER_ORG - 1));
        let queue = lock(&self.report_queues).entry(org.clone()).or_insert_with(new_queue).clone();
        let Some(turn) = queue.enter().await else {
            let why = format!("the organization has {} reports under way or waiting", limits::REPORTS_PER_ORG);
            return Err(Code::TooManyCalls.with(why).into());
        };
        self.report_readers.read(holding(turn, work)).await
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

/// Keeps a turn until `work` is over. A read goes on when its caller leaves, so the caller must not hold the turn.
fn holding<T>(turn: impl Send, work: impl FnOnce(&Connection) -> T + Send) -> impl FnOnce(&Connection) -> T + Send {
    move |db| {
        let _turn = turn;
        work(db)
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
    async fn a_panic_in_a_read_costs_only_that_read() {
        let directory = tempfile::tempdir().unwrap();
        let ledger = Ledger::open(&directory.path().join("ledger.db")).unwrap();
        for _ in 0..=QUICK_READERS {
            assert!(ledger.read::<(), _>(|_| panic!("a fault")).await.is_err());
        }
        assert_eq!(ledger.setting("absent").await.unwrap(), None);
    }

    /// The test runs itself again, as the process that is to exit.
    #[tokio::test]
    async fn a_panic_in_a_write_ends_the_process() {
        if let Some(path) = std::env::var_os("MAYFLY_TEST_PANIC_IN") {
            let ledger = Ledger::open(path.as_ref()).unwrap();
            assert!(ledger.write::<(), _>("test", |_| panic!("a fault")).await.is_err());
            // The caller may hear of the failure just before the exit.
            std::thread::sleep(std::time::Duration::from_secs(60));
            return;
        }
        let directory = tempfile::tempdir().unwrap();
        let mut again = std::process::Command::new(std::env::current_exe().unwrap());
        again.arg("a_panic_in_a_write").env("MAYFLY_TEST_PANIC_IN", directory.path().join("ledger.db"));
        let output = again.output().unwrap();
        assert_eq!(output.status.code(), Some(101));
        assert!(!String::from_utf8_lossy(&output.stdout).contains("test result"));
    }

    #[tokio::test]
    async fn an_organizations_reports_hold_up_only_its_own() {
        let directory = tempfile::tempdir().unwrap();
        let ledger = Ledger::open(&directory.path().join("ledger.db")).unwrap();
        let [busy, other] = [(); 2].map(|()| OrgId::generate());
        let gate = Arc::new(tokio::sync::RwLock::new(()));
        let closed = gate.write().await;

        let mut reports = tokio::task::JoinSet::new();
        for _ in 0..=limits::REPORTS_PER_ORG {
            let ledger = ledger.clone();
            let busy = busy.clone();
            let gate = gate.clone();
            let wait = move |_: &Connection| {
                drop(gate.blocking_read());
                Ok(())
            };
            reports.spawn(async move { ledger.report(&busy, wait).await });
        }
        let refusal = mayfly_types::Error::from(reports.join_next().await.unwrap().unwrap().unwrap_err());
        assert_eq!(refusal.code, Code::TooManyCalls);
        ledger.report(&other, |_| Ok(())).await.unwrap();
        ledger.read_for(&busy, |_| Ok(())).await.unwrap();
        ledger.setting("absent").await.unwrap();

        drop(closed);
        assert!(reports.join_all().await.iter().all(Result::is_ok));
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
