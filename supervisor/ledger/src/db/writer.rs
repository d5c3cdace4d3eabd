//! The one thread that writes. Writes that arrive together share one durable commit, and each is atomic on its own.

use std::sync::mpsc;

use mayfly_util::{ExitOnPanic, answer_if_awaited};
use rusqlite::Connection;
use tokio::sync::{oneshot, watch};

use crate::error::{Error, Result};

/// The most writes in one commit.
const MAX_BATCH: usize = 256;

/// Runs a write, unless it is given the reason why no transaction could begin.
type Write = Box<dyn FnOnce(Result<&mut Connection>) -> Answer + Send>;
/// Answers a write's caller, once it is told whether the commit succeeded.
type Answer = Box<dyn FnOnce(Result<()>)>;

/// A handle to the thread, which ends when the last handle is dropped.
#[derive(Clone)]
pub struct Writer {
    queue: mpsc::Sender<Write>,
    commits: watch::Receiver<()>,
}

impl Writer {
    pub fn spawn(mut db: Connection) -> Result<Self> {
        let (queue, queued) = mpsc::channel::<Write>();
        let (committed, commits) = watch::channel(());
        let run = move || {
            let _exit_on_panic = ExitOnPanic("the ledger's writer");
            while let Ok(first) = queued.recv() {
                let batch = std::iter::once(first).chain(queued.try_iter()).take(MAX_BATCH);
                commit(&mut db, batch);
                committed.send_replace(());
            }
        };
        std::thread::Builder::new().name("ledger".into()).spawn(run).map_err(Error::failed)?;
        Ok(Self { queue, commits })
    }

    pub fn commits(&self) -> watch::Receiver<()> {
        self.commits.clone()
    }

    /// Queues `work`, and waits for the commit that it is part of.
    pub async fn write<T, F>(&self, work: F) -> Result<T>
    where
        T: Send + 'static,
        F: FnOnce(&Connection) -> Result<T> + Send + 'static,
    {
        let (reply, answer) = oneshot::channel();
        let write: Write = Box::new(move |db| {
            let result = db.and_then(|db| in_savepoint(db, work));
            Box::new(move |committed| {
                let outcome = match (result, committed) {
                    (Ok(value), Ok(())) => Ok(value),
                    (Err(error), _) | (Ok(_), Err(error)) => Err(error),
                };
                answer_if_awaited(reply, outcome);
            })
        });
        self.queue.send(write).map_err(Error::failed)?;
        answer.await.map_err(Error::failed)?
    }
}

fn in_savepoint<T>(db: &mut Connection, work: impl FnOnce(&Connection) -> Result<T>) -> Result<T> {
    let savepoint = db.savepoint()?;
    let value = work(&savepoint)?;
    savepoint.commit()?;
    Ok(value)
}

/// Runs a batch of writes in one transaction, and then answers each.
fn commit(db: &mut Connection, batch: impl Iterator<Item = Write>) {
    let mut outcome = db.execute_batch("BEGIN IMMEDIATE").map_err(Error::from);
    let mut answers = Vec::new();
    for write in batch {
        let transaction = match &outcome {
            Ok(()) => Ok(&mut *db),
            Err(error) => Err(error.clone()),
        };
        answers.push(write(transaction));
        // Some errors make SQLite roll back the whole transaction. What is still queued gets the next one.
        if db.is_autocommit() {
            if outcome.is_ok() {
                outcome = Err(Error::failed("a write in the same commit failed and undid this one"));
            }
            break;
        }
    }
    if outcome.is_ok() {
        outcome = db.execute_batch("COMMIT").map_err(Error::from);
    }
    if !db.is_autocommit()
        && let Err(error) = db.execute_batch("ROLLBACK")
    {
        outcome = Err(error.into());
    }
    for answer in answers {
        answer(outcome.clone());
    }
}
