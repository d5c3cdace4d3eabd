//! Commands in a guest. They belong to guest-init, so a broken session is resumed where it was.

use std::time::Duration;

use bytes::Bytes;
use futures_util::{Stream, StreamExt};
use jiff::Timestamp;
use mayfly_protocol as wire;
use mayfly_protocol::frame::{Frame, Sender};
use mayfly_protocol::{Call, Command, Program, Reply, Request};
use mayfly_tenancy::IdempotencyKey;
use mayfly_types::{
    ByteCount, Code, Error, Exec, Exit, Process, ProcessId, Result, RunAs, TIMEOUT_EXIT_CODE, TerminalSize,
};
use serde_json::json;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::Instant;

use crate::guest::access::{Access, unexpected};

/// More than guest-init keeps.
const MAX_PROCESSES: usize = 1024;
const MAX_SHOWN_COMMAND_BYTES: usize = 4096;
/// Attempts to resume output, with nothing received in between.
const MAX_RESUMES: u32 = 3;
/// guest-init enforces a timeout. This is how much later the host stops waiting for it to say so.
const KILL_TIMEOUT: Duration = Duration::from_secs(20);
/// More output than can be in buffers when a command is killed.
const MAX_LATE_BYTES: usize = 64 << 20;

fn command(exec: Exec, stdin: bool, hold: bool) -> Command {
    Command {
        program: exec.argv.map_or_else(|| Program::Shell(exec.cmd.unwrap_or_default()), Program::Argv),
        env: exec.env,
        cwd: exec.cwd,
        user: exec.user,
        stdin,
        terminal: exec.pty.map(|TerminalSize { rows, cols }| wire::TerminalSize { rows, cols }),
        timeout_ms: exec.timeout_seconds.map(|seconds| seconds * 1000),
        hold,
        note: None,
    }
}

fn exit(wire::Exit { code, signal, timed_out, duration_ms }: wire::Exit) -> Exit {
    Exit { exit_code: if timed_out { TIMEOUT_EXIT_CODE } else { code }, signal, timed_out, duration_ms }
}

fn process(reply: Reply) -> Result<Process> {
    match reply {
        Reply::Process(process) if process.id.len() + process.command.len() <= 2 * MAX_SHOWN_COMMAND_BYTES => {
            Ok(Process {
                id: process.id.into(),
                pid: process.pid,
                command: process.command,
                pty: process.terminal,
                started_at: Timestamp::from_millisecond(process.started_unix_ms as i64).unwrap_or_default(),
                output_bytes: ByteCount(process.output_bytes),
                exit: process.exit.map(exit),
            })
        }
        _ => Err(unexpected()),
    }
}

impl Access {
    /// Starts a command and follows its output, none of which is lost. If the reader leaves, the command runs on.
    pub async fn run(self, exec: Exec, stdin: Option<Bytes>) -> Result<Output> {
        let exec = self.complete(exec)?;
        let id = ProcessId::generate();
        let limit = exec.timeout_seconds.map(Duration::from_secs);
        let stdin = stdin.map(|bytes| self.hold_stdin(bytes)).transpose()?;
        let start = Request::Start { id: id.to_string(), command: command(exec, stdin.is_some(), true), attach: true };
        let (first, sender, call) = self.start_once(&start).await?;
        self.log_start(&process(first)?).await;
        let feeding = match stdin {
            Some(stdin) => Some(self.feed_in_background(&id, stdin, true).await?),
            None => None,
        };
        let overtime =
            limit.map(|limit| Overtime { from: Instant::now() + limit, waiting: KILL_TIMEOUT, bytes: MAX_LATE_BYTES });
        Ok(Output { access: self, id, offset: 0, hold: true, overtime, call: (sender, call), feeding })
    }

    /// Starts a command in the background. With an idempotency key it has the same id each time, and so runs once.
    pub async fn start(&self, exec: Exec, stdin: Option<Bytes>, idempotency_key: IdempotencyKey) -> Result<Process> {
        self.start_noted(exec, None, stdin, idempotency_key).await
    }

    /// The same, with a note that `running` gives back.
    pub async fn start_noted(
        &self,
        exec: Exec,
        note: Option<String>,
        stdin: Option<Bytes>,
        idempotency_key: IdempotencyKey,
    ) -> Result<Process> {
        let exec = self.complete(exec)?;
        let id = idempotency_key.seed().map_or_else(ProcessId::generate, |seed| ProcessId::from_seed(&seed));
        let keep_open = exec.open_stdin == Some(true);
        let hold = exec.hold == Some(true);
        let stdin = stdin.map(|bytes| self.hold_stdin(bytes)).transpose()?;
        let command = Command { note, ..command(exec, keep_open || stdin.is_some(), hold) };
        let started =
            process(self.start_once(&Request::Start { id: id.to_string(), command, attach: false }).await?.0)?;
        if let Some(stdin) = stdin {
            self.feed_in_background(&id, stdin, !keep_open).await?.detach();
        }
        self.log_start(&started).await;
        self.remember(idempotency_key, started.clone()).await;
        Ok(started)
    }

    /// Checks a command, and gives it the template's user and directory.
    fn complete(&self, exec: Exec) -> Result<Exec> {
        exec.validate()?;
        let RunAs { user, workdir } = mayfly_util::lock(&self.entry().published).record.sandbox.run_as.clone();
        let cwd = match (exec.cwd.clone(), workdir) {
            (Some(cwd), Some(workdir)) if !cwd.starts_with('/') => Some(format!("{workdir}/{cwd}")),
            (cwd, workdir) => cwd.or(workdir),
        };
        Ok(Exec { cwd, user: exec.user.clone().or(user), ..exec })
    }

    /// The command line is left out: it may hold a secret.
    async fn log_start(&self, started: &Process) {
        self.log("command.started", json!({"process": format!("{:.64}", started.id)})).await;
    }

    fn hold_stdin(&self, bytes: Bytes) -> Result<(Bytes, OwnedSemaphorePermit)> {
        let room = self.entry().stdin_room.clone().try_acquire_many_owned(bytes.len() as u32);
        let refusal =
            |_| Code::TooManyCalls.with("the sandbox's commands have too much `stdin` that they have not read");
        Ok((bytes, room.map_err(refusal)?))
    }

    /// A start has an id and runs once, so it is safe to send again on a new session.
    async fn start_once(&self, start: &Request) -> Result<(Reply, Sender, Call)> {
        let began = Instant::now();
        match self.call(start).await {
            Err(error) if error.code == Code::GuestUnresponsive && began.elapsed() < crate::guest::access::TIMEOUT => {
                self.call(start).await
            }
            outcome => outcome,
        }
    }

    /// The task gives whether the input was cut short. A command that merely stops reading it does not count.
    async fn feed_in_background(
        &self,
        id: &ProcessId,
        (bytes, room): (Bytes, OwnedSemaphorePermit),
        close: bool,
    ) -> Result<Feeding> {
        let (mut sender, mut call) = self.open(&Request::Input { id: id.to_string(), close, initial: true }).await?;
        Ok(Feeding::new(tokio::spawn(async move {
            let send = async {
                sender.bytes(wire::frame::Stream::Data, bytes).await?;
                sender.end().await
            };
            let (sent, answer) = tokio::join!(send, call.done());
            drop(room);
            let is_cut = !matches!(answer, Ok(()) | Err(wire::Error::Refused(_)));
            if is_cut {
                tracing::warn!("a command's input was cut short: {sent:?}, {answer:?}");
            }
            is_cut
        })))
    }

    pub async fn attach(self, id: ProcessId, offset: u64, hold: bool) -> Result<Output> {
        let (first, sender, call) = self.call(&Request::Attach { id: id.to_string(), offset, hold }).await?;
        process(first)?;
        Ok(Output { access: self, id, offset, hold, overtime: None, call: (sender, call), feeding: None })
    }

    /// Those that run, and the latest that have finished.
    pub async fn processes(&self) -> Result<Vec<Process>> {
        self.list(&Request::Processes { id: None }, MAX_PROCESSES, process).await
    }

    /// Those that run, each with its note.
    pub async fn running(&self) -> Result<Vec<(Process, Option<String>)>> {
        let noted = |mut reply| {
            let note = if let Reply::Process(process) = &mut reply { process.note.take() } else { None };
            Ok((process(reply)?, note))
        };
        let mut all = self.list(&Request::Processes { id: None }, MAX_PROCESSES, noted).await?;
        all.retain(|(process, _)| process.exit.is_none());
        Ok(all)
    }

    pub async fn process(&self, id: &ProcessId) -> Result<Process> {
        process(self.call(&Request::Processes { id: Some(id.to_string()) }).await?.0)
    }

    pub async fn input(&self, id: &ProcessId, body: impl Stream<Item = Result<Bytes>>, close: bool) -> Result<()> {
        let (sender, call) = self.open(&Request::Input { id: id.to_string(), close, initial: false }).await?;
        self.upload(sender, call, body).await.map(drop)
    }

    pub async fn signal(&self, id: &ProcessId, signal: i32) -> Result<()> {
        self.call(&Request::Signal { id: id.to_string(), signal }).await.map(drop)
    }

    pub async fn resize(&self, id: &ProcessId, TerminalSize { rows, cols }: TerminalSize) -> Result<()> {
        self.call(&Request::Resize { id: id.to_string(), size: wire::TerminalSize { rows, cols } }).await.map(drop)
    }

    /// Sends `body`, and gives the guest's reply. A refusal may come at any time and ends the upload.
    pub(crate) async fn upload(
        &self,
        mut sender: Sender,
        mut call: Call,
        body: impl Stream<Item = Result<Bytes>>,
    ) -> Result<Reply> {
        let send = async {
            let mut body = std::pin::pin!(body);
            while let Some(bytes) = body.next().await {
                // Why a send failed is in the reply.
                if sender.bytes(wire::frame::Stream::Data, bytes?).await.is_err() {
                    return Ok(());
                }
            }
            sender.end().await.or(Ok::<_, Error>(()))
        };
        tokio::select! {
            reply = self.wait(call.reply()) => reply,
            Err(error) = send => Err(error),
        }
    }
}

type Feeding = tokio_util::task::AbortOnDropHandle<bool>;

/// What a guest is still allowed once its command is past the time limit. Neither silence nor chatter extends it.
struct Overtime {
    from: Instant,
    waiting: Duration,
    bytes: usize,
}

#[derive(Debug)]
pub enum OutputEvent {
    Stdout(Bytes),
    Stderr(Bytes),
    /// Output up to the current offset was overwritten before it was read.
    Gap,
    Exit(Exit),
}

/// A command's output, up to its exit.
pub struct Output {
    access: Access,
    id: ProcessId,
    offset: u64,
    hold: bool,
    overtime: Option<Overtime>,
    call: (Sender, Call),
    feeding: Option<Feeding>,
}

impl Output {
    pub fn id(&self) -> &ProcessId {
        &self.id
    }

    /// How much of the two streams together has been given so far.
    pub fn offset(&self) -> u64 {
        self.offset
    }

    /// For a command of our own: its exit, and about the first `limit` bytes of both its streams.
    pub(crate) async fn gather(mut self, limit: usize) -> Result<(Exit, String)> {
        let mut said = Vec::new();
        loop {
            match self.next().await? {
                OutputEvent::Stdout(bytes) | OutputEvent::Stderr(bytes) if said.len() < limit => said.extend(bytes),
                OutputEvent::Exit(exit) => return Ok((exit, String::from_utf8_lossy(&said).into())),
                _ => {}
            }
        }
    }

    pub async fn next(&mut self) -> Result<OutputEvent> {
        let Some(Overtime { from, waiting, bytes }) = self.overtime else { return self.next_resuming().await };
        let began = from.max(Instant::now());
        let before = self.offset;
        let event = tokio::time::timeout_at(began + waiting, self.next_resuming()).await;
        let late = if Instant::now() < from { 0 } else { self.offset.saturating_sub(before).max(1) as usize };
        match (event, waiting.checked_sub(began.elapsed()), bytes.checked_sub(late)) {
            (Ok(event), Some(waiting), Some(bytes)) => {
                self.overtime = Some(Overtime { from, waiting, bytes });
                event
            }
            _ => Err(Code::GuestUnresponsive
                .with("the command is past its time limit, and guest-init has not said that it killed it")),
        }
    }

    async fn next_resuming(&mut self) -> Result<OutputEvent> {
        let mut resumes = 0;
        loop {
            match self.access.wait(self.call.1.next()).await {
                Ok(Frame::Bytes(stream, bytes)) => {
                    self.offset = self.offset.saturating_add(bytes.len() as u64);
                    return Ok(match stream {
                        wire::frame::Stream::Data => OutputEvent::Stdout(bytes),
                        wire::frame::Stream::Stderr => OutputEvent::Stderr(bytes),
                    });
                }
                Ok(Frame::Message(Reply::Gap { offset })) => {
                    self.offset = offset;
                    return Ok(OutputEvent::Gap);
                }
                Ok(Frame::Message(Reply::Exited(status))) => return Ok(OutputEvent::Exit(exit(status))),
                Ok(_) => return Err(unexpected()),
                Err(error) if error.code == Code::GuestUnresponsive && resumes < MAX_RESUMES => {
                    resumes += 1;
                    // Output can be resumed, but nobody knows how much of the input arrived.
                    if let Some(feeding) = self.feeding.take()
                        && feeding.await.unwrap_or(true)
                    {
                        self.access.signal(&self.id, 9).await?;
                        return Err(
                            Code::GuestUnresponsive.with("the command was killed, because its input was cut short")
                        );
                    }
                    let attach = Request::Attach { id: self.id.to_string(), offset: self.offset, hold: self.hold };
                    match self.access.call(&attach).await {
                        Ok((_, sender, call)) => self.call = (sender, call),
                        Err(error) if error.code == Code::GuestUnresponsive => {}
                        Err(error) => return Err(error),
                    }
                }
                Err(error) => return Err(error),
            }
        }
    }
}
