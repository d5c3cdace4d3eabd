//! One internal sandbox, and what a build, a bake, a run or a database can do in it.

use std::fs::File;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{Stream, TryStreamExt, stream};
use mayfly_catalog::Writing;
use mayfly_chunks::Digest;
use mayfly_protocol::Request;
use mayfly_tenancy::events::Act;
use mayfly_types::{
    ByteCount, Code, Describe, Error, Exec, Exit, Micros, Result, Sandbox, SandboxId, WriteFile, limits,
};
use mayfly_util::run_blocking;

use crate::guest::access::Access;
use crate::guest::exec::as_root;
use crate::guest::output::{Ends, Output, OutputEvent};
use crate::guest::tunnel::Tunnel;
use crate::host::context::Host;
use crate::host::paths;
use crate::images::bakes;
use crate::instance::handle::SandboxHandle;
use crate::machine::{Machine, meter};
use crate::model::accumulator::worst_cost;
use crate::model::state_machine::RequestKind;
use crate::service::internal::lines::{LineBuffer, Log};
use crate::service::lifecycle::saver::{Afterwards, Captured, Saver};

const MAX_ANSWER_BYTES: usize = 4 << 20;
/// How much of the end of a failed command's standard error is shown.
const STDERR_TAIL_BYTES: usize = 2000;

/// A running sandbox that only the supervisor can enter. Dropping this does not end it.
pub struct InternalSandbox {
    host: Arc<Host>,
    handle: Arc<SandboxHandle>,
    /// This call stays open, so that the sandbox is never idle.
    access: Access,
    scratch_drives: usize,
}

/// Begins a call into a sandbox's guest, as the supervisor.
async fn enter(host: &Host, handle: &Arc<SandboxHandle>) -> Result<Access> {
    let activity = handle.begin_call().await?;
    Ok(Access::new(activity, host.ledger.clone(), Act::by_supervisor(handle.org.clone(), host.now())))
}

impl InternalSandbox {
    pub(super) async fn enter(host: Arc<Host>, handle: Arc<SandboxHandle>, scratch_drives: usize) -> Result<Self> {
        let access = enter(&host, &handle).await?;
        Ok(Self { host, handle, access, scratch_drives })
    }

    pub fn id(&self) -> &SandboxId {
        &self.handle.id
    }

    pub fn sandbox(&self) -> Sandbox {
        self.handle.view()
    }

    /// Completes when the sandbox ends, with an error that says why.
    pub async fn ended(&self) -> Error {
        self.handle.ended().await
    }

    /// Gives the most that the sandbox can have cost once `ahead` has passed.
    pub async fn cost_within(&self, ahead: Duration) -> Result<Micros> {
        let prices = &self.host.config;
        let worst = worst_cost(self.handle.view().shape, ahead, prices);
        if worst == Micros(0) {
            return Ok(worst);
        }

        let row = self.host.sandbox_row(&self.handle.id).await?;
        let mut accumulator = row.map(|row| row.accumulator).unwrap_or_default();
        if let Some(running) = self.handle.running() {
            let reading = meter::read_host(&running.record, &running.machine, self.host.now(), &mut Vec::new()).await;
            accumulator.advance(&reading, prices);
        }
        Ok(Micros(accumulator.metrics.usage.cost_micros.0.saturating_add(worst.0)))
    }

    /// Tells whether the guest says that it has killed a process for lack of memory.
    pub async fn has_run_out_of_memory(&self) -> bool {
        let Ok(machine) = self.machine() else { return false };
        meter::read_guest(&machine, self.host.now()).await.is_ok_and(|usage| usage.oom_kills > 0)
    }

    /// Gives the number of scratch drives that the sandbox was opened with.
    pub fn drives(&self) -> usize {
        self.scratch_drives
    }

    /// Gives the guest's name for one of its scratch drives. They come after the root, the disk and the volumes.
    pub fn drive(&self, index: usize) -> String {
        let volumes = self.handle.with_record(|record| record.sandbox.volumes.len());
        format!("/dev/vd{}", char::from(b'c' + (volumes + index) as u8))
    }

    /// Connects to a port in the guest.
    pub async fn connect(&self, port: u16) -> Result<Tunnel> {
        enter(&self.host, &self.handle).await?.connect(port).await
    }

    pub(super) async fn listening_ports(&self) -> Result<Vec<u16>> {
        self.access.ports().await
    }

    fn machine(&self) -> Result<Arc<Machine>> {
        self.handle.machine().ok_or_else(|| self.handle.refusal())
    }
}

// Commands.
impl InternalSandbox {
    /// Starts a command, and gives its output. If that is dropped, the command runs on.
    pub async fn start(&self, exec: Exec, stdin: Option<Bytes>) -> Result<Output> {
        let access = enter(&self.host, &self.handle).await?;
        access.run(exec, stdin).await
    }

    /// Follows a command again from where an earlier reader of its output broke off.
    pub async fn follow_again(&self, earlier: &Output) -> Result<Output> {
        let access = enter(&self.host, &self.handle).await?;
        access.attach(earlier.id().clone(), earlier.offset(), false).await
    }

    /// Runs a command, and gives its exit with about `limit` bytes of both its streams together.
    pub async fn capture(&self, exec: Exec, stdin: Option<Bytes>, limit: usize) -> Result<Ends> {
        let output = self.start(exec, stdin).await?;
        output.gather_ends(limit).await
    }

    /// Runs a command, and logs each line of its output. If the future is dropped, the command runs on.
    pub async fn run(&self, exec: Exec, log: Log<'_>) -> Result<Exit> {
        let mut output = self.start(exec, None).await?;
        let mut stdout = LineBuffer::default();
        let mut stderr = LineBuffer::default();
        loop {
            match output.next().await? {
                OutputEvent::Stdout(bytes) => stdout.push(&bytes, log),
                OutputEvent::Stderr(bytes) => stderr.push(&bytes, log),
                OutputEvent::Gap => {}
                OutputEvent::Exit(exit) => {
                    stdout.finish(log);
                    stderr.finish(log);
                    return Ok(exit);
                }
            }
        }
    }

    /// Gives the guest the site's settings. This is safe to repeat, such as after a program has been added.
    pub async fn set_up_for_site(&self) -> Result<()> {
        match self.answer("set up the guest", as_root(&self.host.site.setup)).await {
            // An image may have no shell.
            Err(error) if error.code != Code::CommandNotFound => Err(error),
            _ => Ok(()),
        }
    }

    /// Runs a command that must succeed, and gives its standard output. `what` completes "cannot …".
    pub async fn answer(&self, what: &str, exec: Exec) -> Result<String> {
        let mut output = self.start(exec, None).await?;
        let mut stdout = Vec::new();
        let mut stderr = Vec::new();
        loop {
            match output.next().await? {
                OutputEvent::Stdout(bytes) => stdout.extend(bytes),
                OutputEvent::Stderr(bytes) => stderr.extend(bytes),
                OutputEvent::Gap => {}
                OutputEvent::Exit(Exit { exit_code: 0, .. }) => return Ok(String::from_utf8_lossy(&stdout).into()),
                OutputEvent::Exit(_) => {
                    let cause = String::from_utf8_lossy(&stderr);
                    return Err(Error::invalid(format!("cannot {what}: {}", cause.trim())));
                }
            }
            stderr.drain(..stderr.len().saturating_sub(STDERR_TAIL_BYTES));
            limits::at_most(what, stdout.len(), MAX_ANSWER_BYTES, "bytes of output")?;
        }
    }
}

// Files.
impl InternalSandbox {
    /// Writes a file that only root can read.
    pub async fn write(&self, path: &str, contents: impl Into<Bytes>) -> Result<()> {
        self.write_with_mode(path, "600", contents).await
    }

    pub async fn write_with_mode(&self, path: &str, mode: &str, contents: impl Into<Bytes>) -> Result<()> {
        let target = WriteFile { path: path.into(), mode: Some(mode.into()), user: None, modified_at: None };
        self.write_stream(target, stream::iter([Ok(contents.into())])).await
    }

    /// Writes a file as it arrives. If `contents` fails, no file is left.
    pub async fn write_stream(&self, target: WriteFile, contents: impl Stream<Item = Result<Bytes>>) -> Result<()> {
        self.access.write_file(target, contents).await?;
        Ok(())
    }

    /// Reads a file of at most `limit` bytes, or gives `None` if there is no such file.
    pub async fn read(&self, path: &str, limit: usize) -> Result<Option<Vec<u8>>> {
        let access = enter(&self.host, &self.handle).await?;
        let pieces = match access.read_file(path.into()).await {
            Err(error) if error.code == Code::NotFound => return Ok(None),
            pieces => pieces?,
        };

        let mut pieces = std::pin::pin!(pieces);
        let mut contents = Vec::new();
        while let Some(piece) = pieces.try_next().await? {
            contents.extend(piece);
            limits::at_most(path, contents.len(), limit, "bytes or more")?;
        }
        Ok(Some(contents))
    }
}

// Saving.
impl InternalSandbox {
    /// Stops the guest and stores its disk, but not its memory. Gives the digest, and what that added to the store.
    pub async fn save_disk(self, writing: &Writing) -> Result<(Digest, ByteCount)> {
        let machine = self.machine()?;
        let hold = writing.hold.clone();
        let saved: Result<_> = async {
            machine.ask(&Request::Freeze, bakes::TIMEOUT).await?;
            machine.processors.pause().await?;
            let disk = File::open(machine.directory.join(paths::DISK))?;
            run_blocking(move || {
                let mut intake = hold.intake();
                let digest = intake.file(&disk)?;
                let added = intake.finish()?;
                Ok::<_, Error>((digest, added))
            })
            .await
        }
        .await;
        saved.describe("cannot save the disk")
    }

    /// Stops the guest and stores all of it, with its files marked as its template's.
    pub(super) async fn save(self, saver: Arc<Saver>) -> Result<Captured> {
        self.machine()?.ask(&Request::Sync, bakes::TIMEOUT).await?;

        let handle = self.handle.clone();
        let save = move |cancel| async move { saver.save(&handle, Afterwards::StaysStopped, &cancel).await };
        let captured = self.handle.perform(RequestKind::Capture, save).await?;

        // Its programs would otherwise run in a clone before that has randomness of its own.
        if !captured.contents.synced {
            return Err(Code::GuestUnresponsive.with("the guest did not hold still to be saved"));
        }
        Ok(captured)
    }
}
