//! Controls a Firecracker that runs.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use async_trait::async_trait;
use mayfly_protocol::CONTROL_PORT;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use super::api;
use super::console::Console;
use super::directory::{self, Setup};
use crate::interface::{Ending, Monitor, Vm};
use crate::system::files::{connect, open};

const START_TIMEOUT: Duration = Duration::from_secs(60);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);
const MAX_DEVICES_BYTES: u64 = 16 << 20;
/// A vsock connection starts with a line that has `OK` and the host's port.
const MAX_GREETING_BYTES: usize = 16;

/// Tries again after pauses that grow with the time already spent.
async fn retry<T, F: Future<Output = Result<T>>>(what: &str, attempt: impl Fn() -> F) -> Result<T> {
    let began = tokio::time::Instant::now();
    loop {
        match attempt().await {
            Err(_) if began.elapsed() < START_TIMEOUT => {
                let pause = (began.elapsed() / 8).clamp(Duration::from_millis(1), LONGEST_PAUSE);
                tokio::time::sleep(pause).await;
            }
            outcome => return outcome.with_context(|| format!("{what} does not listen")),
        }
    }
}

pub struct FirecrackerMonitor;

#[async_trait]
impl Monitor for FirecrackerMonitor {
    async fn attach(&self, machine: &Path) -> Result<Arc<dyn Vm>> {
        let Setup { calls, is_restored, resumes_unsaved } = Setup::read(machine)?;
        let console = Console::open(machine)?;
        let is_saved = AtomicBool::new(false);
        let vm = FirecrackerVm { machine: machine.to_owned(), console, is_restored, resumes_unsaved, is_saved };
        let state = tokio::select! {
            biased;
            state = retry("Firecracker", || vm.state()) => state?,
            _ = vm.console.ended() => bail!("Firecracker has exited"),
        };
        if state == State::New {
            for (path, body) in calls {
                vm.call("PUT", &path, body).await?;
            }
            directory::seal(machine)?;
            if is_restored {
                // Only this stops its devices too, so that connections wait.
                vm.call("PATCH", "/vm", json!({"state": "Paused"})).await?;
                vm.is_saved.store(true, Ordering::Relaxed);
            }
            directory::mark_ready(machine)?;
        }
        Ok(Arc::new(vm))
    }

    /// Waits for guest-init to accept, which it does only while the guest runs.
    async fn control(&self, machine: &Path) -> Result<UnixStream> {
        retry("guest-init", || dial_guest(machine)).await
    }
}

async fn dial_guest(machine: &Path) -> Result<UnixStream> {
    ensure!(directory::is_ready(machine), "its VMM is not ready");
    let mut stream = connect(&directory::of(machine), directory::VSOCK_SOCKET).await?;
    stream.write_all(format!("CONNECT {CONTROL_PORT}\n").as_bytes()).await?;
    for _ in 0..MAX_GREETING_BYTES {
        if stream.read_u8().await? == b'\n' {
            return Ok(stream);
        }
    }
    bail!("Firecracker's greeting has no end")
}

#[derive(PartialEq)]
enum State {
    New,
    Running,
    Paused,
}

struct FirecrackerVm {
    /// The machine's directory.
    machine: PathBuf,
    console: Console,
    is_restored: bool,
    resumes_unsaved: bool,
    /// Whether the guest has not run since a snapshot.
    is_saved: AtomicBool,
}

impl FirecrackerVm {
    async fn call(&self, method: &str, path: &str, body: Value) -> Result<()> {
        api::call(&directory::of(&self.machine), method, path, body).await?;
        Ok(())
    }

    async fn state(&self) -> Result<State> {
        let instance = api::call(&directory::of(&self.machine), "GET", "/", Value::Null).await?;
        match instance["state"].as_str() {
            Some("Not started") => Ok(State::New),
            Some("Paused") => Ok(State::Paused),
            _ => Ok(State::Running),
        }
    }

    /// Takes a snapshot of a paused guest, if this version of Firecracker cannot resume it without one.
    async fn make_resumable(&self) -> Result<()> {
        if self.resumes_unsaved || self.is_saved.load(Ordering::Relaxed) {
            return Ok(());
        }
        self.snapshot().await
    }

    /// Takes a snapshot, which adds the pages that have changed since the last. The pages of a restored guest are read
    /// from outside the VMM, so Firecracker's copy of them is thrown away.
    async fn snapshot(&self) -> Result<()> {
        let files =
            json!({"snapshot_type": "Diff", "snapshot_path": directory::DEVICES, "mem_file_path": directory::PAGES});
        let created = self.call("PUT", "/snapshot/create", files).await;
        // A snapshot that failed for lack of room has left pages too.
        if self.is_restored {
            tokio::fs::write(self.machine.join(directory::PAGES), "").await.context("cannot empty the VMM's pages")?;
        }
        created?;
        self.is_saved.store(true, Ordering::Relaxed);
        Ok(())
    }
}

#[async_trait]
impl Vm for FirecrackerVm {
    async fn pause(&self) -> Result<()> {
        if self.state().await? != State::Running {
            return Ok(());
        }
        self.call("PATCH", "/vm", json!({"state": "Paused"})).await
    }

    async fn park(&self) -> Result<()> {
        self.pause().await?;
        self.make_resumable().await
    }

    async fn resume(&self) -> Result<()> {
        match self.state().await? {
            State::Running => Ok(()),
            State::New => {
                self.call("PUT", "/actions", json!({"action_type": "InstanceStart"})).await?;
                fs::write(self.machine.join(directory::KERNEL), "").context("cannot empty the unpacked kernel")
            }
            State::Paused => {
                self.make_resumable().await?;
                self.is_saved.store(false, Ordering::Relaxed);
                self.call("PATCH", "/vm", json!({"state": "Resumed"})).await
            }
        }
    }

    async fn save_devices(&self, mut target: &File) -> Result<Option<File>> {
        self.snapshot().await?;
        let mut devices = open(&self.machine.join(directory::DEVICES))?.take(MAX_DEVICES_BYTES);
        let copied = std::io::copy(&mut devices, &mut target)?;
        ensure!(copied < MAX_DEVICES_BYTES, "Firecracker's state has no end");
        if self.is_restored {
            return Ok(None);
        }
        Ok(Some(open(&self.machine.join(directory::PAGES))?))
    }

    /// Firecracker measures the file when it opens it again.
    async fn announce_size(&self, volume: usize, _: u64) -> Result<()> {
        let name = format!("volume{volume}");
        self.call("PATCH", &format!("/drives/{name}"), json!({"drive_id": name, "path_on_host": name})).await
    }

    async fn read_console(&self) -> Result<Vec<u8>> {
        self.console.take()
    }

    async fn ended(&self) -> Ending {
        self.console.ended().await
    }
}
