//! Network namespaces, held by descriptor.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use anyhow::{Context, Result};
use nix::sched::{CloneFlags, setns, unshare};

#[derive(Clone)]
pub struct Namespace(Arc<File>);

impl Namespace {
    pub async fn create() -> Result<Self> {
        on_new_thread(|| {
            unshare(CloneFlags::CLONE_NEWNET).context("cannot make a network namespace")?;
            Ok(File::open("/proc/thread-self/ns/net")?.into())
        })
        .await
    }

    /// Runs blocking `work` inside. Sockets, devices and programs that it opens stay in the namespace.
    pub async fn run<T: Send + 'static>(&self, work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
        let namespace = self.clone();
        on_new_thread(move || {
            setns(namespace, CloneFlags::CLONE_NEWNET).context("cannot enter the slot's namespace")?;
            work()
        })
        .await
    }
}

impl From<File> for Namespace {
    fn from(file: File) -> Self {
        Self(Arc::new(file))
    }
}

impl AsFd for Namespace {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// The thread ends with the work, so no pool is left with a thread in the wrong namespace.
async fn on_new_thread<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    let (reply, answer) = tokio::sync::oneshot::channel();
    let runtime = tokio::runtime::Handle::current();
    std::thread::Builder::new().name("namespace".into()).spawn(move || {
        let _context = runtime.enter();
        mayfly_util::answer_if_awaited(reply, work());
    })?;
    answer.await?
}
