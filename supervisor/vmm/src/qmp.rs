//! A client of QEMU's machine protocol. QEMU may have been subverted by its guest, so lines and waits are bounded.

use std::io::IoSlice;
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use mayfly_util::answer_if_awaited;
use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, Interest};
use tokio::net::UnixStream;
use tokio::sync::{mpsc, oneshot, watch};

use crate::Ending;

const MAX_LINE: usize = 1 << 20;
const TIMEOUT: Duration = Duration::from_secs(60);

type Command = (Value, Option<OwnedFd>, oneshot::Sender<Result<Value>>);

/// What events have said so far.
#[derive(Default)]
pub struct Seen {
    /// Whether a migration succeeded, once one has ended.
    pub migrated: Option<bool>,
    pub ending: Option<Ending>,
    pub stops: u64,
}

pub struct Qmp {
    commands: mpsc::Sender<Command>,
    pub seen: watch::Receiver<Seen>,
}

impl Qmp {
    pub async fn connect(stream: UnixStream) -> Result<Self> {
        let (commands, queue) = mpsc::channel(8);
        let (events, seen) = watch::channel(Seen::default());
        tokio::spawn(async move {
            if let Err(error) = converse(stream, queue, &events).await {
                tracing::debug!("a QMP connection ended: {error:#}");
            }
            events.send_modify(|seen| seen.ending = seen.ending.or(Some(Ending::Died)));
        });
        let qmp = Self { commands, seen };
        qmp.execute("qmp_capabilities", json!({})).await?;
        Ok(qmp)
    }

    pub async fn execute(&self, command: &str, arguments: Value) -> Result<Value> {
        self.execute_with(command, arguments, None).await
    }

    /// Passes a descriptor along with the command.
    pub async fn execute_with(&self, command: &str, arguments: Value, descriptor: Option<OwnedFd>) -> Result<Value> {
        let (reply, answer) = oneshot::channel();
        let exchange = async {
            self.commands.send((json!({"execute": command, "arguments": arguments}), descriptor, reply)).await.ok()?;
            answer.await.ok()
        };
        let outcome = tokio::time::timeout(TIMEOUT, exchange).await.map_err(|_| anyhow!("QEMU does not answer"));
        outcome.and_then(|answer| answer.context("QEMU has exited")?).with_context(|| format!("`{command}` failed"))
    }
}

/// Sends one command at a time, until QEMU or the client goes away.
async fn converse(stream: UnixStream, mut queue: mpsc::Receiver<Command>, events: &watch::Sender<Seen>) -> Result<()> {
    let (reader, mut writer) = stream.into_split();
    let mut reader = BufReader::with_capacity(2048, reader);
    let mut line = Vec::new();
    let mut waiting = None;
    loop {
        let mut bounded = (&mut reader).take((MAX_LINE - line.len()) as u64);
        tokio::select! {
            command = queue.recv(), if waiting.is_none() => {
                let Some((command, descriptor, reply)) = command else { return Ok(()) };
                if let Some(descriptor) = descriptor {
                    pass(writer.as_ref(), &descriptor).await?;
                }
                writer.write_all(format!("{command}\n").as_bytes()).await?;
                waiting = Some(reply);
            }
            read = bounded.read_until(b'\n', &mut line) => {
                ensure!(read? > 0 && line.ends_with(b"\n"), "QEMU hung up, or sent an endless line");
                let mut message: Value = serde_json::from_slice(&std::mem::take(&mut line))?;
                let outcome = match (message.get_mut("return").map(Value::take), message["error"]["desc"].as_str()) {
                    (Some(value), _) => Ok(value),
                    (None, Some(error)) => Err(anyhow!("{error:.500}")),
                    (None, None) => {
                        events.send_modify(|seen| note(&message, seen));
                        continue;
                    }
                };
                let Some(reply) = waiting.take() else { bail!("QEMU answered what nobody asked") };
                answer_if_awaited(reply, outcome);
            }
        }
    }
}

/// A descriptor needs a byte to travel with. QEMU keeps it for the next command.
async fn pass(stream: &UnixStream, descriptor: &OwnedFd) -> std::io::Result<usize> {
    let space = [IoSlice::new(b" ")];
    let rights = [descriptor.as_raw_fd()];
    let send =
        || sendmsg::<()>(stream.as_raw_fd(), &space, &[ControlMessage::ScmRights(&rights)], MsgFlags::empty(), None);
    stream.async_io(Interest::WRITABLE, || Ok(send()?)).await
}

fn note(event: &Value, seen: &mut Seen) {
    let data = |field: &str| event["data"][field].as_str().unwrap_or_default();
    let mut end = |ending| seen.ending = seen.ending.or(Some(ending));
    match event["event"].as_str().unwrap_or_default() {
        "MIGRATION" if matches!(data("status"), "completed" | "failed") => {
            seen.migrated = Some(data("status") == "completed")
        }
        "GUEST_PANICKED" => end(Ending::Panicked),
        "SHUTDOWN" if data("reason") == "guest-shutdown" => end(Ending::PoweredOff),
        "SHUTDOWN" if data("reason") == "guest-reset" => end(Ending::Rebooted),
        "STOP" => seen.stops += 1,
        _ => {}
    }
}
