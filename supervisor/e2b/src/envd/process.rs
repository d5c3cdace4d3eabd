//! envd's service `process.Process`: commands and terminals, which it knows by their pids.

use std::collections::BTreeMap;

use axum::body::Body;
use axum::http::HeaderMap;
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use mayfly_interfaces::{Access, Output, OutputEvent};
use mayfly_tenancy::IdempotencyKey;
use mayfly_types::{Code, Error, Exec, Exit, Process, Result, TerminalSize, limits};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::envd::visitor::Visitor;
use crate::wire::connect::{self, Messages, Pace, Replies};
use crate::wire::reply::unsupported;

pub const SERVICE: &str = "/process.Process/";
/// The longest description of a command that is kept whole. Of a longer one only the tag is kept.
const MAX_NOTE_BYTES: usize = 16 * 1024;

#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Config {
    cmd: String,
    args: Vec<String>,
    envs: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    cwd: Option<String>,
}

/// What guest-init keeps with a command for `List`.
#[derive(Default, Serialize, Deserialize)]
struct Note {
    config: Option<Config>,
    tag: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Pty {
    size: Size,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Size {
    rows: u16,
    cols: u16,
}

impl From<Pty> for TerminalSize {
    fn from(Pty { size: Size { rows, cols } }: Pty) -> Self {
        Self { rows, cols }
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Start {
    process: Config,
    pty: Option<Pty>,
    tag: Option<String>,
    stdin: Option<bool>,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
enum Selector {
    Pid(u32),
    Tag(String),
}

/// A command's input, in base64.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
enum Input {
    Stdin(String),
    Pty(String),
}

/// Any request about a process that is running.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct About {
    process: Selector,
    input: Option<Input>,
    pty: Option<Pty>,
    signal: Option<Value>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
enum InputEvent {
    Start { process: Selector },
    Data { input: Input },
    Keepalive {},
}

impl Input {
    fn bytes(self) -> Result<Bytes> {
        let (Self::Stdin(text) | Self::Pty(text)) = self;
        Ok(BASE64_STANDARD.decode(text).map_err(|_| Error::invalid("`input` is not base64"))?.into())
    }
}

/// A command that was started through /v1 has no note.
async fn running(access: &Access) -> Result<impl Iterator<Item = (Process, Note)>> {
    let read = |note: Option<String>| note.and_then(|note| serde_json::from_str(&note).ok()).unwrap_or_default();
    Ok(access.running().await?.into_iter().map(move |(process, note)| (process, read(note))))
}

async fn find(access: &Access, selector: &Selector) -> Result<Process> {
    let found = running(access).await?.find(|(process, note)| match selector {
        Selector::Pid(pid) => process.pid == *pid,
        Selector::Tag(tag) => note.tag.as_ref() == Some(tag),
    });
    let missing = || Code::NotFound.with(format!("no process with the {:.200} is running", format!("{selector:?}")));
    found.map(|(process, _)| process).ok_or_else(missing)
}

fn ending(Exit { exit_code, signal, .. }: Exit) -> Value {
    let (exit_code, status) = match signal {
        None => (exit_code, format!("exit status {exit_code}")),
        Some(9) => (-1, "signal: killed".into()),
        Some(15) => (-1, "signal: terminated".into()),
        Some(number) => (-1, format!("signal: {number}")),
    };
    let mut end = json!({"exitCode": exit_code, "exited": signal.is_none(), "status": status});
    if exit_code != 0 {
        end["error"] = status.into();
    }
    json!({"end": end})
}

fn events(process: &Process, mut output: Output) -> Replies {
    let pid = process.pid;
    let stdout = if process.pty { "pty" } else { "stdout" };
    let events = async_stream::try_stream! {
        yield json!({"start": {"pid": pid}});
        loop {
            match output.next().await? {
                OutputEvent::Stdout(bytes) => yield json!({"data": {stdout: BASE64_STANDARD.encode(bytes)}}),
                OutputEvent::Stderr(bytes) => yield json!({"data": {"stderr": BASE64_STANDARD.encode(bytes)}}),
                OutputEvent::Gap => Err(Code::Conflict.with("output was lost: a later reader took this one's place"))?,
                OutputEvent::Exit(exit) if exit.timed_out => Err(Code::Timeout.with("the command was killed at its deadline"))?,
                OutputEvent::Exit(exit) => break yield ending(exit),
            }
        }
    };
    events.map(|event: Result<Value>| Ok(json!({"event": event?}))).boxed()
}

async fn start(
    visitor: &Visitor,
    headers: &HeaderMap,
    Start { process: config, pty, tag, stdin }: Start,
) -> Result<Replies> {
    if let Some(tag) = &tag {
        limits::text("tag", tag, limits::NAME_BYTES)?;
    }
    let cwd = config.cwd.as_deref().filter(|cwd| !["", "~"].contains(cwd));
    let exec = Exec {
        argv: Some([&config.cmd].into_iter().chain(&config.args).cloned().collect()),
        env: config.envs.clone(),
        cwd: match cwd {
            Some(cwd) if cwd.starts_with("~/") => {
                Some(visitor.access().await?.describe(visitor.spot(cwd.into())).await?.path)
            }
            cwd => cwd.map(Into::into),
        },
        user: Some(visitor.user.clone()),
        timeout_seconds: connect::limit(headers)?.map(|limit| limit.as_millis().div_ceil(1000) as u64),
        pty: pty.map(Into::into),
        open_stdin: Some(stdin != Some(false)),
        hold: Some(true),
        ..Exec::default()
    };
    let note = Some(json!(Note { config: Some(config), tag: tag.clone() }).to_string())
        .filter(|note| note.len() <= MAX_NOTE_BYTES);
    let note = note.unwrap_or_else(|| json!(Note { config: None, tag }).to_string());
    let access = visitor.access().await?;
    let process = access.start_noted(exec, Some(note), None, IdempotencyKey::default()).await?;
    Ok(events(&process, access.attach(process.id.clone(), 0, true).await?))
}

async fn feed(access: Access, mut messages: Messages) -> Result<()> {
    let InputEvent::Start { process } = messages.first().await? else {
        return Err(Error::invalid("the first message must be `start`"));
    };
    let process = find(&access, &process).await?;
    // Each is written by itself, so that other writers get their turns.
    while let Some(event) = messages.next().await? {
        match event {
            InputEvent::Data { input } => access.input(&process.id, stream::iter([input.bytes()]), false).await?,
            InputEvent::Start { .. } => return Err(Error::invalid("only the first message can be `start`")),
            InputEvent::Keepalive {} => {}
        }
    }
    Ok(())
}

pub async fn stream(
    visitor: &Visitor,
    method: &str,
    headers: &HeaderMap,
    mut messages: Messages,
) -> Result<(Pace, Replies)> {
    let pace = Pace::of(headers, json!({"event": {"keepalive": {}}}))?;
    match method {
        "Start" => Ok((pace, start(visitor, headers, messages.first().await?).await?)),
        "Connect" => {
            let About { process, .. } = messages.first().await?;
            let access = visitor.access().await?;
            let process = find(&access, &process).await?;
            Ok((pace, events(&process, access.attach(process.id.clone(), process.output_bytes.0, true).await?)))
        }
        "StreamInput" => {
            feed(visitor.access().await?, messages).await?;
            Ok((Pace::default(), stream::iter([Ok(json!({}))]).boxed()))
        }
        _ => Err(unsupported(format_args!("the stream {SERVICE}{method:.64}"))),
    }
}

pub async fn call(visitor: &Visitor, method: &str, body: Body) -> Result<Value> {
    if method == "List" {
        let describe = |(process, Note { config, tag }): (Process, Note)| {
            let config = config.unwrap_or(Config { cmd: process.command, ..Config::default() });
            json!({"pid": process.pid, "tag": tag, "config": config})
        };
        return Ok(json!({"processes": Vec::from_iter(running(&visitor.access().await?).await?.map(describe))}));
    } else if !["SendInput", "CloseStdin", "SendSignal", "Update"].contains(&method) {
        return Err(unsupported(format_args!("the call {SERVICE}{method:.64}")));
    }
    let About { process, input, pty, signal } = connect::message(body).await?;
    let access = visitor.access().await?;
    let id = find(&access, &process).await?.id;
    match (method, input, pty, signal) {
        ("SendInput", Some(input), ..) => access.input(&id, stream::iter([input.bytes()]), false).await?,
        ("CloseStdin", ..) => access.input(&id, stream::empty(), true).await?,
        ("SendSignal", .., Some(signal)) if signal == "SIGNAL_SIGKILL" || signal == 9 => access.signal(&id, 9).await?,
        ("SendSignal", .., Some(signal)) if signal == "SIGNAL_SIGTERM" || signal == 15 => {
            access.signal(&id, 15).await?
        }
        ("SendSignal", ..) => return Err(Error::invalid("`signal` is SIGNAL_SIGKILL or SIGNAL_SIGTERM")),
        ("Update", _, Some(pty), _) => access.resize(&id, pty.into()).await?,
        ("Update", ..) => {}
        _ => return Err(Error::invalid("`input` is missing")),
    }
    Ok(json!({}))
}
